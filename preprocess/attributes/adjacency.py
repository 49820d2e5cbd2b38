"""The edges between a file's polygons, with the geometry that tells where a label boundary is likely."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.geometry.kernels import (
    compute_area_normal,
    cross,
    dot,
    get_row,
    get_triangle,
    kernel,
    norm,
    normalize,
    sub,
)
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mesh, Vertices
from meshmae_preprocess.geometry.topology import (
    compute_face_areas,
    find_coincident_vertices,
    find_twins,
    orient_outwards,
)


class PolygonEdges(NamedTuple):
    """The edges that exactly two polygons share."""

    polygons: Int[np.ndarray, "edges 2"]
    # The length, for a mesh with an area of 1, and the dihedral angle in radians, which is negative if concave.
    geometry: Float[np.ndarray, "edges 2"]


def find_polygon_edges(unit_mesh: Mesh, polygon_of_face: Indices) -> PolygonEdges:
    """The result depends on neither the winding of the faces nor whether their vertices are shared."""
    welded_faces = find_coincident_vertices(unit_mesh.vertices)[unit_mesh.faces]
    vertices, faces = orient_outwards(Mesh(unit_mesh.vertices, welded_faces))
    twins = find_twins(faces)
    halfedges = np.flatnonzero(twins > np.arange(len(twins), dtype=np.int32)).astype(np.int32)
    polygons = np.stack([polygon_of_face[halfedges // 3], polygon_of_face[twins[halfedges] // 3]], axis=1)
    is_between_polygons = polygons[:, 0] != polygons[:, 1]
    geometry = _measure_edges(vertices, faces, twins, halfedges[is_between_polygons])
    geometry[:, 0] /= math.sqrt(compute_face_areas(vertices, faces).sum())
    return PolygonEdges(polygons[is_between_polygons].astype(np.int32, copy=False), geometry)


@kernel
def _measure_edges(
    vertices: Vertices, faces: Faces, twins: Indices, halfedges: Indices
) -> Float[np.ndarray, "edges 2"]:
    geometry = np.empty((len(halfedges), 2), np.float32)
    for index in range(len(halfedges)):
        face, corner = divmod(halfedges[index], 3)
        edge = sub(get_row(vertices, faces[face, corner - 2]), get_row(vertices, faces[face, corner]))
        a, b, c = get_triangle(vertices, faces, face)
        normal = compute_area_normal(a, b, c)
        a, b, c = get_triangle(vertices, faces, twins[halfedges[index]] // 3)
        twin_normal = compute_area_normal(a, b, c)
        geometry[index, 0] = norm(edge)
        geometry[index, 1] = math.atan2(dot(cross(normal, twin_normal), normalize(edge)), dot(normal, twin_normal))
    return geometry
