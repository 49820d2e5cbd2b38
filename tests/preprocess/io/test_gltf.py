import base64
import copy
import json
import os
import struct

import numpy as np
import pytest

from helpers import DATA
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import list_dependencies, read_mesh_file

TRIANGLE = np.float32([[0, 0, 0], [1, 0, 0], [0, 1, 0]])
COMPONENT_TYPES = {"uint8": 5121, "uint16": 5123, "float32": 5126}


def make_document(arrays=(TRIANGLE,), **fields):
    """Returns a document with one accessor for each array, and by default one node that shows the first."""
    offsets = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
    encoded = base64.b64encode(b"".join(array.tobytes() for array in arrays)).decode()
    accessors = [
        {
            "bufferView": 0,
            "byteOffset": offset,
            "componentType": COMPONENT_TYPES[array.dtype.name],
            "count": len(array),
            "type": "SCALAR" if array.ndim == 1 else f"VEC{array.shape[1]}",
        }
        for array, offset in zip(arrays, offsets, strict=False)
    ]
    return {
        "asset": {"version": "2.0"},
        "buffers": [{"uri": f"data:application/octet-stream;base64,{encoded}"}],
        "bufferViews": [{"buffer": 0, "byteLength": offsets[-1]}],
        "accessors": accessors,
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "nodes": [{"mesh": 0}],
        **fields,
    }


@pytest.fixture
def read_document(read_data):
    return lambda *args, **fields: read_data(".gltf", json.dumps(make_document(*args, **fields)))


def test_gltf_keeps_node_order_and_names(read_document):
    nodes = [{"mesh": 0, "name": name, "translation": [0, 0, z]} for z, name in enumerate("abcde")]
    nodes[3]["children"] = [0]
    file = read_document(nodes=nodes, scenes=[{"nodes": [3, 2, 1]}])
    assert file.mesh.vertices[file.mesh.faces[:, 0], 2].tolist() == [3, 1, 2, 3]
    assert file.attributes["groups"].names == tuple("abcd")
    assert file.attributes["groups"].values.tolist() == [0, 1, 2, 3]


def test_gltf_reads_deep_node_chain(read_document):
    nodes = [{"children": [index + 1], "translation": [0, 0, 1]} for index in range(5000)]
    assert read_document(nodes=[*nodes, {"mesh": 0}]).mesh.vertices[:, 2].tolist() == [5000] * 3


def test_gltf_applies_matrix_after_child_transform(read_document):
    matrix = [0, 1, 0, 0, -1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 5, 1]
    file = read_document(nodes=[{"matrix": matrix, "children": [1]}, {"mesh": 0, "scale": [2, 1, 1]}])
    assert file.mesh.vertices.tolist() == [[0, 0, 5], [0, 2, 5], [-1, 0, 5]]


def test_gltf_reads_attributes_of_shared_vertices(read_document):
    accessors = {"POSITION": 0, "COLOR_0": 1, "_LABEL": 2}
    primitives = [
        {"attributes": accessors, "material": 1},
        {"attributes": accessors},
        {"attributes": accessors, "mode": 1},
    ]
    file = read_document(
        [TRIANGLE, TRIANGLE / 5, np.uint16([4, 5, 6])],
        meshes=[{"primitives": primitives}],
        materials=[{}, {"name": "steel"}],
    )
    assert file.mesh.faces.tolist() == [[0, 1, 2]] * 2
    assert file.attributes["colors"].values.tolist() == (51 * TRIANGLE).tolist()
    assert file.attributes["_LABEL"].values.tolist() == [4, 5, 6]
    assert file.attributes["materials"].names == ("steel",)
    assert file.attributes["materials"].valid.tolist() == [True, False]


def test_gltf_applies_morph_weights_and_skin(read_document):
    primitive = {"attributes": {"POSITION": 0, "JOINTS_0": 1, "WEIGHTS_0": 2}, "targets": [{"POSITION": 0}]}
    file = read_document(
        [TRIANGLE, np.uint8([[0, 1, 0, 0]] * 3), np.float32([[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 1, 0, 0]])],
        meshes=[{"primitives": [primitive], "weights": [0.5]}],
        nodes=[{"mesh": 0, "skin": 0, "scale": [9, 9, 9]}, {}, {"translation": [0, 0, 4]}],
        skins=[{"joints": [1, 2]}],
    )
    assert file.mesh.vertices.tolist() == [[0, 0, 0], [1.5, 0, 2], [0, 1.5, 4]]


def test_gltf_reads_external_buffer(tmp_path):
    path, buffer_path = tmp_path / "a.gltf", tmp_path / "my data" / "a.bin"
    path.write_text(json.dumps(make_document(buffers=[{"uri": "my%20data/a.bin"}])))
    with pytest.raises(InputError, match="is missing"):
        read_mesh_file(path)
    buffer_path.parent.mkdir()
    buffer_path.write_bytes(TRIANGLE.tobytes())
    np.testing.assert_equal(read_mesh_file(path).mesh.vertices, TRIANGLE)
    assert list(map(os.fspath, list_dependencies(path))) == [str(buffer_path)]
    assert list_dependencies(tmp_path / "a.obj") == []


@pytest.mark.parametrize(
    "uri", ["../a.bin", "%2e%2e/a.bin", "..\\a.bin", "{}/a.bin", "file://{}/a.bin", "link", "fifo"]
)
def test_gltf_rejects_buffer_outside_its_directory(tmp_path, uri):
    directory = tmp_path / "model"
    directory.mkdir()
    (tmp_path / "a.bin").write_bytes(TRIANGLE.tobytes())
    (directory / "link").symlink_to(tmp_path / "a.bin")
    os.mkfifo(directory / "fifo")
    (directory / "a.gltf").write_text(json.dumps(make_document(buffers=[{"uri": uri.format(tmp_path)}])))
    for function in (read_mesh_file, list_dependencies):
        with pytest.raises(InputError, match="not a file below"):
            function(directory / "a.gltf")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"nodes": [{"mesh": 0, "children": [1]}, {"children": [0]}]}, "cycle"),
        ({"nodes": [*({"children": [index + 1] * 2} for index in range(60)), {"mesh": 0}]}, "more than one parent"),
        ({"nodes": [{"mesh": -1}]}, r"meshes\[-1\] does not exist"),
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "without compression"),
        ({"bufferViews": [{"buffer": 0, "byteLength": 35}]}, "truncated"),
        ({"asset": {"version": "1.0"}}, "version"),
        ({"accessors": [{"count": 3 * 10**7, "componentType": 5126, "type": "VEC3"}]}, "decoded bytes exceed"),
        ({"accessors": [{"count": 3 * 10**5}], "nodes": [{"mesh": 0}] * 1000}, "faces exceed"),
    ],
)
def test_gltf_rejects_invalid_document(read_document, fields, cause):
    with pytest.raises(InputError, match=cause):
        read_document(**fields)


def test_gltf_bounds_repeated_accessor_reads(read_document, monkeypatch):
    monkeypatch.setattr("meshmae_preprocess.io.limits.MIN_EXPANSION_BYTES", 0)
    meshes = [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1}] * 100}]
    nodes = [{"mesh": 0, "weights": [index]} for index in range(100)]
    with pytest.raises(InputError, match="decoded bytes exceed"):
        read_document([TRIANGLE, np.uint8([0, 1, 2])], meshes=meshes, nodes=nodes)


def list_members(container):
    """Returns (container, key) for every value nested in a JSON document."""
    keys = container if isinstance(container, dict) else range(len(container)) if isinstance(container, list) else ()
    return [member for key in keys for member in [(container, key), *list_members(container[key])]]


@pytest.mark.parametrize(
    "case", ["glb_skinned", "glb_sparse_accessor", "glb_gpu_instancing", "glb_normalized_positions"]
)
def test_gltf_handles_corrupt_json_values(case, assert_valid_or_rejected):
    data, rng = (DATA / "reported_files" / case / "pebble.glb").read_bytes(), np.random.default_rng(0)
    json_end = 20 + int.from_bytes(data[12:16], "little")
    replacements = [None, -1, 0, 1, 2, 3, 5, 6, 0.5, 10**30, np.nan, True, "", "VEC2", "SCALAR", 5121, [], [0], {}]
    original = json.loads(data[20:json_end])
    for _ in range(80):
        document = copy.deepcopy(original)
        members = list_members(document)
        container, key = members[rng.integers(len(members))]
        container[key] = replacements[rng.integers(len(replacements))]
        text = json.dumps(document).encode()
        header = struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text) + len(data) - json_end, len(text), b"JSON")
        assert_valid_or_rejected(".glb", header + text + data[json_end:])
