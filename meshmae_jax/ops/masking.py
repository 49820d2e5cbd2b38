"""Random patch masking, which masks the same fraction of each mesh in a packed row."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key, UInt32

from meshmae_jax.ops.segments import take_columns
from meshmae_jax.types import PADDING, Inputs, Masking, Segments

RATIO_DENOMINATOR = 1000  # ratios are whole thousandths, so that the host and the device round alike
INDEX_BITS = 12  # enough for the index of a patch within its mesh
VISIBLE, UNUSED, MASKED = 0, 1, 2  # the groups of columns, in their sorted order


def sample_masking(
    keys: Key[Array, "rows segments"],
    segments: Segments,
    patch_index: Int[Array, "rows length"],
    ratio: float,
    predicted_fraction: float = 1.0,
) -> Masking:
    """Chooses floor(n * (1 - ratio)) of each mesh's n patches to stay visible, uniformly at random.

    A random `predicted_fraction` of the others are the result's masked patches, and the rest are in neither group.
    """
    length, max_segments = segments.shape[1], keys.shape[1]
    visible_numerator = RATIO_DENOMINATOR - round(ratio * RATIO_DENOMINATOR)
    unmasked_numerator = RATIO_DENOMINATOR - max(1, round(ratio * predicted_fraction * RATIO_DENOMINATOR))

    # Ranking a mesh's patches by distinct random priorities shuffles them. The first ranks stay visible.
    priorities = _sample_priorities(keys, segments, patch_index)
    is_same_mesh = segments[:, :, None] == segments[:, None, :]
    has_lower_priority = priorities[:, None, :] < priorities[:, :, None]
    ranks = (is_same_mesh & has_lower_priority).sum(-1)
    patch_counts = is_same_mesh.sum(-1)
    is_visible = ranks < patch_counts * visible_numerator // RATIO_DENOMINATOR
    is_masked = ranks >= patch_counts * unmasked_numerator // RATIO_DENOMINATOR
    groups = jnp.select([segments == PADDING, is_visible, is_masked], [UNUSED, VISIBLE, MASKED], UNUSED)

    order = jnp.argsort(groups, axis=1, stable=True)
    sorted_groups = take_columns(groups, order)
    # Each mesh rounds its visible count down and its masked count up. A sum of k ceilings exceeds the ceiling of the
    # sum by at most k - 1.
    max_visible = max(1, length * visible_numerator // RATIO_DENOMINATOR)
    max_masked = min(length, length - length * unmasked_numerator // RATIO_DENOMINATOR + max_segments - 1)
    return Masking(order, sorted_groups[:, :max_visible] == VISIBLE, sorted_groups[:, length - max_masked :] == MASKED)


def _sample_priorities(
    keys: Key[Array, "rows segments"], segments: Segments, patch_index: Int[Array, "rows length"]
) -> UInt32[Array, "rows length"]:
    """Returns a random number for each patch that depends only on its mesh's key and its index in that mesh."""

    def make_row_keys(mesh_keys: Array, row_segments: Array, row_indices: Array) -> Array:
        return jax.vmap(lambda segment, index: jax.random.fold_in(mesh_keys[segment], index))(row_segments, row_indices)

    patch_keys = jax.vmap(make_row_keys)(keys, jnp.maximum(segments, 0), patch_index)
    random_bits = jax.random.key_data(patch_keys)[..., 0]
    high_bits = random_bits >> INDEX_BITS << INDEX_BITS
    return high_bits | patch_index.astype(jnp.uint32)  # the index in the low bits breaks ties


def select_visible(inputs: Inputs, masking: Masking) -> Inputs:
    """Returns the first columns of `inputs`, which are in the masking's order. Only visible patches keep a segment."""
    selected = jax.tree.map(lambda values: values[:, : masking.visible.shape[1]], inputs)
    return selected._replace(segments=jnp.where(masking.visible, selected.segments, PADDING))


def select_masked(inputs: Inputs, masking: Masking) -> Inputs:
    """Returns the last columns of `inputs`. Only the patches to predict keep a segment."""
    selected = jax.tree.map(lambda values: values[:, -masking.masked.shape[1] :], inputs)
    return selected._replace(segments=jnp.where(masking.masked, selected.segments, PADDING))
