"""Splits the long edges of a manifold, without moving its surface."""

import numpy as np

from meshmae_preprocess.geometry.kernels import (
    add,
    compute_squared_distance,
    get_row,
    inline_kernel,
    kernel,
    scale,
    set_row,
)
from meshmae_preprocess.geometry.mesh import Indices, Mesh, Vertices
from meshmae_preprocess.geometry.topology import BOUNDARY, find_twins, get_next_halfedge, get_previous_halfedge

HALFEDGES_PER_SPLIT = 6  # at most two new faces
SWEEP_FRACTION = 0.8  # a sweep splits the edges whose squared length exceeds this fraction of the largest


def split_long_edges(manifold: Mesh, max_length: float, max_splits: int) -> Mesh:
    """Bisects edges, longest first, until none exceeds `max_length` or `max_splits` have been split."""
    spare_halfedges = np.empty(HALFEDGES_PER_SPLIT * max_splits, np.int32)
    vertices = np.concatenate([manifold.vertices, np.empty((max_splits, 3))])
    source_vertices = np.concatenate([manifold.faces.ravel(), spare_halfedges])
    twins = np.concatenate([find_twins(manifold.faces), spare_halfedges])
    vertex_count, halfedge_count = _split_edges(
        vertices, source_vertices, twins, len(manifold.vertices), manifold.faces.size, max_length
    )
    return Mesh(vertices[:vertex_count], source_vertices[:halfedge_count].reshape(-1, 3))


@inline_kernel
def _compute_squared_length(vertices: Vertices, source_vertices: Indices, halfedge: int) -> float:
    source, target = source_vertices[halfedge], source_vertices[get_next_halfedge(halfedge)]
    return compute_squared_distance(get_row(vertices, source), get_row(vertices, target))


@inline_kernel
def _split_face(source_vertices: Indices, twins: Indices, halfedge: int, twin: int, midpoint: int, new: int) -> None:
    """Splits the face of `halfedge` at the vertex `midpoint`.

    The face keeps the half at the half-edge's source. The other half gets the half-edges from `new` to `new + 2`.
    """
    next_halfedge = get_next_halfedge(halfedge)
    target, opposite = source_vertices[next_halfedge], source_vertices[get_previous_halfedge(halfedge)]
    source_vertices[new], source_vertices[new + 1], source_vertices[new + 2] = midpoint, target, opposite
    source_vertices[next_halfedge] = midpoint
    outer_twin = twins[next_halfedge]
    twins[new + 1], twins[new] = outer_twin, twin
    twins[new + 2], twins[next_halfedge] = next_halfedge, new + 2
    if outer_twin != BOUNDARY:
        twins[outer_twin] = new + 1
    if twin != BOUNDARY:
        twins[twin] = new


@kernel
def _split_edges(
    vertices: Vertices,
    source_vertices: Indices,
    twins: Indices,
    vertex_count: int,
    halfedge_count: int,
    max_length: float,
) -> tuple[int, int]:
    """Appends to the arrays until `vertices` is full or no edge is too long, and returns the new counts."""
    while vertex_count < len(vertices):
        max_squared_length = 0.0
        for halfedge in range(halfedge_count):
            max_squared_length = max(max_squared_length, _compute_squared_length(vertices, source_vertices, halfedge))
        if max_squared_length <= max_length**2:
            break
        threshold = max(SWEEP_FRACTION * max_squared_length, max_length**2)
        for halfedge in range(halfedge_count):
            if vertex_count == len(vertices):
                break
            if _compute_squared_length(vertices, source_vertices, halfedge) <= threshold:
                continue
            twin = twins[halfedge]
            source = get_row(vertices, source_vertices[halfedge])
            target = get_row(vertices, source_vertices[get_next_halfedge(halfedge)])
            set_row(vertices, vertex_count, scale(add(source, target), 0.5))
            _split_face(source_vertices, twins, halfedge, twin, vertex_count, halfedge_count)
            halfedge_count += 3
            if twin != BOUNDARY:
                _split_face(source_vertices, twins, twin, halfedge, vertex_count, halfedge_count)
                halfedge_count += 3
            vertex_count += 1
    return vertex_count, halfedge_count
