import numpy as np
from scipy.spatial.distance import cdist

from meshmae_jax.evaluation import shape_index
from meshmae_jax.evaluation.shape_index import ShapeIndex


def test_neighbors_match_brute_force_across_chunks(monkeypatch):
    monkeypatch.setattr(shape_index, "MAX_DISTANCES_PER_CHUNK", 100)
    library, queries = np.random.default_rng(0).normal(size=(2, 31, 8))
    expected = cdist(queries, library, "cosine")
    for count in (4, 99):
        indices, distances = ShapeIndex(library).find_neighbors(queries, count)
        np.testing.assert_array_equal(indices, expected.argsort(axis=1)[:, :count])
        np.testing.assert_allclose(distances, np.sort(expected, axis=1)[:, :count], atol=1e-6)


def test_own_neighbors_exclude_the_shape_among_identical_ones():
    indices, _ = ShapeIndex(np.ones((9, 4))).find_own_neighbors(3)
    assert indices.shape == (9, 3) and not (indices == np.arange(9)[:, None]).any()


def test_outliers_are_the_isolated_shapes_farthest_first():
    angles = np.array([*np.linspace(0, 0.2, 40), 0.6, -1.5])
    assert ShapeIndex(np.column_stack([np.cos(angles), np.sin(angles)])).find_outliers()[:2].tolist() == [41, 40]
