"""Reads the per-face labels of a mesh from the source that discovery selected."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from meshmae_preprocess.attributes.label_columns import (
    LabelColumn,
    NotLabelsError,
    convert_numbers,
    convert_tokens,
    infer_level,
)
from meshmae_preprocess.attributes.label_files import EDGE_SUFFIX, SUBDIVNET_KEY, read_label_file
from meshmae_preprocess.attributes.transfer import PatchLabels
from meshmae_preprocess.attributes.voting import (
    Labels,
    compute_boundary_ratio,
    encode_edges,
    find_adjacent_pairs,
    index_edges,
    vote_edge_labels,
    vote_vertex_labels,
)
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level, MeshFile
from meshmae_preprocess.patches import FACES_PER_PATCH, get_patch_face_indices
from meshmae_preprocess.settings import DEFAULT_IGNORE_LABEL

FALLBACK_UNLABELLED_VALUE = -(2**31)  # for faces without a value under `--ignore-label none`
EDGE_LINES = "edges"  # the name of an OBJ file's `e a b label` lines as a label source

# Labels fit a level if their boundary ratio at the other level is near chance, and several times as large.
MIN_CHANCE_BOUNDARY_RATIO = 0.7
MAX_RELATIVE_BOUNDARY_RATIO = 0.5


class LabelSpec(NamedTuple):
    """How to read a mesh's labels. With the bytes of its files, this determines them, so it is part of a cache key."""

    name: str = ""  # a column of the label files, or without label files an attribute of the mesh file
    level: str = ""  # the level that the user stated
    fallback_level: str = ""  # the level of the other files, for a mesh with as many vertices as faces
    ignore_label: int | None = DEFAULT_IGNORE_LABEL
    part_names: tuple[tuple[str, int], ...] = ()  # the value of each part name that this mesh uses

    @property
    def unlabelled_value(self) -> int:
        return FALLBACK_UNLABELLED_VALUE if self.ignore_label is None else self.ignore_label


class PolygonLabels(NamedTuple):
    values: Labels
    is_from_vertices: bool = False


def read_labels(mesh_file: MeshFile, label_paths: Sequence[str], spec: LabelSpec) -> PolygonLabels | None:
    """Reads one label for each polygon of a mesh.

    Args:
        mesh_file: The mesh, with the attributes that its file contains.
        label_paths: The mesh's label files, which must agree. Without any, `spec.name` is read from `mesh_file`.
        spec: The column or attribute to read, and how to interpret its values.

    Returns:
        The labels, with `spec.unlabelled_value` for a polygon that has none; or None if no polygon has a label.
    """
    if label_paths:
        labels = _read_file_labels([epath.Path(path) for path in label_paths], mesh_file, spec)
    else:
        labels = _read_embedded_labels(mesh_file, spec) if spec.name else None
    return None if labels is None or (labels.values == spec.unlabelled_value).all() else labels


def convert_attribute(attribute: Attribute) -> LabelColumn:
    """Converts a face or vertex attribute of a mesh file to labels. A color becomes the integer 0xRRGGBB."""
    values = attribute.values
    if attribute.kind == Kind.COLOR:
        values = values[:, :3].astype(np.int64) @ [0x10000, 0x100, 1]
    if values.ndim != 1:
        raise InputError(f"expected one value for each {attribute.level}, but the shape is {values.shape}")
    valid = np.ones(len(values), bool) if attribute.valid is None else attribute.valid
    values = np.where(valid, values, 0)
    if attribute.names:
        column = convert_tokens(attribute.names)  # materials that are named 11 and 21 keep those numbers
        column = column._replace(values=column.values[values], valid=column.valid[values])
    else:
        column = convert_numbers(values)
    return column._replace(valid=column.valid & valid, level=attribute.level)


def list_part_names(column: LabelColumn) -> tuple[str, ...]:
    """Returns the names that at least one element of `column` has."""
    if not column.names:
        return ()
    return tuple(column.names[index] for index in np.unique(column.values[column.valid]))


def read_subdivnet_labels(label_paths: Sequence[str], patch_count: int, spec: LabelSpec) -> PatchLabels | None:
    """Reads the JSON file of a mesh that SubdivNet remeshed, which also has the labels of the original faces.

    The file has no areas, so the original faces get equal weights. Returns None if no file has `raw_to_sub`.
    """
    path = next((epath.Path(path) for path in label_paths if path.lower().endswith(".json")), None)
    columns = read_label_file(path).columns if path and spec.name in ("", SUBDIVNET_KEY) else {}
    if path is None or not {SUBDIVNET_KEY, "raw_labels", "raw_to_sub"} <= columns.keys():
        return None
    labels, original_labels = (_resolve_values(columns[key], spec) for key in (SUBDIVNET_KEY, "raw_labels"))
    stored_faces = columns["raw_to_sub"].values
    if len(stored_faces) != len(original_labels) or stored_faces.min() < 0 or stored_faces.max() >= len(labels):
        raise InputError(f"{path.name}: raw_to_sub must have a face index below {len(labels):,} for each raw label")
    areas = np.full(len(original_labels), 1 / len(original_labels))
    patch_faces = get_patch_face_indices(patch_count)[stored_faces]
    return PatchLabels(labels.reshape(FACES_PER_PATCH, -1).T, original_labels, areas, patch_faces)


def _read_file_labels(paths: list[epath.Path], mesh_file: MeshFile, spec: LabelSpec) -> PolygonLabels | None:
    labels_by_path = {}
    for path in paths:
        try:
            label_file = read_label_file(path)
        except NotLabelsError:
            continue
        name = spec.name or label_file.default
        if name is None or name not in label_file.columns:
            continue
        try:
            labels_by_path[path] = _assign_file_labels(label_file.columns[name], path, mesh_file, spec)
        except InputError as error:
            raise InputError(f"{path.name}: {error}") from error
    first_path = next(iter(labels_by_path), None)
    for path, labels in labels_by_path.items():
        if first_path is not None and not np.array_equal(labels.values, labels_by_path[first_path].values):
            raise InputError(
                f"the label files {first_path} and {path} differ; remove one, or pass its directory or suffix "
                "as --label-source"
            )
    return None if first_path is None else labels_by_path[first_path]


def _read_embedded_labels(mesh_file: MeshFile, spec: LabelSpec) -> PolygonLabels | None:
    try:
        if spec.name in mesh_file.attributes:
            column = convert_attribute(mesh_file.attributes[spec.name])
            labels = _resolve_values(column, spec)
            return PolygonLabels(labels) if column.level == Level.FACE else _convert_vertex_labels(labels, mesh_file)
        if spec.name == EDGE_LINES and mesh_file.edge_labels is not None:
            return PolygonLabels(_assign_edge_lines(mesh_file.edge_labels, mesh_file, spec))
    except InputError as error:
        raise InputError(f"{spec.name}: {error}") from error
    return None


def _assign_edge_lines(lines: Float[np.ndarray, "edges 3"], mesh_file: MeshFile, spec: LabelSpec) -> Labels:
    """Converts the `e a b label` lines that MeshCNN appends to an OBJ file to one label for each polygon."""
    vertex_pairs = lines[:, :2].clip(-1, 2**31 - 1).astype(np.int64)
    column = convert_numbers(lines[:, 2])
    edge_codes, edge_indices = index_edges(mesh_file.mesh.faces)
    line_codes = encode_edges(*vertex_pairs.T)
    is_edge = np.isin(line_codes, edge_codes)
    if not is_edge.all():
        first, second = vertex_pairs[is_edge.argmin()] + 1
        raise InputError(f"the line `e {first} {second}` names no edge of the mesh")
    code_order = np.argsort(edge_codes)
    edge_labels = np.full(len(edge_codes), spec.unlabelled_value)
    edge_labels[code_order[np.searchsorted(edge_codes, line_codes, sorter=code_order)]] = _resolve_values(column, spec)
    return vote_edge_labels(edge_labels, edge_indices, mesh_file)


def _resolve_values(column: LabelColumn, spec: LabelSpec) -> Labels:
    """Replaces part names with their values, and invalid values with `spec.unlabelled_value`."""
    values = column.values
    if column.names:
        name_values = dict(spec.part_names)
        for name in list_part_names(column):
            if name not in name_values:
                raise InputError(f"the part name {name!r} has no value; run the command again")
        values = np.array([name_values.get(name, spec.unlabelled_value) for name in column.names])[values]
    return np.where(column.valid, values, spec.unlabelled_value)


def _assign_file_labels(column: LabelColumn, path: epath.Path, mesh_file: MeshFile, spec: LabelSpec) -> PolygonLabels:
    """Converts a column with labels of faces, vertices or edges to one label for each polygon."""
    labels = _resolve_values(column, spec)
    if path.suffix.lower() == EDGE_SUFFIX:
        return PolygonLabels(_assign_edge_labels(labels, mesh_file))

    # The faces with fewer than three corners, which the reader omits, may have labels or not.
    includes_omitted = column.indices is not None or len(labels) != mesh_file.num_polygons
    face_count = mesh_file.num_file_polygons if includes_omitted else mesh_file.num_polygons
    counts = {Level.FACE: face_count, Level.VERTEX: len(mesh_file.mesh.vertices)}
    stated_level = Level(spec.level) if spec.level else column.level
    levels = [level for level, count in counts.items() if count == len(labels)]
    is_sparse = column.indices is not None and stated_level is not None
    if stated_level and (is_sparse or spec.level or stated_level in levels):
        level = stated_level
    elif len(levels) == 1:
        [level] = levels
    elif levels:
        level = None
    elif column.indices is not None:
        raise InputError(
            f"its {len(labels):,} indices may be of faces or of vertices; pass --label-source faces or vertices"
        )
    else:
        raise InputError(
            f"{len(labels):,} labels for {counts[Level.FACE]:,} faces and {counts[Level.VERTEX]:,} vertices; "
            "correct the file, or pass --label-source none to read no labels"
        )

    count = counts[level or Level.FACE]
    if column.indices is not None:
        labels = _scatter_labels(labels, column.indices, column.first_index, count, spec)
    elif len(labels) != count:
        raise InputError(f"{len(labels):,} labels, but --label-source states one for each {level}, which is {count:,}")
    face_labels = mesh_file.remove_omitted(labels) if includes_omitted and level != Level.VERTEX else labels
    level = level or _resolve_level(face_labels, labels, path, mesh_file, spec)
    return PolygonLabels(face_labels) if level == Level.FACE else _convert_vertex_labels(labels, mesh_file)


def _convert_vertex_labels(labels: Labels, mesh_file: MeshFile) -> PolygonLabels:
    return PolygonLabels(vote_vertex_labels(labels, mesh_file), is_from_vertices=True)


def _assign_edge_labels(labels: Labels, mesh_file: MeshFile) -> Labels:
    if mesh_file.num_polygons != len(mesh_file.mesh.faces):
        raise InputError("per-edge labels require a mesh of triangles, but the mesh has larger polygons")
    edge_codes, edge_indices = index_edges(mesh_file.mesh.faces)
    if len(labels) != len(edge_codes):
        raise InputError(f"{len(labels):,} labels for {len(edge_codes):,} edges")
    return vote_edge_labels(labels, edge_indices, mesh_file)


def _scatter_labels(
    labels: Labels, indices: Int[np.ndarray, " rows"], first_index: int | None, count: int, spec: LabelSpec
) -> Labels:
    """Returns `count` labels, of which those that `indices` does not list are unlabelled."""
    if indices.min() == 0:
        first_index = 0
    elif indices.max() >= count:
        first_index = 1
    elif first_index is None:
        raise InputError("its indices may count from 0 or from 1; add a row for the first face or vertex")
    if indices.max() - first_index >= count:
        raise InputError(f"index {indices.max()} is out of range for {count:,} elements counted from {first_index}")
    scattered = np.full(count, spec.unlabelled_value)
    scattered[indices - first_index] = labels
    is_overwritten = scattered[indices - first_index] != labels
    if is_overwritten.any():
        raise InputError(f"index {indices[is_overwritten.argmax()]} is listed with two different labels")
    return scattered


def _resolve_level(
    face_labels: Labels, labels: Labels, path: epath.Path, mesh_file: MeshFile, spec: LabelSpec
) -> Level:
    """Decides between faces and vertices where their counts are equal, as on a torus of quadrilaterals."""
    if np.array_equal(face_labels, vote_vertex_labels(labels, mesh_file)):
        return Level.FACE
    polygon_pairs, vertex_pairs = find_adjacent_pairs(mesh_file)
    ratios = {
        Level.FACE: compute_boundary_ratio(face_labels, polygon_pairs),
        Level.VERTEX: compute_boundary_ratio(labels, vertex_pairs),
    }
    best_ratio, worst_ratio = sorted(ratios.values())
    if worst_ratio >= MIN_CHANCE_BOUNDARY_RATIO and best_ratio <= MAX_RELATIVE_BOUNDARY_RATIO * worst_ratio:
        return min(ratios, key=ratios.__getitem__)
    if level := infer_level(path.stem) or spec.fallback_level:
        return Level(level)
    raise InputError(
        f"the mesh has {len(labels):,} faces and {len(labels):,} vertices, so the labels may be per face or per "
        "vertex; pass --label-source faces or --label-source vertices"
    )
