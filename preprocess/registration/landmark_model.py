"""Predicts landmarks from a registered surface."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.spatial import KDTree

from meshmae_preprocess.geometry.closest_point import build_aabb_tree, compute_surface_distances
from meshmae_preprocess.geometry.mesh import Mask, Mesh, Points, Vertices

ANCHOR_COUNT = 8  # the vertices that carry one landmark
NEIGHBOR_COUNT = 48  # the vertices whose shape corrects it
RIDGE_PENALTY = 2.0  # relative to the variance of that shape
TRIMMED_FRACTION = 0.15  # of the examples at each end, so that a misplaced landmark does not shift the mean
MAX_RESIDUAL_RATIO = 4.0  # to the median, which limits a misplaced landmark's influence on the regression
MAX_SURFACE_DISTANCE = 0.03  # relative to the root mean square radius; a farther landmark is not on the surface


class LandmarkModel(NamedTuple):
    """A landmark is `interpolation @ vertices + offsets`, plus a linear function of the surface around it."""

    interpolation: sparse.csr_array
    offsets: Points
    is_on_surface: Mask
    neighbors: Int[np.ndarray, "landmarks neighbors"]
    feature_means: Float[np.ndarray, "landmarks features"]
    coefficients: Float[np.ndarray, "landmarks features 3"]

    def select_given(self, positions: Points) -> Mask:
        """Marks the `positions` that are not missing, of the landmarks that some example had."""
        return np.isfinite(positions[:, 0] + self.offsets[:, 0])

    def predict(self, shape: Vertices) -> Points:
        """Returns the landmarks of a registered `shape`, both in the template's frame."""
        anchors = self.interpolation @ shape
        features = _compute_features(shape, anchors, self.neighbors) - self.feature_means
        return anchors + self.offsets + np.einsum("lf,lfd->ld", features, self.coefficients)


def fit_landmark_model(template: Mesh, shapes: Sequence[Vertices], landmarks: Sequence[Points]) -> LandmarkModel:
    """Learns from the `landmarks` of registered `shapes`, all in the frame of `template`. A missing one is NaN.

    The mean offset cancels the noise in placing a landmark, and any error that the registration makes on every scan.
    A ridge regression on the local shape then corrects some of the rest. With one example it is zero.
    """
    mean_shape, referenced = np.mean(shapes, axis=0), np.unique(template.faces)
    neighbor_count = min(NEIGHBOR_COUNT, len(referenced))
    mean_landmarks = np.nansum(landmarks, axis=0) / np.maximum(np.isfinite(landmarks).sum(axis=0), 1)
    distances, nearest = KDTree(mean_shape[referenced]).query(mean_landmarks, neighbor_count)
    neighbors, weights = referenced[nearest], 1 / (distances[:, :ANCHOR_COUNT] ** 2 + 1e-12)
    weights /= weights.sum(axis=1, keepdims=True)
    row_starts = weights.shape[1] * np.arange(len(weights) + 1)
    interpolation = sparse.csr_array(
        (weights.ravel(), neighbors[:, :ANCHOR_COUNT].ravel(), row_starts), (len(weights), len(mean_shape))
    )

    anchors = np.array([interpolation @ shape for shape in shapes])
    features = np.array([_compute_features(*example, neighbors) for example in zip(shapes, anchors, strict=True)])
    residuals = np.array(landmarks) - anchors
    regressions = (_fit_regression(features[:, index], residuals[:, index]) for index in range(len(neighbors)))
    offsets, feature_means, coefficients = map(np.array, zip(*regressions, strict=True))
    tree = build_aabb_tree(mean_shape, template.faces)
    is_on_surface = (
        compute_surface_distances(tree, anchors.mean(axis=0) + np.nan_to_num(offsets)) < MAX_SURFACE_DISTANCE
    )
    is_on_surface &= np.isfinite(offsets[:, 0])
    return LandmarkModel(interpolation, offsets, is_on_surface, neighbors, feature_means, coefficients)


def _compute_features(
    shape: Vertices, anchors: Points, neighbors: Int[np.ndarray, "landmarks neighbors"]
) -> Float[np.ndarray, "landmarks features"]:
    return (shape[neighbors] - anchors[:, None]).reshape(len(anchors), -1)


def _fit_regression(
    features: Float[np.ndarray, "examples features"], residuals: Float[np.ndarray, "examples 3"]
) -> tuple[Float[np.ndarray, "3"], Float[np.ndarray, " features"], Float[np.ndarray, "features 3"]]:
    """Returns one landmark's offset, feature means and coefficients. The offset is NaN if no example has it."""
    is_present = np.isfinite(residuals[:, 0])
    if not is_present.any():
        return np.full(3, np.nan), np.zeros(features.shape[1]), np.zeros((features.shape[1], 3))
    features, residuals = features[is_present], residuals[is_present]
    trimmed_count = round(TRIMMED_FRACTION * len(residuals))
    offset = np.sort(residuals, axis=0)[trimmed_count : len(residuals) - trimmed_count].mean(axis=0)
    lengths = np.linalg.norm(residuals - offset, axis=1, keepdims=True) + 1e-12
    targets = (residuals - offset) * np.minimum(MAX_RESIDUAL_RATIO * np.median(lengths) / lengths, 1)
    centred = features - features.mean(axis=0)
    gram = centred @ centred.T
    penalty = RIDGE_PENALTY * gram.diagonal().mean() + 1e-9
    return offset, features.mean(axis=0), centred.T @ np.linalg.solve(gram + penalty * np.eye(len(gram)), targets)
