import numpy as np
import pytest

from meshmae_jax.ops.sparse import sparse_matmul
from model_helpers import assert_values_and_gradients_match, sample_normal


@pytest.mark.parametrize("weight_batch_size", [1, 3])
def test_sparse_matmul_matches_gather_with_uneven_and_unused_columns(weight_batch_size):
    indices = (np.random.default_rng(0).random((50, 5)) ** 3 * 30).astype(np.int32)
    assert_values_and_gradients_match(
        lambda weights, x: sparse_matmul(indices, weights, x),
        lambda weights, x: (weights[..., None] * x[indices]).sum(1),
        sample_normal(1, 50, 5, weight_batch_size),
        sample_normal(2, 40, 3, 2),
    )
