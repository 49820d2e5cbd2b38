"""Losses on embeddings: agreement between two views of a shape, and distance to a teacher's features."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from meshmae_jax.ops.segments import take_columns
from meshmae_jax.types import Segments

MIN_SQUARED_NORM = 1e-12  # keeps the gradient of an empty segment finite
MASKED_LOGIT = -1e9


def _normalize_vectors(vectors: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    vectors = vectors.astype(jnp.float32)
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + MIN_SQUARED_NORM)


def compute_cosine_distance(
    first: Float[Array, "*batch width"], second: Float[Array, "*batch width"]
) -> Float[Array, "*batch"]:
    return 1 - (_normalize_vectors(first) * _normalize_vectors(second)).sum(-1)


def compute_agreement_loss(
    embeddings: Float[Array, "rows segments width"], valid_mask: Bool[Array, "rows segments"], temperature: float
) -> Float[Array, "rows segments"]:
    """Returns each view's cross-entropy of finding its other view among all others (Chen et al. 2020, equation 1).

    The two views of a shape have the same index in the first and the second half of a row's segments.
    """
    vectors = _normalize_vectors(embeddings)
    positive_logits = (vectors * jnp.roll(vectors, vectors.shape[1] // 2, axis=1)).sum(-1) / temperature
    logits = jnp.einsum("rsw,cw->rsc", vectors, vectors.reshape(-1, vectors.shape[-1])) / temperature
    is_candidate = valid_mask.ravel() & ~jnp.eye(valid_mask.size, dtype=bool).reshape(logits.shape)
    return jax.nn.logsumexp(jnp.where(is_candidate, logits, MASKED_LOGIT), axis=-1) - positive_logits


def find_closest_features(
    centres: Float[Array, "rows length 3"],
    segments: Segments,
    points: Float[Array, "rows segments points 3"],
    features: Float[Array, "rows segments points channels"],
) -> Float[Array, "rows length channels"]:
    """Returns, for each patch, the features of the point of its own mesh that is closest to its centre."""
    closest_points = jnp.square(take_columns(points, segments) - centres[:, :, None]).sum(-1).argmin(-1)
    flat_features = features.reshape(len(features), -1, features.shape[-1])
    return take_columns(flat_features, jnp.maximum(segments, 0) * points.shape[2] + closest_points)
