import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import compute_areas
from meshmae_preprocess import Mesh
from meshmae_preprocess.io.polygons import triangulate


@given(st.lists(st.floats(0.2, 1), min_size=4, max_size=30), st.integers(0, 29))
def test_triangulate_preserves_area_of_concave_polygon(radii, first_corner):
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    x, y = radii * np.cos(angles), radii * np.sin(angles)
    vertices = np.stack([x, y, np.zeros_like(x)], axis=1)
    faces = triangulate(vertices, np.roll(np.arange(len(x), dtype=np.int32), first_corner), np.array([len(x)]))
    shoelace_area = (x * np.roll(y, -1) - y * np.roll(x, -1)).sum() / 2
    assert compute_areas(Mesh(vertices, faces)).sum() == pytest.approx(shoelace_area)
