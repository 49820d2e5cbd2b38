"""Makes a set of triangles a manifold by cutting and capping alone, so that no vertex moves."""

from typing import NamedTuple

import numpy as np

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mesh
from meshmae_preprocess.geometry.topology import (
    BOUNDARY,
    NON_MANIFOLD,
    cap_boundary_loops,
    find_connected_components,
    find_twins,
    get_halfedge_vertices,
    orient_faces,
    orient_outwards,
    remove_duplicate_faces,
)


class CappedMesh(NamedTuple):
    """The input's vertices and faces, followed by a centre vertex and a triangle fan for each boundary loop."""

    closed: Mesh
    original_indices: Indices  # in the input, of each vertex but the centres; a cut vertex has several copies
    original_face_count: int


def cut_and_cap(mesh: Mesh) -> CappedMesh:
    """Cuts along every edge that is non-manifold or cannot be oriented, and caps every boundary loop."""
    original_indices, faces = _split_vertices_by_fan(orient_faces(remove_duplicate_faces(mesh.faces)))
    if len(invalid_halfedges := _find_invalid_halfedges(faces)):
        source, target = original_indices[get_halfedge_vertices(faces, invalid_halfedges)[0]]
        raise InputError(f"the template is not a manifold at the edge from vertex {source} to {target}, counted from 0")
    cut_mesh = Mesh(mesh.vertices[original_indices], faces)
    closed, _ = cap_boundary_loops(cut_mesh, np.flatnonzero(find_twins(faces) == BOUNDARY))
    return CappedMesh(closed, original_indices, len(faces))


def cut_to_manifold(welded: Mesh) -> Mesh:
    """Returns an outward-oriented manifold with boundaries. It omits the few faces that no cut can separate."""
    vertices, faces = welded.vertices, orient_faces(welded.faces)
    while len(faces):
        original_indices, faces = _split_vertices_by_fan(faces)
        vertices, invalid_halfedges = vertices[original_indices], _find_invalid_halfedges(faces)
        if not len(invalid_halfedges):
            return orient_outwards(Mesh(vertices, faces))
        faces = np.delete(faces, invalid_halfedges // 3, axis=0)
    return Mesh(vertices, faces)


def _find_invalid_halfedges(faces: Faces) -> Indices:
    """Returns the half-edges that are non-manifold, or have the same direction as their twin."""
    twins, source_vertices = find_twins(faces), faces.ravel()
    is_inconsistent = (twins >= 0) & (source_vertices == source_vertices[twins])
    return np.flatnonzero((twins == NON_MANIFOLD) | is_inconsistent)


def _split_vertices_by_fan(faces: Faces) -> tuple[Indices, Faces]:
    """Gives each fan of faces its own vertex. Returns those vertices' original indices, ascending, and the faces."""
    source_vertices, twins = faces.ravel(), find_twins(faces)
    corner_count = len(source_vertices)
    corners = np.arange(corner_count, dtype=np.int32)
    # Across a consistently oriented edge, the half-edge after the twin starts at the same vertex.
    adjacent_corners = twins - twins % 3 + (twins + 1) % 3
    is_in_same_fan = (twins >= 0) & (source_vertices[adjacent_corners] == source_vertices)
    links = np.column_stack([corners, np.where(is_in_same_fan, adjacent_corners, corners)])
    fan_of_corner = find_connected_components(corner_count, links)
    keys, new_indices = np.unique(source_vertices.astype(np.int64) * corner_count + fan_of_corner, return_inverse=True)
    return (keys // corner_count).astype(np.int32), new_indices.astype(np.int32).reshape(-1, 3)
