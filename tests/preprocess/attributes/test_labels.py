import collections
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import GOLDEN, SAVED_FILES
from meshmae_preprocess.attributes.labels import FALLBACK_UNLABELLED_VALUE, LabelSpec, read_labels
from meshmae_preprocess.attributes.voting import vote_vertex_labels
from meshmae_preprocess.dataset.discovery import InputFile
from meshmae_preprocess.dataset.examples import VariantAnnotator, get_face_classes
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level, Mesh, MeshFile
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.patches import detect_subdivision_patches
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings

LABELS = SAVED_FILES / "labels"
EXPECTED = np.load(LABELS / "array.npy")


@pytest.fixture(scope="module")
def mesh_file():
    return read_mesh_file(LABELS / "mesh.obj")


@pytest.fixture
def read_text(tmp_path, mesh_file):
    def read(lines, name="a.seg", mesh_file=mesh_file, **spec):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return read_labels(mesh_file, [str(tmp_path / name)], LabelSpec(**spec))

    return read


def make_polygon_mesh(polygons, vertex_count):
    faces = [(polygon[0], *pair) for polygon in polygons for pair in itertools.pairwise(polygon[1:])]
    polygon_of_face = np.repeat(np.arange(len(polygons)), [len(polygon) - 2 for polygon in polygons])
    return MeshFile(Mesh(np.zeros((vertex_count, 3)), np.array(faces, np.int32)), polygon_of_face)


def make_quad_torus(face_order=slice(None)):
    grid = np.arange(144).reshape(12, 12)
    corners = [grid, np.roll(grid, -1, 0), np.roll(grid, -1, (0, 1)), np.roll(grid, -1, 1)]
    return make_polygon_mesh(np.stack(corners, axis=2).reshape(-1, 4)[face_order].tolist(), grid.size)


@pytest.mark.parametrize(
    ("name", "offset"), [("one_based.seg", 1), ("zero_based.txt", 0), ("floats.txt", 0), ("array.npy", 0)]
)
def test_read_labels_keeps_values(mesh_file, name, offset):
    assert (read_labels(mesh_file, [str(LABELS / name)], LabelSpec()).values == EXPECTED + offset).all()


@pytest.mark.parametrize(
    ("lines", "name", "cause"),
    [
        (EXPECTED[1:], "a.seg", "a.seg: 179 labels for 180 faces"),
        ([0.5] * 180, "a.seg", "must be integers"),
        ([], "a.seg", "empty"),
        (EXPECTED, "a.eseg", "180 labels for 270 edges"),
        (["face,label", "4,1", "9,2"], "a.csv", "from 0 or from 1"),
        (["face,label", "0,1", "180,2"], "a.csv", "index 180 is out of range"),
        (["face,label", "0,1", "5,1", "5,2"], "a.csv", "index 5 is listed with two different labels"),
        (["0,1", "5,1", "7,2"], "a.csv", "faces or of vertices"),
    ],
)
def test_read_labels_rejects_mismatch(read_text, lines, name, cause):
    with pytest.raises(InputError, match=cause):
        read_text(lines, name)


def test_read_labels_rejects_files_that_differ(mesh_file):
    with pytest.raises(InputError, match=r"one_based.seg and .*array.npy differ"):
        read_labels(mesh_file, [str(LABELS / "one_based.seg"), str(LABELS / "array.npy")], LabelSpec())


@pytest.mark.parametrize(
    ("ignore_label", "expected_values", "expected_classes"),
    [
        (-1, [-1, 0, -1, 4], [0, 4]),
        (0, [-1, 0, 0, 4], [-1, 4]),
        (None, [-1, 0, FALLBACK_UNLABELLED_VALUE, 4], [-1, 0, 4]),
    ],
)
def test_read_labels_marks_unlabelled_faces(read_text, ignore_label, expected_values, expected_classes):
    labels = read_text([-1, 0, "nan", 4] * 45, ignore_label=ignore_label)
    assert labels.values.tolist() == expected_values * 45
    example = {"original_labels": labels.values, "face_labels": labels.values[:2]}
    input_file = InputFile("a.obj", "a.obj", label_spec=LabelSpec(ignore_label=ignore_label))
    assert get_face_classes(example, input_file) == expected_classes


def test_read_labels_returns_none_if_all_faces_are_unlabelled(read_text):
    assert read_text([-1] * 180) is None


def test_read_labels_leaves_unlisted_faces_unlabelled(read_text):
    labels = read_text(["leg", "2 3", "seat", "180"], "a.txt", part_names=(("leg", 5), ("seat", 0)))
    assert labels.values.tolist() == [-1, 5, 5] + [-1] * 176 + [0]


def test_read_labels_orders_rows_by_their_index(read_text):
    rows = [f"{index + 1},{EXPECTED[index]}" for index in np.random.default_rng(0).permutation(180)]
    assert (read_text(rows, "a.csv").values == EXPECTED).all()


def test_read_labels_skips_labels_of_omitted_faces(read_text, mesh_file):
    labels = read_text(np.insert(EXPECTED, 4, 99), mesh_file=mesh_file._replace(omitted_polygons=(4,)))
    assert (labels.values == EXPECTED).all()


def test_read_labels_treats_nan_property_as_unlabelled(mesh_file):
    values = np.where(EXPECTED == 1, np.nan, EXPECTED).astype(np.float32)
    labelled_file = mesh_file._replace(attributes={"Label": Attribute(Level.FACE, Kind.NUMBER, values)})
    labels = read_labels(labelled_file, [], LabelSpec("Label"))
    assert (labels.values == np.where(EXPECTED == 1, -1, EXPECTED)).all()


def test_read_labels_votes_vertex_labels(read_text, mesh_file):
    vertex_labels = (mesh_file.mesh.vertices[:, 0] > mesh_file.mesh.vertices[:, 0].mean()) * -7
    assert (read_text(vertex_labels).values == np.median(vertex_labels[mesh_file.mesh.faces], axis=1)).all()


@given(
    st.lists(st.lists(st.integers(0, 11), min_size=3, max_size=9, unique=True), min_size=1, max_size=8), st.randoms()
)
def test_vote_vertex_labels_takes_majority_of_all_corners(polygons, random):
    vertex_labels = np.array([random.choice([-1, 2, 2**40]) for _ in range(12)])
    expected = [collections.Counter(vertex_labels[polygon]).most_common(1)[0][0] for polygon in polygons]
    assert vote_vertex_labels(vertex_labels, make_polygon_mesh(polygons, 12)).tolist() == expected


def test_read_labels_resolves_equal_counts_by_contiguity(read_text):
    face_order = np.random.default_rng(0).permutation(144)
    torus, bands = make_quad_torus(face_order), np.arange(144) // 48
    assert (read_text(bands, mesh_file=torus).values == vote_vertex_labels(bands, torus)).all()
    assert (read_text(bands[face_order], mesh_file=torus, fallback_level="vertex").values == bands[face_order]).all()


def test_read_labels_rejects_equal_counts_without_evidence(read_text):
    torus, labels = make_quad_torus(), np.zeros((12, 12), int)
    labels[2:7, 3:9] = 1
    labels = labels.ravel()
    with pytest.raises(InputError, match="--label-source faces or --label-source vertices"):
        read_text(labels, mesh_file=torus)
    assert (read_text(labels, mesh_file=torus, level="face").values == labels).all()
    voted = vote_vertex_labels(labels, torus)
    assert (read_text(labels, mesh_file=torus, fallback_level="vertex").values == voted).all()
    assert (read_text(labels, "a_vertex_labels.txt", mesh_file=torus).values == voted).all()


def test_annotator_transfers_labels_both_ways(mesh_file):
    input_file = InputFile(str(LABELS / "mesh.obj"), "mesh.obj", (str(LABELS / "one_based.seg"),))
    patches = next(generate_variants(mesh_file.mesh, Settings(min_patches=256)))
    labels = VariantAnnotator(input_file, mesh_file, Settings()).compute_labels(patches)
    assert (labels.face_labels.ravel()[labels.original_slots] == EXPECTED + 1).all()
    assert labels.original_areas.sum() == pytest.approx(1)


def test_annotator_keeps_subdivnet_originals(tmp_path):
    mesh_file = read_mesh_file(GOLDEN / "blob-0.obj")
    is_high = (mesh_file.mesh.vertices[mesh_file.mesh.faces].mean(axis=1)[:, 2] > 0.4).astype(int)
    table = {"sub_labels": is_high.tolist(), "raw_to_sub": [*range(0, 6144, 7)], "raw_labels": is_high[::7].tolist()}
    (tmp_path / "a.json").write_text(json.dumps(table))
    patches = detect_subdivision_patches(mesh_file.mesh)
    input_file = InputFile("a.obj", "a.obj", (str(tmp_path / "a.json"),))
    labels = VariantAnnotator(input_file, mesh_file, Settings()).compute_labels(patches)
    centers = patches.vertices[patches.mesh.faces].mean(axis=1)
    assert (labels.face_labels.ravel() == (centers[:, 2] > 0.4)).all()
    assert (labels.face_labels.ravel()[labels.original_slots] == is_high[::7]).all()
