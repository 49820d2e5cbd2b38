import jax
import numpy as np
import pytest

from meshmae_jax.ops.segments import segment_max, segment_mean, segment_sum


@pytest.mark.parametrize(
    ("reduce_segments", "expected"), [(segment_sum, [-4, 5, 0]), (segment_mean, [-2, 5, 0]), (segment_max, [-1, 5, 0])]
)
def test_segment_reduction_ignores_padding_and_gives_zero_for_empty_segment(reduce_segments, expected):
    values, segments = np.array([[-1, -3, 5, np.nan]], np.float32), np.array([[0, 0, 1, -1]])
    assert jax.jit(reduce_segments, static_argnums=2)(values, segments, 3).tolist() == [expected]
