"""Prepares a patch's features and embeds its position, with the paper's ablations of both."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshmae_jax.models.transformer import Dense, Mlp
from meshmae_jax.spec import Spec
from meshmae_jax.types import Inputs, Tokens
from meshmae_preprocess.patches import FACES_PER_PATCH, PATCH_FACES, PATCH_GRID

INPUT_PROJECTION = "inputs"
POSITION_HIDDEN_WIDTH = 128
POSITION_TABLE_SIZE = 256  # patch indices wrap around at this size
SQRT_EPSILON = 1e-4  # limits the amplification of rounding errors where two normals are equal


def transform_features(features: Float[Array | np.ndarray, "*faces 10"]) -> Float[Array, "*faces 10"]:
    """Replaces the area with its square root, and each dot product of two unit normals with their distance.

    Most dot products are just below 1 and areas have a long tail, so outliers dominate the variance of both.
    """
    areas, normals_and_angles, dot_products = jnp.split(features, [1, 7], axis=-1)
    squared_distances = jnp.maximum(2 - 2 * dot_products, 0)  # |a - b|^2 = 2 - 2 a.b
    return jnp.concatenate([jnp.sqrt(areas), normals_and_angles, jnp.sqrt(squared_distances + SQRT_EPSILON)], axis=-1)


def normalize_features(features: Float[Array, "*faces 10"], spec: Spec) -> Float[Array, "*faces 10"]:
    """Transforms the features if `model.features` says so, and standardizes them with the spec's statistics."""
    if spec.model.features == "conditioned":
        features = transform_features(features)
    return (features - np.array(spec.feature_mean, np.float32)) / np.array(spec.feature_std, np.float32)


def order_faces(
    features: Float[Array, "rows length 64 channels"], patch_index: Int[Array, "rows length"], order: str
) -> Float[Array, "rows length 64 channels"]:
    """Permutes the faces of each patch according to `order`, the config's `model.face_order`."""
    if order == "original":
        return features
    if order == "random":
        # Stored weights depend on these permutations, so they come from RandomState, whose output never changes.
        permutations = np.random.RandomState(0).rand(POSITION_TABLE_SIZE, FACES_PER_PATCH).argsort(axis=1)
        face_indices = jnp.asarray(permutations)[patch_index % POSITION_TABLE_SIZE]
        return jnp.take_along_axis(features, face_indices[..., None], axis=2)
    return features[:, :, _make_rotated_face_order(1 if order == "rotate_left" else 2)]


def _make_rotated_face_order(corner_shift: int) -> Int[np.ndarray, "64"]:
    """Returns the order that the faces would have if the subdivision had started from another corner of the patch."""
    barycentric_centres = PATCH_GRID[PATCH_FACES].sum(axis=1)
    rotated_centres = np.roll(barycentric_centres, corner_shift, axis=1)
    is_same_face = (rotated_centres[:, None] == barycentric_centres).all(axis=2)
    return is_same_face.argmax(axis=1)


def compute_face_offsets(inputs: Inputs) -> Float[Array, "rows length 64 3"]:
    """Returns the vector from each patch's centre to the centre of each of its faces."""
    a, b, c = (inputs.offsets[:, :, vertex_indices] for vertex_indices in PATCH_FACES.T)
    return (a + b + c) / 3


def make_input_projection(width: int, dtype: DTypeLike) -> nn.Module:
    """Returns the layer for `data.inputs`. It starts at zero, so a model that was trained without them is unchanged."""
    return Dense(width, dtype, nn.initializers.zeros, name=INPUT_PROJECTION)


class PositionEmbedding(nn.Module):
    """Embeds the position of each patch. `kind` is the config's `model.position`."""

    kind: str
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, inputs: Inputs) -> Tokens:
        if self.kind == "learned":
            table = self.param("table", nn.initializers.normal(0.02), (POSITION_TABLE_SIZE, self.width))
            return table[inputs.patch_index % POSITION_TABLE_SIZE].astype(self.dtype)
        mlp = Mlp(POSITION_HIDDEN_WIDTH, self.width, self.dtype, name="mlp")
        if self.kind == "centre":
            return mlp(inputs.centres)
        face_centres = inputs.centres[:, :, None] + compute_face_offsets(inputs)
        if self.kind == "face_max":
            return mlp(face_centres).max(axis=2)
        return mlp(face_centres.reshape(*face_centres.shape[:2], -1))
