import jax
import numpy as np
import pytest

from meshmae_jax.data.augmentation import Augmentation, deform_vertices, sample_rotations

MESH_COUNT = 1000


def make_keys():
    return jax.random.split(jax.random.key(0), (MESH_COUNT, 1))


def deform_point(point, augmentation):
    """Returns the point's position in each of MESH_COUNT meshes."""
    vertices = np.broadcast_to(np.float32(point), (MESH_COUNT, 1, 45, 3))
    segments = np.zeros((MESH_COUNT, 1), np.int32)
    return np.array(jax.jit(deform_vertices, static_argnums=3)(make_keys(), vertices, segments, augmentation))[:, 0, 0]


def test_deform_vertices_moves_cube_corner_uniformly_up_to_deformation():
    displacements = deform_point([1, 0, 1], Augmentation(deformation=0.2)) - [1, 0, 1]
    np.testing.assert_allclose(np.quantile(displacements, [0, 0.25, 0.75, 1]), [-0.2, -0.1, 0.1, 0.2], atol=0.01)


def test_deform_vertices_scales_axes_independently():
    scale_factors = deform_point([1, 1, 1], Augmentation(scale=0.1))
    np.testing.assert_allclose(scale_factors.mean(axis=0), 1, atol=0.01)
    np.testing.assert_allclose(np.cov(scale_factors.T), 0.1**2 * np.eye(3), atol=0.0015)


@pytest.mark.parametrize(("kind", "fixed_axis"), [("flip", None), ("x", 0), ("y", 1), ("z", 2), ("any", None)])
def test_sample_rotations_is_uniform_within_its_kind(kind, fixed_axis):
    rotations = np.array(jax.jit(sample_rotations, static_argnums=1)(make_keys(), kind))[:, 0]
    assert np.allclose(rotations @ rotations.mT, np.eye(3), atol=1e-5) and np.allclose(np.linalg.det(rotations), 1)
    np.testing.assert_allclose(rotations.mean(axis=0), np.diag([axis == fixed_axis for axis in range(3)]), atol=0.1)
    assert np.allclose(np.abs(rotations), np.eye(3)) == (kind == "flip")
