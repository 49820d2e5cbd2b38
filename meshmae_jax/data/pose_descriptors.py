"""The geometry behind pose estimation: a surface's own axes, and a grid descriptor that axis rotations permute."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from meshmae_preprocess.patches import PATCH_FACES

# The 24 rotations that map the coordinate axes onto each other, with the identity first. A letter names the image of an
# axis, and is lower case if that is negative. Checkpoints store weights in this order.
_AXIS_IMAGES = "XYZ XzY ZYx yXZ YxZ zYX XZy zxY yzX Yzx ZXY yZx Zxy zXy YZX Xyz xYz xyZ xZY xzy ZyX zyx YXz yxz"
_UNIT_VECTORS = dict(zip("XYZxyz", np.concatenate([np.eye(3), -np.eye(3)]), strict=True))
AXIS_ROTATIONS = np.array([[_UNIT_VECTORS[axis] for axis in images] for images in _AXIS_IMAGES.split()], np.float32)

# Checkpoints store descriptors, so a change to the next four constants changes the checkpoint format.
GRID_NODES = np.linspace(-1, 1, 6, dtype=np.float32)  # Along each axis.
NORMAL_DIRECTIONS = np.concatenate([np.eye(3), -np.eye(3)]).astype(np.float32)
HISTOGRAM_NORM = 255
MIN_AXIS_SPREAD = 0.02  # Keeps a flat surface from being stretched without bound.
HISTOGRAM_SIZE = len(GRID_NODES) ** 3 * len(NORMAL_DIRECTIONS)

# The central face of each of a patch's 16 groups of four. They cover it evenly at a quarter of the cost.
SAMPLED_FACES = slice(48, 64)
NORMAL_AXES_ITERATIONS = 20
EPSILON = 1e-20


class Surface(NamedTuple):
    """The faces of a mesh, with the centroid at the origin, a root-mean-square radius of 1 and a total area of 1."""

    points: Float[np.ndarray, "faces 3"]
    normals: Float[np.ndarray, "faces 3"]
    areas: Float[np.ndarray, " faces"]


def make_surface(vertices: Float[np.ndarray, "patches 45 3"]) -> Surface:
    """Returns the normalized surface of a remeshed shape. It has the `SAMPLED_FACES` of each patch in turn."""
    corners = np.asarray(vertices, np.float32).take(PATCH_FACES[SAMPLED_FACES].T, axis=1)
    a, b, c = corners.transpose(1, 0, 2, 3).reshape(3, -1, 3)
    area_normals = np.cross(b - a, c - a)
    double_areas = np.linalg.norm(area_normals, axis=1) + EPSILON
    areas = double_areas / double_areas.sum()
    centroids = (a + b + c) / 3
    offsets = centroids - areas @ centroids
    radius = np.sqrt((areas @ np.square(offsets)).sum()) + EPSILON
    return Surface(offsets / radius, area_normals / double_areas[:, None], areas)


def sample_faces_by_area(surface: Surface, count: int) -> Int[np.ndarray, " count"]:
    return np.searchsorted(np.cumsum(surface.areas), (np.arange(count) + 0.5) / count)


def rotate_surface(surface: Surface, rotation: Float[np.ndarray, "3 3"]) -> Surface:
    """Returns the surface whose points are `surface.points @ rotation`."""
    return Surface(surface.points @ rotation, surface.normals @ rotation, surface.areas)


def compute_covariance(surface: Surface) -> Float[np.ndarray, "3 3"]:
    """Returns the area-weighted covariance of the points. Its trace is 1."""
    return (surface.points.T * surface.areas) @ surface.points


def compute_principal_axes(surface: Surface) -> Float[np.ndarray, "3 3"]:
    """Returns the rotation whose columns are the eigenvectors of the covariance."""
    axes = np.linalg.eigh(compute_covariance(surface)).eigenvectors
    return axes * np.sign(np.linalg.det(axes))


def compute_normal_axes(surface: Surface, initial_axes: Float[np.ndarray, "3 3"]) -> Float[np.ndarray, "3 3"]:
    """Returns the rotation whose columns are the three perpendicular directions that most normals follow.

    They locally maximize the sum of `area * (normal . axis) ** 4`. A chair's principal axes are tilted against its
    seat and a square table's are undefined, but the normal axes of both follow the flat faces.
    """
    normal_products = (surface.normals[:, :, None] * surface.normals[:, None]).reshape(-1, 9)
    fourth_moments = ((normal_products.T * surface.areas) @ normal_products).reshape(3, 3, 3, 3)
    axes = initial_axes
    for _ in range(NORMAL_AXES_ITERATIONS):
        gradient = np.einsum("ijkl,ja,ka,la->ia", fourth_moments, axes, axes, axes)
        left_vectors, _, right_vectors = np.linalg.svd(gradient)
        axes = left_vectors @ right_vectors  # The orthogonal matrix that is closest to the gradient.
    return axes * np.sign(np.linalg.det(axes))


def compute_descriptor(surface: Surface) -> UInt8[np.ndarray, " descriptor"]:
    """Returns the square roots of two histograms of the area, over grid nodes and normal directions.

    Each has the length `HISTOGRAM_NORM`, up to rounding. Products of these integers are exact in float32, so distances
    between descriptors do not depend on the order of summation.
    """
    # Removing half of the anisotropy lets shapes with different proportions match.
    axis_spreads = np.sqrt(3 * compute_covariance(surface).diagonal()) + MIN_AXIS_SPREAD
    centred_points = surface.points / np.sqrt(axis_spreads)
    # A grid over the bounding box shows what touches each side, such as the floor.
    lower_corner, upper_corner = surface.points.min(axis=0), surface.points.max(axis=0)
    half_extents = (upper_corner - lower_corner) / 2 + MIN_AXIS_SPREAD
    boxed_points = (surface.points - (lower_corner + upper_corner) / 2) / half_extents
    histograms = [_compute_histogram(surface._replace(points=points)) for points in (centred_points, boxed_points)]
    return np.rint(HISTOGRAM_NORM * np.sqrt(np.ravel(histograms))).astype(np.uint8)


def _compute_histogram(surface: Surface) -> Float[np.ndarray, "xy_nodes z_nodes_and_directions"]:
    coordinates = np.clip(surface.points, GRID_NODES[0], GRID_NODES[-1]).T
    node_distances = np.abs(np.ascontiguousarray(coordinates)[:, None] - GRID_NODES[:, None])
    x_weights, y_weights, z_weights = np.maximum(1 - node_distances / (GRID_NODES[1] - GRID_NODES[0]), 0)
    direction_weights = np.square(np.maximum(NORMAL_DIRECTIONS @ surface.normals.T, 0)) * surface.areas

    face_count = len(surface.areas)
    xy_weights = (x_weights[:, None] * y_weights).reshape(-1, face_count)
    z_direction_weights = (z_weights[:, None] * direction_weights).reshape(-1, face_count)
    return xy_weights @ z_direction_weights.T


def compute_squared_distances(
    queries: UInt8[np.ndarray, "queries descriptor"], references: UInt8[np.ndarray, "references width"]
) -> Float[np.ndarray, "queries 24 references"]:
    """Returns the squared distance, from 0 to 2, of each query in each of `AXIS_ROTATIONS` to each reference."""
    width = references.shape[1]  # Checkpoint format 4 stores only the first histogram.
    query_values, reference_values = queries[:, :width].astype(np.float32), references.astype(np.float32)
    rotated_queries = query_values.take(PERMUTATIONS[:, :width], axis=1).reshape(-1, width)
    distances = (rotated_queries @ reference_values.T).reshape(len(queries), len(PERMUTATIONS), len(references))
    distances *= -2
    distances += np.einsum("qd,qd->q", query_values, query_values)[:, None, None]
    distances += np.einsum("rd,rd->r", reference_values, reference_values)
    distances /= HISTOGRAM_NORM**2 * (width // HISTOGRAM_SIZE)
    return distances


def _find_source_indices(vectors: Float[np.ndarray, "vectors 3"]) -> Int[np.ndarray, "24 vectors"]:
    """Returns, for each axis rotation and each of `vectors`, the index of the vector that is rotated onto it."""
    rotated = vectors @ AXIS_ROTATIONS
    squared_norms = np.square(vectors).sum(axis=-1)
    return (squared_norms - 2 * vectors @ rotated.mT).argmin(axis=-1)  # squared distances, up to a constant


def _compute_permutations() -> Int[np.ndarray, "24 descriptor"]:
    node_indices = _find_source_indices(np.array(list(itertools.product(GRID_NODES, repeat=3))))
    direction_indices = _find_source_indices(NORMAL_DIRECTIONS)
    indices = node_indices[:, :, None] * len(NORMAL_DIRECTIONS) + direction_indices[:, None]
    indices = indices.reshape(len(AXIS_ROTATIONS), -1)
    return np.hstack([indices, indices + HISTOGRAM_SIZE])  # Both histograms permute alike.


# `descriptor[PERMUTATIONS[i]]` is the descriptor of the surface rotated by `AXIS_ROTATIONS[i]`.
PERMUTATIONS = _compute_permutations()
