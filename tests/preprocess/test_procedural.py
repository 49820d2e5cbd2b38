import numpy as np
import pytest

from helpers import compute_areas
from meshmae_preprocess.procedural.families import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_family_makes_finite_surfaces_that_depend_only_on_the_seed(family):
    first, repeated, other = (FAMILIES[family](np.random.default_rng(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.vertices, repeated.vertices)
    assert 0 < compute_areas(first).sum() != compute_areas(other).sum() < np.inf
