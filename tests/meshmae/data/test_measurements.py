import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from geometry_helpers import make_sphere
from meshmae_jax.data.measurements import GRID_POINTS, compute_measurements, compute_occupancy
from meshmae_jax.data.pose import rotate_example
from meshmae_preprocess.dataset.examples import make_geometry_example
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings
from model_helpers import read_blob_example


def test_sphere_has_its_measurements_and_fills_the_middle_of_the_grid():
    example = make_geometry_example(next(generate_variants(make_sphere(4, radius=3), Settings(1))), False)
    expected = [36 * np.pi, 36 * np.pi, 6, 6, 6, *[3**0.5] * 3]
    assert np.exp(compute_measurements(example, "centred")) == pytest.approx(expected, rel=0.02)
    occupancy, radii = compute_occupancy(example, "centred"), np.linalg.norm(GRID_POINTS, axis=1)
    assert occupancy[radii < 0.3].min() > 0.85 and occupancy[radii > 0.7].max() < 0.1


@pytest.mark.parametrize("describe", [compute_measurements, compute_occupancy])
def test_principal_frame_ignores_rotation(describe):
    example = read_blob_example()
    rotated = rotate_example(example, Rotation.random(rng=0).as_matrix())
    np.testing.assert_allclose(describe(rotated, "principal"), describe(example, "principal"), atol=1e-3)
