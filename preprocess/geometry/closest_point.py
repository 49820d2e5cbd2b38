"""Closest-point queries on a triangle mesh, through a tree of axis-aligned bounding boxes."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.kernels import (
    Vec,
    as_unsigned,
    compute_area_normal,
    compute_squared_distance,
    dot,
    find_closest_on_triangle,
    get_row,
    get_triangle,
    in_place_kernel,
    inline_kernel,
    set_row,
    sub,
)
from meshmae_preprocess.geometry.mesh import Faces, Indices, Points, Values, Vertices

type Boxes = Float[np.ndarray, "_nodes 6"]  # the lower corner, then the upper corner

LEAF_SIZE = 2
MAX_DEPTH = 128
MIN_SPLIT_EXTENT = 1e-6  # a smaller node is split by count, which bounds the depth
BACK_FACE_PENALTY = 4.0  # multiplies the distance to a face whose normal opposes the query's


class AabbTree(NamedTuple):
    """An inner node n has no faces, and its children are `offsets[n]` and `offsets[n] + 1`.

    A leaf n contains `faces[offsets[n] : offsets[n] + face_counts[n]]`. Children come after their parent.
    """

    boxes: Boxes
    offsets: Indices
    face_counts: Indices
    face_indices: Indices  # for each row of `faces`, its index in the mesh
    vertices: Vertices
    faces: Faces


@inline_kernel
def _partition_faces(centres: Points, face_indices: Indices, start: int, end: int) -> int:
    """Reorders the rows from `start` to `end` about the midpoint of their longest axis, and returns the split."""
    start, end = as_unsigned(start), as_unsigned(end)
    low = high = get_row(centres, start)
    for row in range(start, end):
        x, y, z = get_row(centres, row)
        low = min(low[0], x), min(low[1], y), min(low[2], z)
        high = max(high[0], x), max(high[1], y), max(high[2], z)
    split_axis, max_extent, midpoint = 0, -1.0, 0.0
    for axis in range(3):
        if high[axis] - low[axis] > max_extent:
            split_axis, max_extent, midpoint = axis, high[axis] - low[axis], 0.5 * (low[axis] + high[axis])
    if max_extent < MIN_SPLIT_EXTENT:
        return (start + end) // 2
    split = start
    for row in range(start, end):
        if centres[row, split_axis] < midpoint:
            face_indices[row], face_indices[split] = face_indices[split], face_indices[row]
            for axis in range(3):
                centres[row, axis], centres[split, axis] = centres[split, axis], centres[row, axis]
            split += 1
    return split if start < split < end else (start + end) // 2


@in_place_kernel
def _split_nodes(
    vertices: Vertices, faces: Faces, centres: Points, face_indices: Indices, offsets: Indices, face_counts: Indices
) -> int:
    """Fills `centres`, `offsets` and `face_counts`, reorders `face_indices`, and returns the number of nodes."""
    for face in range(len(faces)):
        a, b, c = get_triangle(vertices, faces, face)
        for axis in range(3):
            centres[face, axis] = 0.5 * (min(a[axis], b[axis], c[axis]) + max(a[axis], b[axis], c[axis]))
    offsets[0], face_counts[0] = 0, len(faces)
    node, node_count = 0, 1
    while node < node_count:
        start, end = offsets[node], offsets[node] + face_counts[node]
        if end - start > LEAF_SIZE:
            split = _partition_faces(centres, face_indices, start, end)
            left, right = node_count, node_count + 1
            offsets[left], face_counts[left] = start, split - start
            offsets[right], face_counts[right] = split, end - split
            offsets[node], face_counts[node] = left, 0
            node_count += 2
        node += 1
    return node_count


@in_place_kernel
def _fill_boxes(tree: AabbTree) -> None:
    """Computes each node's box from its children or its faces, bottom-up."""
    boxes, offsets, face_counts, _, vertices, faces = tree
    for node in range(len(boxes) - 1, -1, -1):
        offset = offsets[node]
        for axis in range(3):
            low, high = math.inf, -math.inf
            if not face_counts[node]:
                low = min(boxes[offset, axis], boxes[offset + 1, axis])
                high = max(boxes[offset, axis + 3], boxes[offset + 1, axis + 3])
            for face in range(offset, offset + face_counts[node]):
                for corner in range(3):
                    coordinate = vertices[faces[face, corner], axis]
                    low, high = min(low, coordinate), max(high, coordinate)
            boxes[node, axis], boxes[node, axis + 3] = low, high


def build_aabb_tree(vertices: Vertices, faces: Faces) -> AabbTree:
    """Builds the tree of a mesh that has at least one face."""
    face_indices = np.arange(len(faces), dtype=np.int32)
    offsets, face_counts = np.empty((2, 2 * len(faces)), np.int32)
    centres = np.empty((len(faces), 3), np.float32)
    node_count = _split_nodes(vertices, faces, centres, face_indices, offsets, face_counts)
    nodes = np.empty((node_count, 6)), offsets[:node_count], face_counts[:node_count]
    tree = AabbTree(*nodes, face_indices, vertices, faces.take(face_indices, axis=0))
    _fill_boxes(tree)
    return tree


@inline_kernel
def _compute_box_distance(boxes: Boxes, node: int, point: Vec) -> float:
    """Returns the squared distance from `point` to the node's box."""
    node = as_unsigned(node)
    x = max(boxes[node, 0] - point[0], point[0] - boxes[node, 3], 0.0)
    y = max(boxes[node, 1] - point[1], point[1] - boxes[node, 4], 0.0)
    z = max(boxes[node, 2] - point[2], point[2] - boxes[node, 5], 0.0)
    return x * x + y * y + z * z


@inline_kernel
def _query_face(tree: AabbTree, face: int, point: Vec, normal: Vec, upper_bound: float) -> tuple[float, Vec]:
    """Returns the squared distance to a face and its closest point. Above `upper_bound`, it may return infinity."""
    a, b, c = get_triangle(tree.vertices, tree.faces, face)
    face_normal = compute_area_normal(a, b, c)
    is_plane_too_far = dot(face_normal, sub(point, a)) ** 2 > upper_bound * dot(face_normal, face_normal)
    if is_plane_too_far:
        return math.inf, a
    closest = find_closest_on_triangle(point, a, b, c)
    squared_distance = compute_squared_distance(point, closest)
    if dot(face_normal, normal) < 0.0:
        squared_distance = BACK_FACE_PENALTY**2 * squared_distance + 1e-12
    return squared_distance, closest


@in_place_kernel
def _query_points(
    tree: AabbTree,
    points: Points,
    normals: Points,
    squared_tolerance: float,
    results: tuple[Points, Indices],
    stack: tuple[Indices, Values],
) -> None:
    """Implements `find_closest_points`. All distances here are squared."""
    boxes, offsets, face_counts = tree.boxes, tree.offsets, tree.face_counts
    (closest_points, closest_faces), (stack_nodes, stack_distances) = results, stack
    best_face = 0
    for index in range(len(points)):
        point, normal = get_row(points, index), get_row(normals, index)
        best_distance, best_point = _query_face(tree, best_face, point, normal, math.inf)
        stack_nodes[0], stack_distances[0], stack_size = 0, 0.0, 1
        while stack_size and best_distance > squared_tolerance:
            stack_size = as_unsigned(stack_size - 1)
            node, box_distance = as_unsigned(stack_nodes[stack_size]), stack_distances[stack_size]
            # Descend into the nearer child, and push the farther one if it may contain a closer point.
            while box_distance < best_distance and not face_counts[node]:
                left, stack_size = as_unsigned(offsets[node]), as_unsigned(stack_size)
                left_distance = _compute_box_distance(boxes, left, point)
                right_distance = _compute_box_distance(boxes, left + 1, point)
                node = as_unsigned(left + (right_distance < left_distance))
                box_distance = min(left_distance, right_distance)
                stack_nodes[stack_size] = left + (right_distance >= left_distance)
                stack_distances[stack_size] = max(left_distance, right_distance)
                stack_size += max(left_distance, right_distance) < best_distance
            if box_distance < best_distance:
                for face in range(offsets[node], offsets[node] + face_counts[node]):
                    distance, candidate = _query_face(tree, face, point, normal, best_distance)
                    if distance < best_distance:
                        best_distance, best_point, best_face = distance, candidate, face
        set_row(closest_points, index, best_point)
        closest_faces[index] = tree.face_indices[best_face]


def find_closest_points(
    tree: AabbTree, points: Points, normals: Points, tolerance: float = 0.0
) -> tuple[Points, Indices]:
    """Returns the closest surface point to each of `points`, and the index of the face that contains it.

    Each query starts from the face that the previous one found, so a spatially coherent order is fastest.

    Args:
        normals: A nonzero row keeps its point on its own side of a thin part.
        tolerance: A query ends at the first surface point within this distance, even if another is closer.
    """
    results = np.empty((len(points), 3)), np.empty(len(points), np.int32)
    _query_points(tree, points, normals, tolerance**2, results, (np.empty(MAX_DEPTH, np.int32), np.empty(MAX_DEPTH)))
    return results


def project_points(tree: AabbTree, points: Points, tolerance: float = 0.0) -> tuple[Points, Indices]:
    """Returns the closest surface points and their faces, whichever way the faces are oriented."""
    points = np.ascontiguousarray(points)
    return find_closest_points(tree, points, np.zeros_like(points), tolerance)


def compute_surface_distances(tree: AabbTree, points: Points, tolerance: float = 0.0) -> Values:
    """Returns the distance from each of `points` to the surface, or any upper bound that is within `tolerance`."""
    return np.linalg.norm(project_points(tree, points, tolerance)[0] - points, axis=1)
