"""The static spiral convolution (Gong et al. 2019) and the adaptive one (Babiloni et al. 2023), as Flax layers."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshmae_jax.ops.sparse import VertexFeatures, sparse_matmul
from meshmae_jax.ops.spiral import average_along_spirals, convolve, pool_along_spirals, unpool
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.hierarchy import Pooling

type Spirals = Int[np.ndarray, "vertices _"]
MAX_GROUPS = 4  # of channels, in the grouped linear layers and the group normalization
NORM_EPSILON = 1e-5
KERNEL_INIT = nn.initializers.xavier_uniform()
RESIDUAL_SCALE_INIT = nn.initializers.constant(0.1)


class SpiralConv(nn.Module):
    """A convolution on a fixed mesh topology: a linear map of the features along each vertex's spiral.

    Pooling is part of the layer, because the fused operation is several times as fast as two separate ones.

    Attributes:
        features: The number of output channels.
        spirals: The vertex indices (vertices, spiral length) of each vertex's spiral, such as
            `template.spirals[level]` or the result of `make_spirals`.
        kernel_size: The number of spiral entries that the kernel covers.
        dilation: The stride between those entries.
        up: If given, the input is on the next coarser level, and is unpooled with this `template.poolings[level]`.
        down: If given, the output has only the vertices that this `template.poolings[level]` keeps.
        vertices_first: Whether the input and the output have the vertex axis before the batch axis, which avoids two
            transposes.
        dtype: The dtype of the products and the output. Parameters are float32.
    """

    features: int
    spirals: Int[np.ndarray | Array, "_ _"]
    kernel_size: int = 9
    dilation: int = 1
    up: Pooling | None = None
    down: Pooling | None = None
    vertices_first: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array | np.ndarray, "_ _ channels"]) -> Float[Array, "_ _ features"]:
        """Applies the layer.

        Args:
            x: The features (batch, vertices, channels), or (vertices, batch, channels) with `vertices_first`.

        Returns:
            The features (batch, output vertices, features), with the first two axes in the same order as in `x`.

        Raises:
            InputError: If `x` has the wrong number of vertices, or the spirals are too short for the kernel.
        """
        features = jnp.asarray(x if self.vertices_first else x.swapaxes(0, 1), self.dtype)
        expected_count = len(self.up.kept if self.up else self.spirals)
        if len(features) != expected_count:
            raise InputError(f"the layer takes {expected_count:,} vertices, not {len(features):,}")
        kernel_span = (self.kernel_size - 1) * self.dilation + 1
        if kernel_span > self.spirals.shape[1]:
            raise InputError(
                f"kernel_size={self.kernel_size} with dilation={self.dilation} needs spirals of {kernel_span} "
                f"vertices, not {self.spirals.shape[1]}"
            )

        kernel_spirals = np.asarray(self.spirals)[:, : kernel_span : self.dilation]
        features, unpooling = self._prepare_input(features, kernel_spirals)
        kernel = self.param("kernel", KERNEL_INIT, (self.kernel_size * features.shape[2], self.features))
        kernel = kernel.reshape(self.kernel_size, -1, self.features).astype(self.dtype)
        y = convolve(features, kernel_spirals[self.down.kept] if self.down else kernel_spirals, kernel, unpooling)
        y = (y + self.param("bias", nn.initializers.zeros, (self.features,))).astype(self.dtype)
        return y if self.vertices_first else y.swapaxes(0, 1)

    def _prepare_input(self, x: VertexFeatures, kernel_spirals: Spirals) -> tuple[VertexFeatures, Pooling | None]:
        """Returns the features to convolve, and the unpooling that has not been applied to them yet."""
        return x, self.up


class AdaptiveSpiralConv(SpiralConv):
    """A spiral convolution that first adapts its input to each vertex and each mesh.

    It has the arguments, shapes and attributes of `SpiralConv`. Before the convolution it applies four residual steps:
    a grouped linear layer, a gated sum over the kernel's vertices, a pooling along the spiral over a length that it
    predicts for each vertex, and another grouped linear layer. The predicted lengths (batch, vertices), which exclude
    the vertex itself, are sown as `intermediates/length`.

    Attributes:
        rank: The number of channels in those steps, R in the paper. If it differs from the input's, a linear layer
            projects the input first. None means the input's channels.
        weights: The weights of the gated sum: learned for each "vertex" and spiral position, learned for each
            "position" only, or "none" for a mean.
        gate: Whether that sum is multiplied by a linear function of the vertex's own features.
        pooling: Whether to apply the pooling.
        pooled_length: The maximum number of pooled vertices, M in the paper. None means the spirals' length.
        gate_limit: The bound on the gate's magnitude, or 0 for none, as in the paper. Without a bound the layer is
            quadratic, so a deep network's output can overflow for an unusually large input.
    """

    rank: int | None = None
    weights: str = "vertex"
    gate: bool = True
    pooling: bool = True
    pooled_length: int | None = None
    gate_limit: float = 0.0

    def _prepare_input(self, x: VertexFeatures, kernel_spirals: Spirals) -> tuple[VertexFeatures, None]:
        if self.up:
            x = unpool(x, self.up)
        if self.rank not in (None, x.shape[2]):
            x = self._apply_linear("rank", x, self.rank)
        x = self._add_grouped_linear("in", x)
        if self.gate or self.weights != "none":
            x = self._add_gated_sum(x, kernel_spirals)
        if self.pooling:
            x = self._add_pooled_features(x, np.asarray(self.spirals)[:, : self.pooled_length])
        return self._add_grouped_linear("out", x).astype(self.dtype), None

    def _apply_linear(self, name: str, x: VertexFeatures, width: int) -> VertexFeatures:
        kernel = self.param(f"{name}_w", KERNEL_INIT, (x.shape[2], width))
        return x @ kernel.astype(x.dtype) + self.param(f"{name}_b", nn.initializers.zeros, (width,))

    def _add_grouped_linear(self, name: str, x: VertexFeatures) -> VertexFeatures:
        """Computes `x + scale * (x @ W + b)` as one product, where W repeats one block for each group of channels."""
        channel_count = x.shape[2]
        group_count = math.gcd(channel_count, MAX_GROUPS)
        group_size = channel_count // group_count
        block = self.param(f"{name}_w", KERNEL_INIT, (group_size, group_size))
        bias = self.param(f"{name}_b", nn.initializers.zeros, (group_size,))
        scale = self.param(f"{name}_scale", RESIDUAL_SCALE_INIT, (channel_count,))
        residual_matrix = jnp.eye(channel_count) + scale * jnp.kron(jnp.eye(group_count), block)
        return x @ residual_matrix.astype(x.dtype) + scale * jnp.tile(bias, group_count)

    def _add_gated_sum(self, x: VertexFeatures, kernel_spirals: Spirals) -> VertexFeatures:
        """Computes `x[n] + scale * gate(x[n]) * sum over k of weights[n, k] * x[kernel_spirals[n, k]]`."""
        if self.weights == "none":
            weights = jnp.full((1, 1), 1 / self.kernel_size)
        else:
            row_count = len(x) if self.weights == "vertex" else 1
            weights = self.param("vertex_weight", KERNEL_INIT, (row_count, self.kernel_size))
        weighted_sum = sparse_matmul(kernel_spirals, jnp.broadcast_to(weights, kernel_spirals.shape)[..., None], x)
        gate = self._apply_linear("gate", x, x.shape[2]) if self.gate else 1
        if self.gate and self.gate_limit:  # close to the identity for values well below the limit
            gate = self.gate_limit * jnp.tanh(gate / self.gate_limit)
        return x + self.param("gate_scale", nn.initializers.ones, (1,)) * gate * weighted_sum

    def _add_pooled_features(self, x: VertexFeatures, spirals: Spirals) -> VertexFeatures:
        """Adds the normalized sum over a prefix of each spiral, whose length is predicted from the whole spiral."""
        max_length = spirals.shape[1]
        length_fractions = average_along_spirals(self._apply_linear("length", x, 1)[..., 0], spirals)
        lengths = jnp.minimum(max_length * jnp.abs(length_fractions), max_length - 1)
        self.sow("intermediates", "length", lengths.T)
        pooled = self._apply_group_norm(pool_along_spirals(x, spirals, lengths))
        return x + self.param("pool_scale", RESIDUAL_SCALE_INIT, (1,)) * pooled

    def _apply_group_norm(self, x: VertexFeatures) -> VertexFeatures:
        """Normalizes each group of channels over all vertices of each mesh."""
        _, batch_size, channel_count = x.shape
        group_count = math.gcd(channel_count, MAX_GROUPS)

        def compute_group_means(values: VertexFeatures) -> Float[Array, "batch channels"]:
            # Reducing over the vertices first is faster than one reduction over both axes.
            group_means = values.mean(0).reshape(batch_size, group_count, -1).mean(2)
            return group_means.repeat(channel_count // group_count, axis=1)

        centred = x - compute_group_means(x)
        std = jnp.sqrt(compute_group_means(centred**2) + NORM_EPSILON)
        scale = self.param("norm_scale", nn.initializers.ones, (channel_count,)) / std
        return centred * scale + self.param("norm_bias", nn.initializers.zeros, (channel_count,))
