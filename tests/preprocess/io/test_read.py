import csv
import json
import os
import re
import struct
import tracemalloc

import numpy as np
import pytest

from helpers import DATA, SAVED_FILES, compute_areas
from meshmae_preprocess import read_mesh
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import MESH_SUFFIXES, UNSUPPORTED_SUFFIXES, read_mesh_file

ROWS = list(csv.DictReader((SAVED_FILES / "EXPECTED.tsv").read_text("utf-8").splitlines(), delimiter="\t"))
VALID_ROWS = [row for row in ROWS if row["result"] == "read"]
INVALID_ROWS = [row for row in ROWS if row["result"] == "refuse"]


@pytest.mark.parametrize("row", VALID_ROWS, ids=lambda row: row["file"])
def test_read_mesh_matches_saved_file(row):
    mesh = read_mesh(SAVED_FILES / row["file"])
    areas = compute_areas(mesh)
    assert len(mesh.faces) == int(row["triangles"])
    assert areas.sum() == pytest.approx(float(row["area"]), rel=1e-4)
    if row["checksum"]:
        weighted = (np.arange(len(areas)) + 1) * areas * (mesh.vertices[mesh.faces].mean(axis=1) @ [1, 2, 3])
        assert weighted.sum() / len(areas) / areas.sum() == pytest.approx(float(row["checksum"]), rel=1e-4)


@pytest.mark.parametrize(
    "path", sorted((DATA / "reported_files").glob("*/expected.json")), ids=lambda path: path.parent.name
)
def test_read_mesh_matches_reported_file(path):
    expected = json.loads(path.read_text())
    mesh = read_mesh(path.parent / expected["file"])
    corners = mesh.vertices[mesh.faces]
    assert len(mesh.faces) == expected["faces"]
    assert compute_areas(mesh).sum() == pytest.approx(expected["area"], rel=1e-4)
    assert np.linalg.det(corners).sum() / 6 == pytest.approx(expected["signed_volume"], rel=1e-4)
    np.testing.assert_allclose([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))], expected["bounds"], atol=1e-4)


@pytest.mark.parametrize("row", INVALID_ROWS, ids=lambda row: row["file"])
def test_read_mesh_error_names_file_and_cause(row):
    cause = {"NaN coordinate": "NaN"}.get(row["what"], row["what"].split(" (")[0])
    with pytest.raises(ValueError, match=re.escape(cause)) as error:
        read_mesh(SAVED_FILES / row["file"])
    assert row["file"] in str(error.value) and "\n" not in str(error.value)


def test_read_mesh_rejects_unsupported_suffix(read_data):
    assert ".fbx" in UNSUPPORTED_SUFFIXES and UNSUPPORTED_SUFFIXES.isdisjoint(MESH_SUFFIXES)
    with pytest.raises(InputError, match="unknown mesh format"):
        read_data(".fbx", b"x")


@pytest.mark.parametrize(
    "name",
    [
        "saved_files/obj_v_vt_vn.obj",
        "saved_files/obj_ngons.obj",
        "saved_files/obj_usemtl.obj",
        "saved_files/off_quads.off",
        "saved_files/off_face_colours.off",
        "saved_files/ply_mixed_ascii.ply",
        "saved_files/ply_mixed_binary.ply",
        "saved_files/ply_face_label.ply",
        "saved_files/stl_several_solids.stl",
        "saved_files/stl_binary.stl",
        "reported_files/ply_tristrips/hoop.ply",
        "reported_files/glb_skinned/pebble.glb",
        "vtk_files/polydata_51_ascii.vtk",
        "vtk_files/polydata_42_binary.vtk",
        "vtk_files/grid_51_binary.vtk",
        "vtk_files/polydata_ascii_none_32_little.vtp",
        "vtk_files/polydata_raw_lz4_64_little.vtp",
        "vtk_files/polydata_base64_lzma_64_little.vtp",
        "vtk_files/grid_raw_zlib_64_little.vtu",
    ],
)
def test_read_mesh_file_handles_corrupt_bytes(name, generate_mutations, assert_valid_or_rejected):
    path = DATA / name
    for data in generate_mutations(path.read_bytes(), 80):
        assert_valid_or_rejected(path.suffix, data)


@pytest.mark.parametrize(
    "name",
    [
        "saved_files/obj_backslash.obj",
        "saved_files/off_comments.off",
        "saved_files/ply_ascii.ply",
        "saved_files/stl_ascii.stl",
        "vtk_files/polydata_51_ascii.vtk",
    ],
)
@pytest.mark.parametrize("line_ending", [b"\r", b"\r\n"])
def test_read_mesh_file_accepts_any_line_ending(read_data, name, line_ending):
    path = DATA / name
    actual = read_data(path.suffix, path.read_bytes().replace(b"\n", line_ending))
    np.testing.assert_equal(actual, read_mesh_file(path))


@pytest.mark.parametrize(
    ("name", "header", "size"),
    [
        ("a.stl", bytes(80) + struct.pack("<I", 60_000_000), 3 * 10**9),
        ("a.off", b"OFF 3 60000000 0\n", 3 * 10**9),
        ("a.vtk", b"# vtk DataFile Version 4.2\n\nBINARY\nDATASET POLYDATA\nPOINTS 200000000 float\n", 3 * 10**9),
        ("a.obj", b"", 10**10),
    ],
)
def test_read_mesh_rejects_huge_file_without_reading_it(tmp_path, name, header, size):
    (tmp_path / name).write_bytes(header)
    os.truncate(tmp_path / name, size)
    tracemalloc.start()
    with pytest.raises(InputError, match="exceed the limit"):
        read_mesh(tmp_path / name)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10**9


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("obj_clean.obj", b"v ", b"# 3D Slicer output. SPACE=RAS\nv "),
        ("ply_little_endian.ply", b"element", b"comment SPACE=RAS\nelement"),
        ("stl_ascii.stl", b"solid", b"solid 3D Slicer output. SPACE=RAS"),
        ("stl_binary.stl", b"", b""),
    ],
)
def test_read_mesh_file_reads_slicer_space(read_data, name, old, new):
    path = SAVED_FILES / name
    data = path.read_bytes()
    marked = data.replace(old, new, 1) if old else b"3D Slicer output. SPACE=RAS".ljust(80) + data[80:]
    assert read_mesh_file(path).space == ""
    assert read_data(path.suffix, marked).space == "RAS"
