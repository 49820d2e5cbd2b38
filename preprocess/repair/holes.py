"""Caps the small holes of a scan, so that its inner side does not count as surface."""

import numpy as np

from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.geometry.topology import (
    BOUNDARY,
    cap_boundary_loops,
    compute_face_areas,
    find_connected_components,
    find_twins,
    get_halfedge_vertices,
)

MAX_HOLE_FRACTION = 0.04  # of the area of the hole's component; a larger opening is part of the shape


def cap_small_holes(mesh: Mesh) -> tuple[Mesh, int]:
    """Returns the mesh with a triangle fan appended over each small hole, and the number of those holes."""
    halfedges = np.flatnonzero(find_twins(mesh.faces) == BOUNDARY)
    if not len(halfedges):
        return mesh, 0
    boundary_edges = get_halfedge_vertices(mesh.faces, halfedges)
    (vertices, faces), loop_of_edge = cap_boundary_loops(mesh, halfedges)
    cap_faces = faces[len(mesh.faces) :]

    components = find_connected_components(len(mesh.vertices), mesh.faces)
    component_areas = np.bincount(components, compute_face_areas(*mesh))
    cap_areas = np.bincount(loop_of_edge, compute_face_areas(vertices, cap_faces))
    is_small = cap_areas[loop_of_edge] <= MAX_HOLE_FRACTION * component_areas[components[halfedges // 3]]
    # A boundary with a vertex of odd degree is not a closed loop, but a crack between CAD faces.
    has_odd_vertex = (np.bincount(boundary_edges.ravel())[boundary_edges] % 2).any(axis=1)
    is_closed_loop = np.bincount(loop_of_edge, has_odd_vertex) == 0
    is_capped = is_small & is_closed_loop[loop_of_edge]
    return Mesh(vertices, np.concatenate([mesh.faces, cap_faces[is_capped]])), len(np.unique(loop_of_edge[is_capped]))
