import json
import os
import types
from unittest import mock

import numpy as np
import pytest
from etils import epath

from helpers import SAVED_FILES
from meshmae_preprocess.attributes.labels import read_labels
from meshmae_preprocess.dataset import discovery
from meshmae_preprocess.dataset.discovery import label_survey
from meshmae_preprocess.dataset.examples import make_geometry_example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh, read_mesh_file
from meshmae_preprocess.io.write import encode_mesh
from meshmae_preprocess.output_directory import OutputDirectory
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import WorkerFailure, WorkerPool

MESH_PATH = SAVED_FILES / "labels/mesh.obj"
OBJ = MESH_PATH.read_bytes()
LABELS = np.load(SAVED_FILES / "labels/array.npy")
SERIAL_POOL = mock.Mock(WorkerPool, map=map)


def format_lines(values):
    return "".join(f"{value}\n" for value in values).encode()


def encode_colored_ply(colors):
    return encode_mesh(read_mesh(MESH_PATH), ".ply", np.uint8(colors))


def encode_property_ply(name, values):
    vertices, faces = read_mesh(MESH_PATH)
    lines = ["ply", "format ascii 1.0", f"element vertex {len(vertices)}", *(f"property float {x}" for x in "xyz")]
    lines += [f"element face {len(faces)}", "property list uchar int vertex_indices", f"property int {name}"]
    lines += ["end_header", *(" ".join(map(str, vertex)) for vertex in vertices)]
    return format_lines([*lines, *(f"3 {a} {b} {c} {value}" for (a, b, c), value in zip(faces, values, strict=True))])


SEG = format_lines(LABELS)


def write_files(root, files):
    """`files` maps names to contents. A string of names gives each `.obj` a mesh, and each other file labels."""
    if isinstance(files, str):
        files = {name: OBJ if name.lower().endswith(".obj") else SEG for name in files.split()}
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


@pytest.fixture
def discover(tmp_path):
    def run(files="", **options):
        write_files(tmp_path, files)
        return discovery.discover_dataset(epath.Path(tmp_path), SERIAL_POOL, **options)

    return run


def get_layout(result):
    return {file.name: (file.split, file.class_name) for file in result.input_files}


def get_labels(result):
    attributes = {
        file.name: read_labels(read_mesh_file(file.path), file.label_paths, file.label_spec)
        for file in result.input_files
    }
    return {name: attribute and attribute.values.tolist() for name, attribute in attributes.items()}


def get_label_files(result, root):
    return {file.name: [os.path.relpath(path, root) for path in file.label_paths] for file in result.input_files}


# Each entry is `path split class`, with `-` for no class, or only the path of a mesh that is skipped.
@pytest.mark.parametrize(
    "layout",
    [
        "cat/train/a train cat, cat/Test/b test cat, dog/train/c train dog",
        "train/cat/a train cat, test/dog/b test dog, val/dog/c validation dog",
        "set/cat/1/models/a train cat, set/dog/2/models/a train dog",
        "train/a train -, test/b test -, .hidden/c, __MACOSX/d, train/._a",
        "a train -, cat/b train cat, dog/c train dog",
        "testudo/train_1 train testudo, restrain/test train restrain",
        "train_set/a train -, Test-Data/b test -, valSet/c validation -",
        "trainset/a train -, testset/b test -, dev/c validation -",
        "cat_train/a train cat, cat_test/b test cat, dog_train/c train dog, dog_test/d test dog",
        "test_tube/a train test_tube, train_station/b train train_station",
        "valid/a train valid, valid/b train valid, invalid/c train invalid",
        "train/valid/a train valid, train/broken/b train broken, test/valid/c test valid",
        "valid/train/a train valid, valid/test/b test valid, broken/train/c train broken",
        "car/a train car, train/b train train, bus/c train bus",
        "train/car/a train car, train/train/b train train, test/train/c test train",
        "cat/a train cat, dog/b train dog, test/cat/c test cat",
        "train/train/a train -, train/val/b validation -, test/c test -",
        "train/Chair/a train chair, train/chair/b train chair, test/chair/c test chair, train/bed/d train bed",
        "labelled/a train -, labelled/b train -, unlabelled/c train -",
        "cat/a train cat, dog/b train dog, Unlabeled/c train -",
        "labeled/cat/a train cat, labeled/dog/b train dog, unlabeled/cat/c train cat, unlabeled/batch1/d train -",
        "train/cat/a train cat, test/cat/b test cat, unlabelled/c train -",
        "obj/a train -, obj/b train -, ply/c train -",
        "on/a train on, off/b train off",
        "+/a train +, ++/b train ++",
        "ann/a train -, bob/b train -, eve/c train -, joe/d train -",
        "train/P1/upper train -, train/P1/lower train -, test/P2/upper test -, test/P2/lower test -",
        "upper/K1/K1_upper train upper, upper/K2/K2_upper train upper, lower/K1/K1_lower train lower",
        "train/cat/a-0 train cat, test/cat/b-0 test cat, raw/a, raw/b",
        "train/a-0 train -, test/b-0 test -, before_remeshing/b",
        "cat/train/a train cat, cat/test/b test cat, originals/b",
        "raw/a train raw, cooked/b train cooked",
    ],
)
def test_discover_dataset_infers_layout(discover, layout):
    entries = [entry.split() for entry in layout.split(", ")]
    result = discover(" ".join(f"{entry[0]}.obj" for entry in entries))
    included = [entry for entry in entries if len(entry) == 3]
    assert get_layout(result) == {f"{path}.obj": (split, name.strip("-") or None) for path, split, name in included}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("train/a.obj test/b.obj extra/c.obj", "extra lies beside the split directories"),
        ("test/a.obj control/b.obj", "test may be the test split, or a class like control"),
        ("train/1.obj test/1.obj seg/1.seg", "seg/1.seg may contain the labels of test/1.obj or of train/1.obj"),
        ({"a.obj": OBJ, "train.txt": b"a", "test.txt": b"a.obj"}, "a.obj is in both test.txt and train.txt"),
        ({"a.obj": OBJ, "b.obj": OBJ, "a.seg": SEG, "b.seg": b"leg\n" * 180}, "b.seg has part names and a.seg has"),
        ("notes.txt", "contains no meshes"),
    ],
)
def test_discover_dataset_rejects_ambiguity(discover, files, cause):
    with pytest.raises(InputError, match=cause):
        discover(files)


def test_discover_dataset_reads_split_lists(discover, tmp_path):
    write_files(tmp_path, "meshes/cat/1.obj meshes/cat/2.obj meshes/dog/1.obj meshes/dog/x.obj meshes/dog/y.obj")
    train_list, test_list = b"\xef\xbb\xbfcat/1\r\ndata\\meshes\\cat\\2.obj 0\r\n", b"2,./dog/1.obj\nmissing.obj\n"
    result = discover({"splits/train.txt": train_list, "splits/Test_List.txt": test_list, "splits/val.txt": b"X"})
    assert [file.split for file in result.input_files] == ["train", "train", "test", "validation", "train"]
    assert "splits/Test_List.txt has 1 line without a matching mesh: missing.obj" in result.summary
    assert "1 mesh without a split, now in train: meshes/dog/y.obj" in result.summary


def test_discover_dataset_reads_split_lists_of_directories(discover, tmp_path):
    write_files(tmp_path, "upper/K1/K1_upper.obj upper/K2/K2_upper.obj")
    result = discover({"training_upper.txt": b"K1_upper\n", "testing_upper.txt": b"K2\n"})
    assert get_layout(result) == {
        "upper/K1/K1_upper.obj": ("train", "upper"),
        "upper/K2/K2_upper.obj": ("test", "upper"),
    }


def test_discover_dataset_includes_linked_mesh_once(discover, tmp_path):
    write_files(tmp_path, "cat/b.obj cat/c.obj dog/d.obj")
    (tmp_path / "all").symlink_to(tmp_path / "cat")
    (tmp_path / "cat/a.obj").symlink_to(tmp_path / "cat/b.obj")
    (tmp_path / "dog/e.obj").hardlink_to(tmp_path / "dog/d.obj")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    (tmp_path / "dog/parent").symlink_to(tmp_path.parent)
    assert [file.name for file in discover().input_files] == ["cat/b.obj", "cat/c.obj", "dog/d.obj"]


def test_discover_dataset_prefers_links_that_state_a_split(discover, tmp_path):
    write_files(tmp_path, "store/a.obj store/a.seg store/b.obj train/.keep test/.keep")
    (tmp_path / "train/a.obj").symlink_to(tmp_path / "store/a.obj")
    (tmp_path / "test/b.obj").symlink_to(tmp_path / "store/b.obj")
    assert get_label_files(discover(), tmp_path) == {"test/b.obj": [], "train/a.obj": ["store/a.seg"]}


def test_discover_dataset_reports_dangling_links(discover, tmp_path):
    write_files(tmp_path, "set/cat/a.obj set/cat/b.obj")
    for name in ("set/dog", "set/cat/c.obj", "set/cat/b.seg", "notes.md"):
        (tmp_path / name).symlink_to(tmp_path / "unmounted")
    result = discover()
    assert get_layout(result) == {"set/cat/a.obj": ("train", "cat")}
    assert result.unavailable.keys() == {"set/dog", "set/cat/c.obj", "set/cat/b.obj"}

    (tmp_path / "labels").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"label directory .* is unavailable"):
        discover()


@pytest.mark.parametrize(
    "pairs",
    [
        "a.obj A.SEG, b.OBJ b_labels.txt, c.obj c.obj.seg, d.obj labels_d.csv, e_mesh.obj e-gt.txt",
        "a.obj a.seg, A.obj A.seg, a_labels.obj a_labels.seg",
        "train/a.obj seg/a.seg, test/b.obj GT/b.txt",
        "meshes/train/1.obj labels/train/1.seg, meshes/test/1.obj labels/Test/1.seg",
        "train/1.obj train_labels/1.seg, test/1.obj test_labels/1.seg",
        "cat/scans/1.obj cat/v2/1.txt, dog/scans/1.obj dog/v2/1.txt",
        "P1/scan.obj P1/labels.txt, P2/scan.obj P2/labels.txt",
    ],
)
def test_discover_dataset_pairs_label_files(discover, tmp_path, pairs):
    expected = {mesh: [labels] for mesh, labels in map(str.split, pairs.split(", "))}
    result = discover(pairs.replace(",", ""))
    assert get_label_files(result, tmp_path) == expected
    assert result.has_face_labels


@pytest.mark.parametrize(
    ("label_source", "expected"),
    [
        (None, ["a.seg"]),
        ("gt", ["gt/a.seg"]),
        ("pred/", ["pred/a.seg"]),
        ("_v2", ["a_v2.txt"]),
        (".lab", ["a.lab"]),
        ("none", []),
    ],
)
def test_discover_dataset_obeys_label_source(discover, tmp_path, label_source, expected):
    result = discover("a.obj a.seg gt/a.seg pred/a.seg a_v2.txt a.lab", label_source=label_source)
    assert get_label_files(result, tmp_path) == {"a.obj": expected}


@pytest.mark.parametrize(
    "files",
    ["train/1.obj labels/test/1.seg", "cat/1.obj cat/2.obj dog/1.obj gt/cat/3.seg gt/horse/1.seg gt/horse/2.seg"],
)
def test_discover_dataset_ignores_labels_of_absent_directory(discover, files):
    assert not discover(files).has_face_labels


def test_discover_dataset_reads_vtp_string_array(discover):
    names = " ".join(map(str, b"seat\0leg\0"))
    document = f"""<VTKFile type="PolyData"><PolyData><Piece NumberOfPoints="4" NumberOfPolys="2">
        <PointData/><CellData><Array type="String" Name="Label" format="ascii">{names}</Array></CellData>
        <Points><DataArray type="Float32" NumberOfComponents="3" format="ascii">0 0 0 1 0 0 0 1 0 0 0 1</DataArray>
        </Points><Polys><DataArray type="Int32" Name="connectivity" format="ascii">0 1 2 0 3 1</DataArray>
        <DataArray type="Int32" Name="offsets" format="ascii">3 6</DataArray></Polys></Piece></PolyData></VTKFile>"""
    assert get_labels(discover({"a.vtp": document.encode()})) == {"a.vtp": [1, 0]}


def test_discover_dataset_reports_unread_files(discover):
    result = discover("train/a.obj test/b.obj test/a.seg results/b.seg c.fbx")
    assert not result.has_face_labels
    assert result.summary[3:] == [
        "not read: results/*.seg (1 mesh); --label-source results reads it",
        "skipped 1 file (not a supported mesh format): c.fbx",
        "skipped 1 file (not read as the labels of any mesh): test/a.seg",
    ]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", b"Scanned in May.\nLicense: CC0\n"),
        ("a.txt", b"landmarks\n12 55 78\n"),
        ("a.txt", format_lines(range(0, 90, 3))),
        ("a.txt", b"7\n"),
        ("a.csv", b"label,l,p,s\nnose,0.5,1.5,2.5\nchin,0.1,0.2,0.3\n"),
        ("a.json", b'{"labels": ["chair", "wood"]}'),
    ],
)
def test_discover_dataset_skips_sidecar_without_labels(discover, name, data):
    result = discover({"a.obj": OBJ, name: data})
    assert get_labels(result) == {"a.obj": None}
    assert f"skipped 1 file (not read as the labels of any mesh): {name}" in result.summary


def test_discover_dataset_keeps_truncated_label_file_for_conversion_to_reject(discover):
    with pytest.raises(InputError, match="100 labels for 180 faces"):
        get_labels(discover({"a.obj": OBJ, "a.txt": format_lines(LABELS[:100])}))


def test_discover_dataset_finds_embedded_labels_in_any_file_without_parsing(discover, monkeypatch):
    files = {f"{index:02}.ply": encode_property_ply("quality", LABELS) for index in range(40)}
    monkeypatch.setattr(label_survey, "read_mesh_file", None)
    result = discover(files | {"37.ply": encode_property_ply("Label", LABELS), "b.obj": OBJ})
    assert result.has_face_labels
    assert {name: labels for name, labels in get_labels(result).items() if labels} == {"37.ply": LABELS.tolist()}


def test_discover_dataset_reads_named_property(discover):
    result = discover({"a.ply": encode_property_ply("Tooth", LABELS)})
    assert "not read: face Tooth in *.ply (1 mesh); --label-source Tooth reads it" in result.summary
    assert get_labels(discover(label_source="tooth")) == {"a.ply": LABELS.tolist()}
    with pytest.raises(InputError, match="--label-source teeth matches no labels of any mesh; choose from Tooth, none"):
        discover(label_source="teeth")


def test_discover_dataset_reads_json_key(discover):
    document = json.dumps({"labels": LABELS.tolist(), "instances": (LABELS + 5).tolist()}).encode()
    result = discover({"a.obj": OBJ, "a.json": document}, label_source="instances")
    assert get_labels(result) == {"a.obj": (LABELS + 5).tolist()}


@pytest.mark.parametrize(("statement", "label_source"), [("usemtl", "materials"), ("g", "groups")])
@pytest.mark.parametrize(("names", "expected"), [(("seat", "leg"), [1, 0]), (("21", "11"), [21, 11])])
def test_discover_dataset_reads_obj_categories(discover, statement, label_source, names, expected):
    faces = f"f 1 3 2\n{statement} {names[0]}\nf 1 2 4\n{statement} {names[1]}\nf 2 3 4\n"
    text = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\n" + faces
    assert get_labels(discover({"a.obj": text.encode()}, label_source=label_source)) == {"a.obj": [-1, *expected]}


def test_discover_dataset_distinguishes_color_labels_from_appearance(discover):
    result = discover(
        {
            "parts.ply": encode_colored_ply(LABELS[:, None] * [80, 0, 1]),
            "one_part.ply": encode_colored_ply([[80, 0, 1]] * 180),
            "paint.ply": encode_colored_ply(np.full((180, 3), 200)),
            "texture.ply": encode_colored_ply(np.arange(540).reshape(180, 3) // 3),
        }
    )
    expected = {"parts.ply": (LABELS * 0x500001).tolist(), "one_part.ply": [0x500001] * 180}
    assert get_labels(result) == expected | {"paint.ply": None, "texture.ply": None}

    painted = {f"{index}.ply": encode_colored_ply([[index, face % 60, 9] for face in range(180)]) for index in range(5)}
    assert not discover(painted).has_face_labels


def test_discover_dataset_keeps_part_values_on_update(discover):
    first = discover({"a.obj": OBJ, "a.txt": b"seat\nleg\n" * 90}, ignore_label=0)
    assert first.part_names == {"leg": 1, "seat": 2}
    second = discover({"b.obj": OBJ, "b.txt": b"Leg\narm\n" * 90}, ignore_label=0, part_names=first.part_names)
    assert get_labels(second) == {"a.obj": [2, 1] * 90, "b.obj": [1, 3] * 90}
    assert second.input_files[0] == first.input_files[0]


def test_discover_dataset_takes_ambiguous_level_from_other_files(discover):
    tetrahedron = b"v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 2 3 4\nf 1 4 3\n"
    files = {"a.obj": tetrahedron, "a.seg": b"1\n2\n2\n2\n", "b.obj": OBJ, "b.seg": format_lines(LABELS[:92])}
    assert get_labels(discover(files))["a.obj"] == [2, 2, 2, 2]
    assert get_labels(discover({"b.seg": SEG}))["a.obj"] == [1, 2, 2, 2]


def test_discover_dataset_isolates_worker_failure(tmp_path):
    def map_with_crash(function, batches):
        for batch in batches:
            yield WorkerFailure("crashed") if any(job.mesh.stem == "b" for job in batch) else function(batch)

    write_files(tmp_path, "a.obj b.obj c.obj c.seg")
    result = discovery.discover_dataset(epath.Path(tmp_path), mock.Mock(WorkerPool, map=map_with_crash))
    assert get_label_files(result, tmp_path) == {"a.obj": [], "c.obj": ["c.seg"]}
    assert result.unavailable == {"b.obj": "crashed"}


def test_discover_dataset_reads_labels_of_single_file(tmp_path):
    write_files(tmp_path, "a.obj A_labels.txt b.obj b.seg")
    result = discovery.discover_dataset(epath.Path(tmp_path / "a.obj"), SERIAL_POOL)
    assert get_label_files(result, tmp_path) == {"a.obj": ["A_labels.txt"]}


def write_predictions(root, has_manifest):
    """Writes the outputs of `predict` for `a.obj` and `b.obj` into `root / "parts"`."""
    outputs = {".seg": SEG, ".ply": encode_colored_ply(LABELS[:, None] * [80, 0, 1])}
    if has_manifest:
        with OutputDirectory(epath.Path(root / "parts"), "predict", model="fingerprint") as directory:
            inputs = {str(root / name): name for name in ("a.obj", "b.obj")}
            directory.declare_inputs(inputs)
            for stem in directory.reserve_stems(inputs, ["a", "b"], list(outputs)):
                for suffix, data in outputs.items():
                    directory.write(stem + suffix, data)
        return
    write_files(root / "parts", {stem + suffix: data for stem in "ab" for suffix, data in outputs.items()})
    write_files(root / "parts", {"outputs.csv": b"file,stem\nmeshes/a.obj,a\nmeshes/b.obj,b\n"})
    for path in (root / "parts").iterdir():
        os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize("has_manifest", [True, False])
def test_discover_dataset_skips_predictions_until_corrected(discover, tmp_path, has_manifest):
    write_files(tmp_path, "a.obj b.obj")
    write_predictions(tmp_path, has_manifest)
    assert get_labels(discover()) == {"a.obj": None, "b.obj": None}
    assert [file.name for file in discovery.find_input_files(epath.Path(tmp_path))] == ["a.obj", "b.obj"]
    assert [file.name for file in discovery.find_input_files(epath.Path(tmp_path / "parts"))] == ["a.ply", "b.ply"]

    corrected = [LABELS[0] + 1, *LABELS[1:]]
    result = discover({"parts/a.seg": format_lines(corrected), "parts/b.seg": SEG})  # b.seg only gets a new time
    assert get_labels(result) == {"a.obj": corrected, "b.obj": None}
    (tmp_path / "a.obj").unlink()
    assert get_labels(discover()) == {"b.obj": None, "parts/a.ply": corrected}


def test_discover_dataset_keeps_inputs_beside_images_without_manifest(discover):
    files = {"a.ply": encode_property_ply("quality", LABELS), "a.seg": SEG, "a.png": b""}
    assert get_labels(discover(files | {"outputs.csv": b"file,stem\nmeshes/a.ply,a\n"})) == {"a.ply": LABELS.tolist()}


def test_discover_registered_reads_array_rows(tmp_path):
    write_files(tmp_path, "template/template.obj template/downsampled/level1.obj test/a.obj")
    vertices = np.random.default_rng(0).random((2, 92, 3), np.float32)
    np.save(tmp_path / "train.npy", vertices)
    np.save(tmp_path / "mean.npy", vertices[0])
    result = discovery.discover_registered(epath.Path(tmp_path))
    assert result.template_paths == [str(tmp_path / "template/template.obj")]
    assert [file.name for file in result.input_files] == ["test/a.obj", "train.npy[0]", "train.npy[1]"]
    assert (discovery.read_vertex_array(result.input_files[2]) == vertices[1]).all()


def test_group_variants_separates_similar_specimens():
    mesh = read_mesh(MESH_PATH)
    names, signatures = [], []
    for stretch in (1, 1.02, 1.04):
        specimen = mesh._replace(vertices=mesh.vertices * [stretch, 1, 1])
        for patches in generate_variants(specimen, Settings(variants=2)):
            names.append(f"tooth-{len(names)}.obj")
            signatures.append(discovery.compute_shape_signature(make_geometry_example(patches, as_stored=True)))
    shapes = discovery.group_variants([*names, "other-0.obj", "tooth-9.obj"], [*signatures, signatures[0], []])
    assert shapes == [*(f"tooth-{index}.obj" for index in (0, 0, 2, 2, 4, 4)), "other-0.obj", "tooth-9.obj"]


def test_describe_unseen_labels_names_labels_outside_train():
    entries = [
        types.SimpleNamespace(split="train", face_classes=[0, 1]),
        types.SimpleNamespace(split="test", face_classes=[1, 2]),
    ]
    assert discovery.describe_unseen_labels(entries) == [
        "face labels that occur in test but not in train: 2 (train has 0, 1)"
    ]
