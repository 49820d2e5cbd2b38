import jax
import jax.numpy as jnp
import numpy as np

from meshmae_jax.ops.chamfer import compute_chamfer_distance
from model_helpers import sample_normal


def test_chamfer_distance_matches_double_loop():
    a, b = sample_normal(0, 2, 3, 45, 3), sample_normal(1, 2, 3, 31, 3)

    def compute_mean_distance(sources, targets):
        return np.mean([min(np.linalg.norm(source - target) for target in targets) for source in sources])

    expected = [compute_mean_distance(a[i], b[i]) + compute_mean_distance(b[i], a[i]) for i in np.ndindex(2, 3)]
    np.testing.assert_allclose(jax.jit(compute_chamfer_distance)(a, b).ravel(), expected, rtol=1e-5)


def test_chamfer_gradient_matches_reference_and_is_zero_for_equal_points():
    a, b = sample_normal(0, 2, 4, 45, 3)
    compute_gradient = jax.jit(jax.grad(lambda a, b: compute_chamfer_distance(a, b).sum()))

    def compute_reference(a):
        distances = jnp.linalg.norm(a[:, :, None] - b[:, None], axis=-1)
        return (distances.min(1).mean(1) + distances.min(2).mean(1)).sum()

    np.testing.assert_allclose(compute_gradient(a, b), jax.jit(jax.grad(compute_reference))(a), atol=1e-6)
    assert not compute_gradient(a, a).any() and not compute_gradient(0 * a, 0 * a).any()
