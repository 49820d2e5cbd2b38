"""Metrics that several tasks share."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

MIN_PROBABILITY = 1e-12
RARE_CLASS_RATIO, MAX_CLASS_WEIGHT = 0.3, 20.0  # the first is relative to the mean size of a class
BINS_PER_OCTAVE = 4096
MIN_EXPONENT, MAX_EXPONENT = -150, 128  # the range of float32


def compute_cross_entropy(true_class_probabilities: np.ndarray | np.floating) -> float:
    """Returns the sum of the negative log-likelihoods."""
    return float(-np.log(np.maximum(true_class_probabilities, MIN_PROBABILITY)).sum())


def compute_class_weights(counts: Int[np.ndarray, " classes"]) -> tuple[float, ...]:
    """Returns weights that rise from 1 at RARE_CLASS_RATIO to a balanced loss, or none if no class is that rare."""
    balanced_weights = counts.mean() / np.maximum(counts, 1)
    weights = np.minimum(balanced_weights, (RARE_CLASS_RATIO * balanced_weights) ** 2).clip(1, MAX_CLASS_WEIGHT)
    return tuple(weights.tolist()) if weights.max() > 1 else ()


class ErrorAccumulator:
    """The mean, standard deviation and median of distances, in constant memory.

    The median comes from a logarithmic histogram, and is exact to one part in 10,000.
    """

    def __init__(self) -> None:
        self.moments = np.zeros(2)  # the sum, and the sum of squares
        self.histogram = np.zeros(BINS_PER_OCTAVE * (MAX_EXPONENT - MIN_EXPONENT), np.int64)

    def add_differences(self, differences: Float[np.ndarray, "vertices 3"]) -> None:
        errors = np.linalg.norm(differences.astype(float), axis=-1)
        self.moments += errors.sum(), errors @ errors
        bins = BINS_PER_OCTAVE * (np.log2(np.maximum(errors, 2.0**MIN_EXPONENT)) - MIN_EXPONENT)
        np.add.at(self.histogram, np.fmin(bins, len(self.histogram) - 1).astype(int), 1)

    def summarize(self, sum_over_hosts: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
        cumulative_counts = np.cumsum(sum_over_hosts(self.histogram))
        mean, mean_square = sum_over_hosts(self.moments) / cumulative_counts[-1]
        median_bin = np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2)
        return {
            "error_mean": mean,
            "error_median": 2 ** ((median_bin + 0.5) / BINS_PER_OCTAVE + MIN_EXPONENT),
            "error_std": max(mean_square - mean**2, 0) ** 0.5,
        }
