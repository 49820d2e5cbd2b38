"""Similarity transforms, and their least-squares fit to corresponding points."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.mesh import Points, Values

# The ratios between metric units, and between those and inches.
UNIT_FACTORS = np.outer([1, 2.54, 1 / 2.54], 10.0 ** np.arange(-9, 10)).ravel()


class Transform(NamedTuple):
    """Maps x to `scale * x @ rotation + translation`."""

    rotation: Float[np.ndarray, "3 3"]
    scale: float
    translation: Float[np.ndarray, "3"]

    @classmethod
    def make_identity(cls) -> "Transform":
        return cls(np.eye(3), 1.0, np.zeros(3))

    def apply(self, positions: Points) -> Points:
        return positions @ (self.scale * self.rotation) + self.translation

    def apply_inverse(self, positions: Points) -> Points:
        return (positions - self.translation) @ (self.rotation.T / self.scale)

    def invert(self) -> "Transform":
        return Transform(self.rotation.T, 1 / self.scale, -self.translation @ self.rotation.T / self.scale)


def fit_rotations(covariances: Float[np.ndarray, "*batch 3 3"]) -> Float[np.ndarray, "*batch 3 3"]:
    """Returns the rotation R that minimizes |source @ R - target|, given `source.T @ target` (Kabsch 1976)."""
    left, _, right = np.linalg.svd(covariances)
    left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
    return left @ right


def fit_similarity(source: Points, target: Points, weights: Values | None = None) -> Transform:
    """Returns the transform that superimposes `source` on `target`, and gives it the same centroid size."""
    weights = np.full(len(source), 1 / len(source)) if weights is None else weights / weights.sum()
    source_centre, target_centre = weights @ source, weights @ target
    source, target = source - source_centre, target - target_centre
    rotation = fit_rotations(source.T @ (weights[:, None] * target))
    scale = float(np.sqrt((weights @ target**2).sum() / (weights @ source**2).sum()))
    return Transform(rotation, scale, target_centre - scale * source_centre @ rotation)
