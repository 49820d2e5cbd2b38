import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geometry_helpers import compute_graph_distances, make_face_with_eyeballs, make_sphere
from meshmae_preprocess import Mesh
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import MeshFile
from meshmae_preprocess.hierarchy import coarsen_mesh
from meshmae_preprocess.procedural import revolve_profile
from meshmae_preprocess.template import TEMPLATE_FILE, encode_template, make_template, read_template


def make_mesh_file(vertices, faces, **fields):
    return MeshFile(Mesh(vertices, faces.astype(np.int32)), np.arange(len(faces), dtype=np.int32), **fields)


def test_coarsen_mesh_interpolates_within_each_component():
    mesh = make_face_with_eyeballs()
    coarse, (kept, corners, weights) = coarsen_mesh(mesh)
    assert len(kept) == math.ceil(len(mesh.vertices) / 4)
    np.testing.assert_array_equal(coarse.vertices, mesh.vertices[kept])
    assert np.isfinite(np.take_along_axis(compute_graph_distances(mesh), kept[corners], axis=1)).all()
    interpolated = np.einsum("vc,vcx->vx", weights, coarse.vertices[corners])
    assert np.linalg.norm(interpolated - mesh.vertices, axis=1).mean() < 0.01
    np.testing.assert_allclose(interpolated[kept], coarse.vertices, atol=1e-6)


def test_coarsen_mesh_accepts_moebius_strip():
    strip = revolve_profile(np.array([(1, 0), (1, 0.3), (1, 0.6)]), 24)
    is_across_seam = (strip.faces % 24 == 23).any(axis=1, keepdims=True) & (strip.faces % 24 == 0)
    coarse, _ = coarsen_mesh(Mesh(strip.vertices, np.where(is_across_seam, 48 - strip.faces, strip.faces)))
    assert len(coarse.vertices) == 18


@given(st.integers(0, 10_000), st.floats(0, 0.6), st.integers(0, 12))
def test_make_template_accepts_defects_or_names_vertex(seed, removed_fraction, fin_count):
    rng, sphere = np.random.default_rng(seed), make_sphere(2)
    fin_edges = rng.choice(sphere.faces, fin_count)[:, :2]
    fins = np.column_stack([fin_edges, rng.integers(len(sphere.vertices), size=fin_count)])
    faces = np.concatenate([sphere.faces[rng.random(len(sphere.faces)) >= removed_fraction], fins])
    try:
        template = make_template(make_mesh_file(sphere.vertices, faces))
    except InputError as error:
        assert fin_count and "vertex" in str(error)
        return
    for spirals, (kept, corners, weights) in zip(template.spirals, template.poolings, strict=True):
        np.testing.assert_array_equal(spirals[:, 0], np.arange(len(spirals)))
        assert max(spirals.max(), kept.max()) < len(spirals)
        assert 0 <= corners.min() <= corners.max() < len(kept) and weights.min() >= 0
        np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("space", ["", "RAS"])
def test_read_template_restores_levels_and_space(tmp_path, space):
    (tmp_path / TEMPLATE_FILE).write_bytes(encode_template(make_template(make_mesh_file(*make_sphere(3), space=space))))
    template = read_template(tmp_path)
    assert (template.level_sizes, template.space) == ([642, 161, 41, 11, 4], space)
    assert [spirals.shape[1] for spirals in template.spirals] == [96, 161, 96, 96]
