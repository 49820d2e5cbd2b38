import numpy as np
import pytest

from helpers import SAVED_FILES
from meshmae_preprocess import read_mesh, write_mesh
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.io.write import encode_mesh


@pytest.mark.parametrize("suffix", [".obj", ".ply"])
def test_write_mesh_round_trips_geometry_and_space(tmp_path, suffix):
    mesh = read_mesh(SAVED_FILES / "geo_far_from_origin.obj")
    write_mesh(tmp_path / f"a{suffix}", mesh, space="RAS")
    actual = read_mesh_file(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(actual.mesh.vertices, mesh.vertices, rtol=1e-15)
    np.testing.assert_equal(actual.mesh.faces, mesh.faces)
    assert actual.space == "RAS"


def test_encode_mesh_round_trips_colors(read_data):
    mesh, rng = read_mesh(SAVED_FILES / "geo_torus.obj"), np.random.default_rng(0)
    face_colors, vertex_colors = (rng.integers(256, size=array.shape, dtype=np.uint8) for array in mesh[::-1])
    attributes = read_data(".ply", encode_mesh(mesh, ".ply", face_colors, vertex_colors)).attributes
    np.testing.assert_equal(attributes["colors"].values, face_colors)
    np.testing.assert_equal(attributes["vertex_colors"].values, vertex_colors)
