"""The `template` command."""

import csv
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
import trimesh

from helpers import preprocess, read_directory, run_command
from meshmae_preprocess import Mesh, cli, read_mesh, write_mesh
from meshmae_preprocess.procedural import write_starfish
from meshmae_preprocess.template import read_template


@pytest.fixture
def starfish(tmp_path):
    write_starfish(tmp_path / "meshes", 4, 1, rings=6)
    return tmp_path / "meshes"


def read_failures(dataset):
    with (dataset / "failures.tsv").open() as table:
        return {row["file"]: row["cause"] for row in csv.DictReader(table, delimiter="\t")}


def test_template_lists_other_topologies_and_keeps_vertex_order(starfish, tmp_path):
    mesh = read_mesh(starfish / "train/starfish_000.ply")
    write_mesh(starfish / "template.obj", mesh)
    rewired_faces, nan_vertices = mesh.faces.copy(), np.vstack([mesh.vertices[:-1], [np.nan] * 3])
    rewired_faces[7, 0] = 60
    write_mesh(starfish / "train/longer.obj", Mesh(np.vstack([mesh.vertices, [0, 0, 0]]), mesh.faces))
    write_mesh(starfish / "train/rewired.obj", Mesh(mesh.vertices, rewired_faces))
    write_mesh(starfish / "train/nan.ply", Mesh(nan_vertices, mesh.faces))
    write_mesh(starfish / "train/shuffled.obj", Mesh(mesh.vertices, np.roll(mesh.faces[::-1], 1, axis=1)))
    trimesh.Trimesh(*mesh).export(starfish / "train/soup.stl")
    quads = np.column_stack([mesh.faces[::2], mesh.faces[1::2, 2]])[:, [1, 2, 3, 0]] + 1
    lines = [f"v {x} {y} {z}" for x, y, z in mesh.vertices] + [f"f {a} {b} {c} {d}" for a, b, c, d in quads]
    (starfish / "quads.obj").write_text("\n".join(lines))
    preprocess("template", starfish, tmp_path / "dataset", status=1)

    failures = read_failures(tmp_path / "dataset")
    assert failures.keys() == {
        "quads.obj",
        *(f"train/{n}" for n in ("longer.obj", "rewired.obj", "nan.ply", "soup.stl")),
    }
    assert "91 vertices, and the template 90" in failures["train/longer.obj"]
    assert "face 7" in failures["train/rewired.obj"] and "vertex order" in failures["train/soup.stl"]
    records = list(tfds.builder_from_directory(tmp_path / "dataset").as_data_source("train"))
    assert len(records) == 5
    for record in records:
        expected = read_mesh(starfish / record["file"].decode()).vertices
        assert np.array_equal(record["positions"], expected.astype(np.float32))

    # With the quads as the template, a quad may be split either way.
    (starfish / "quads2.obj").write_text("\n".join(lines[:90] + [f"f {b} {c} {d} {a}" for a, b, c, d in quads]))
    preprocess("template", starfish, tmp_path / "quads", "--template", starfish / "quads.obj", status=1)
    assert not {"quads.obj", "quads2.obj"} & read_failures(tmp_path / "quads").keys()


def test_template_rerun_repairs_truncated_template(starfish, tmp_path):
    preprocess("template", starfish, tmp_path / "dataset")
    expected = read_directory(tmp_path / "dataset")
    (tmp_path / "dataset/template.npz").write_bytes(expected["template.npz"][:500])
    assert "template.npz" in run_command(cli.main, "inspect", tmp_path / "dataset")
    preprocess("template", starfish, tmp_path / "dataset")
    assert read_directory(tmp_path / "dataset") == expected and read_template(tmp_path / "dataset").level_sizes[0] == 90
    assert "other kind" in run_command(cli.main, "patches", starfish, tmp_path / "dataset")


def test_template_rejects_two_template_files(starfish, tmp_path):
    for name in ("template.ply", "Template.PLY"):
        shutil.copy(starfish / "train/starfish_000.ply", starfish / name)
    assert "pass --template" in run_command(cli.main, "template", starfish, tmp_path / "dataset")


def test_default_template_is_training_mesh(starfish, tmp_path):
    preprocess("template", starfish, tmp_path / "dataset")
    expected = read_mesh(starfish / "train/starfish_000.ply").vertices
    np.testing.assert_array_equal(read_template(tmp_path / "dataset").vertices, expected)
    shutil.rmtree(starfish / "train")
    assert "no training mesh" in run_command(cli.main, "template", starfish, tmp_path / "test_only")


def test_template_update_keeps_stored_template(starfish, tmp_path):
    preprocess("template", starfish, tmp_path / "dataset", "--template", starfish / "train/starfish_002.ply")
    expected = (tmp_path / "dataset/template.npz").read_bytes()
    (starfish / "train/starfish_002.ply").unlink()
    preprocess("template", starfish, tmp_path / "dataset")
    assert (tmp_path / "dataset/template.npz").read_bytes() == expected
    assert len(tfds.builder_from_directory(tmp_path / "dataset").as_data_source("train")) == 3


def test_template_stores_each_row_of_vertex_array(starfish, tmp_path):
    (tmp_path / "arrays").mkdir()
    shutil.copy(starfish / "train/starfish_000.ply", tmp_path / "arrays/template.ply")
    rows = np.stack([read_mesh(path).vertices for path in sorted(starfish.glob("train/*"))]).astype(np.float32)
    rows[1, 5] = np.nan
    np.save(tmp_path / "arrays/train.npy", rows)
    preprocess("template", tmp_path / "arrays", tmp_path / "dataset", status=1)
    assert read_failures(tmp_path / "dataset").keys() == {"train.npy[1]"}
    records = tfds.builder_from_directory(tmp_path / "dataset").as_data_source("train")
    np.testing.assert_array_equal([record["positions"] for record in records], rows[[0, 2, 3]])
