"""Finds the meshes under a directory, and decides their splits, classes and label sources from all the files."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.attributes.label_files import DEDICATED_SUFFIXES, LABEL_SUFFIXES
from meshmae_preprocess.dataset.discovery.directory_names import parse_split_name
from meshmae_preprocess.dataset.discovery.input_file import InputFile, open_vertex_array, read_vertex_array
from meshmae_preprocess.dataset.discovery.label_matching import is_label_directory, match_label_files
from meshmae_preprocess.dataset.discovery.label_selection import select_labels
from meshmae_preprocess.dataset.discovery.layout import describe_layout, infer_layout
from meshmae_preprocess.dataset.discovery.listing import ListedFile, Listing, fold_name, is_mesh, list_files
from meshmae_preprocess.dataset.discovery.summary import describe_skipped, describe_unseen_labels
from meshmae_preprocess.dataset.discovery.variants import compute_shape_signature, group_variants
from meshmae_preprocess.errors import InputError, escape_filename, logger
from meshmae_preprocess.io import MESH_SUFFIXES
from meshmae_preprocess.settings import DEFAULT_IGNORE_LABEL
from meshmae_preprocess.worker_pool import WorkerPool

__all__ = [
    "Discovery",
    "InputFile",
    "compute_shape_signature",
    "describe_unseen_labels",
    "discover_dataset",
    "discover_registered",
    "find_input_files",
    "group_variants",
    "read_vertex_array",
]

TEMPLATE_STEM = "template"
MAX_LISTED_SUFFIXES = 8


class Discovery(NamedTuple):
    """The inputs of a dataset."""

    input_files: list[InputFile]
    summary: list[str]  # printable lines about what was inferred and skipped
    unavailable: dict[str, str]  # each file or directory that cannot be read now, by relative name, with the cause
    has_face_labels: bool = False
    part_names: Mapping[str, int] = {}  # the value of each part name
    template_paths: Sequence[str] = ()


def find_input_files(root: epath.Path) -> list[InputFile]:
    """Lists the meshes under `root` in order of name, or `root` itself if it is a file, without splits or labels.

    A model's outputs are included only if there is no other mesh.
    """
    if root.exists() and not root.is_dir():
        return [InputFile(str(root), escape_filename(root.name))]
    listing = list_files(root)
    meshes = listing.meshes or list(filter(is_mesh, listing.predictions))
    _require_meshes(root, meshes, listing)
    mesh_names = {mesh.name for mesh in meshes}  # the caller reports these when it reads them
    for name, cause in _name_unavailable(listing).items():
        if name not in mesh_names:
            logger.warning(f"skipped {name}: {cause}")
    return [InputFile(mesh.path, mesh.name) for mesh in meshes]


def discover_dataset(
    root: epath.Path,
    pool: WorkerPool,
    *,
    label_source: str | None = None,
    ignore_label: int | None = DEFAULT_IGNORE_LABEL,
    part_names: Mapping[str, int] | None = None,
    attribute_names: Collection[str] = (),
    skip: epath.Path | None = None,
) -> Discovery:
    """Decides the split, class and label source of each mesh under `root`.

    Args:
        root: A directory, or one mesh file.
        pool: The workers that read the label files and the meshes' headers.
        label_source: The value of `--label-source`, or None for the default sources.
        ignore_label: The label that means "unlabelled", or None if every value is a class.
        part_names: The values that an existing dataset gives to part names. They are kept.
        attribute_names: The value of `--attributes`. These are never labels.
        skip: A directory to leave out, such as the dataset's own.

    Raises:
        InputError: If there is no mesh, or if the layout has two interpretations.
    """
    listing = _list_root(root, skip)
    _include_corrected_predictions(listing)
    _require_meshes(root, listing.meshes, listing)
    for path, cause in listing.unavailable.items():
        if is_label_directory(path[-1]) and not path[-1].lower().endswith(tuple(MESH_SUFFIXES)):
            raise InputError(f"the label directory {root.joinpath(*path)} is unavailable: {cause}")
    layout = infer_layout(listing)
    labels = select_labels(layout.meshes, listing, pool, label_source, ignore_label, part_names or {}, attribute_names)

    unavailable = labels.errors | _name_unavailable(listing)
    input_files = [
        input_file._replace(label_paths=label_paths, label_spec=label_spec)
        for input_file, label_paths, label_spec in zip(
            layout.input_files, labels.label_paths, labels.label_specs, strict=True
        )
        if input_file.name not in unavailable
    ]
    used_paths = labels.recognized_paths | {file.path for file in layout.split_lists}
    summary = [*describe_layout(input_files), *labels.summary, *layout.summary, *_describe_unused(listing, used_paths)]
    has_face_labels = any(file.label_paths or file.label_spec.name for file in input_files)
    return Discovery(input_files, summary, unavailable, has_face_labels, labels.part_names)


def discover_registered(root: epath.Path, *, skip: epath.Path | None = None) -> Discovery:
    """Finds the meshes of one topology under `root`, with their splits and classes, and the files `template.*`.

    Each row of an array such as `train.npy`, of shape (meshes, vertices, 3), is one input. Labels are not read.

    Raises:
        InputError: If there is no mesh besides the template, or if the layout has two interpretations.
    """
    listing = _list_root(root, skip)
    if not listing.meshes:  # such as the outputs of `meshmae sample`, which no other mesh can be confused with
        listing.meshes, listing.predictions = list(filter(is_mesh, listing.predictions)), []
    templates = [mesh for mesh in listing.meshes if root.is_dir() and _is_template(mesh)]
    # Neural3DMM keeps the template's simplifications under its directory.
    template_directories = {template.directory for template in templates} - {()}
    meshes = [mesh for mesh in listing.meshes if mesh.directory[:1] not in template_directories]
    meshes = [mesh for mesh in meshes if mesh not in templates]
    layout = infer_layout(dataclasses.replace(listing, meshes=meshes))

    unavailable = _name_unavailable(listing)
    input_files = [file for file in layout.input_files if file.name not in unavailable]
    input_files += [input_file for file in listing.other_files for input_file in _list_array_rows(file)]
    if not input_files and not unavailable:
        _require_meshes(root, templates, listing)
        raise InputError(f"{root} contains a template, and no other mesh")
    used_paths = {file.path for file in layout.split_lists} | {file.path for file in input_files}
    summary = [*describe_layout(input_files), *layout.summary, *_describe_unused(listing, used_paths)]
    return Discovery(input_files, summary, unavailable, template_paths=[template.path for template in templates])


def _list_root(root: epath.Path, skip: epath.Path | None) -> Listing:
    """Lists a directory, or one mesh file with the label files beside it."""
    if not root.exists() or root.is_dir():
        return list_files(root, skip)
    siblings = list_files(root.parent, is_recursive=False)
    mesh = ListedFile(str(root), (), root.stem, root.suffix)
    other_meshes = [sibling for sibling in siblings.meshes if sibling.name != mesh.name]
    matches = match_label_files([mesh, *other_meshes], siblings.other_files).get(mesh, [])
    predictions = [file for file in siblings.predictions if file.stem == root.stem]
    is_prediction = any(file.name == mesh.name for file in predictions)
    return Listing([] if is_prediction else [mesh], [match.file for match in matches], predictions)


def _include_corrected_predictions(listing: Listing) -> None:
    """Uses a model's copy of a mesh if the user corrected its labels, and the original mesh is not under the root."""
    if not listing.predictions:
        return
    mesh_stems = {fold_name(mesh.stem) for mesh in listing.meshes}
    corrected = {(file.directory, file.stem) for file in listing.other_files if file.suffix in DEDICATED_SUFFIXES}
    predictions, listing.predictions = listing.predictions, []
    for file in predictions:
        is_corrected = is_mesh(file) and (file.directory, file.stem) in corrected
        is_needed = is_corrected and fold_name(file.stem) not in mesh_stems
        (listing.meshes if is_needed else listing.predictions).append(file)


def _require_meshes(root: epath.Path, meshes: Sequence[ListedFile], listing: Listing) -> None:
    if meshes:
        return
    if listing.unavailable:
        name, cause = next(iter(_name_unavailable(listing).items()))
        raise InputError(f"{root} contains no readable meshes; {name}: {cause}")
    if any(map(is_mesh, listing.predictions)):
        raise InputError(f"{root} contains only a model's predictions; copy them elsewhere to train on them")
    raise InputError(f"{root} contains no meshes ({', '.join(MESH_SUFFIXES)})")


def _name_unavailable(listing: Listing) -> dict[str, str]:
    return {escape_filename("/".join(path)): cause for path, cause in listing.unavailable.items()}


def _is_template(mesh: ListedFile) -> bool:
    return mesh.stem.lower() == TEMPLATE_STEM and tuple(map(fold_name, mesh.directory)) in ((), (TEMPLATE_STEM,))


def _list_array_rows(file: ListedFile) -> Iterator[InputFile]:
    """Yields an input for each mesh in `file`, if it is an array of vertices that is named after a split."""
    split_name = parse_split_name(file.stem) if file.suffix.lower() == ".npy" else None
    if split_name is None:
        return
    array = open_vertex_array(epath.Path(file.path))
    if array.ndim == 3 and array.shape[2] == 3 and array.dtype.kind == "f":
        for index in range(len(array)):
            yield InputFile(file.path, f"{file.name}[{index}]", split=split_name.split, array_index=index)


def _describe_unused(listing: Listing, used_paths: Set[str]) -> list[str]:
    """Returns a summary line for the predictions, and one for each suffix among the files that nothing reads."""
    names_by_suffix: dict[str, list[str]] = collections.defaultdict(list)
    for file in listing.other_files:
        if file.path not in used_paths:
            suffix = file.suffix.lower()
            is_listed = suffix in names_by_suffix or len(names_by_suffix) < MAX_LISTED_SUFFIXES
            names_by_suffix[suffix if is_listed or suffix in DEDICATED_SUFFIXES else ""].append(file.name)
    summary = describe_skipped([file.name for file in listing.predictions], "a model's predictions")
    for suffix, names in names_by_suffix.items():
        cause = "not read as the labels of any mesh" if suffix in LABEL_SUFFIXES else "not a supported mesh format"
        summary += describe_skipped(names, cause)
    return summary
