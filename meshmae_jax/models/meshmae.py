"""The Mesh Transformer, and the masked autoencoder that pretrains it (Liang et al. 2022, section 3)."""

from typing import NamedTuple, cast

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshmae_jax.models.embeddings import PositionEmbedding, make_input_projection, normalize_features, order_faces
from meshmae_jax.models.transformer import Block, ComputeConfig, CrossTransformer, Dense, LayerNorm, Transformer
from meshmae_jax.ops.attention import AttentionConfig, TokenLocations
from meshmae_jax.ops.masking import select_masked, select_visible
from meshmae_jax.ops.segments import segment_max, segment_mean
from meshmae_jax.spec import Spec
from meshmae_jax.types import Inputs, Masking, Params, Segments, Tokens
from meshmae_preprocess.features import NUM_FEATURES
from meshmae_preprocess.patches import FACES_PER_PATCH, VERTICES_PER_PATCH

OFFSET_SCALE = 0.1  # a typical patch radius; layers receive and predict offsets in this unit


class Encoder(nn.Module):
    """The Mesh Transformer, which computes one token for each patch.

    Attention stays within each mesh, so a mesh's tokens do not depend on the other meshes in the batch. With
    `capture_intermediates=True`, the output of block N is under `transformer/block_N`.

    Attributes:
        spec: The architecture and the feature statistics, such as `model.spec` of a loaded model. The matching
            parameters are `model.params["encoder"]`.
        compute: The dtype and the attention implementation. The default is float32, on any back end.
    """

    spec: Spec
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(self, inputs: Inputs) -> Tokens:
        """Encodes a packed batch.

        Args:
            inputs: The patches in the model's coordinates, from `model.task.inputs(batch)`. Each field has the shape
                (rows, length, ...).

        Returns:
            The tokens (rows, length, spec.model.width) in `compute.dtype`, after the final layer normalization.
            Those in padding columns, where `inputs.segments` is -1, have no meaning.
        """
        model, dtype = self.spec.model, self.compute.dtype
        features = order_faces(normalize_features(inputs.features, self.spec), inputs.patch_index, model.face_order)
        tokens = Dense(model.width, dtype=dtype, name="patch")(features.reshape(*features.shape[:2], -1))
        tokens = LayerNorm(dtype=dtype, name="patch_norm")(tokens)
        if inputs.face_inputs is not None:
            face_inputs = order_faces(inputs.face_inputs, inputs.patch_index, model.face_order)
            tokens += make_input_projection(model.width, dtype)(face_inputs.reshape(*tokens.shape[:2], -1))
        tokens += PositionEmbedding(model.position, model.width, dtype, name="position")(inputs)
        attention = _make_attention_config(self.spec, self.compute, model.window)
        transformer = Transformer(model.depth, model.heads, self.compute, attention, name="transformer")
        return transformer(tokens, _get_locations(inputs))


def compute_layer_tokens(encoder: Encoder, params: Params, inputs: Inputs) -> list[Tokens]:
    """Returns each block's tokens after the final layer normalization, as an encoder that ends there would."""
    _, state = encoder.apply(
        {"params": params}, inputs, capture_intermediates=lambda module, _: isinstance(module, Block)
    )
    blocks, norm_params = state["intermediates"]["transformer"], {"params": params["transformer"]["norm"]}
    outputs = [blocks[f"block_{index}"]["__call__"][0] for index in range(encoder.spec.model.depth)]
    return [cast(Tokens, LayerNorm(dtype=encoder.compute.dtype).apply(norm_params, tokens)) for tokens in outputs]


def _make_attention_config(spec: Spec, compute: ComputeConfig, window: int) -> AttentionConfig:
    return AttentionConfig(float(spec.model.locality), spec.model.falloff, window, compute.attention)


def _get_locations(inputs: Inputs) -> TokenLocations:
    return TokenLocations(inputs.segments, inputs.centres)


def pool_tokens(
    tokens: Tokens, segments: Segments, max_segments: int, spec: Spec
) -> Float[Array, "rows segments width"]:
    """Reduces each mesh's tokens to one float32 embedding, according to `model.pooling`."""
    reduce_segments = segment_max if spec.model.pooling == "max" else segment_mean
    return reduce_segments(tokens.astype(jnp.float32), segments, max_segments)


class PatchReconstruction(NamedTuple):
    """The faces and vertices of the patches in the last columns of a masking's order."""

    features: Float[Array, "rows max_masked 64 10"]
    offsets: Float[Array, "rows max_masked 45 3"]


class Decoder(nn.Module):
    """Predicts the masked patches from their positions and the visible patches' tokens."""

    spec: Spec
    compute: ComputeConfig

    @nn.compact
    def __call__(
        self, encoded: Float[Array, "rows max_visible width"], inputs: Inputs, masking: Masking
    ) -> PatchReconstruction:
        model, dtype, width = self.spec.model, self.compute.dtype, self.spec.model.decoder_width
        row_count, length = inputs.segments.shape
        max_visible, max_masked = masking.visible.shape[1], masking.masked.shape[1]
        mask_token = self.param("mask_token", nn.initializers.normal(0.02), (width,)).astype(dtype)
        embedded = Dense(width, dtype=dtype, name="embed")(encoded)
        embed_positions = PositionEmbedding(model.position, width, dtype, name="position")
        stack = model.decoder_depth, model.decoder_heads, self.compute

        if model.decoder_attention == "cross":
            visible, masked = select_visible(inputs, masking), select_masked(inputs, masking)
            attention = _make_attention_config(self.spec, self.compute, window=0)
            tokens = CrossTransformer(*stack, attention, name="transformer")(
                mask_token + embed_positions(masked),
                _get_locations(masked),
                embedded + embed_positions(visible),
                _get_locations(visible),
            )
        else:
            leading_tokens = jnp.where(masking.visible[..., None], embedded, mask_token)
            trailing_tokens = jnp.broadcast_to(mask_token, (row_count, length - max_visible, width))
            tokens = jnp.concatenate([leading_tokens, trailing_tokens], axis=1) + embed_positions(inputs)
            attention = AttentionConfig(implementation=self.compute.attention)
            tokens = Transformer(*stack, attention, name="transformer")(tokens, _get_locations(inputs), max_masked)

        features = Dense(FACES_PER_PATCH * NUM_FEATURES, dtype=dtype, name="features")(tokens).astype(jnp.float32)
        offsets = Dense(VERTICES_PER_PATCH * 3, dtype=dtype, name="offsets")(tokens).astype(jnp.float32)
        return PatchReconstruction(
            features=features.reshape(row_count, max_masked, FACES_PER_PATCH, NUM_FEATURES),
            offsets=OFFSET_SCALE * offsets.reshape(row_count, max_masked, VERTICES_PER_PATCH, 3),
        )


class MaskedAutoencoder(nn.Module):
    """Encodes only the visible patches, and decodes the masked ones. `inputs` must be in the masking's order."""

    spec: Spec
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(self, inputs: Inputs, masking: Masking) -> PatchReconstruction:
        encoded = Encoder(self.spec, self.compute, name="encoder")(select_visible(inputs, masking))
        return Decoder(self.spec, self.compute, name="decoder")(encoded, inputs, masking)
