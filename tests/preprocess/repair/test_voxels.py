import numpy as np
import scipy
from hypothesis import given
from hypothesis import strategies as st

from geometry_helpers import compute_distances, make_soup, make_sphere
from meshmae_preprocess.geometry.simplify import simplify_mesh
from meshmae_preprocess.geometry.topology import count_components_and_genus, make_closed_manifold
from meshmae_preprocess.procedural import concatenate_meshes
from meshmae_preprocess.repair.voxels import _flood_fill_exterior, extract_shell, voxelize_mesh


@given(st.integers(0, 10**6), st.integers(0, 1))
def test_extract_shell_returns_manifold_whose_topology_survives_simplification(seed, closing_radius):
    rng = np.random.default_rng(seed)
    soup = make_soup(rng.random((12, 1, 3)) + 0.15 * rng.normal(size=(12, 3, 3)))
    shell = extract_shell(voxelize_mesh(soup, 0.05, closing_radius))
    assert len(make_closed_manifold(shell).vertices) == len(shell.vertices)
    simplified = simplify_mesh(shell, 200)
    assert len(simplified.faces) < len(shell.faces) / 2
    assert count_components_and_genus(make_closed_manifold(simplified)) == count_components_and_genus(shell)


def test_extract_shell_follows_outer_surface_only():
    outer, voxel_size = make_sphere(3), 0.05
    shell = extract_shell(voxelize_mesh(concatenate_meshes([outer, make_sphere(2, 0.5)]), voxel_size, 1))
    assert count_components_and_genus(shell) == (1, 0)
    assert compute_distances(shell.vertices, outer).max() < 2 * voxel_size
    assert np.linalg.norm(shell.vertices, axis=1).min() > 0.99


@given(st.integers(0, 10**6), st.floats(0.3, 0.9))
def test_flood_fill_matches_scipy(seed, density):
    is_solid = np.pad(np.random.default_rng(seed).random((7, 5, 6)) < density, 1)
    components, _ = scipy.ndimage.label(~is_solid)
    np.testing.assert_array_equal(_flood_fill_exterior(is_solid), components == components[0, 0, 0])
