"""Attention within each mesh of a packed row, biased toward nearby patches."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from meshmae_jax.ops.segments import take_columns
from meshmae_jax.types import PADDING

type Queries = Float[Array, "rows queries heads head_width"]
type Keys = Float[Array, "rows keys heads head_width"]

MIN_SLOPE_RATIO = 1 / 8  # the last head's slope, relative to the first head's
MASKED_LOGIT = -1e30
SEGMENT_BITS, SEGMENT_PENALTY = 8, 128.0  # of the fused form; twice the penalty outweighs the bias of the closest key
FUSED_EXTRA_WIDTH = 24  # the channels that the fused form appends to each head
WINDOW_BLOCK = 64  # queries that share one block of keys
# Orthogonal and oblique, so that the patches on an axis-aligned plane do not tie.
WINDOW_DIRECTIONS = np.array([[7, 4, -4], [-4, 8, 1], [4, 1, 8]], np.float32) / 9


class TokenLocations(NamedTuple):
    """The mesh and the position of each query, or of each key."""

    segments: Int[Array, "rows count"]
    centres: Float[Array, "rows count 3"]


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """The config's `model.locality`, `model.falloff`, `model.window` and `attention`."""

    locality: float = 0.0
    falloff: str = "quadratic"
    window: int = 0
    implementation: str = "xla"

    def get_slopes(self, heads: int) -> Float[np.ndarray, " heads"]:
        return self.locality * np.geomspace(1, MIN_SLOPE_RATIO, heads, dtype=np.float32)

    @property
    def can_fuse(self) -> bool:
        """Whether every term of the logits is a dot product of a query's values with a key's."""
        return not self.window and (not self.locality or self.falloff == "quadratic")


def compute_attention(
    query: Queries, key: Keys, value: Keys, queries: TokenLocations, keys: TokenLocations, config: AttentionConfig
) -> Queries:
    """Computes scaled dot-product attention in which each query attends to the keys of its own segment.

    A query whose segment has no key, such as padding, gets an arbitrary finite result.
    """
    if config.implementation == "cudnn":
        return compute_fused_attention(query, key, value, queries, keys, config, "cudnn")
    return _compute_masked_attention(query, key, value, queries, keys, config)


def _compute_masked_attention(
    query: Queries,
    key: Keys,
    value: Keys,
    queries: TokenLocations,
    keys: TokenLocations,
    config: AttentionConfig,
    extra_mask: Bool[np.ndarray, "queries keys"] | bool = True,
) -> Queries:
    scaled_query = query * query.shape[-1] ** -0.5
    logits = jnp.einsum("rqhd,rkhd->rhqk", scaled_query, key, preferred_element_type=jnp.float32)
    if config.locality:  # a different slope in each head, as in ALiBi (Press et al. 2022)
        slopes = config.get_slopes(query.shape[2])[:, None, None]
        differences = (queries.centres[:, :, None, axis] - keys.centres[:, None, :, axis] for axis in range(3))
        squared_distances = sum(map(jnp.square, differences))[:, None]  # type: ignore[index]
        is_linear = config.falloff == "linear"
        logits -= slopes * jnp.sqrt(squared_distances) if is_linear else slopes**2 / 2 * squared_distances
    mask = (queries.segments[:, :, None] == keys.segments[:, None, :]) & extra_mask
    weights = jax.nn.softmax(jnp.where(mask[:, None], logits, MASKED_LOGIT))
    return jnp.einsum("rhqk,rkhd->rqhd", weights.astype(value.dtype), value)


def compute_fused_attention(
    query: Queries,
    key: Keys,
    value: Keys,
    queries: TokenLocations,
    keys: TokenLocations,
    config: AttentionConfig,
    kernel: str,
) -> Queries:
    """Appends the distance bias and the segment mask to the queries and keys, so that `kernel` needs neither.

    With u and v the centres times a head's slope, -|u - v|^2 / 2 = u.v - |v|^2 / 2 - |u|^2 / 2, and the softmax ignores
    the last term. With segments coded as bits of +-1, the dot product of two codes is largest if they are equal.
    """
    dtype, (query_count, heads, head_width) = query.dtype, query.shape[1:]
    query, queries = _pad_to_even_length((query, queries))
    key, value, keys = _pad_to_even_length((key, value, keys))
    slopes = config.get_slopes(heads)[:, None]
    u, v = (locations.centres[:, :, None] * slopes for locations in (queries, keys))
    (u_high, u_low), (v_high, v_low) = _split_precision(u, dtype), _split_precision(v, dtype)
    norm_high, norm_low = _split_precision(-jnp.square(v).sum(-1, keepdims=True) / 2, dtype)
    query_code, key_code = _encode_segments(queries.segments), _encode_segments(keys.segments)
    channel_pairs: list[tuple[Array | float, Array | float]] = [
        (u_high, v_high),
        (u_high, v_low),
        (u_low, v_high),
        (1.0, norm_high),
        (1.0, norm_low),
        (SEGMENT_PENALTY * query_code, key_code),
        (-SEGMENT_PENALTY * SEGMENT_BITS, 1.0),  # so that equal codes add 0
    ]

    def append_channels(array: Array, channels: list[Array | float]) -> Array:
        parts = [
            jnp.broadcast_to(part, (*array.shape[:3], np.shape(part)[-1] if np.ndim(part) else 1)) for part in channels
        ]
        extended = jnp.concatenate([array, *(part.astype(dtype) for part in parts)], axis=-1)
        return jnp.pad(extended, [(0, 0)] * 3 + [(0, head_width + FUSED_EXTRA_WIDTH - extended.shape[-1])])

    query = append_channels(query * head_width**-0.5, [pair[0] for pair in channel_pairs])
    key, value = append_channels(key, [pair[1] for pair in channel_pairs]), append_channels(value, [])
    attended = jax.nn.dot_product_attention(query, key, value, scale=1.0, implementation=kernel)  # type: ignore[call-overload]
    return attended[:, :query_count, :, :head_width]


def _pad_to_even_length[Columns](columns: Columns) -> Columns:
    """Appends a column whose segment is PADDING if necessary, because cuDNN's backward pass rejects an odd length."""

    def pad(array: Array) -> Array:
        widths = [(0, 0), (0, array.shape[1] % 2), *[(0, 0)] * (array.ndim - 2)]
        return jnp.pad(array, widths, constant_values=PADDING if jnp.issubdtype(array.dtype, jnp.integer) else 0)

    return jax.tree.map(pad, columns)


def _split_precision(values: Float[Array, "*shape"], dtype: jnp.dtype) -> tuple[Array, Array]:
    """Returns `values` rounded to `dtype`, and the remainder. bfloat16 alone would be too coarse for positions."""
    limits = jnp.finfo(dtype)
    rounded = jax.lax.reduce_precision(values, limits.nexp, limits.nmant)
    return rounded, values - rounded


def _encode_segments(segments: Int[Array, "rows count"]) -> Float[Array, "rows count 1 bits"]:
    return 2.0 * (segments[:, :, None, None] >> np.arange(SEGMENT_BITS) & 1) - 1


def compute_windowed_attention(
    query: Queries, key: Queries, value: Queries, locations: TokenLocations, config: AttentionConfig, layer: int
) -> Queries:
    """Self-attention in linear time: along one direction, a patch attends to `config.window` patches on each side.

    The direction changes with `layer`, so that two layers connect almost any two patches of a mesh.
    """
    (row_count, length), window = locations.segments.shape, config.window
    coordinates = (locations.centres * WINDOW_DIRECTIONS[layer % len(WINDOW_DIRECTIONS)]).sum(-1)
    order = jnp.lexsort((coordinates, locations.segments), axis=1)

    block_starts = WINDOW_BLOCK * np.arange(math.ceil(length / WINDOW_BLOCK))[:, None]
    query_offsets, key_offsets = np.arange(WINDOW_BLOCK), np.arange(-window, WINDOW_BLOCK + window)

    def gather_blocks(offsets: np.ndarray, *arrays: Shaped[Array, "rows length ..."]) -> list[Array]:
        """Returns each array in blocks, (rows * blocks, offsets, ...), and then the blocks' segments and centres."""
        ranks = (block_starts + offsets).ravel()
        columns = order[:, ranks.clip(0, length - 1)]
        segments = jnp.where((ranks >= 0) & (ranks < length), take_columns(locations.segments, columns), PADDING)
        gathered = [
            *(take_columns(array, columns) for array in arrays),
            segments,
            take_columns(locations.centres, columns),
        ]
        return [array.reshape(-1, len(offsets), *array.shape[2:]) for array in gathered]

    query, *queries = gather_blocks(query_offsets, query)
    key, value, *keys = gather_blocks(key_offsets, key, value)
    is_in_window = np.abs(query_offsets[:, None] - key_offsets) <= window
    attended = _compute_masked_attention(
        query, key, value, TokenLocations(*queries), TokenLocations(*keys), config, is_in_window
    )
    return take_columns(attended.reshape(row_count, -1, *attended.shape[2:]), jnp.argsort(order, axis=1))
