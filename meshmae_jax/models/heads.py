"""The encoder with the heads for segmentation (Liang et al. 2022, section 4.1)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from meshmae_jax.models.embeddings import compute_face_offsets, make_input_projection, normalize_features
from meshmae_jax.models.meshmae import OFFSET_SCALE, Encoder
from meshmae_jax.models.transformer import ComputeConfig, Dense
from meshmae_jax.ops.patch_mesh import average_faces_at_vertices, average_vertices_at_faces, compute_curvatures
from meshmae_jax.spec import Spec
from meshmae_jax.types import Inputs, Tokens
from meshmae_preprocess.features import NORMAL_FEATURES

FACE_WIDTH = 32
CURVATURE_LENGTH = 0.2  # in the mesh's radii; a tighter bend enters logarithmically
type FaceTokens = Float[Array, "rows length 64 face_width"]
type PatchLogits = Float[Array, "rows length classes"]
type FaceLogits = Float[Array, "rows length 64 classes"]


class SegmentationHeads(nn.Module):
    """Predicts logits, or a regression's outputs, for each patch, and refines them for each of its faces."""

    spec: Spec
    compute: ComputeConfig

    @nn.compact
    def __call__(self, tokens: Tokens, inputs: Inputs) -> tuple[PatchLogits, FaceLogits]:
        class_count, dtype, zeros = self.spec.output_count, self.compute.dtype, nn.initializers.zeros
        if inputs.mesh_inputs is not None:
            tokens += Dense(tokens.shape[-1], dtype, zeros, name="mesh_inputs")(inputs.mesh_inputs)
        patch_logits = Dense(class_count, kernel_init=zeros, name="patch")(tokens)

        offsets = compute_face_offsets(inputs) / OFFSET_SCALE
        face_inputs = jnp.concatenate([normalize_features(inputs.features, self.spec), offsets], -1)
        # This sum is a linear layer on the concatenation of a face's inputs and its token, without 64 token copies.
        face_tokens = Dense(FACE_WIDTH, dtype=dtype, name="face_embedding")(face_inputs)
        face_tokens += Dense(FACE_WIDTH, dtype=dtype, name="token")(tokens)[:, :, None]
        if inputs.face_inputs is not None:
            face_tokens += make_input_projection(FACE_WIDTH, dtype)(inputs.face_inputs)

        coarse_logits = patch_logits[:, :, None]
        if self.spec.model.face_slopes:
            # The token predicts each logit's spatial gradient, so that a class boundary can cross the patch.
            slopes = Dense(3 * class_count, dtype=dtype, kernel_init=zeros, name="slopes")(tokens)
            axis_slopes = [array[:, :, None] for array in jnp.split(slopes, 3, axis=-1)]
            coarse_logits += sum(offsets[..., axis, None] * axis_slopes[axis] for axis in range(3))
        if self.spec.model.face_layers:
            coarse_outputs = jax.lax.stop_gradient(coarse_logits)
            probabilities = jax.nn.softmax(coarse_outputs) if self.spec.classes else coarse_outputs
            face_tokens += Dense(FACE_WIDTH, dtype=dtype, name="probabilities")(probabilities)
            face_tokens = FaceConvolutions(self.spec.model.face_layers, dtype, name="convolutions")(face_tokens, inputs)
        residuals = Dense(class_count, dtype=dtype, kernel_init=zeros, name="face")(nn.relu(face_tokens))
        return patch_logits, coarse_logits + residuals


class FaceConvolutions(nn.Module):
    """Adds signed curvature, which MeshMAE's features lack, and mixes each face with those that share its vertices."""

    depth: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, face_tokens: FaceTokens, inputs: Inputs) -> FaceTokens:
        assert inputs.vertex_ids is not None
        x, offsets, normals = (
            jnp.moveaxis(array, 2, 0) for array in (face_tokens, inputs.offsets, inputs.features[..., NORMAL_FEATURES])
        )
        curvatures = jnp.arcsinh(CURVATURE_LENGTH * compute_curvatures(offsets, normals, inputs.vertex_ids))
        x += Dense(FACE_WIDTH, self.dtype, name="curvature")(curvatures)
        for index in range(self.depth):
            vertex_values = average_faces_at_vertices(nn.relu(x), inputs.vertex_ids)
            vertex_values = nn.relu(Dense(2 * FACE_WIDTH, self.dtype, name=f"layer_{index}_in")(vertex_values))
            x += average_vertices_at_faces(Dense(FACE_WIDTH, self.dtype, name=f"layer_{index}_out")(vertex_values))
        return jnp.moveaxis(x, 0, 2)


class Segmenter(nn.Module):
    """The encoder followed by the segmentation heads."""

    spec: Spec
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(self, inputs: Inputs) -> tuple[PatchLogits, FaceLogits]:
        tokens = Encoder(self.spec, self.compute, name="encoder")(inputs)
        return SegmentationHeads(self.spec, self.compute, name="head")(tokens, inputs)
