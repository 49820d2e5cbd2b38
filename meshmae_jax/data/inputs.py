"""Converts a batch's geometry to a model's inputs on the device: augmentation, features and normalization."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from meshmae_jax.data.augmentation import Augmentation, deform_vertices, sample_rotations
from meshmae_jax.ops.segments import segment_sum, take_columns
from meshmae_jax.types import PADDING, AnyBatch, Batch, Frames, Inputs, Segments
from meshmae_preprocess.features import NORMAL_FEATURES, compute_face_features, compute_patch_centres

MIN_AREA, MIN_VARIANCE = 1e-20, 1e-6  # they keep the frame of an empty segment finite


def make_example_keys(key: Key[Array, ""], batch: AnyBatch) -> Key[Array, "rows segments"]:
    """Derives a key from each mesh's id, so that it depends on neither the packing nor the number of devices."""
    return jax.vmap(jax.vmap(lambda example_id: jax.random.fold_in(key, example_id)))(batch.example_ids)


def make_inputs(
    batch: Batch, frame: str, augmentation: Augmentation | None = None, keys: Key[Array, "rows segments"] | None = None
) -> tuple[Inputs, Frames]:
    """Returns the model's inputs, and the transform of each mesh into their coordinates.

    `frame` is the config's `model.frame`. The meshes are augmented if both `augmentation` and `keys` are given.
    """
    vertices, segments = batch.vertices, batch.segments
    if augmentation and keys is not None:
        vertices = deform_vertices(keys, vertices, segments, augmentation)
    features = _compute_features(vertices, batch.vertex_ids)
    centres = compute_patch_centres(vertices)

    patch_areas = features[..., 0].sum(-1)
    frames = _compute_frames(patch_areas, centres, segments, batch.example_ids.shape[1], frame)
    is_rotated = frame == "principal"
    if augmentation and keys is not None and augmentation.rotation != "none":
        rotations = sample_rotations(keys, augmentation.rotation)
        frames = frames._replace(axes=_transform_vectors(frames.axes, rotations[:, :, None]))
        is_rotated = True

    mesh_centres, axes, radii = (take_columns(field, segments) for field in frames)
    areas, normals, invariants = jnp.split(features, [NORMAL_FEATURES.start, NORMAL_FEATURES.stop], axis=-1)
    offsets = (vertices - centres[:, :, None]) / radii[..., None, None]
    centres = (centres - mesh_centres) / radii[..., None]
    if is_rotated:
        normals = _transform_vectors(normals, axes[:, :, None])
        offsets = _transform_vectors(offsets, axes[:, :, None])
        centres = _transform_vectors(centres, axes)
    features = jnp.concatenate([areas / radii[..., None, None] ** 2, normals, invariants], axis=-1)

    valid_mask = batch.patch_index != PADDING
    features = jnp.where(valid_mask[..., None, None], features, 0)
    centres = jnp.where(valid_mask[..., None], centres, 0)
    mesh_inputs = None if batch.mesh_inputs is None else take_columns(batch.mesh_inputs, segments)
    other_fields = segments, batch.patch_index, batch.face_inputs, batch.vertex_ids, mesh_inputs
    return Inputs(features, centres, offsets, *other_fields), frames


@jax.jit  # so that a process traces and lowers it once for each layout, and not in each program
@jax.vmap
def _compute_features(
    vertices: Float[Array, "length 45 3"], vertex_ids: Int[Array, "length 45"]
) -> Float[Array, "length 64 10"]:
    return compute_face_features(vertices, vertex_ids, _sum_by_id, jax.lax.optimization_barrier)


def _sum_by_id(values: Float[Array, "3 count"], ids: Int[Array, " count"]) -> Float[Array, "3 count"]:
    """Replaces each vector with the sum of all vectors that have its id."""
    totals = jnp.zeros_like(values.T).at[ids].add(values.T, mode="promise_in_bounds")
    return totals.at[ids].get(mode="promise_in_bounds").T


def _transform_vectors(vectors: Float[Array, "... 3"], matrices: Float[Array, "... 3 3"]) -> Float[Array, "... 3"]:
    """Computes `vectors @ matrices` elementwise, because accelerators round the operands of a matrix product."""
    x, y, z = (vectors[..., axis, None] * matrices[..., axis, :] for axis in range(3))
    return x + y + z


def _compute_frames(
    areas: Float[Array, "rows length"],
    centres: Float[Array, "rows length 3"],
    segments: Segments,
    max_segments: int,
    frame: str,
) -> Frames:
    """Computes each mesh's frame from the moments of its surface, which unlike a bounding box rotate with the mesh."""
    shape = (len(areas), max_segments)
    identity = jnp.broadcast_to(jnp.eye(3), (*shape, 3, 3))
    if frame == "reference":
        return Frames(jnp.zeros((*shape, 3)), identity, jnp.ones(shape))

    mesh_areas = jnp.maximum(segment_sum(areas, segments, max_segments), MIN_AREA)
    weights = (areas / take_columns(mesh_areas, segments))[..., None]
    centroid = segment_sum(weights * centres, segments, max_segments)
    offsets = centres - take_columns(centroid, segments)
    covariance = segment_sum((weights * offsets)[..., None] * offsets[..., None, :], segments, max_segments)
    radius = jnp.sqrt(jnp.maximum(jnp.trace(covariance, axis1=-2, axis2=-1), MIN_VARIANCE))
    if frame == "centred":
        return Frames(centroid, identity, radius)

    # The axes are the eigenvectors, by increasing variance. The third moment along each one determines its sign.
    _, axes = jnp.linalg.eigh(covariance)
    coordinates = _transform_vectors(offsets, take_columns(axes, segments))
    third_moments = segment_sum(weights * coordinates**3, segments, max_segments)
    axes *= jnp.where(third_moments < 0, -1.0, 1.0)[..., None, :]
    right_handed_axes = axes.at[..., 0].set(jnp.cross(axes[..., 1], axes[..., 2]))
    return Frames(centroid, right_handed_axes, radius)
