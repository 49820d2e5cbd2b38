"""Spiral sequences (Lim et al. 2018): a vertex, then each ring of vertices around it, in winding order."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from meshmae_preprocess.geometry.kernels import compute_squared_distance, get_row, inline_kernel, kernel
from meshmae_preprocess.geometry.mesh import Indices, Mesh, Values, Vertices
from meshmae_preprocess.geometry.topology import find_twins, get_next_halfedge, get_previous_halfedge
from meshmae_preprocess.repair.manifold import cut_and_cap

type Spirals = Int[np.ndarray, "_vertices _length"]
MAX_WHOLE_MESH_VERTICES = 512  # on a mesh of up to this size, a spiral continues into other components
NO_VERTEX = -1


class CsrAdjacency(NamedTuple):
    """The neighbours of the vertex v, anticlockwise, are `neighbours[offsets[v] : offsets[v + 1]]`."""

    offsets: Indices
    neighbours: Indices


def make_spirals(mesh: Mesh, length: int) -> Spirals:
    """Computes the spiral of every vertex of a mesh.

    A spiral skips the gap at a boundary. When it has visited its whole connected component, it continues at the
    nearest unvisited vertex. If there is none, or the mesh has over 512 vertices, it is padded with its centre.

    Args:
        mesh: Vertices (vertices, 3) and triangles (faces, 3). It may have holes and several components, each of
            which is oriented like its first face.
        length: The number of vertices in each spiral.

    Returns:
        Vertex indices, as int32 (vertices, length). Row v starts with v, then lists its rings anticlockwise.

    Raises:
        InputError: If cutting the mesh along its non-manifold edges does not make it a manifold.
    """
    vertices = np.ascontiguousarray(mesh.vertices, np.float64)
    closed, original_indices, _ = cut_and_cap(Mesh(vertices, np.ascontiguousarray(mesh.faces, np.int32)))
    sources, targets = _list_directed_edges(closed.faces.ravel(), find_twins(closed.faces), original_indices)
    adjacency = CsrAdjacency(np.searchsorted(sources, np.arange(len(vertices) + 1)), targets)
    # Every spiral starts along the principal axis, so that a shared weight has a similar meaning at every vertex.
    centred = vertices[original_indices] - vertices[original_indices].mean(axis=0)
    principal_axis = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    spirals = np.arange(len(vertices), dtype=np.int32)[:, None].repeat(length, axis=1)
    _build_spirals(adjacency, vertices, vertices @ principal_axis, spirals)
    return spirals


@kernel
def _list_directed_edges(
    source_vertices: Indices, twins: Indices, original_indices: Indices
) -> tuple[Indices, Indices]:
    """Returns the sources and targets of a capped mesh's half-edges, as original indices, without the caps' centres.

    They are sorted by source, and anticlockwise around each.
    """
    first_cap_vertex = len(original_indices)
    outgoing_halfedges = np.empty(first_cap_vertex, np.int32)
    for halfedge in range(len(twins)):
        if source_vertices[halfedge] < first_cap_vertex:
            outgoing_halfedges[source_vertices[halfedge]] = halfedge
    sources, targets, count = np.empty(len(twins), np.int32), np.empty(len(twins), np.int32), 0
    for source in range(first_cap_vertex):
        halfedge = outgoing_halfedges[source]
        while True:
            target = source_vertices[get_next_halfedge(halfedge)]
            if target < first_cap_vertex:
                sources[count], targets[count] = original_indices[source], original_indices[target]
                count += 1
            halfedge = twins[get_previous_halfedge(halfedge)]
            if halfedge == outgoing_halfedges[source]:
                break
    return sources[:count], targets[:count]


@inline_kernel
def _find_ring_start(ring: Indices, parent: int, heights: Values) -> int:
    """Returns the index in `ring` of `parent` or, if it is not there, of the vertex with the greatest height."""
    highest = 0
    for index in range(len(ring)):
        if ring[index] == parent:
            return index
        if heights[ring[index]] > heights[ring[highest]]:
            highest = index
    return highest


@inline_kernel
def _find_nearest_unvisited(vertices: Vertices, last_visitor: Indices, centre: int) -> int:
    nearest, min_squared_distance = NO_VERTEX, math.inf
    for vertex in range(len(vertices)):
        squared_distance = compute_squared_distance(get_row(vertices, vertex), get_row(vertices, centre))
        if last_visitor[vertex] != centre and squared_distance < min_squared_distance:
            nearest, min_squared_distance = vertex, squared_distance
    return nearest


@kernel
def _build_spirals(adjacency: CsrAdjacency, vertices: Vertices, heights: Values, spirals: Spirals) -> None:
    """Fills `spirals`, whose rows start out as their centres, by a breadth-first search with the row as its queue.

    Visiting each vertex's neighbours anticlockwise from its parent lists every ring in winding order.
    """
    length = spirals.shape[1]
    last_visitor = np.full(len(vertices), NO_VERTEX, np.int32)  # the centre of the last spiral through each vertex
    parents = np.empty(length, np.int32)
    for centre in range(len(vertices)):
        last_visitor[centre], parents[0], size = centre, NO_VERTEX, 1
        for queue_index in range(length):
            is_component_exhausted = queue_index == size
            if is_component_exhausted:
                if len(vertices) > MAX_WHOLE_MESH_VERTICES:
                    break
                nearest = _find_nearest_unvisited(vertices, last_visitor, centre)
                if nearest == NO_VERTEX:
                    break
                spirals[centre, size], last_visitor[nearest], parents[size] = nearest, centre, NO_VERTEX
                size += 1
            if size == length:
                break
            vertex = spirals[centre, queue_index]
            ring = adjacency.neighbours[adjacency.offsets[vertex] : adjacency.offsets[vertex + 1]]
            start = _find_ring_start(ring, parents[queue_index], heights)
            for step in range(len(ring)):
                neighbour = ring[start + step - len(ring)]  # a negative index wraps around
                if last_visitor[neighbour] != centre and size < length:
                    spirals[centre, size], last_visitor[neighbour], parents[size] = neighbour, centre, vertex
                    size += 1
