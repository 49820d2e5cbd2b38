"""The `patches` command on a new dataset, and the format that it writes."""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath

from geometry_helpers import make_sphere
from helpers import GOLDEN, SAVED_FILES, SMALL_PATCHES, preprocess, read_directory, run_command
from meshmae_preprocess import Mesh, cli, read_mesh, write_mesh
from meshmae_preprocess.dataset.metadata import read_index, read_metadata
from meshmae_preprocess.procedural import concatenate_meshes

OPTIONS = ("--variants", 2, *SMALL_PATCHES)
COMMAND = [sys.executable, "-m", "meshmae_preprocess.cli"]
DOCUMENTED_FIELDS = {
    *("features", "vertices", "vertex_ids", "origin", "scale", "file", "key", "variant", "as_stored", "label"),
    *("face_labels", "original_labels", "original_areas", "original_slots"),
    *("face_sources", "original_edges", "original_edge_geometry", "face_attributes"),
}


def copy_samples(directory, samples_by_name):
    for name, sample in samples_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SAVED_FILES / sample, directory / name)
    return directory


@pytest.fixture
def input_directory(tmp_path):
    samples = {"a.obj": "obj_clean.obj", "b.OBJ": "geo_torus.obj", "c é.obj": "geo_flat_sheet.obj"}
    return copy_samples(tmp_path / "src", samples)


def test_tfds_returns_every_documented_field(dataset):
    builder = tfds.builder_from_directory(dataset)
    splits = builder.as_data_source()
    assert {name: len(split) for name, split in splits.items()} == {"train": 48, "test": 16}
    for record in splits["test"]:
        assert record.keys() == DOCUMENTED_FIELDS
        assert record["features"].shape == (len(record["vertices"]), 64, 10) == (*record["face_labels"].shape, 10)
        assert record["file"].decode().startswith(builder.info.features["label"].int2str(record["label"]) + "/test/")
        expected_length = len(record["original_slots"]) if record["variant"] == 0 else 0
        assert len(record["original_labels"]) == len(record["original_areas"]) == expected_length


def test_no_features_omits_only_features_and_stays_under_600_bytes_per_patch(tmp_path):
    copy_samples(tmp_path / "src", {"a.obj": "labels/mesh.obj", "a.npy": "labels/array.npy"})
    preprocess("patches", tmp_path / "src", tmp_path / "full", "--base-faces=256")
    preprocess("patches", tmp_path / "src", tmp_path / "compact", "--base-faces=256", "--no-features")
    full, compact = (
        tfds.builder_from_directory(tmp_path / name).as_data_source("train") for name in ("full", "compact")
    )
    for expected, actual in zip(full, compact, strict=True):
        del expected["features"]
        np.testing.assert_equal(actual, expected)
    max_size = 600 * sum(len(record["vertices"]) for record in compact)
    assert sum(map(len, read_directory(tmp_path / "compact").values())) < max_size
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "full").glob("geometry-*")) < max_size


def test_stored_features_match_reference(tmp_path):
    preprocess("patches", GOLDEN / "blob-0.obj", tmp_path)
    [record] = tfds.builder_from_directory(tmp_path).as_data_source("train")
    expected = np.load(GOLDEN / "meshmae_expected.npz")["features"]
    np.testing.assert_allclose(record["features"], expected, atol=2e-5)
    np.testing.assert_allclose(record["features"][..., 0], expected[..., 0], rtol=1e-4)


def test_bytes_do_not_depend_on_worker_count(input_directory, tmp_path):
    for worker_count in (1, 3):
        preprocess("patches", input_directory, tmp_path / str(worker_count), *OPTIONS, "--workers", worker_count)
    assert read_directory(tmp_path / "1") == read_directory(tmp_path / "3")


def test_beam_writes_same_dataset_without_listening(input_directory, tmp_path):
    pytest.importorskip("apache_beam")
    in_network_namespace = ["unshare", "-rn"]
    if not shutil.which("unshare") or subprocess.run([*in_network_namespace, "true"]).returncode:
        pytest.skip("needs a network namespace")
    # Each task checks the namespace's table of TCP sockets, in which a listening one would be.
    program = """if True:
        import pathlib, sys
        from meshmae_preprocess import cli
        from meshmae_preprocess.dataset import beam

        def check_sockets(*args, run_tasks=beam._run_tasks):
            for table in pathlib.Path("/proc/self/net").glob("tcp*"):
                assert len(table.read_text().splitlines()) <= 1, table.read_text()
            pathlib.Path(sys.argv[1]).touch()
            run_tasks(*args)

        beam._run_tasks = check_sockets
        cli.main(sys.argv[2:])
    """
    copy_samples(input_directory, {"bad.obj": "refuse_11.obj"})
    preprocess("patches", input_directory, tmp_path / "local", *OPTIONS, status=1)
    preprocess("patches", input_directory, tmp_path / "beam", *OPTIONS, "--no-features", status=1)
    (input_directory / "b.OBJ").rename(input_directory / "b.obj")
    copy_samples(input_directory, {"d.obj": "geo_holes.obj"})
    preprocess("patches", input_directory, tmp_path / "local", status=1)
    arguments = [tmp_path / "checked", "patches", input_directory, tmp_path / "beam", "--features", "--runner", "beam"]
    subprocess.run([*in_network_namespace, sys.executable, "-c", program, *arguments], timeout=300)
    assert read_directory(tmp_path / "local") == read_directory(tmp_path / "beam") and (tmp_path / "checked").exists()


def test_patches_lists_bad_files_and_converts_the_rest(input_directory, tmp_path, capsys):
    copy_samples(input_directory, {"=bad.obj": "refuse_11.obj", "a.seg": "labels/refuse.seg"})
    preprocess("patches", input_directory, tmp_path / "dst", *OPTIONS, status=1)
    assert capsys.readouterr().out.endswith(f"2 meshes became 4 records in {tmp_path / 'dst'}; 2 failed\n")
    rows = list(csv.DictReader((tmp_path / "dst/failures.tsv").read_text().splitlines(), delimiter="\t"))
    assert [row["file"] for row in rows] == ["'=bad.obj", "a.obj"]
    assert "decimal commas" in rows[0]["cause"] and "179 labels" in rows[1]["cause"]


def test_killed_run_cannot_be_opened_and_resumes(meshes, dataset, tmp_path):
    command = [*COMMAND, "patches", str(meshes), str(tmp_path), *map(str, OPTIONS), "--workers", "1"]

    def kill_after(staged_count):
        with subprocess.Popen(command, start_new_session=True) as process:
            while len(list(tmp_path.glob(".unfinished/*.json"))) < staged_count and process.poll() is None:
                time.sleep(0.01)
            os.killpg(process.pid, signal.SIGKILL)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob(".unfinished/*.json")}

    staged = kill_after(4)
    assert "unfinished" in run_command(cli.main, "inspect", tmp_path)
    with pytest.raises(Exception, match="dataset info"):
        tfds.builder_from_directory(tmp_path)
    assert staged.items() < kill_after(len(staged) + 4).items()
    preprocess(*command[len(COMMAND) :])
    assert read_directory(tmp_path) == read_directory(dataset)


def test_patches_rejects_bad_arguments_without_writing(input_directory, tmp_path, dataset):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    expected = read_directory(tmp_path)
    assert "contains other files" in run_command(cli.main, "patches", input_directory, input_directory)
    assert "other meshes" in run_command(cli.main, "patches", input_directory, copy)
    assert "does not exist" in run_command(cli.main, "patches", tmp_path / "none", tmp_path / "dst")
    assert "no meshes" in run_command(cli.main, "patches", copy, tmp_path / "dst")
    assert "from 8 to" in run_command(cli.main, "patches", input_directory, tmp_path / "dst", "--base-faces", 7)
    assert read_directory(tmp_path) == expected and not (tmp_path / "dst").exists()


@pytest.mark.parametrize(("subdivisions", "frequency", "expected"), [(2, 3, 96), (5, 3, 256), (5, 60, 384)])
def test_detail_of_labels_chooses_patch_count_of_all_meshes(tmp_path, subdivisions, frequency, expected):
    copy_samples(tmp_path / "src", {"b.obj": "geo_torus.obj"})
    write_mesh(tmp_path / "src/a.ply", sphere := make_sphere(subdivisions))
    np.save(tmp_path / "src/a.npy", 1 * (np.sin(frequency * sphere.vertices[sphere.faces, 2].mean(axis=1)) > 0))
    preprocess("patches", tmp_path / "src", tmp_path / "dst", "--variants", 1)
    [first], [second] = (entry.patches for entry in read_index(epath.Path(tmp_path / "dst")))
    assert first == second and (first >= expected if frequency > 3 else first == expected)
    assert read_metadata(epath.Path(tmp_path / "dst")).face_classes == [0, 1]


def test_bad_file_in_patch_count_sample_fails_alone(tmp_path):
    copy_samples(tmp_path / "src", {"a.obj": "labels/mesh.obj", "a.npy": "labels/array.npy", "b.obj": "geo_torus.obj"})
    (tmp_path / "src/b.seg").write_text("0\n1\n0\n")
    preprocess("patches", tmp_path / "src", tmp_path / "dst", "--variants", 1, status=1)
    assert [entry.file for entry in read_index(epath.Path(tmp_path / "dst"))] == ["a.obj"]


def test_remeshed_variants_share_shape_and_numbered_meshes_do_not(input_directory, tmp_path):
    preprocess("remesh", input_directory / "a.obj", tmp_path / "remeshed", "--variants", 2)
    first = read_mesh(tmp_path / "remeshed/a-000.obj")
    write_mesh(tmp_path / "remeshed/a-002.obj", Mesh(first.vertices * [1, 1, 1.3], first.faces))
    preprocess("patches", tmp_path / "remeshed", tmp_path / "dst")
    shapes = [entry.shape for entry in read_index(epath.Path(tmp_path / "dst"))]
    assert shapes == ["a-000.obj", "a-000.obj", "a-002.obj"]


def test_patches_reports_copy_in_test_split(tmp_path, caplog):
    copy_samples(tmp_path / "src", {"train/a.obj": "obj_clean.obj", "train/b.obj": "geo_torus.obj"})
    (tmp_path / "src/test").mkdir()
    write_mesh(tmp_path / "src/test/c.ply", read_mesh(tmp_path / "src/train/b.obj"))
    preprocess("patches", tmp_path / "src", tmp_path / "dst", *OPTIONS)
    assert "1 test mesh is also in train: test/c.ply is a copy of train/b.obj" in caplog.messages


def test_inspect_describes_mesh_and_detects_flipped_bit(dataset, tmp_path, capsys):
    write_mesh(tmp_path / "overlapping.obj", concatenate_meshes([make_sphere(2), make_sphere(2, centre=(1, 0, 0))]))
    preprocess("inspect", tmp_path / "overlapping.obj", "--base-faces", 300)
    assert re.search(r"wrap in a shell of 1 component and genus 0.*\npatches +300\n", capsys.readouterr().out)
    preprocess("inspect", dataset)
    assert "24 shapes, 48 records" in capsys.readouterr().out
    shard = next(shutil.copytree(dataset, tmp_path / "copy").glob("*.array_record*"))
    data = bytearray(shard.read_bytes())
    data[10_000] ^= 1
    shard.write_bytes(data)
    assert f"{shard.name} is missing or corrupt" in run_command(cli.main, "inspect", tmp_path / "copy")


@pytest.mark.parametrize(("module", "heavy_module"), [("dataset.pipeline", "jax"), ("cli", "numpy")])
def test_module_does_not_import_heavy_library(module, heavy_module):
    program = f"import sys, meshmae_preprocess.{module}; sys.exit({heavy_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_remesh_reports_kernel_compilation_once_and_only_on_cache_miss(tmp_path):
    (tmp_path / "a.obj").write_text("v 0 0 0\n")
    (tmp_path / "b.obj").write_text("v 0 0 0\n")
    command = [*COMMAND, "remesh", tmp_path, tmp_path / "out", "--workers"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    # No mesh here is remeshed, so in the second run a spare worker would start to compile the remesher's kernels.
    logs = [
        subprocess.run([*command, worker_count], env=environment, capture_output=True, text=True).stderr
        for worker_count in ("2", "1")
    ]
    assert [log.count("compiling the geometry kernels") for log in logs] == [1, 0]
