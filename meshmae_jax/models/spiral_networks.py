"""The autoencoder and the correspondence network of Babiloni et al. 2023.

Their inputs and outputs have the batch axis first. Between their layers, the vertex axis is first.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshmae_jax.models.spiral_layers import AdaptiveSpiralConv, SpiralConv
from meshmae_jax.models.transformer import Dense
from meshmae_jax.ops.sparse import VertexFeatures
from meshmae_jax.spec import SpiralSpec
from meshmae_jax.types import Codes, Positions
from meshmae_preprocess.template import LEVELS

CORRESPONDENCE_LAYERS = 3


@jax.custom_jvp
def elu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Computes y = ELU(x). Its derivative is min(y, 0) + 1, so the backward pass needs no exponential."""
    return jnp.where(x > 0, x, jnp.exp(x) - 1)


elu.defjvps(lambda dx, y, _: dx * (jnp.minimum(y, 0) + 1))
ACTIVATIONS: dict[str, Any] = {"elu": elu, "relu": nn.relu, "gelu": nn.gelu, "identity": lambda x: x}


class _SpiralNetwork(nn.Module):
    """A module that builds its convolutions from a spec."""

    spec: SpiralSpec
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def _apply_convolution(
        self, x: VertexFeatures, level: int, features: int, is_adaptive: bool, **overrides: Any
    ) -> VertexFeatures:
        model, template = self.spec.model, self.spec.template
        options = {"kernel_size": model.kernel_size, "dilation": model.dilation, "dtype": self.dtype, **overrides}
        if is_adaptive:
            options |= {name: getattr(model, name) for name in ("weights", "gate", "gate_limit", "pooling")}
            options |= {
                "rank": model.compute_rank(x.shape[2]),
                "pooled_length": model.compute_pooled_length(level, template),
            }
        layer_type = AdaptiveSpiralConv if is_adaptive else SpiralConv
        return layer_type(features, template.spirals[level], vertices_first=True, **options)(x)

    @nn.nowrap
    def _apply_level(self, x: VertexFeatures, level: int, **pooling: Any) -> VertexFeatures:
        """Applies the autoencoder's convolution and activation on `level`. `pooling` is the layer's `up` or `down`."""
        model = self.spec.model
        x = self._apply_convolution(
            x, level, model.widths[level], model.is_adaptive(level), name=f"level_{level}", **pooling
        )
        return ACTIVATIONS[model.activation](x)


class Encoder(_SpiralNetwork):
    """Maps normalized vertex positions to a latent code."""

    @nn.compact
    def __call__(self, positions: Positions) -> Codes:
        x = positions.swapaxes(0, 1)
        for level in range(LEVELS):
            x = self._apply_level(x, level, down=self.spec.template.poolings[level])
        return Dense(self.spec.model.latent, name="to_code")(x.swapaxes(0, 1).reshape(len(positions), -1))


class Decoder(_SpiralNetwork):
    """Maps a latent code to normalized vertex positions, in float32."""

    @nn.compact
    def __call__(self, codes: Codes) -> Positions:
        template, coarsest_width = self.spec.template, self.spec.model.widths[-1]
        x = Dense(template.level_sizes[-1] * coarsest_width, name="from_code")(codes)
        x = x.reshape(len(codes), -1, coarsest_width).swapaxes(0, 1)
        for level in reversed(range(LEVELS)):
            x = self._apply_level(x, level, up=template.poolings[level])
        x = self._apply_convolution(x, level=0, features=3, is_adaptive=False, name="to_positions", dtype=jnp.float32)
        return x.swapaxes(0, 1)


class Autoencoder(_SpiralNetwork):
    """The encoder followed by the decoder."""

    def setup(self) -> None:
        self.encoder, self.decoder = Encoder(self.spec, self.dtype), Decoder(self.spec, self.dtype)

    def __call__(self, positions: Positions) -> Positions:
        return self.decoder(self.encoder(positions))


class DescriptorEncoder(_SpiralNetwork):
    """Computes a descriptor of each vertex. Its convolutions are on level 0, adaptive unless `variant` is static."""

    @nn.compact
    def __call__(self, positions: Positions) -> Float[Array, "batch vertices width"]:
        model = self.spec.model
        width, activation, is_adaptive = model.widths[0], ACTIVATIONS[model.activation], model.variant != "static"
        x = (jnp.ones_like(positions) if model.constant_input else positions).swapaxes(0, 1)
        x = activation(Dense(width, name="first")(x))
        for index in range(CORRESPONDENCE_LAYERS):
            x = activation(self._apply_convolution(x, 0, width, is_adaptive, name=f"layer_{index}"))
        return activation(Dense(width, name="last")(x)).swapaxes(0, 1)


class CorrespondenceNetwork(_SpiralNetwork):
    """Classifies vertices by the template vertex that they correspond to."""

    def setup(self) -> None:
        self.encoder, self.head = DescriptorEncoder(self.spec, self.dtype), Dense(len(self.spec.template.vertices))

    def __call__(
        self,
        positions: Positions,
        query_indices: Int[Array, "batch queries"],
        dropout_scale: Float[Array, "batch queries width"] | float = 1.0,
    ) -> Float[Array, "batch queries vertices"]:
        """Returns the logits of the query vertices only, since those of all vertices take quadratic memory."""
        descriptors = jnp.take_along_axis(self.encoder(positions), query_indices[..., None], axis=1)
        return self.head(dropout_scale * descriptors)
