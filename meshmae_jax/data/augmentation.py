"""Random changes of shape and pose, sampled for each mesh on the device."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.spatial.transform import Rotation
from jaxtyping import Array, Float, Int, Key

from meshmae_jax.ops.segments import take_columns
from meshmae_jax.types import Inputs, Segments
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.features import NORMAL_FEATURES

ROTATIONS = ("none", "flip", "x", "y", "z", "any")
# The diagonals of the identity and of the rotations by 180 degrees about x, y and z.
FLIP_SIGNS = ((1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1))
DEFORMATION_STREAM, ROTATION_STREAM = 0, 1  # folded into a mesh's key, to give independent random numbers
TAIL_PROBABILITY = 0.0025  # cut from each end of the distribution of the scale factors
MIN_SCALE_FACTOR = 0.1


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment.*` fields of a config."""

    scale: float = 0.0  # the standard deviation of each axis's scale factor, whose mean is 1
    deformation: float = 0.0  # the largest displacement of a corner of the unit cube along an axis
    rotation: str = "none"

    def __post_init__(self) -> None:
        if self.rotation not in ROTATIONS:
            raise InputError(f"augment.rotation must be one of {', '.join(ROTATIONS)}, not {self.rotation!r}")


def _sample_per_mesh(
    keys: Key[Array, "rows segments"], stream: int, distribution: Callable[..., Array], shape: tuple[int, ...]
) -> Float[Array, "rows segments ..."]:
    return jax.vmap(jax.vmap(lambda key: distribution(jax.random.fold_in(key, stream), shape)))(keys)


def deform_vertices(
    keys: Key[Array, "rows segments"],
    vertices: Float[Array, "rows length 45 3"],
    segments: Segments,
    augmentation: Augmentation,
) -> Float[Array, "rows length 45 3"]:
    """Applies a free-form deformation whose control points are the unit cube's corners, then scales each axis."""
    if not augmentation.scale and not augmentation.deformation:
        return vertices
    # Each mesh has a uniform random vector for each of the 8 corners, and one more for the scale factors.
    noise = _sample_per_mesh(keys, DEFORMATION_STREAM, jax.random.uniform, (9, 3))
    displacements = take_columns(augmentation.deformation * (2 * noise[:, :, :8] - 1), segments)
    quantiles = TAIL_PROBABILITY + (1 - 2 * TAIL_PROBABILITY) * noise[:, :, 8]
    scale_factors = 1 + augmentation.scale * jax.scipy.special.ndtri(quantiles)  # a truncated normal distribution
    scale_factors = take_columns(jnp.maximum(scale_factors, MIN_SCALE_FACTOR), segments)

    # Each coordinate is an array of its own, because XLA does not vectorize over a last axis of 3.
    coordinates, deformed = jax.lax.optimization_barrier(jnp.unstack(vertices, axis=-1)), []
    for axis in range(3):
        values = [displacements[:, :, corner, axis, None] for corner in range(8)]
        for weight in reversed(coordinates):  # trilinear interpolation: along z, then y, then x
            values = [low + weight * (high - low) for low, high in itertools.batched(values, 2)]
        deformed.append((coordinates[axis] + values[0]) * scale_factors[:, :, axis, None])
    return jnp.stack(jax.lax.optimization_barrier(deformed), axis=-1)


def rotate_180_degrees(inputs: Inputs, indices: Int[Array, "rows segments"]) -> Inputs:
    """Rotates each mesh about x, y or z if its index modulo 4 is 1, 2 or 3, and leaves it unchanged if that is 0."""
    signs = take_columns(jnp.array(FLIP_SIGNS, jnp.float32)[indices % len(FLIP_SIGNS)], inputs.segments)
    return inputs._replace(
        features=inputs.features.at[..., NORMAL_FEATURES].multiply(signs[:, :, None]),
        centres=inputs.centres * signs,
        offsets=inputs.offsets * signs[:, :, None],
    )


def sample_rotations(keys: Key[Array, "rows segments"], kind: str) -> Float[Array, "rows segments 3 3"]:
    """Samples uniformly from the four flips ("flip"), the rotations about one axis ("x", "y", "z"), or all ("any")."""
    # A normalized Gaussian quaternion (w, x, y, z) is a uniform rotation, also within a subspace of the quaternions.
    quaternions = _sample_per_mesh(keys, ROTATION_STREAM, jax.random.normal, (4,))
    if kind == "flip":
        quaternions = jax.nn.one_hot(quaternions.argmax(-1), 4)
    elif kind != "any":
        quaternions *= jnp.array([1, kind == "x", kind == "y", kind == "z"])
    return Rotation.from_quat(jnp.roll(quaternions, -1, axis=-1)).as_matrix()  # it expects (x, y, z, w)
