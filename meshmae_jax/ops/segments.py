"""Reductions over each mesh of a packed row. None crosses rows, so sharding by row needs no communication."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from meshmae_jax.types import Segments


def _make_segment_mask(segments: Segments, max_segments: int, ndim: int) -> Bool[Array, "rows segments length ..."]:
    """Returns which columns belong to each segment, in a shape that broadcasts with values of `ndim` axes."""
    mask = segments[:, None, :] == jnp.arange(max_segments)[:, None]
    return mask.reshape(mask.shape + (1,) * (ndim - 2))


def segment_sum(
    values: Float[Array, "rows length *rest"], segments: Segments, max_segments: int
) -> Float[Array, "rows segments *rest"]:
    """Returns the sum over each segment's columns."""
    return jnp.where(_make_segment_mask(segments, max_segments, values.ndim), values[:, None], 0).sum(2)


def segment_mean(
    values: Float[Array, "rows length *rest"], segments: Segments, max_segments: int
) -> Float[Array, "rows segments *rest"]:
    """Returns the mean over each segment's columns, or 0 for an empty segment."""
    column_counts = _make_segment_mask(segments, max_segments, values.ndim).sum(2)
    return segment_sum(values, segments, max_segments) / jnp.maximum(column_counts, 1)


def segment_max(
    values: Float[Array, "rows length *rest"], segments: Segments, max_segments: int
) -> Float[Array, "rows segments *rest"]:
    """Returns the maximum over each segment's columns, or 0 for an empty segment."""
    mask = _make_segment_mask(segments, max_segments, values.ndim)
    maxima = jnp.where(mask, values[:, None], -jnp.inf).max(2)
    return jnp.where(mask.any(2), maxima, 0)


def take_columns(
    values: Shaped[Array, "rows count *rest"], columns: Int[Array, "rows length"]
) -> Shaped[Array, "rows length *rest"]:
    """Returns `values[row, columns[row]]` for each row, with PADDING read as column 0.

    With a permutation this reorders patches. With a batch's `segments` it gives each patch the value of its mesh.
    """
    indices = jnp.maximum(columns, 0).reshape(columns.shape + (1,) * (values.ndim - 2))
    return jnp.take_along_axis(values, indices, axis=1, mode="promise_in_bounds")
