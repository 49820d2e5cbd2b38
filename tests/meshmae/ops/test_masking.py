import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshmae_jax.ops.masking import sample_masking
from meshmae_jax.types import PADDING

LENGTH, MAX_SEGMENTS = 96, 3
compiled_sample_masking = jax.jit(sample_masking, static_argnums=(3, 4))


def make_row(sizes):
    segments, patch_index = np.full((2, 1, LENGTH), PADDING, np.int32)
    segments[0, : sum(sizes)] = np.arange(len(sizes)).repeat(sizes)
    patch_index[0, : sum(sizes)] = np.concatenate([np.arange(size) for size in sizes])
    return segments, patch_index


@given(st.lists(st.integers(8, 32), min_size=1, max_size=MAX_SEGMENTS), st.sampled_from([0.25, 0.5, 0.7]))
def test_sample_masking_masks_same_fraction_of_each_mesh(sizes, ratio):
    segments, patch_index = make_row(sizes)
    keys = jax.random.split(jax.random.key(0), (1, MAX_SEGMENTS))
    [order], [visible], [masked] = jax.device_get(compiled_sample_masking(keys, segments, patch_index, ratio))
    ordered_segments, visible_counts = segments[0, order], np.floor(np.array(sizes) * (1 - ratio) + 1e-9)
    assert sorted(order) == list(range(LENGTH))
    np.testing.assert_array_equal(np.bincount(ordered_segments[: len(visible)][visible]), visible_counts)
    np.testing.assert_array_equal(np.bincount(ordered_segments[-len(masked) :][masked]), sizes - visible_counts)


@given(st.lists(st.integers(8, 32), min_size=1, max_size=MAX_SEGMENTS))
def test_sample_masking_predicts_fraction_of_masked_patches(sizes):
    segments, patch_index = make_row(sizes)
    keys = jax.random.split(jax.random.key(0), (1, MAX_SEGMENTS))
    [order], [visible], [masked] = jax.device_get(compiled_sample_masking(keys, segments, patch_index, 0.8, 0.25))
    predicted_columns = order[-len(masked) :][masked]
    np.testing.assert_array_equal(np.bincount(segments[0, predicted_columns]), np.ceil(np.array(sizes) / 5))
    assert not np.isin(predicted_columns, order[: len(visible)][visible]).any()


def test_sample_masking_masks_each_patch_equally_often():
    row_count = 1000
    segments, patch_index = (array.repeat(row_count, axis=0) for array in make_row([40, 56]))
    keys = jax.random.split(jax.random.key(0), (row_count, 2))
    order, _, masked = jax.device_get(compiled_sample_masking(keys, segments, patch_index, 0.75))
    masked_columns = order[:, -masked.shape[1] :][masked]
    np.testing.assert_allclose(np.bincount(masked_columns) / row_count, 0.75, atol=0.06)
