"""Combines the parts of a glTF scene, a 3MF build or a VTK file into one mesh."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level
from meshmae_preprocess.io.attributes import select_elements
from meshmae_preprocess.io.limits import check_attribute_size
from meshmae_preprocess.io.parsed_mesh import ParsedMesh
from meshmae_preprocess.io.validation import check_vertex_indices


def instantiate_mesh(mesh: ParsedMesh, transforms: Float[np.ndarray, "instances 4 4"], group: str) -> ParsedMesh:
    """Copies a triangle mesh once for each transform, and assigns all faces to the group named `group`."""
    count = len(transforms)
    check_attribute_size(count * sum(len(attribute.values) for _, attribute in mesh.attributes))
    linear, translations = transforms[:, :3, :3], transforms[:, None, :3, 3]
    vertices = mesh.vertices @ linear.transpose(0, 2, 1) + translations
    faces = mesh.corners.reshape(1, -1, 3) + len(mesh.vertices) * np.arange(count)[:, None, None]
    is_mirrored = np.linalg.det(linear) < 0
    faces[is_mirrored] = faces[is_mirrored][..., [0, 2, 1]]  # This keeps the normals pointing outward.

    attributes = [
        (
            name,
            attribute if count == 1 else select_elements(attribute, np.tile(np.arange(len(attribute.values)), count)),
        )
        for name, attribute in mesh.attributes
    ]
    num_faces = count * len(mesh.sizes)
    attributes.append(("groups", Attribute(Level.FACE, Kind.CATEGORY, np.zeros(num_faces, np.int32), names=(group,))))
    return ParsedMesh(vertices.reshape(-1, 3), faces.ravel(), np.full(num_faces, 3), attributes)


def concatenate_meshes(parts: Sequence[ParsedMesh]) -> ParsedMesh:
    """Joins meshes in order. An attribute is invalid on the parts that lack it."""
    if not parts:
        return ParsedMesh(np.empty((0, 3)), np.empty(0, np.int64), np.empty(0, np.int64))
    corners, totals = [], {Level.VERTEX: 0, Level.FACE: 0}
    segments: dict[tuple[str, Level, Kind], list[tuple[int, Attribute]]] = defaultdict(list)
    for part in parts:
        corners.append(check_vertex_indices(part.corners, len(part.vertices)) + totals[Level.VERTEX])
        for name, attribute in part.attributes:
            segments[name, attribute.level, attribute.kind].append((totals[attribute.level], attribute))
        totals[Level.VERTEX] += len(part.vertices)
        totals[Level.FACE] += len(part.sizes)
    if len(parts) == 1:
        return parts[0]._replace(corners=corners[0])

    check_attribute_size(sum(totals[level] for _, level, _ in segments))
    attributes = [(name, _merge_segments(group, totals[level])) for (name, level, _), group in segments.items()]
    vertices = np.concatenate([part.vertices for part in parts])
    return ParsedMesh(vertices, np.concatenate(corners), np.concatenate([part.sizes for part in parts]), attributes)


def _merge_segments(segments: Sequence[tuple[int, Attribute]], element_count: int) -> Attribute:
    """Writes each attribute at its start index into one attribute of `element_count` elements."""
    first = segments[0][1]
    dtype = np.result_type(*{attribute.values.dtype for _, attribute in segments})
    values, valid = np.zeros((element_count, *first.values.shape[1:]), dtype), np.zeros(element_count, bool)
    category_of_name: dict[str, int] = {}
    for start, attribute in segments:
        span = slice(start, start + len(attribute.values))
        categories = [category_of_name.setdefault(name, len(category_of_name)) for name in attribute.names]
        values[span] = np.array(categories)[attribute.values] if categories else attribute.values
        valid[span] = True if attribute.valid is None else attribute.valid
    return first._replace(values=values, valid=None if valid.all() else valid, names=tuple(category_of_name))
