import numpy as np
import pytest

from meshmae_preprocess import Mesh
from meshmae_preprocess.features import compute_face_features
from meshmae_preprocess.geometry.sampling import interpolate_positions
from meshmae_preprocess.geometry.topology import find_twins
from meshmae_preprocess.patches import subdivide_base_mesh


@pytest.mark.parametrize("seed", range(4))
def test_vertex_normals_at_flat_fold_do_not_depend_on_rounding(seed):
    """The mesh is a triangle with two sides, so the normals cancel at every vertex of its rim."""
    base = Mesh(np.random.default_rng(seed).normal(size=(3, 3)), np.array([[0, 1, 2], [0, 2, 1]], np.int32))
    vertex_ids, faces, weights = subdivide_base_mesh(base.faces, find_twins(base.faces))
    vertices = interpolate_positions(base, faces, weights).astype(np.float32)[vertex_ids]
    dot_products = compute_face_features(vertices, vertex_ids)[..., 7:]
    is_on_rim = dot_products < 0.5
    assert 0 < is_on_rim.mean() < 1
    np.testing.assert_allclose(dot_products, ~is_on_rim, atol=0.01)
