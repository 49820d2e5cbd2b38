"""The Chamfer distance between point sets (Liang et al. 2022, equation 1)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MIN_SQUARED_DISTANCE = 1e-12  # the derivative of the square root is infinite at 0


def compute_chamfer_distance(a: Float[Array, "*batch n 3"], b: Float[Array, "*batch m 3"]) -> Float[Array, "*batch"]:
    """Returns the mean distance from a point of `a` to its nearest point of `b`, plus the same from `b` to `a`."""
    # With the batch axes last, every operation works on long contiguous vectors. The barrier keeps that layout.
    a_columns, b_columns = jax.lax.optimization_barrier(
        (jnp.moveaxis(a, (-1, -2), (0, 1)), jnp.moveaxis(b, (-1, -2), (0, 1)))
    )
    return _compute_mean_distance(a_columns, b_columns) + _compute_mean_distance(b_columns, a_columns)


def _compute_mean_distance(
    sources: Float[Array, "3 n *batch"], targets: Float[Array, "3 m *batch"]
) -> Float[Array, "*batch"]:
    """Returns the mean distance from each source to its nearest target."""
    # The search has no gradient, so the backward pass stores no pairwise distances.
    x, y, z = (jnp.square(targets[axis, :, None] - sources[axis, None, :]) for axis in range(3))
    nearest_indices = _find_argmin(jax.lax.stop_gradient(x + y + z + MIN_SQUARED_DISTANCE))
    nearest_targets = jnp.take_along_axis(targets, nearest_indices[None], axis=1, mode="clip")
    squared_distances = jnp.square(sources - nearest_targets).sum(0)
    return jnp.sqrt(jnp.maximum(squared_distances, MIN_SQUARED_DISTANCE)).mean(0)


def _find_argmin(values: Float[Array, "candidates *rest"]) -> Int[Array, "*rest"]:
    """Computes `values.argmin(0)` with the much faster `min`, by storing each index in its value's lowest bits.

    The values must be positive, normal float32 numbers: a subnormal one would be flushed to 0, with its index.
    """
    index_mask = 2 ** (len(values) - 1).bit_length() - 1
    indices = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
    tagged_values = ((values.view(jnp.int32) & ~index_mask) | indices).view(jnp.float32)
    return tagged_values.min(0).view(jnp.int32) & index_mask
