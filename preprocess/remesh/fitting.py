"""Moves the vertices of a subdivided mesh so that it covers the input surface and its sharp edges.

Lengths are fractions of the bounding box's diagonal.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from meshmae_preprocess.geometry.closest_point import build_aabb_tree, compute_surface_distances, project_points
from meshmae_preprocess.geometry.kernels import (
    TINY,
    Vec,
    add,
    as_unsigned,
    compute_area_normal,
    compute_squared_distance,
    dot,
    get_row,
    in_place_kernel,
    inline_kernel,
    kernel,
    norm,
    normalize,
    scale,
    set_row,
    sub,
)
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mask, Mesh, Points, Vertices
from meshmae_preprocess.geometry.quadrics import COEFFICIENT_COUNT, add_plane, minimize_merged_quadric
from meshmae_preprocess.geometry.topology import UNASSIGNED

FIT_ITERATIONS = 3
SAMPLE_REGULARIZATION = 0.03  # the weight of the distance to a sample, where that to its plane has weight 1
SMOOTHING_WEIGHT = 0.2  # of tangential Laplacian smoothing, relative to the samples of an average vertex
DOUBLE_WEIGHT_DISTANCE = 0.014  # a sample at this distance from its vertex has twice the weight
FOLDOVER_COSINE = -0.8  # between the normals of two adjacent faces
FOLDOVER_ITERATIONS = 2
MAX_FOLDOVER_STEP = 0.002
MIN_RIM_DISTANCE = 1e-4


class PaddedAdjacency(NamedTuple):
    """The neighbours of the vertex v, anticlockwise, are `neighbours[v, : valences[v]]`.

    A boundary vertex lists them in no order, and lacks one. No kernel moves it.
    """

    neighbours: Int[np.ndarray, "vertices max_valence"]
    valences: Indices
    is_boundary: Mask


def build_adjacency(manifold: Mesh) -> PaddedAdjacency:
    max_valence = np.bincount(manifold.faces.ravel()).max()
    neighbours = np.empty((len(manifold.vertices), max_valence), np.int32)
    adjacency = PaddedAdjacency(neighbours, np.zeros(len(neighbours), np.int32), np.zeros(len(neighbours), bool))
    _fill_adjacency(manifold.faces, adjacency, np.empty_like(neighbours))
    return adjacency


@in_place_kernel
def _fill_adjacency(faces: Faces, adjacency: PaddedAdjacency, targets: Int[np.ndarray, "vertices max_valence"]) -> None:
    """Lists the edges opposite each vertex as (sources, targets), and sorts them into a cycle."""
    sources, valences, is_boundary = adjacency
    for face in range(len(faces)):
        for corner in range(3):
            vertex = faces[face, corner]
            sources[vertex, valences[vertex]] = faces[face, corner - 2]
            targets[vertex, valences[vertex]] = faces[face, corner - 1]
            valences[vertex] += 1
    for vertex in range(len(valences)):
        difference = 0  # the sources and the targets of a cycle are the same vertices
        for index in range(valences[vertex]):
            difference += sources[vertex, index] - targets[vertex, index]
        is_boundary[vertex] = difference != 0
        for index in range(1, valences[vertex]):
            for other in range(index, valences[vertex]):
                if sources[vertex, other] == targets[vertex, index - 1]:
                    sources[vertex, index], sources[vertex, other] = sources[vertex, other], sources[vertex, index]
                    targets[vertex, index], targets[vertex, other] = targets[vertex, other], targets[vertex, index]
                    break


@kernel
def find_nearby_vertices(twins: Indices, face_of_vertex: Indices) -> Indices:
    """Returns, for each face of a closed surface, a vertex that lies in it or in the nearest face that has one.

    The search is breadth-first, so every component must contain one of the vertices.
    """
    face_count = len(twins) // 3
    vertex_of_face = np.full(face_count, UNASSIGNED, np.int32)
    queue, queue_size = np.empty(face_count, np.int32), 0
    for vertex in range(len(face_of_vertex)):
        face = face_of_vertex[vertex]
        if vertex_of_face[face] == UNASSIGNED:
            vertex_of_face[face], queue[queue_size] = vertex, face
            queue_size += 1
    for index in range(face_count):
        face = queue[index]
        for halfedge in range(3 * face, 3 * face + 3):
            neighbour = twins[halfedge] // 3
            if vertex_of_face[neighbour] == UNASSIGNED:
                vertex_of_face[neighbour], queue[queue_size] = vertex_of_face[face], neighbour
                queue_size += 1
    return vertex_of_face


@inline_kernel
def _compute_laplacian_and_normal(vertices: Vertices, adjacency: PaddedAdjacency, vertex: int) -> tuple[Vec, Vec]:
    """Returns the vector from a vertex to the mean of its neighbours, and its area-weighted unit normal."""
    valence, centre = adjacency.valences[vertex], get_row(vertices, vertex)
    position_sum = normal_sum = (0.0, 0.0, 0.0)
    previous = get_row(vertices, adjacency.neighbours[vertex, valence - 1])
    for index in range(valence):
        current = get_row(vertices, adjacency.neighbours[vertex, index])
        position_sum = add(position_sum, current)
        normal_sum = add(normal_sum, compute_area_normal(centre, previous, current))
        previous = current
    return sub(scale(position_sum, 1.0 / valence), centre), normalize(normal_sum)


@inline_kernel
def _walk_to_closest_vertex(
    vertices: Vertices, adjacency: PaddedAdjacency, point: Vec, start: int
) -> tuple[int, float]:
    """Follows edges from `start` towards `point`, and returns the final vertex and its squared distance."""
    closest, current = start, UNASSIGNED
    min_squared_distance = compute_squared_distance(point, get_row(vertices, start))
    while closest != current:
        current = as_unsigned(closest)
        for index in range(adjacency.valences[current]):
            neighbour = adjacency.neighbours[current, index]
            squared_distance = compute_squared_distance(point, get_row(vertices, neighbour))
            closest = neighbour if squared_distance < min_squared_distance else closest
            min_squared_distance = min(min_squared_distance, squared_distance)
    return closest, min_squared_distance


@kernel
def fit_to_samples(
    vertices: Vertices, adjacency: PaddedAdjacency, points: Points, normals: Points, assigned_vertices: Indices
) -> Points:
    """Moves `vertices` in place by Lloyd's relaxation with quadrics, and returns the vertex normals.

    The samples are `points` with `normals`. Each finds its closest vertex by walking along edges from its entry in
    `assigned_vertices`, so that it never crosses to the other side of a thin part.
    """
    vertex_normals = np.zeros((len(vertices), 3))
    smoothing_weight = SMOOTHING_WEIGHT * len(points) / len(vertices)
    for _ in range(FIT_ITERATIONS):
        quadrics = np.zeros((len(vertices), COEFFICIENT_COUNT))
        for sample in range(len(points)):
            point = get_row(points, sample)
            vertex, squared_distance = _walk_to_closest_vertex(vertices, adjacency, point, assigned_vertices[sample])
            assigned_vertices[sample] = vertex
            weight = 1.0 + squared_distance / DOUBLE_WEIGHT_DISTANCE**2
            add_plane(quadrics, vertex, point, get_row(normals, sample), SAMPLE_REGULARIZATION, weight)
        for vertex in range(len(vertices)):
            if adjacency.is_boundary[vertex]:
                continue
            laplacian, normal = _compute_laplacian_and_normal(vertices, adjacency, vertex)
            tangential_step = sub(laplacian, scale(normal, dot(laplacian, normal)))
            smoothed = add(get_row(vertices, vertex), tangential_step)
            # With a zero normal, this adds only the squared distance to `smoothed`.
            add_plane(quadrics, vertex, smoothed, (0.0, 0.0, 0.0), 1.0, smoothing_weight)
            set_row(vertices, vertex, minimize_merged_quadric(quadrics, vertex, vertex)[0])
            set_row(vertex_normals, vertex, normal)
    return vertex_normals


def extend_boundary(remeshed: Mesh, is_boundary: Mask, rim_points: Points) -> None:
    """Moves each boundary vertex in place to the point of the input's rim near it that `remeshed` misses by most.

    The vertices are spaced evenly along the rim, and would otherwise cut off its corners.
    """
    boundary_vertices = np.flatnonzero(is_boundary).astype(np.int32)
    vertex_tree = build_aabb_tree(remeshed.vertices, boundary_vertices[:, None].repeat(3, axis=1))
    closest_vertices = boundary_vertices[project_points(vertex_tree, rim_points)[1]]
    distances = compute_surface_distances(build_aabb_tree(*remeshed), rim_points)
    order = np.lexsort((-distances, closest_vertices))
    moved_vertices, first_indices = np.unique(closest_vertices[order], return_index=True)
    farthest_points = order[first_indices]
    is_missed = distances[farthest_points] > MIN_RIM_DISTANCE
    remeshed.vertices[moved_vertices[is_missed]] = rim_points[farthest_points[is_missed]]


@inline_kernel
def _has_foldover(vertices: Vertices, adjacency: PaddedAdjacency, vertex: int) -> bool:
    """Tests whether two consecutive faces around a vertex have nearly opposite normals."""
    neighbours, valence, centre = adjacency.neighbours, adjacency.valences[vertex], get_row(vertices, vertex)
    previous = get_row(vertices, neighbours[vertex, valence - 1])
    previous_normal = compute_area_normal(centre, get_row(vertices, neighbours[vertex, valence - 2]), previous)
    for index in range(valence):
        current = get_row(vertices, neighbours[vertex, index])
        normal = compute_area_normal(centre, previous, current)
        dot_product = dot(previous_normal, normal)
        squared_threshold = FOLDOVER_COSINE**2 * dot(previous_normal, previous_normal) * dot(normal, normal)
        if dot_product <= 0.0 and dot_product**2 >= squared_threshold:
            return True
        previous, previous_normal = current, normal
    return False


@in_place_kernel
def smooth_foldovers(vertices: Vertices, adjacency: PaddedAdjacency) -> None:
    """Applies Laplacian smoothing at each foldover, in place, in steps too short to shrink a thin part."""
    for _ in range(FOLDOVER_ITERATIONS):
        for vertex in range(len(vertices)):
            if not adjacency.is_boundary[vertex] and _has_foldover(vertices, adjacency, vertex):
                laplacian, _normal = _compute_laplacian_and_normal(vertices, adjacency, vertex)
                step_fraction = min(0.5, MAX_FOLDOVER_STEP / (norm(laplacian) + TINY))
                set_row(vertices, vertex, add(get_row(vertices, vertex), scale(laplacian, step_fraction)))
