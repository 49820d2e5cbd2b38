import pytest

from geometry_helpers import make_sphere, to_trimesh
from meshmae_preprocess.geometry.refine import split_long_edges


def test_split_long_edges_bounds_length_and_preserves_surface():
    sphere = make_sphere(1)
    refined = to_trimesh(split_long_edges(sphere, max_length=0.2, max_splits=10_000))
    assert 0.1 < refined.edges_unique_length.max() <= 0.2
    assert refined.is_watertight and refined.is_winding_consistent
    assert refined.volume == pytest.approx(to_trimesh(sphere).volume)


def test_split_long_edges_stops_at_max_splits():
    assert len(split_long_edges(make_sphere(1), max_length=0.2, max_splits=7).faces) == 80 + 2 * 7
