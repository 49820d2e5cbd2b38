import numpy as np

from meshmae_jax.tasks.geodesics import compute_geodesic_distances
from meshmae_preprocess import Mesh


def test_geodesics_follow_edges_and_are_infinite_between_components():
    vertices = np.array([(0, 0, 0), (4, 0, 0), (0, 3, 0), (0, 0, 3), (9, 9, 9)], float)
    hinge = Mesh(vertices, np.array([(0, 1, 2), (1, 0, 3)], np.int32))
    distances = compute_geodesic_distances(hinge, np.array([2, 1, 0, 0]), np.array([3, 1, 1, 4]), limit=9.0)
    np.testing.assert_allclose(distances * np.sqrt(12), [6, 0, 4, np.inf])
