"""Maps a regression's targets to a scale on which their errors are of one size: asinh((y - centre) / width).

A large width leaves the values linear, a tiny one about 0 takes their logarithm, and one between shortens both tails.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Values

type Transform = Float[np.ndarray, "2 *targets"]  # the centres and the widths

WIDTH_RATIO = 1000
MAX_TRANSFORMED = 300  # the sinh of more would overflow when it is squared


def choose_transform(
    values: Values, name: str, compute_residuals: Callable[[Values], Values]
) -> Float[np.ndarray, "2"]:
    """Returns the transform under which the finite `values` are most likely, given Gaussian residuals."""
    present = values[np.isfinite(values)]
    if len(np.unique(present)) < 2:
        raise InputError(f"data.target has {name!r}, and the training meshes have fewer than two distinct values of it")
    median, magnitudes = np.median(present), np.abs(present[present != 0])
    deviation = np.median(np.abs(present - median)[present != median])
    candidates = [(median, WIDTH_RATIO * np.ptp(present)), (median, 2 * deviation), (0, np.median(magnitudes))]
    if present.min() > 0 or present.max() < 0:
        candidates.append((0, magnitudes.min() / WIDTH_RATIO))

    def compute_cost(transform: tuple[float, float]) -> float:
        residuals = compute_residuals(apply_transform(values, np.array(transform)))
        log_derivatives = -np.log(np.hypot(present - transform[0], transform[1]))
        return np.log(np.nanmean(np.square(residuals)) + np.finfo(float).tiny) / 2 - log_derivatives.mean()

    return np.array(min(candidates, key=compute_cost), float)


def apply_transform(values: Any, transform: Transform) -> Any:
    """`values` is a NumPy or JAX array whose last axis is the targets."""
    return values.__array_namespace__().asinh((values - transform[0]) / transform[1])


def invert_transform(values: np.ndarray, transform: Transform) -> np.ndarray:
    return transform[0] + transform[1] * np.sinh(np.clip(values, -MAX_TRANSFORMED, MAX_TRANSFORMED))
