"""Procrustes alignment of registered meshes, which removes their position, orientation and unit, but not their size."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.mesh import Values, Vertices
from meshmae_preprocess.geometry.procrustes import UNIT_FACTORS, Transform, fit_rotations

MAX_TRAINING_SIZE_RATIO = 4.0  # a training mesh further from the median size is in another unit
SIZE_MARGIN = 1.3  # beyond the sizes of the training meshes, before a new mesh counts as in another unit
ITERATIONS = 4
MAX_ALIGNED_VARIANCE_RATIO = 2.0  # of the variance as given to that after alignment
VARIANCE_FLOOR = 0.002  # of the mean variance, so that the weights do not concentrate on a few vertices
OUTLIER_RMS = 4.0  # in standard deviations of the training coordinates


class Alignment(NamedTuple):
    """The frame of a training set. Checkpoints store these fields by name."""

    reference: Vertices  # the mean shape
    weights: Float[np.ndarray, " vertices"]  # they sum to 1
    size_range: Float[np.ndarray, "2"]  # a mesh of another size is converted from another unit

    def estimate_transform(self, positions: Vertices) -> Transform:
        """Minimizes the weighted squared distances to the reference (Kabsch 1976), without reflection."""
        positions = positions.astype(float, copy=False)
        centre, reference_centre = self.weights @ positions, self.weights @ self.reference
        covariance = (positions - centre).T @ (self.weights[:, None] * (self.reference - reference_centre))
        rotation, scale = fit_rotations(covariance), self._choose_scale(_compute_size(positions))
        return Transform(rotation, scale, reference_centre - scale * centre @ rotation)

    def _choose_scale(self, size: float) -> float:
        """Keeps a plausible size. Otherwise converts the unit or, if no unit fits, scales to the typical size."""
        low, high = self.size_range
        if low <= size <= high or not size:
            return 1.0
        typical_size = np.sqrt(low * high)
        factor = UNIT_FACTORS[np.abs(np.log(size * UNIT_FACTORS / typical_size)).argmin()]
        return float(factor if low <= size * factor <= high else typical_size / size)


def fit_alignment(sample: Float[np.ndarray, "meshes vertices 3"]) -> Alignment:
    """Generalized Procrustes analysis, with each vertex weighted by the inverse of its variance.

    The weights let the rigid parts of a shape fix its pose, so a set that is already aligned on them hardly moves.
    """
    sizes = np.array([_compute_size(mesh) for mesh in sample])
    median_mesh = sample[np.argsort(sizes)[len(sizes) // 2]]
    size_range = _compute_size(median_mesh) * np.array([1 / MAX_TRAINING_SIZE_RATIO, MAX_TRAINING_SIZE_RATIO])
    alignment = Alignment(median_mesh, _compute_weights(np.ones(len(median_mesh))), size_range)
    for _ in range(ITERATIONS):
        aligned = np.stack([alignment.estimate_transform(mesh).apply(mesh) for mesh in sample])
        variances = aligned.var(axis=0).sum(axis=1)
        alignment = alignment._replace(reference=aligned.mean(axis=0), weights=_compute_weights(variances))
    given_variances = sample.var(axis=0).sum(axis=1)
    if given_variances.mean() <= MAX_ALIGNED_VARIANCE_RATIO * variances.mean():  # the set keeps its own frame
        alignment = alignment._replace(reference=sample.mean(axis=0), weights=_compute_weights(given_variances))
    sizes = np.array([_compute_size(mesh) for mesh in aligned])
    return alignment._replace(size_range=np.array([sizes.min() / SIZE_MARGIN, sizes.max() * SIZE_MARGIN]))


def estimate_outlier_transform(positions: Vertices, mean: Vertices, scale: Vertices) -> Transform:
    """For a model that trained on unaligned coordinates: aligns a mesh only if its pose is outside their range."""

    def compute_rms(candidate: Vertices) -> float:
        return float(np.sqrt(np.mean(np.square((candidate - mean) / scale))))

    size_range = _compute_size(mean) * np.array([0.5, 2.0])
    transform = Alignment(mean, _compute_weights(np.square(scale).sum(axis=1)), size_range).estimate_transform(
        positions
    )
    is_outlier = compute_rms(positions) > max(OUTLIER_RMS, 2 * compute_rms(transform.apply(positions)))
    return transform if is_outlier else Transform.make_identity()


def _compute_size(positions: Vertices) -> float:
    """Returns the root mean square distance from the centroid."""
    centred = positions - np.full(len(positions), 1 / len(positions)) @ positions
    return float(np.linalg.norm(centred) / np.sqrt(len(positions)))


def _compute_weights(variances: Values) -> Values:
    weights = 1 / (variances + VARIANCE_FLOOR * variances.mean() + np.finfo(np.float32).tiny)
    return weights / weights.sum()
