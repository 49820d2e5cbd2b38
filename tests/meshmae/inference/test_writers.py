import io

import numpy as np
import pytest

from helpers import DATA
from meshmae_jax.architecture import Architecture
from meshmae_jax.inference.attribute_writer import encode_face_chunks
from meshmae_jax.inference.writers import get_writer_type
from meshmae_jax.spec import Spec
from meshmae_jax.visualization.colors import make_palette, make_position_colors
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level, Mesh, MeshFile
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.template import read_template

# A quad, a face with two corners, and a triangle.
FILE = MeshFile(
    Mesh(np.eye(5, 3) + np.arange(5)[:, None] ** 2, np.array([(0, 1, 2), (0, 2, 3), (2, 3, 4)], np.int32)),
    polygon_of_face=np.array([0, 0, 1]),
    space="RAS",
    omitted_polygons=(1,),
)


def make_writer(attribute, classes=(), column_names=()):
    spec = Spec("any", Architecture(32, 1, 1), classes=classes, arrays={"template": {"scale": np.ones((1, 3))}})
    return get_writer_type(attribute.level, attribute.kind)(spec, column_names)


def encode_files(attribute, **options):
    return dict(make_writer(attribute, **options).encode_files(FILE, attribute, "caption"))


def decode_ply(data, directory):
    (directory / "a.ply").write_bytes(data)
    return read_mesh_file(directory / "a.ply")


def test_mesh_category_writer_gives_the_label_and_its_probability():
    attribute = Attribute(Level.MESH, Kind.CATEGORY, np.array(1), names=("cup", "mug"), confidence=np.array(0.75))
    assert make_writer(attribute).format_row(None, attribute) == ["mug", "0.750000"]


def test_mesh_number_writer_gives_a_column_for_each_name_without_rounding():
    attribute = Attribute(Level.MESH, Kind.NUMBER, np.array([-1e-9, 1234567.5], np.float32))
    writer = make_writer(attribute, column_names=("drag", "mass"))
    assert writer.columns == ("drag", "mass")
    np.testing.assert_array_equal(np.array(writer.format_row(None, attribute), np.float32), attribute.values)


def test_face_category_writer_keeps_the_files_faces_values_and_space(tmp_path):
    files = encode_files(Attribute(Level.FACE, Kind.CATEGORY, np.array([48, 11])), classes=(0, 11, 48))
    assert files[".seg"] == b"48\n48\n11\n"
    colored = decode_ply(files[".ply"], tmp_path)
    assert colored.space == "RAS"
    np.testing.assert_array_equal(colored.attributes["colors"].values, make_palette(3)[[2, 2, 1]])


@pytest.mark.parametrize(("level", "values", "expected"), [("face", [1, 2], [1, 1, 2]), ("vertex", range(5), range(5))])
def test_element_number_writer_has_a_row_for_each_element_of_the_file(level, values, expected):
    files = encode_files(Attribute(Level(level), Kind.NUMBER, np.array(values, np.float32)))
    assert np.load(io.BytesIO(files[".npy"])).tolist() == list(expected)


def test_vertex_position_writer_reports_distances_from_the_input(tmp_path):
    positions = FILE.mesh.vertices.copy()
    positions[0] += 3, 4, 0
    attribute = Attribute(Level.VERTEX, Kind.POSITION, positions)
    assert make_writer(attribute).format_row(FILE, attribute) == ["1", "5"]
    predicted = decode_ply(encode_files(attribute)[".ply"], tmp_path)
    assert predicted.space == "RAS"
    np.testing.assert_array_equal(predicted.mesh.vertices, positions)


def test_vertex_index_writer_gives_each_vertex_its_matchs_index_and_color(tmp_path):
    template = read_template(DATA / "format_2/dataset")
    spec = Spec("any", Architecture(32, 1, 1), arrays={"template": template.to_arrays()})
    attribute = Attribute(Level.VERTEX, Kind.VERTEX_INDEX, np.array([7, 0, 7, 3, 1]))
    writer = get_writer_type(attribute.level, attribute.kind)(spec, up_axis="z")
    files = dict(writer.encode_files(FILE, attribute, "caption"))
    assert tuple(files) == writer.suffixes == (".map", ".ply", ".png") and files[".map"] == b"7\n0\n7\n3\n1\n"
    colored = decode_ply(files[".ply"], tmp_path)
    assert colored.space == "RAS"
    expected_colors = make_position_colors(template.vertices)[attribute.values]
    np.testing.assert_array_equal(colored.attributes["colors"].values, expected_colors)


def test_get_writer_type_names_an_unsupported_attribute():
    with pytest.raises(InputError, match="level=face and kind=position"):
        get_writer_type(Level.FACE, Kind.POSITION)


def test_encode_face_chunks_writes_a_npy_file_without_holding_all_chunks():
    chunks = iter([np.array([[1.0, 2.0]]), np.array([[3.0, 4.0]])])
    pieces = encode_face_chunks(FILE, chunks, width=2)
    data = next(pieces) + next(pieces)
    assert chunks.__length_hint__() == 1
    assert np.load(io.BytesIO(data + b"".join(pieces))).tolist() == [[1, 2], [1, 2], [3, 4]]
