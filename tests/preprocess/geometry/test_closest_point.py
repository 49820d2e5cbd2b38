import numpy as np
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from geometry_helpers import make_soup
from meshmae_preprocess.geometry.closest_point import (
    build_aabb_tree,
    compute_surface_distances,
    find_closest_points,
    project_points,
)


@given(st.integers(0, 10**6))
def test_project_points_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    triangles, points = rng.normal(size=(40, 3, 3)), rng.normal(size=(20, 3))
    candidates = trimesh.triangles.closest_point(np.tile(triangles, (20, 1, 1)), points.repeat(40, axis=0))
    candidates = candidates.reshape(20, 40, 3)
    expected_faces = np.linalg.norm(candidates - points[:, None], axis=2).argmin(axis=1)
    closest_points, faces = project_points(build_aabb_tree(*make_soup(triangles)), points)
    np.testing.assert_array_equal(faces, expected_faces)
    np.testing.assert_allclose(closest_points, candidates[np.arange(20), expected_faces], atol=1e-9)


def test_find_closest_points_prefers_face_that_agrees_with_normal():
    top, bottom = [(0, 0, 0.1), (1, 0, 0.1), (0, 1, 0.1)], [(0, 0, 0), (0, 1, 0), (1, 0, 0)]
    points, normals = np.array([(0.2, 0.2, 0.04)] * 2), np.array([(0.0, 0, 0), (0, 0, 1)])
    _, faces = find_closest_points(build_aabb_tree(*make_soup([top, bottom])), points, normals)
    assert faces.tolist() == [1, 0]


@given(st.integers(0, 10**6))
def test_tolerance_changes_only_distances_within_it(seed):
    rng = np.random.default_rng(seed)
    tree, points = build_aabb_tree(*make_soup(rng.normal(size=(40, 3, 3)))), rng.normal(size=(20, 3))
    distances, bounds = compute_surface_distances(tree, points), compute_surface_distances(tree, points, 0.2)
    np.testing.assert_allclose(np.maximum(bounds, 0.2), np.maximum(distances, 0.2))
