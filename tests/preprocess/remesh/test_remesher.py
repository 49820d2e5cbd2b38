import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geometry_helpers import (
    assert_valid_patches,
    compute_diagonal,
    compute_distances,
    make_scattered_boxes,
    make_soup,
    make_sphere,
    sample_surface,
    to_trimesh,
)
from helpers import GOLDEN, SAVED_FILES
from meshmae_preprocess import Mesh, read_mesh
from meshmae_preprocess.features import compute_patch_centres
from meshmae_preprocess.geometry.topology import compute_topology
from meshmae_preprocess.procedural import (
    SHAPES,
    concatenate_meshes,
    make_box,
    make_ellipsoid,
    make_shape,
    make_torus,
    revolve_profile,
)
from meshmae_preprocess.remesh.remesher import generate_variants, make_first_variant, normalize_mesh
from meshmae_preprocess.settings import Settings

ONE_VARIANT = Settings(variants=1)


def make_grille(bar_count):
    offsets = np.linspace(-1, 1, bar_count)
    columns = [make_box((x, 0, 0), (0.04, 2, 0.04)) for x in offsets]
    return concatenate_meshes(columns + [make_box((0, y, 0), (2, 0.04, 0.04)) for y in offsets])


@pytest.mark.parametrize("path", sorted(SAVED_FILES.glob("geo_*")), ids=lambda path: path.stem)
def test_generate_variants_stays_close_to_any_surface(path, caplog):
    mesh = read_mesh(path)
    [patches] = generate_variants(mesh, ONE_VARIANT)
    assert_valid_patches(patches, may_be_open=not to_trimesh(mesh).is_watertight)
    assert len(patches.vertex_ids) >= 95
    assert "cover" not in caplog.text and "stray" not in caplog.text
    diagonal = compute_diagonal(mesh)
    assert np.quantile(compute_distances(patches.vertices, mesh), 0.85) < 0.001 * diagonal  # caps span the holes
    if "nested" not in path.name:
        assert np.quantile(compute_distances(sample_surface(mesh), patches.mesh), 0.98) < 0.01 * diagonal


@pytest.mark.parametrize(
    ("mesh", "tolerance"),
    [
        pytest.param(make_grille(14), 0.02, id="genus 169"),
        pytest.param(make_scattered_boxes(40, 0.08), 0.1, id="40 components"),
        pytest.param(make_box((0, 0, 0), (1, 1e-3, 1e-3)), 0.01, id="wire"),
        pytest.param(make_box((0, 0, 0), (1, 1, 1e-6)), 0.01, id="foil"),
        pytest.param(revolve_profile(np.array([(0, 0), (1, 0), (1, 3), (0, 3)]), 1500), 0.01, id="slivers"),
    ],
)
def test_generate_variants_fits_difficult_meshes_into_max_patches(mesh, tolerance):
    for patches in generate_variants(mesh, Settings(variants=2)):
        assert_valid_patches(patches)
        distances = compute_distances(sample_surface(mesh), patches.mesh)
        assert np.quantile(distances, 0.98) < tolerance * compute_diagonal(mesh)


@pytest.mark.parametrize("noise_radius", [1.8, 3])
def test_generate_variants_keeps_small_part_and_genus_among_noise(noise_radius):
    directions = np.random.default_rng(0).normal(size=(80, 3))
    noise = [make_box(noise_radius * direction / np.linalg.norm(direction), (1e-3,) * 3) for direction in directions]
    part = make_ellipsoid((2, 0, 0), (0.15,) * 3)
    [patches] = generate_variants(concatenate_meshes([make_torus(1, 0.3), part, *noise]), ONE_VARIANT)
    assert compute_topology(patches.mesh).genus == 1
    assert compute_distances(part.vertices, patches.mesh).max() < 0.08


@pytest.mark.parametrize("distance", [3, 1e3, 1e9])
def test_generate_variants_ignores_and_reports_stray_triangle(distance, caplog):
    clean = make_sphere(3)
    [expected] = generate_variants(clean, ONE_VARIANT)
    [actual] = generate_variants(concatenate_meshes([make_soup(distance + np.eye(3)), clean]), ONE_VARIANT, "a.obj")
    np.testing.assert_array_equal(actual.vertices, expected.vertices)
    assert "a.obj: skipped 1 stray face far" in caplog.text


def test_generate_variants_caps_hole_left_by_outlier_vertex():
    sphere = make_sphere(3)
    sphere.vertices[100] = (500, -40, 7)
    [patches] = generate_variants(sphere, ONE_VARIANT)
    assert len(patches.vertex_ids) == 96
    np.testing.assert_allclose(np.linalg.norm(patches.vertices, axis=1), 1, atol=0.02)
    assert to_trimesh(patches.mesh).area == pytest.approx(4 * np.pi, rel=0.02)


def test_generate_variants_keeps_distant_second_part():
    parts = [make_sphere(3), make_sphere(3, 0.5, (20, 0, 0))]
    [patches] = generate_variants(concatenate_meshes(parts), ONE_VARIANT)
    assert max(compute_distances(part.vertices, patches.mesh).max() for part in parts) < 0.02


@pytest.mark.parametrize("class_name", SHAPES)
def test_generate_variants_orients_faces_outwards(class_name):
    [patches] = generate_variants(make_shape(class_name, np.random.default_rng(1))[0], ONE_VARIANT)
    assert_valid_patches(patches, may_be_open=class_name == "vase")
    assert to_trimesh(patches.mesh).volume > 0


@pytest.mark.parametrize(
    "name", ["obj_clean", "geo_soup", "geo_inverted_winding", "geo_mixed_winding", "geo_duplicate_faces", "geo_torus"]
)
def test_make_first_variant_skips_shell_for_closed_surface(name):
    context, patches = make_first_variant(normalize_mesh(read_mesh(SAVED_FILES / f"{name}.obj"))[0], ONE_VARIANT)
    assert context.surface.voxel_size == 0 and len(patches.vertex_ids) == 96
    assert to_trimesh(patches.mesh).volume > 0


def test_generate_variants_keeps_scan_with_small_hole_one_sided():
    whole = read_mesh(GOLDEN / "blob-0.obj")
    is_outside_hole = np.linalg.norm(whole.vertices[whole.faces[:, 0]] - whole.vertices[0], axis=1) > 0.1
    [patches] = generate_variants(Mesh(whole.vertices, whole.faces[is_outside_hole]), ONE_VARIANT)
    assert to_trimesh(patches.mesh).area == pytest.approx(to_trimesh(whole).area, rel=0.03)


def test_generate_variants_depends_on_variant_and_seed_only():
    mesh = read_mesh(SAVED_FILES / "obj_clean.obj")
    first, second = generate_variants(mesh, Settings(variants=2))
    centres = [compute_patch_centres(patches.vertices[patches.vertex_ids]) for patches in (first, second)]
    nearest_centre_distances = np.linalg.norm(centres[0][:, None] - centres[1], axis=2).min(axis=1)
    assert np.median(nearest_centre_distances) > 0.02 * compute_diagonal(mesh)
    np.testing.assert_array_equal(next(generate_variants(mesh, ONE_VARIANT)).vertices, first.vertices)
    assert not np.allclose(next(generate_variants(mesh, Settings(seed=1))).vertices, first.vertices)


def test_generate_variants_returns_subdivision_mesh_unchanged():
    blob = read_mesh(GOLDEN / "blob-0.obj")
    [patches] = generate_variants(blob, Settings())
    np.testing.assert_array_equal(patches.vertices[patches.stored_mesh.faces], blob.vertices[blob.faces])


def test_generate_variants_projects_onto_proxy_if_asked():
    mesh = make_torus(1, 0.3)
    exact, coarse = (next(generate_variants(mesh, Settings(proxy_faces=count))) for count in (0, 100))
    assert compute_distances(coarse.vertices, mesh).mean() > 10 * compute_distances(exact.vertices, mesh).mean()


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 60), st.sampled_from([16, 96]))
def test_generate_variants_accepts_random_triangles(seed, face_count, patch_count):
    rng = np.random.default_rng(seed)
    vertices = rng.normal(size=(face_count + 2, 3)) * 10 ** rng.uniform(-3, 0, 3)
    faces = np.vstack([[0, 1, 2], rng.integers(len(vertices), size=(face_count - 1, 3))]).astype(np.int32)
    fixed_count = Settings(variants=2, min_patches=patch_count, max_patches=patch_count)
    for patches in generate_variants(Mesh(vertices, faces), fixed_count):
        assert_valid_patches(patches, patch_count, may_be_open=True)
