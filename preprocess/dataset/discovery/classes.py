"""Infers the class of each mesh from its directories."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from meshmae_preprocess.dataset.discovery.directory_names import LABELLED_WORDS, UNLABELLED_WORDS, get_keyword
from meshmae_preprocess.dataset.discovery.listing import Directory, fold_name
from meshmae_preprocess.errors import escape_filename

# With fewer directories of one mesh each, their names must also look like identifiers.
MIN_DIRECTORIES_WITHOUT_EVIDENCE = 4
MIN_SINGLE_MESH_FRACTION = 0.9

_SIDE_WORD = re.compile(r"upper|lower|left|right|maxill(?:ary|a)|mandib(?:ular|le)")


class MeshLocation(NamedTuple):
    components: Directory  # the mesh's directory, without the split
    stem: str


class Classes(NamedTuple):
    names: list[str | None]  # for each mesh
    has_directory_per_mesh: bool


def infer_classes(locations: Sequence[MeshLocation], unavailable: Sequence[Directory] = ()) -> Classes:
    """Takes the first directory level at which the meshes differ, unless it has one directory for each mesh.

    Args:
        locations: The path of each mesh.
        unavailable: Directories that could not be listed. They count as differing, so that the classes of the other
            meshes do not depend on whether a disk is mounted.
    """
    directories = {*(location.components for location in locations), *unavailable}
    unlabelled = {directory for directory in directories if UNLABELLED_WORDS & set(map(get_keyword, directory))}
    class_paths = _remove_containers(directories - unlabelled)
    keys = {directory: tuple(map(fold_name, path)) for directory, path in class_paths.items()}
    depth = max(map(len, keys.values()), default=0)
    level = next((i for i in range(depth) if len({key[i] for key in keys.values() if i < len(key)}) > 1), 0)

    has_directory_per_mesh = _has_directory_per_mesh(locations, keys, level)
    if has_directory_per_mesh and level == 0:
        return Classes([None] * len(locations), has_directory_per_mesh=True)
    level = 0 if has_directory_per_mesh else level

    # `Chair` beside `chair` is one class, with the spelling that most meshes have.
    spellings: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for directory, mesh_count in collections.Counter(location.components for location in locations).items():
        if level < len(keys.get(directory, ())):
            spellings[keys[directory][level]][class_paths[directory][level]] += mesh_count
    class_names = {
        key: escape_filename(unicodedata.normalize("NFC", max(sorted(counts, reverse=True), key=counts.__getitem__)))
        for key, counts in spellings.items()
    }
    directory_classes = {directory: class_names.get(key[level]) for directory, key in keys.items() if level < len(key)}
    for directory in unlabelled:  # `unlabelled/chair` lacks face labels, but has a class if `labelled/chair` has
        directory_classes[directory] = next(filter(None, map(class_names.get, map(fold_name, directory))), None)
    return Classes([directory_classes.get(location.components) for location in locations], has_directory_per_mesh)


def _remove_containers(directories: set[Directory]) -> dict[Directory, Directory]:
    """Removes `labelled`, and the leading levels that have only names such as `meshes`, `obj` and `ply`."""
    paths = {
        directory: tuple(name for name in directory if get_keyword(name) not in LABELLED_WORDS)
        for directory in directories
    }
    while (first_names := {path[0] for path in paths.values() if path}) and not any(map(get_keyword, first_names)):
        paths = {directory: path[1:] for directory, path in paths.items()}
    return paths


def _has_directory_per_mesh(locations: Sequence[MeshLocation], keys: dict[Directory, Directory], level: int) -> bool:
    """Returns whether the directories at `level` identify meshes or specimens, as in ShapeNet and Teeth3DS."""
    specimens: dict[str, set[Directory]] = collections.defaultdict(set)
    for location in locations:
        key = keys.get(location.components, ())
        if level < len(key):
            # The jaws of one patient, and the formats of one model, count as one specimen.
            specimens[key[level]].add((*key[level + 1 :], _SIDE_WORD.sub("", fold_name(location.stem))))
    single_paths = {name: next(iter(paths)) for name, paths in specimens.items() if len(paths) == 1}
    if len(specimens) < 2 or len(single_paths) < MIN_SINGLE_MESH_FRACTION * len(specimens):
        return False
    if len(specimens) >= MIN_DIRECTORIES_WITHOUT_EVIDENCE:
        return True
    are_identifiers = all(name == path[-1] or re.search(r"\d", name) for name, path in single_paths.items())
    [first_path, *other_paths] = single_paths.values()
    has_generic_file_name = len(first_path[-1]) > 2 and all(path == first_path for path in other_paths)
    return are_identifiers or has_generic_file_name
