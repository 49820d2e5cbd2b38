import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshmae_jax.ops.attention import (
    WINDOW_DIRECTIONS,
    AttentionConfig,
    TokenLocations,
    compute_attention,
    compute_fused_attention,
    compute_windowed_attention,
)
from model_helpers import assert_values_and_gradients_match, sample_normal


def make_locations(seed, segments):
    return TokenLocations(jnp.array([segments]), jnp.array(sample_normal(seed, 1, len(segments), 3)))


@pytest.mark.parametrize(("falloff", "penalize"), [("linear", lambda x: x), ("quadratic", lambda x: x**2 / 2)])
def test_each_head_has_its_own_slope(falloff, penalize):
    centres = jnp.array([[[0, 0, 0], [0.3, 0.4, 0], [0, 0, 1], [0, 0, 0]]])
    locations, zeros = TokenLocations(jnp.array([[0, 0, 0, 1]]), centres), jnp.zeros((1, 4, 2, 4))
    one_hot_values = zeros + np.eye(4, dtype=np.float32)[:, None]  # so that the output is the attention weights
    with jax.default_matmul_precision("highest"):
        weights = compute_attention(zeros, zeros, one_hot_values, locations, locations, AttentionConfig(4.0, falloff))
    expected = np.exp(-penalize(np.outer([4, 0.5], [0, 0.5, 1, np.inf])))  # the last patch belongs to another mesh
    np.testing.assert_allclose(weights[0, 0], expected / expected.sum(axis=1, keepdims=True), atol=1e-6)


QUERIES, KEYS = make_locations(4, [0, 0, 1, 200, -1]), make_locations(5, [0, 0, 0, 1, 1, 200, 200, -1, -1])
ARRAYS = sample_normal(0, 1, 5, 2, 8), sample_normal(1, 1, 9, 2, 8), sample_normal(2, 1, 9, 2, 8)


@pytest.mark.parametrize("locality", [0.0, 4.0])
def test_fused_form_matches_masked_form(locality):
    config = AttentionConfig(locality)
    assert_values_and_gradients_match(  # the last query is padding, whose result is arbitrary
        lambda *arrays: compute_fused_attention(*arrays, QUERIES, KEYS, config, "xla")[:, :-1],
        lambda *arrays: compute_attention(*arrays, QUERIES, KEYS, config)[:, :-1],
        *ARRAYS,
    )


def test_fused_kernel_receives_even_lengths(monkeypatch):
    lengths = []

    def record_lengths(*arrays, **options):
        lengths.extend(array.shape[1] for array in arrays)
        return arrays[0]

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_lengths)
    attended = compute_attention(*map(jnp.asarray, ARRAYS), QUERIES, KEYS, AttentionConfig(implementation="cudnn"))
    assert lengths == [6, 10, 10] and attended.shape == ARRAYS[0].shape


def test_fused_form_keeps_precision_of_positions_in_bfloat16():
    queries, keys = (locations._replace(centres=3 + locations.centres / 4) for locations in (QUERIES, KEYS))
    kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
    arrays, config = [jnp.asarray(array, jnp.bfloat16) for array in ARRAYS], AttentionConfig(4.0)
    actual = jax.jit(lambda *arrays: compute_fused_attention(*arrays, queries, keys, config, kernel))(*arrays)
    expected = compute_attention(*map(jnp.asarray, ARRAYS), queries, keys, config)
    np.testing.assert_allclose(np.float32(actual)[:, :-1], expected[:, :-1], atol=0.05)


@pytest.mark.parametrize("layer", [0, 1])
def test_windowed_attention_averages_neighbours_in_sorted_order(layer):
    segments, window = np.array([0] * 70 + [1] * 75 + [-1] * 5), 10
    locations, values = make_locations(0, segments.tolist()), sample_normal(1, 1, 150, 1, 4)
    attend = jax.jit(
        lambda v: compute_windowed_attention(0 * v, v, v, locations, AttentionConfig(window=window), layer)
    )
    with jax.default_matmul_precision("highest"):
        actual = attend(values)[0, :145]
    ranks = np.argsort(np.lexsort((np.array(locations.centres[0]) @ WINDOW_DIRECTIONS[layer], segments)))
    mask = (np.abs(ranks[:, None] - ranks) <= window) & (segments[:, None] == segments)
    np.testing.assert_allclose(actual[:, 0], (mask @ values[0, :, 0] / mask.sum(1, keepdims=True))[:145], atol=1e-5)


def test_work_of_windowed_attention_is_linear_in_length():
    def count_flops(length):
        locations, values = make_locations(0, [0] * length), jnp.zeros((1, length, 2, 32))
        attend = jax.jit(lambda v, where: compute_windowed_attention(v, v, v, where, AttentionConfig(window=96), 0))
        return attend.lower(values, locations).cost_analysis()["flops"]

    assert count_flops(2048) < 4.1 * count_flops(512)
