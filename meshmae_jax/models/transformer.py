"""The standard pre-norm Transformer, on packed rows."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshmae_jax.ops.attention import AttentionConfig, TokenLocations, compute_attention, compute_windowed_attention
from meshmae_jax.ops.rows import shard_rows
from meshmae_jax.types import Tokens

MLP_RATIO = 4
LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-5)


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """The settings that affect speed and memory. Checkpoints store none of them, and parameters are always float32."""

    dtype: DTypeLike = jnp.float32
    attention: str = "xla"  # or "cudnn"
    remat: bool = False  # whether the backward pass recomputes each block's activations


class Dense(nn.Module):
    """A linear layer that multiplies in `dtype`.

    It adds the bias in float32, because that gradient is a long sum, which is slow and imprecise in bfloat16.
    """

    width: int
    dtype: DTypeLike = jnp.float32
    kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch width"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return (x.astype(self.dtype) @ kernel.astype(self.dtype) + bias).astype(self.dtype)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Computes the exact GELU with erf, which is faster than the erfc that `jax.nn.gelu` uses."""
    x_float32 = x.astype(jnp.float32)
    return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 * 0.5**0.5))).astype(x.dtype)


class Mlp(nn.Module):
    """Two linear layers with a GELU between them."""

    hidden_width: int
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch width"]:
        x = gelu(Dense(self.hidden_width, dtype=self.dtype, name="fc1")(x))
        return Dense(self.width, dtype=self.dtype, name="fc2")(x)


class Block(nn.Module):
    """A self-attention block that computes only the last `output_length` columns. `layer` is its index in the stack."""

    heads: int
    dtype: DTypeLike
    attention: AttentionConfig
    layer: int
    output_length: int

    @nn.compact
    def __call__(self, x: Tokens, locations: TokenLocations) -> Float[Array, "rows output_length width"]:
        qkv = Dense(3 * x.shape[-1], dtype=self.dtype, name="qkv")(LayerNorm(dtype=self.dtype, name="norm1")(x))
        query, key, value = (_split_heads(array, self.heads) for array in jnp.split(qkv, 3, axis=-1))
        if self.attention.window:
            attended = compute_windowed_attention(query, key, value, locations, self.attention, self.layer)
        else:
            x, query, queries = jax.tree.map(lambda array: array[:, -self.output_length :], (x, query, locations))
            attended = compute_attention(query, key, value, queries, locations, self.attention)
        return _add_attention_and_mlp(x, attended, self.dtype)


class CrossAttentionBlock(nn.Module):
    """A block whose tokens attend to `context` and not to each other, so that any subset of them can be computed."""

    heads: int
    dtype: DTypeLike
    attention: AttentionConfig

    @nn.compact
    def __call__(
        self, x: Tokens, queries: TokenLocations, context: Float[Array, "rows keys width"], keys: TokenLocations
    ) -> Tokens:
        width = x.shape[-1]
        query = Dense(width, dtype=self.dtype, name="q")(LayerNorm(dtype=self.dtype, name="norm1")(x))
        key, value = jnp.split(Dense(2 * width, dtype=self.dtype, name="kv")(context), 2, axis=-1)
        query, key, value = (_split_heads(array, self.heads) for array in (query, key, value))
        attended = compute_attention(query, key, value, queries, keys, self.attention)
        has_keys = (queries.segments[:, :, None] == keys.segments[:, None]).any(-1)
        return _add_attention_and_mlp(x, jnp.where(has_keys[..., None, None], attended, 0), self.dtype)


def _split_heads(x: Tokens, heads: int) -> Float[Array, "rows length heads head_width"]:
    return x.reshape(*x.shape[:2], heads, -1)


def _add_attention_and_mlp(x: Tokens, attended: Float[Array, "rows length heads _"], dtype: DTypeLike) -> Tokens:
    """The second half of a block. Its layers become submodules of the calling block."""
    width = x.shape[-1]
    x += Dense(width, dtype=dtype, name="proj")(attended.reshape(x.shape))
    x += Mlp(MLP_RATIO * width, width, dtype, name="mlp")(LayerNorm(dtype=dtype, name="norm2")(x))
    return shard_rows(x)


class Transformer(nn.Module):
    """A stack of self-attention blocks with a final layer normalization."""

    depth: int
    heads: int
    compute: ComputeConfig
    attention: AttentionConfig

    @nn.compact
    def __call__(
        self, x: Tokens, locations: TokenLocations, output_length: int | None = None
    ) -> Float[Array, "rows output_length width"]:
        """Returns all columns, or only the last `output_length`, which reduces the work of the last block."""
        block_type, dtype = nn.remat(Block) if self.compute.remat else Block, self.compute.dtype
        x = shard_rows(x)
        for index in range(self.depth):
            block_length = output_length if output_length and index == self.depth - 1 else x.shape[1]
            x = block_type(self.heads, dtype, self.attention, index, block_length, name=f"block_{index}")(x, locations)
        return LayerNorm(dtype=dtype, name="norm")(x)


class CrossTransformer(nn.Module):
    """A stack of cross-attention blocks with a final layer normalization, as in CrossMAE (Fu et al. 2024)."""

    depth: int
    heads: int
    compute: ComputeConfig
    attention: AttentionConfig

    @nn.compact
    def __call__(
        self, x: Tokens, queries: TokenLocations, context: Float[Array, "rows keys width"], keys: TokenLocations
    ) -> Tokens:
        block_type = nn.remat(CrossAttentionBlock) if self.compute.remat else CrossAttentionBlock
        x, dtype = shard_rows(x), self.compute.dtype
        context = LayerNorm(dtype=dtype, name="context_norm")(context)
        for index in range(self.depth):
            x = block_type(self.heads, dtype, self.attention, name=f"block_{index}")(x, queries, context, keys)
        return LayerNorm(dtype=dtype, name="norm")(x)
