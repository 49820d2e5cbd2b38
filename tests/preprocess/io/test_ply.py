import struct

import numpy as np
import pytest

from meshmae_preprocess.errors import InputError

HEADER = """ply
format {} 1.0
element vertex 3
property float x
property float y
property float z
property float Label
element face 2
property short Label
property list uchar int vertex_indices
end_header
"""
ASCII_BODY = "0 0 0 nan\n1 0 0 1.5\n0 1 0 2\n-1 3 0 1 2\n300 3 0 2 1\n"
ASCII_FILE = HEADER.format("ascii") + ASCII_BODY


def make_binary_file(byte_order):
    encoding = {"<": "binary_little_endian", ">": "binary_big_endian"}[byte_order]
    values = (0, 0, 0, np.nan, 1, 0, 0, 1.5, 0, 1, 0, 2, -1, 3, 0, 1, 2, 300, 3, 0, 2, 1)
    return HEADER.format(encoding).encode() + struct.pack(f"{byte_order}12fhB3ihB3i", *values)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(ASCII_FILE, id="ascii"),
        pytest.param(make_binary_file("<"), id="little_endian"),
        pytest.param(make_binary_file(">"), id="big_endian"),
        pytest.param(HEADER.format("ascii") + ASCII_BODY.replace("\n", " 9 9\n"), id="extra_columns"),
        pytest.param(HEADER.format("ascii") + ASCII_BODY.replace("\n", " "), id="one_line"),
        pytest.param(HEADER.format("ascii") + ASCII_BODY.replace(" ", "\n"), id="one_value_per_line"),
        pytest.param(ASCII_FILE + "end of file\n", id="trailing_text"),
        pytest.param(ASCII_FILE.replace("nan", "NA"), id="missing_value"),
    ],
)
def test_ply_reads_scalar_properties(read_data, data):
    file = read_data(".ply", data)
    assert file.mesh.vertices.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    assert file.mesh.faces.tolist() == [[0, 1, 2], [0, 2, 1]]
    assert {name: attribute.level for name, attribute in file.attributes.items()} == {
        "Label": "face",
        "vertex_Label": "vertex",
    }
    np.testing.assert_array_equal(file.attributes["Label"].values, np.int16([-1, 300]), strict=True)
    np.testing.assert_array_equal(file.attributes["vertex_Label"].values, np.float32([np.nan, 1.5, 2]), strict=True)


def test_ply_keeps_value_outside_declared_type(read_data):
    assert read_data(".ply", ASCII_FILE.replace("short", "uchar")).attributes["Label"].values.tolist() == [-1, 300]


@pytest.mark.parametrize(
    ("dtype", "color", "expected"),
    [("uchar", "1 0 1", [1, 0, 1]), ("float", "1 0 0.2", [255, 0, 51]), ("ushort", "65535 0 13107", [255, 0, 51])],
)
def test_ply_converts_colors_to_bytes(read_data, dtype, color, expected):
    properties = "\n".join(f"property {dtype} {name}" for name in ("red", "green", "blue"))
    text = ASCII_FILE.replace("property short Label", properties).replace("-1", color).replace("300", color)
    assert read_data(".ply", text).attributes["colors"].values.tolist() == [expected] * 2


def test_ply_splits_strips_at_restart_index(read_data):
    header = HEADER.format("ascii").replace("vertex 3", "vertex 4").replace("face", "tristrips")
    vertices = "0 0 0 0\n1 0 0 0\n0 1 0 0\n1 1 0 0\n"
    file = read_data(".ply", header + vertices + "0 8 0 1 2 3 -1 3 2 1\n0 3 2 1 0\n")
    assert file.mesh.faces.tolist() == [[0, 1, 2], [1, 3, 2], [3, 2, 1], [2, 1, 0]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("face 2", "face 99999999999", "exceed the limit"),
        ("face 2", "face 1", "wrong counts"),
        ("face 2", "face 3", "truncated"),
        ("vertex_indices", "corners", "no list named"),
        ("float y", "real y", "header line"),
        ("1 0 0 1.5", "1,0 0,0 0,0 1,5", "decimal commas"),
    ],
)
def test_ply_rejects_invalid_file(read_data, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read_data(".ply", ASCII_FILE.replace(old, new))
