"""Mesh pooling as in CoMA (Ranjan et al. 2018): down by quadric simplification, up by barycentric interpolation."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.geometry.closest_point import build_aabb_tree, find_closest_points
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mesh, Points
from meshmae_preprocess.geometry.quadrics import DIAGONAL_COEFFICIENTS, compute_vertex_quadrics
from meshmae_preprocess.geometry.sampling import BarycentricWeights
from meshmae_preprocess.geometry.simplify import (
    LENIENT,
    QUADRIC_REGULARIZATION,
    TOPOLOGY_ONLY,
    collapse_edges,
    make_halfedge_mesh,
)
from meshmae_preprocess.geometry.topology import find_connected_components, remove_unreferenced_vertices
from meshmae_preprocess.repair.manifold import CappedMesh, cut_and_cap

POOLING_FACTOR = 4
COLLAPSE_FRACTION = 0.1  # lower than the remesher's, so that the order is closer to strictly cheapest first
COMPONENT_SPACING = 4  # a translation that separates two components of a mesh of unit size


class Pooling(NamedTuple):
    """The maps between two levels: `coarse = fine[kept]`, and `fine[n] = weights[n] @ coarse[corners[n]]`."""

    kept: Int[np.ndarray, " coarse"]
    corners: Int[np.ndarray, "fine 3"]
    weights: Float[np.ndarray, "fine 3"]


def coarsen_mesh(mesh: Mesh) -> tuple[Mesh, Pooling]:
    """Keeps a quarter of the vertices of a mesh of unit size, or more if its components and holes need them."""
    capped = cut_and_cap(mesh)
    remaining_faces = _simplify_to_subset(capped, math.ceil(len(mesh.vertices) / POOLING_FACTOR))
    coarse = remove_unreferenced_vertices(Mesh(capped.closed.vertices, remaining_faces))
    return coarse, _make_pooling(mesh, capped, coarse, np.unique(remaining_faces))


def _simplify_to_subset(capped: CappedMesh, target_vertex_count: int) -> Faces:
    """Collapses edges without moving any vertex, and returns the remaining faces other than the caps."""
    closed, original_indices, original_face_count = capped
    first_cap_vertex = len(original_indices)
    quadrics = compute_vertex_quadrics(closed.vertices, closed.faces[:original_face_count], QUADRIC_REGULARIZATION)
    # Dividing by the trace weights the error by vertex instead of by area, so a densely meshed part stays dense.
    quadrics[:first_cap_vertex] /= quadrics[:first_cap_vertex, DIAGONAL_COEFFICIENTS].sum(axis=1, keepdims=True)
    surface = make_halfedge_mesh(closed)._replace(quadrics=quadrics, first_cap_vertex=first_cap_vertex)
    target_face_count = len(closed.faces) - 2 * (first_cap_vertex - target_vertex_count)
    for constraints in (LENIENT, TOPOLOGY_ONLY):
        collapse_edges(surface, target_face_count, constraints._replace(keeps_endpoint=True), COLLAPSE_FRACTION)
    remaining = surface.find_remaining_faces()
    return surface.mesh.faces[remaining[remaining < original_face_count]]


def _make_pooling(fine: Mesh, capped: CappedMesh, coarse: Mesh, remaining_vertices: Indices) -> Pooling:
    """Projects each fine vertex onto its own component of `coarse`, so that an eyelid does not follow the eyeball.

    `remaining_vertices` are the indices in `capped` of the coarse vertices.
    """
    closed, original_indices, original_face_count = capped
    faces = closed.faces[:original_face_count]
    x_offsets = np.zeros(len(closed.vertices))
    x_offsets[faces] = COMPONENT_SPACING * find_connected_components(len(closed.vertices), faces)[:, None]
    separated_fine, separated_coarse = fine.vertices.copy(), coarse.vertices.copy()
    separated_fine[original_indices, 0] += x_offsets[: len(original_indices)]
    separated_coarse[:, 0] += x_offsets[remaining_vertices]

    a, b, c = closed.vertices[faces].transpose(1, 0, 2)
    normals = np.zeros_like(fine.vertices)
    np.add.at(normals, original_indices[faces], np.cross(b - a, c - a)[:, None])
    tree = build_aabb_tree(separated_coarse, coarse.faces)
    closest_points, closest_faces = find_closest_points(tree, separated_fine, normals)
    corners = coarse.faces[closest_faces]
    weights = _compute_barycentric_weights(closest_points, separated_coarse[corners])

    kept = original_indices[remaining_vertices]
    corners[kept], weights[kept] = np.arange(len(kept))[:, None], [1, 0, 0]
    return Pooling(kept, corners, weights.astype(np.float32))


def _compute_barycentric_weights(points: Points, triangles: Float[np.ndarray, "points 3 3"]) -> BarycentricWeights:
    """Returns the weights of points within their triangles. They are all 1/3 in a degenerate triangle."""
    offsets = triangles - points[:, None]
    opposite_normals = np.cross(np.roll(offsets, -1, axis=1), np.roll(offsets, -2, axis=1))
    opposite_areas = np.linalg.norm(opposite_normals, axis=2) + 1e-30
    return opposite_areas / opposite_areas.sum(axis=1, keepdims=True)
