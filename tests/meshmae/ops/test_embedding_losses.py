import jax.numpy as jnp
import numpy as np

from meshmae_jax.ops.embedding_losses import compute_agreement_loss, find_closest_features


def test_agreement_loss_pairs_the_halves_of_a_row_and_ignores_empty_segments():
    x, y, z = np.eye(3)
    embeddings = jnp.array([[x, y, 5 * x, y], [z, x, z, x]])
    valid_mask = jnp.array([[True] * 4, [True, False, True, False]])
    losses = compute_agreement_loss(embeddings, valid_mask, 0.5)
    np.testing.assert_allclose(losses[valid_mask], np.log(np.e**2 + 4) - 2, rtol=1e-5)  # four orthogonal negatives


def test_closest_features_come_from_the_patchs_own_mesh():
    points = jnp.array([[[[0.0, 0, 0], [1, 0, 0]], [[1, 0, 0], [0, 0, 0]]]])
    centres = jnp.array([[[0.9, 0, 0], [0.1, 0, 0], [0.9, 0, 0]]])
    features = jnp.array([10.0, 11, 20, 21]).reshape(1, 2, 2, 1)
    assert find_closest_features(centres, jnp.array([[0, 0, 1]]), points, features).ravel().tolist() == [11, 10, 20]
