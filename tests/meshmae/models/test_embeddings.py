import jax.numpy as jnp
import numpy as np
import pytest

from meshmae_jax.models.embeddings import order_faces
from meshmae_preprocess.patches import PATCH_FACES, PATCH_GRID


def compute_face_centres(corner_shift):
    corners = np.roll(np.eye(3), corner_shift, axis=0)
    return jnp.asarray((PATCH_GRID @ corners)[PATCH_FACES].mean(axis=1)[None, None])


@pytest.mark.parametrize(("order", "corner_shift"), [("rotate_left", -1), ("rotate_right", 1)])
def test_order_faces_starts_subdivision_from_another_corner(order, corner_shift):
    reordered = order_faces(compute_face_centres(0), jnp.zeros((1, 1), int), order)
    np.testing.assert_allclose(reordered, compute_face_centres(corner_shift))
