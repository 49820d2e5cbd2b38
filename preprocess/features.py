"""MeshMAE's ten features of a face, written once for NumPy and JAX arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.patches import PATCH_FACES, VERTICES_PER_PATCH

type AnyArray = Any
# Given values (3, n) and ids (n,), it returns for each column the sum of the columns with the same id.
type SumById = Callable[[AnyArray, AnyArray], AnyArray]

FEATURE_NAMES = ("area", "normal_x", "normal_y", "normal_z", "angle_0", "angle_1", "angle_2", "dot_0", "dot_1", "dot_2")
NUM_FEATURES = len(FEATURE_NAMES)
NORMAL_FEATURES = slice(1, 4)
MAX_VALENCE = 6  # within a patch
MIN_LENGTH = 1e-18  # a shorter normal is divided by this
# The same for a vertex normal, in radians. At a flat fold its terms cancel, and rounding would set its direction.
MIN_VERTEX_NORMAL_LENGTH = 0.01
# The weight of each patch vertex in the mean of the 64 face centroids.
CENTRE_WEIGHTS = (np.bincount(PATCH_FACES.ravel()) / PATCH_FACES.size).astype(np.float32)


def _find_incident_corners() -> tuple[Int[np.ndarray, "6 45"], Float[np.ndarray, "6 45 1"]]:
    """Returns the face corners at each patch vertex, indexed as 64 * corner + face, and a mask that is 0 on padding."""
    corners = np.zeros((MAX_VALENCE, VERTICES_PER_PATCH), np.int32)
    mask = np.zeros((MAX_VALENCE, VERTICES_PER_PATCH, 1), np.float32)
    for vertex in range(VERTICES_PER_PATCH):
        incident = np.flatnonzero(vertex == PATCH_FACES.T.ravel())
        corners[: len(incident), vertex], mask[: len(incident), vertex] = incident, 1
    return corners, mask


INCIDENT_CORNERS, INCIDENT_CORNER_MASK = _find_incident_corners()


def _sum_by_id(values: Float[np.ndarray, "3 n"], ids: Int[np.ndarray, " n"]) -> Float[np.ndarray, "3 n"]:
    return np.stack([np.bincount(ids, row).astype(values.dtype).take(ids) for row in values])


def compute_patch_centres(vertices: Float[AnyArray, "*batch 45 3"]) -> Float[AnyArray, "*batch 3"]:
    """Returns the mean of each patch's face centroids."""
    return (vertices * CENTRE_WEIGHTS[:, None]).sum(axis=-2)


def compute_face_features(
    vertices: Float[AnyArray, "patches 45 3"],
    vertex_ids: Int[AnyArray, "patches 45"],
    sum_by_id: SumById = _sum_by_id,
    materialize: Callable[[AnyArray], AnyArray] = lambda values: values,
) -> Float[AnyArray, "patches 64 10"]:
    """Computes the features in FEATURE_NAMES for each face of each patch.

    Args:
        vertices: The positions of each patch's vertices.
        vertex_ids: Ids that are equal where patches share a vertex.
        sum_by_id: The segment sum for this type of array. The default is NumPy's.
        materialize: Marks an array that a compiler should compute once, instead of fusing it into each gather.

    Returns:
        Each face's area, its unit normal, its three angles in radians, and the dot products of its normal with its
        three vertex normals. The angles and the dot products are each in ascending order.
    """
    xp = vertices.__array_namespace__()
    # The layout is (coordinate, vertex or face, patch), so that every gather copies whole rows.
    points = materialize(xp.stack([vertices[..., axis].T for axis in range(3)]))
    a, b, c = (points[:, corner] for corner in PATCH_FACES.T)
    ab, bc, ca = b - a, c - b, a - c
    cross = xp.stack([ab[axis - 2] * bc[axis - 1] - ab[axis - 1] * bc[axis - 2] for axis in range(3)])
    double_areas = xp.sqrt(_dot(cross, cross))
    normals = cross / xp.maximum(double_areas, MIN_LENGTH)
    corner_edges = (ca, ab), (ab, bc), (bc, ca)
    angles = [_compute_angle(xp, double_areas, _dot(incoming, outgoing)) for incoming, outgoing in corner_edges]

    # A vertex normal is the angle-weighted sum of its faces' normals, first within each patch and then across them.
    corner_normals = materialize(xp.concatenate([normals * angle for angle in angles], axis=1))
    patch_sums = sum(
        corner_normals[:, corners] * mask for corners, mask in zip(INCIDENT_CORNERS, INCIDENT_CORNER_MASK, strict=True)
    )
    normal_sums = sum_by_id(xp.reshape(patch_sums, (3, -1)), vertex_ids.T.reshape(-1)).reshape(points.shape)
    lengths = xp.maximum(xp.sqrt(_dot(normal_sums, normal_sums)), MIN_VERTEX_NORMAL_LENGTH)
    vertex_normals = materialize(normal_sums / lengths)
    dot_products = [_dot(normals, vertex_normals[:, corner]) for corner in PATCH_FACES.T]

    features = [double_areas / 2, *normals, *_sort_three(xp, *angles), *_sort_three(xp, *dot_products)]
    return xp.stack(features).transpose(2, 1, 0)


def _dot(u: Float[AnyArray, "3 *shape"], v: Float[AnyArray, "3 *shape"]) -> Float[AnyArray, "*shape"]:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


def _compute_angle(xp: Any, sine: AnyArray, negated_cosine: AnyArray) -> AnyArray:
    """Computes `arctan2(sine, -negated_cosine)` for a sine of at least 0. XLA vectorizes only `arctan`."""
    is_flat = sine == 0
    deviation = xp.arctan(negated_cosine / xp.where(is_flat, 1, sine))
    return np.pi / 2 + xp.where(is_flat, xp.copysign(np.pi / 2, negated_cosine), deviation)


def _sort_three(xp: Any, a: AnyArray, b: AnyArray, c: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Returns the elementwise minimum, median and maximum of three arrays."""
    low, high = xp.minimum(a, b), xp.maximum(a, b)
    return xp.minimum(low, c), xp.maximum(low, xp.minimum(high, c)), xp.maximum(high, c)
