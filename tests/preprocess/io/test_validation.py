import numpy as np
import pytest

from helpers import compute_areas
from meshmae_preprocess import Mesh
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import validate_mesh
from meshmae_preprocess.io.write import encode_mesh

FACE_COUNT = 2000


def make_triangles(invalid_faces, value):
    """Returns separate triangles, where the first vertex of each of `invalid_faces` has x = `value`."""
    vertices = np.random.default_rng(0).random((3 * FACE_COUNT, 3))
    vertices[3 * np.array(invalid_faces), 0] = value
    return Mesh(vertices, np.arange(3 * FACE_COUNT).reshape(-1, 3))


def format_rows(template, rows):
    return "".join(template.format(*row) + "\n" for row in rows.tolist())


def encode(mesh, encoding):
    vertices, faces = format_rows("{} {} {}", mesh.vertices), format_rows("3 {} {} {}", mesh.faces)
    facets = mesh.vertices.reshape(-1, 9)
    match encoding:
        case "ascii.off":
            return f"OFF\n{len(mesh.vertices)} {FACE_COUNT} 0\n{vertices}{faces}"
        case "ascii.ply":
            header = encode_mesh(mesh, ".ply").partition(b"end_header")[0].decode()
            return f"{header.replace('binary_little_endian', 'ascii')}end_header\n{vertices}{faces}"
        case "ascii.stl":
            template = "facet normal 0 0 0\nouter loop\n" + 3 * "vertex {} {} {}\n" + "endloop\nendfacet"
            return f"solid\n{format_rows(template, facets)}endsolid\n"
        case "binary.stl":
            rows = np.pad(facets.astype("<f4").view(np.uint8), [(0, 0), (12, 2)])
            return bytes(80) + FACE_COUNT.to_bytes(4, "little") + rows.tobytes()
        case "ascii.vtk":
            header = f"# vtk DataFile Version 3.0\n\nASCII\nDATASET POLYDATA\nPOINTS {len(mesh.vertices)} float\n"
            return f"{header}{vertices}POLYGONS {FACE_COUNT} {4 * FACE_COUNT}\n{faces}"
    return encode_mesh(mesh, encoding[-4:])


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    "encoding", ["ascii.obj", "ascii.off", "ascii.ply", "binary.ply", "ascii.stl", "binary.stl", "ascii.vtk"]
)
def test_non_finite_face_is_skipped_and_keeps_its_index(read_data, caplog, encoding, value):
    mesh = make_triangles([700], value)
    file = read_data(encoding[-4:], encode(mesh, encoding))
    expected_faces = mesh.faces.copy()
    expected_faces[700] = 2101
    np.testing.assert_equal(file.mesh.faces, expected_faces)
    np.testing.assert_allclose(file.mesh.vertices, mesh.vertices, atol=1e-7)
    assert file.skipped_polygons == 1
    assert f"mesh{encoding[-4:]}: skipped 1 face with a NaN" in caplog.text


def test_non_finite_faces_at_limit_are_rejected():
    with pytest.raises(InputError, match=r"2 of 2,000 faces.*0\.1%"):
        validate_mesh(make_triangles([1, 2], np.nan))


def test_face_without_finite_vertex_collapses_to_another_face():
    mesh = make_triangles([FACE_COUNT - 1], np.nan)
    mesh.vertices[-3:] = np.nan
    assert np.flatnonzero(~(compute_areas(validate_mesh(mesh).mesh) > 0)).tolist() == [FACE_COUNT - 1]
    assert compute_areas(validate_mesh(mesh).mesh)[-1] == 0


def test_unreferenced_non_finite_vertex_is_accepted(read_data):
    file = read_data(".obj", "v 0 0 0\nv nan nan nan\nv 1 0 0\nv 0 1 0\nf 1 3 4\n")
    assert file.mesh.faces.tolist() == [[0, 2, 3]] and file.skipped_polygons == 0
