"""Unusual paths, failed writes and interruptions: each works, or ends in one line with nothing lost."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from helpers import SMALL_PATCHES, preprocess, read_directory, run_command
from meshmae_jax import main
from meshmae_preprocess import cli, read_mesh, write_mesh
from meshmae_preprocess.procedural import write_starfish


def test_directory_name_is_not_read_as_glob_pattern(tmp_path):
    meshes, dataset = tmp_path / "données [1]", tmp_path / "shards [a-z] é"
    write_starfish(meshes, 3, 1, rings=6)
    shutil.copy(meshes / "train/starfish_000.ply", meshes / "template.ply")
    preprocess("template", meshes, dataset)
    shutil.rmtree(meshes / "test")
    preprocess("template", meshes, dataset)
    assert len((dataset / "index.jsonl").read_text().splitlines()) == 3
    assert not [path for path in dataset.iterdir() if "-test." in path.name]


def test_index_with_missing_line_is_rejected_and_repaired(tmp_path):
    write_starfish(tmp_path / "meshes", 3, 1, rings=6)
    preprocess("template", tmp_path / "meshes", tmp_path / "dataset")
    expected, index_path = read_directory(tmp_path / "dataset"), tmp_path / "dataset/index.jsonl"
    index_path.write_text("".join(index_path.read_text().splitlines(keepends=True)[:-1]))
    assert "index.jsonl is corrupt" in run_command(cli.main, "inspect", tmp_path / "dataset")
    preprocess("template", tmp_path / "meshes", tmp_path / "dataset")
    assert read_directory(tmp_path / "dataset") == expected


def test_failed_write_leaves_old_mesh_and_no_partial_file(tmp_path, monkeypatch):
    write_starfish(tmp_path, 1, 0, rings=6)
    path, expected = tmp_path / "train/starfish_000.ply", read_directory(tmp_path)

    def write_until_disk_is_full(self, data):
        with open(self, "wb") as file:
            file.write(data[:100])
        raise OSError(28, "No space left on device")

    mesh = read_mesh(path)
    monkeypatch.setattr("etils.epath.Path.write_bytes", write_until_disk_is_full)
    with pytest.raises(OSError, match="starfish_000"):
        write_mesh(path, mesh)
    assert read_directory(tmp_path) == expected


def test_unknown_url_scheme_is_rejected_in_one_line():
    assert "cannot open ftp://" in run_command(cli.main, "inspect", "ftp://nowhere/a.obj")
    arguments = "--config", "pretrain", "--workdir", "w", "--config.data.dir=ftp://nowhere"
    assert "cannot open ftp://" in run_command(main.main, *arguments)


def test_patches_stops_in_one_line_on_sigint_and_resumes(meshes, dataset, tmp_path):
    arguments = ["patches", meshes, tmp_path / "dataset", "--variants", "2", *SMALL_PATCHES]
    command = [sys.executable, "-m", "meshmae_preprocess.cli", *arguments]
    # A background job ignores SIGINT, and its children would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    signal.signal(signal.SIGINT, previous_handler)
    while process.poll() is None and not list(tmp_path.glob("dataset/.unfinished/*.json")):
        time.sleep(0.002)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert (process.communicate()[1], process.returncode) == ("interrupted\n", 130)
    preprocess(*arguments)
    assert read_directory(tmp_path / "dataset") == read_directory(dataset)
