import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geometry_helpers import compute_distances, make_scattered_boxes, make_soup, make_sphere, sample_surface, to_trimesh
from meshmae_preprocess import Mesh
from meshmae_preprocess.geometry.topology import compute_topology
from meshmae_preprocess.procedural import concatenate_meshes
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings, parse_settings

WHOLE_SURFACE = Settings(variants=1, min_patches=96, max_patches=2048, whole_surface=True)


def make_scan(seed):
    """Makes a part of a bumpy sphere with a ragged rim, and in some cases a second opening."""
    rng, (vertices, faces) = np.random.default_rng(seed), make_sphere(4)
    waves = np.sin(vertices @ rng.normal(0, 3, (3, 2)))
    heights = (vertices[:, 2] + 0.15 * waves[:, 0])[faces].mean(axis=1)
    is_kept = (heights > rng.uniform(-0.5, 0.3)) & (heights < rng.choice([0.85, 2]))
    return Mesh(vertices * (1 + 0.08 * waves[:, 1:]), faces[is_kept])


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_open_scan_keeps_its_area_rim_and_outward_side(seed):
    scan = make_scan(seed)
    is_flipped = np.random.default_rng(seed).random((len(scan.faces), 1)) < 0.7
    soup = make_soup(scan.vertices[np.where(is_flipped, scan.faces[:, ::-1], scan.faces)])
    for patches in generate_variants(soup, Settings(variants=2)):
        surface, topology = to_trimesh(patches.mesh), compute_topology(patches.mesh)
        assert surface.area == pytest.approx(to_trimesh(scan).area, rel=0.04)
        assert surface.is_winding_consistent and topology.boundary_edge_count and not topology.non_manifold_edge_count
        assert np.mean(np.sum(surface.face_normals * surface.triangles_center, axis=1) > 0) > 0.97
        assert np.quantile(compute_distances(sample_surface(scan), patches.mesh), 0.99) < 0.02


def test_non_manifold_fin_does_not_make_a_scan_two_sided():
    scan = make_scan(1)
    a, b, _ = scan.faces[len(scan.faces) // 2]
    fin = np.array([[a, b, len(scan.vertices)]], np.int32)
    with_fin = Mesh(np.vstack([scan.vertices, 1.05 * scan.vertices[a]]), np.vstack([scan.faces, fin]))
    [patches] = generate_variants(with_fin, Settings(variants=1))
    assert to_trimesh(patches.mesh).area == pytest.approx(to_trimesh(scan).area, rel=0.03)


def test_stored_settings_keep_the_shell():
    [patches] = generate_variants(make_scan(1), parse_settings({"variants": 1}))
    assert to_trimesh(patches.mesh).is_watertight


@pytest.mark.parametrize(
    "mesh",
    [
        pytest.param(concatenate_meshes([make_sphere(3), make_sphere(3, 0.5)]), id="inner sphere"),
        pytest.param(make_scattered_boxes(300, 0.01), id="300 boxes"),
        pytest.param(make_soup(np.random.default_rng(0).random((300, 1, 3)) + 0.02 * np.eye(3)), id="300 triangles"),
    ],
)
def test_whole_surface_covers_every_component(mesh):
    [patches] = generate_variants(mesh, WHOLE_SURFACE)
    assert np.quantile(compute_distances(sample_surface(mesh), patches.mesh), 0.99) < 0.005


def test_odd_patch_count_is_accepted():
    [patches] = generate_variants(make_sphere(3), Settings(1, 33, 33))
    assert len(patches.vertex_ids) == 32
