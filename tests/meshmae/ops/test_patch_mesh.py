import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from geometry_helpers import make_sphere
from meshmae_jax.ops.patch_mesh import average_faces_at_vertices, average_vertices_at_faces, compute_curvatures
from meshmae_preprocess.features import NORMAL_FEATURES, compute_face_features
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings


@pytest.fixture(scope="module")
def sphere():
    return next(generate_variants(make_sphere(5, radius=2.0), Settings(1, 16, 16)))


def to_face_major(values):
    return np.float32(values).swapaxes(0, 1)[:, None]


def test_vertex_averages_faces_of_all_its_patches(sphere):
    values, faces = np.random.default_rng(0).random((16, 64, 1)), sphere.mesh.faces.ravel()
    expected = np.bincount(faces, values.repeat(3)) / np.bincount(faces)
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(average_faces_at_vertices)(to_face_major(values), sphere.vertex_ids[None])
    np.testing.assert_allclose(actual, to_face_major(expected[sphere.vertex_ids, None]), atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_curvature_is_signed_inverse_of_radius(sphere, sign):
    vertices = sphere.vertices[sphere.vertex_ids]
    normals = sign * compute_face_features(vertices, sphere.vertex_ids)[..., NORMAL_FEATURES]
    curvatures = jax.jit(compute_curvatures)(to_face_major(vertices), to_face_major(normals), sphere.vertex_ids[None])
    assert np.median(curvatures[..., 1]) == pytest.approx(sign / 2, rel=0.05)


def test_gradients_match_finite_differences(sphere):
    def smooth_faces(values):
        return average_vertices_at_faces(average_faces_at_vertices(values, jnp.asarray(sphere.vertex_ids[None])))

    values = to_face_major(np.random.default_rng(0).random((16, 64, 2)))
    check_grads(jax.jit(smooth_faces), (values,), order=1, modes=["rev"], eps=1.0)
