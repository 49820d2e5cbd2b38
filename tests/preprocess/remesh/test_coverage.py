import re

import numpy as np
import pytest

from geometry_helpers import compute_diagonal, compute_distances, make_scattered_boxes, make_sphere, sample_surface
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.procedural import concatenate_meshes
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings

ONE_VARIANT = Settings(variants=1)


def test_coverage_rejects_scattered_fragments():
    with pytest.raises(InputError, match=r"cover only \d+% of its outer surface.*--base-faces"):
        next(generate_variants(make_scattered_boxes(3000, 0.01), ONE_VARIANT))


def test_coverage_warning_gives_file_and_true_fraction(caplog):
    mesh = make_scattered_boxes(300, 0.01)
    [patches] = generate_variants(mesh, ONE_VARIANT, "parts/a.obj")
    expected = np.mean(compute_distances(sample_surface(mesh), patches.mesh) <= 0.01 * compute_diagonal(mesh))
    [percentage] = re.findall(r"parts/a.obj: its \d+ patches cover only (\d+)%", caplog.text)
    assert int(percentage) / 100 == pytest.approx(expected, abs=0.05)


def test_coverage_is_complete_with_more_patches(caplog):
    mesh = make_scattered_boxes(300, 0.01)
    [patches] = generate_variants(mesh, Settings(variants=1, max_patches=2400))
    assert np.quantile(compute_distances(sample_surface(mesh), patches.mesh), 0.95) < 0.01 * compute_diagonal(mesh)
    assert "cover" not in caplog.text


def test_coverage_only_warns_at_largest_max_patches(caplog):
    mesh = concatenate_meshes([make_sphere(2), make_sphere(2, centre=(1e4, 0, 0))])
    [_] = generate_variants(mesh, Settings(variants=1, max_patches=4096))
    assert "cover only" in caplog.text


def test_coverage_ignores_inner_parts(caplog):
    nested = concatenate_meshes([make_sphere(3, radius) for radius in (1, 0.9, 0.8, 0.7)])
    [patches] = generate_variants(nested, ONE_VARIANT)
    assert np.linalg.norm(patches.vertices, axis=1).min() > 0.98
    assert "cover" not in caplog.text


@pytest.mark.parametrize("distance", [1e3, 1e9])
def test_coverage_rejects_equal_parts_too_distant_to_resolve(distance):
    mesh = concatenate_meshes([make_sphere(2), make_sphere(2, centre=(distance, 0, 0))])
    with pytest.raises(InputError, match="separate files"):
        next(generate_variants(mesh, ONE_VARIANT))
