import base64
import struct
import zlib

import numpy as np
import pytest

from helpers import DATA
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh_file

VTK_FILES = DATA / "vtk_files"
POINTS = np.array([(x, y, x * x / 8) for x in range(5) for y in range(2)])
FACES = [[0, 2, 1], [1, 2, 3], [2, 4, 5], [2, 5, 3], [5, 4, 7], [4, 6, 7], [7, 6, 9], [6, 8, 9]]


def make_legacy_grid(cell_type, corners):
    return (
        "# vtk DataFile Version 2.0\ntitle SPACE=LPS\nASCII\nDATASET UNSTRUCTURED_GRID\nPOINTS 6 float\n"
        "0 0 0 2 0 0 0 2 0 2 2 0 1 1 0 0 1 0\n"
        f"CELLS 1 {len(corners) + 1}\n{len(corners)} {' '.join(map(str, corners))}\nCELL_TYPES 1\n{cell_type}\n"
    )


def make_piece(offset, cell_data=""):
    return f"""<Piece NumberOfPoints="3" NumberOfPolys="1"><CellData>{cell_data}</CellData>
        <Points><DataArray type="Float32" NumberOfComponents="3">{offset} 0 0 1 1 0 0 1 0</DataArray></Points>
        <Polys><DataArray type="Int32" Name="connectivity">0 1 2</DataArray>
        <DataArray type="Int32" Name="offsets">3</DataArray></Polys></Piece>"""


def make_vtp(pieces, attributes=""):
    return f'<VTKFile type="PolyData" {attributes}><PolyData>{pieces}</PolyData></VTKFile>'


def make_compressed_vtp(declared_size, data):
    block = zlib.compress(data)
    encoded = base64.b64encode(struct.pack("<4I", 1, declared_size, 0, len(block))) + base64.b64encode(block)
    array = f'<DataArray type="Int32" Name="a" format="binary">{encoded.decode()}</DataArray>'
    return make_vtp(make_piece(0, array), 'compressor="vtkZLibDataCompressor"')


@pytest.mark.parametrize("path", sorted(VTK_FILES.glob("*.vt?")), ids=lambda path: path.name)
def test_vtk_reads_every_encoding(path):
    file = read_mesh_file(path)
    values = {name: attribute.values for name, attribute in file.attributes.items()}
    np.testing.assert_equal(file.mesh.vertices, POINTS)
    assert file.mesh.faces.tolist() == FACES
    assert file.space == "RAS" and file.omitted_polygons == (0, 1)
    np.testing.assert_array_equal(values["Label"], np.uint8([0, 11, 21, 255, 255, 255, 255]), strict=True)
    np.testing.assert_array_equal(values["id"], np.int64([-1, 0, 1, 2, 2, 2, 2]), strict=True)
    np.testing.assert_array_equal(values["pressure"], np.float32([np.nan, *range(1, 10)]) / 4, strict=True)
    np.testing.assert_equal(values["flag"], [1, 0, 1, 1, 1, 1, 1])
    np.testing.assert_equal(values["colors"], 8 * np.arange(30).reshape(10, 3))
    np.testing.assert_equal(values["velocity_2"], 2 * POINTS[:, 2])
    np.testing.assert_equal(values["part name"], [0, 1, 0, 2, 2, 2, 2])
    assert file.attributes["part name"].names == ("gum", "left tooth", "é")


@pytest.mark.parametrize(
    ("cell_type", "corners", "expected"),
    [(8, [0, 1, 2, 3], [[0, 1, 3], [0, 3, 2]]), (22, [0, 1, 2, 3, 4, 5], [[0, 1, 2]])],
    ids=["pixel", "quadratic_triangle"],
)
def test_vtk_converts_surface_cell(read_data, cell_type, corners, expected):
    file = read_data(".vtk", make_legacy_grid(cell_type, corners))
    assert file.mesh.faces.tolist() == expected and file.space == "LPS"


@pytest.mark.parametrize("table_line", ["LOOKUP_TABLE parts\n", ""])
def test_vtk_reads_scalars_with_lookup_table(read_data, table_line):
    cell_data = f"CELL_DATA 1\nSCALARS my%20part int\n{table_line}7\nLOOKUP_TABLE parts 1\n0 0 0 1\n"
    assert read_data(".vtk", make_legacy_grid(5, [0, 1, 2]) + cell_data).attributes["my part"].values.tolist() == [7]


def test_vtk_limits_attribute_values_of_strips(read_data, monkeypatch):
    monkeypatch.setattr("meshmae_preprocess.io.limits.MAX_ATTRIBUTE_VALUES", 3)
    with pytest.raises(InputError, match="4 attribute values exceed"):
        read_data(".vtk", make_legacy_grid(6, range(6)) + "CELL_DATA 1\nSCALARS a int\n7\n")


def test_vtp_concatenates_pieces(read_data):
    pieces = make_piece(0) + make_piece(5, '<DataArray type="Int8" Name="a">4</DataArray>')
    file = read_data(".vtp", make_vtp(pieces))
    assert file.mesh.faces.tolist() == [[0, 1, 2], [3, 4, 5]] and file.mesh.vertices[3, 0] == 5
    assert file.attributes["a"].values[1] == 4 and file.attributes["a"].valid.tolist() == [False, True]


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        (".vtk", make_legacy_grid(10, [0, 1, 2, 3]), "cell type 10 is not a surface cell"),
        (".vtk", make_legacy_grid(5, [0, 1, 2]).replace("UNSTRUCTURED_GRID", "STRUCTURED_POINTS"), "not a surface"),
        (".vtk", make_legacy_grid(5, [0, 1, 2]).replace("CELLS 1", "CELLS 2"), "wrong counts"),
        (".vtk", make_legacy_grid(5, [0, 1, 2])[:100], "truncated"),
        (".vtp", make_vtp(make_piece(0))[:-20], "truncated"),
        (".vtp", make_vtp(make_piece(0).replace("0 1 2", "0 1 3") + make_piece(1)), "out of range"),
        (".vtp", '<!DOCTYPE a [<!ENTITY b "c">]>' + make_vtp(make_piece(0)), "DOCTYPE"),
        (".vtp", make_compressed_vtp(2**31, b"1234"), "exceed the limit"),
        (".vtp", make_compressed_vtp(4, bytes(10**6)), "declared 4 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_vtk_rejects_invalid_file(read_data, suffix, text, cause):
    with pytest.raises(InputError, match=cause):
        read_data(suffix, text)
