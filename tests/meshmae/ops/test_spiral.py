import jax.numpy as jnp
import numpy as np
import pytest

from meshmae_jax.ops.spiral import convolve, pool_along_spirals
from meshmae_preprocess.hierarchy import Pooling
from model_helpers import assert_values_and_gradients_match, sample_normal


@pytest.mark.parametrize(
    ("input_count", "output_count", "has_unpooling"),
    [(2, 9, False), (9, 8, False), (5, 3, False), (4, 8, True), (4, 2, True)],
    ids=["gather_first", "multiply_first", "batch_last", "unpool", "unpool_batch_last"],
)
def test_convolve_matches_einsum_in_every_evaluation_order(input_count, output_count, has_unpooling):
    rng = np.random.default_rng(0)
    spirals = rng.integers(30, size=(30, 4))
    weights_with_zeros = sample_normal(1, 30, 3) * (rng.random((30, 3)) > 0.2)
    unpooling = Pooling(np.arange(10), rng.integers(10, size=(30, 3)), weights_with_zeros) if has_unpooling else None

    def convolve_by_einsum(x, kernel):
        if unpooling:
            x = jnp.einsum("vc,vcbi->vbi", unpooling.weights, x[unpooling.corners])
        return jnp.einsum("vkbi,kio->vbo", x[spirals], kernel)

    assert_values_and_gradients_match(
        lambda x, kernel: convolve(x, spirals, kernel, unpooling),
        convolve_by_einsum,
        sample_normal(2, 10 if unpooling else 30, 4, input_count),
        sample_normal(3, 4, input_count, output_count),
    )


def test_pool_along_spirals_counts_each_occurrence_of_repeated_vertex():
    rng = np.random.default_rng(0)
    spirals = rng.integers(6, size=(6, 5))

    def pool_by_definition(x, lengths):
        weights = jnp.clip(lengths[:, None] + 1 - np.arange(5)[:, None], 0, 1)
        return (weights[..., None] * x[spirals]).sum(1)

    assert_values_and_gradients_match(
        lambda x, lengths: pool_along_spirals(x, spirals, lengths),
        pool_by_definition,
        sample_normal(1, 6, 2, 3),
        rng.uniform(0, 4, (6, 2)).astype(np.float32),
    )
