import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from meshmae_preprocess import Mesh, write_mesh
from meshmae_preprocess.attributes.landmark_files import LandmarkFinder, read_landmark_file
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.procedural import make_torus
from registration_helpers import (
    BUMP_DIRECTIONS,
    LANDMARK_NAMES,
    compute_mean_distance,
    compute_positions,
    make_pose,
    make_specimen,
    write_specimen,
)

PROGRAM = (
    "import atexit, sys; atexit.register(lambda: print('jax' in sys.modules)); import meshmae_jax.cli as c; c.main()"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("register")
    write_specimen(directory / "templates/first.ply", 0, names=LANDMARK_NAMES)
    write_specimen(directory / "templates/second.obj", 2, names=LANDMARK_NAMES)
    write_specimen(directory / "templates/short.ply", 3, names=LANDMARK_NAMES[:5])
    write_specimen(directory / "scans/renamed.ply", 4, names=("x", *LANDMARK_NAMES[1:]))
    scan = make_specimen(1, vertex_count=900)
    write_mesh(directory / "scans/ras.ply", Mesh(make_pose(1)(scan.vertices), scan.faces), space="RAS")
    write_mesh(directory / "scans/torus.ply", make_torus(1, 0.15))
    (directory / "scans/empty.ply").touch()
    command = [sys.executable, "-c", PROGRAM, "register", "templates", "scans", "--out", "out", "--workers", "1"]
    return directory / "out", subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_register_writes_a_mesh_and_landmarks_in_the_scans_space(run):
    output_directory, _ = run
    file, pose = read_mesh_file(output_directory / "ras.ply"), make_pose(1)
    assert file.space == "RAS" and np.array_equal(file.mesh.faces, make_specimen(0).faces)
    assert compute_mean_distance(file.mesh.vertices, pose(make_specimen(1).vertices)) < 0.05
    [markup] = json.loads((output_directory / "ras.mrk.json").read_text())["markups"]
    positions, expected = (
        [point["position"] for point in markup["controlPoints"]],
        pose(compute_positions(BUMP_DIRECTIONS, 1)),
    )
    assert markup["coordinateSystem"] == "LPS" and compute_mean_distance(positions, expected * [-1, -1, 1]) < 0.04
    [table_landmarks] = read_landmark_file(output_directory / "landmarks.csv").values()
    assert table_landmarks.names == LANDMARK_NAMES
    np.testing.assert_allclose(table_landmarks.positions * [-1, -1, 1], positions, atol=1e-5)


def test_register_lists_each_failure_and_imports_no_jax(run):
    output_directory, process = run
    with (output_directory / "errors.csv").open() as table:
        rows = {row["file"].removeprefix("scans/"): row for row in csv.DictReader(table)}
    assert {name: row["status"] for name, row in rows.items()} == {
        "empty.ply": "failed",
        "ras.ply": "ok",
        "renamed.ply": "failed",
        "torus.ply": "failed",
    }
    assert rows["renamed.ply"]["cause"] == "its landmark 1 is named 'x', and the template's 'a'"
    assert rows["torus.ply"]["cause"].startswith("the fit failed") and float(rows["ras.ply"]["error_mean"]) < 0.01
    assert [path.name for path in output_directory.glob("*.ply")] == ["ras.ply"]
    assert len((output_directory / "failures.tsv").read_text().splitlines()) == 4
    assert "short.ply: it has 5 landmarks, and the template 9" in process.stderr
    assert process.returncode == 1 and process.stdout.splitlines()[-2:] == ["1 mesh written to out; 3 failed", "False"]


def test_corrected_output_is_read_instead_of_the_table(run, tmp_path):
    directory = shutil.copytree(run[0], tmp_path / "out")
    write_specimen(directory / "ras.ply", 5, names=LANDMARK_NAMES)
    landmarks = LandmarkFinder().read_landmarks(directory / "ras.ply")
    np.testing.assert_allclose(landmarks.positions, make_pose(5)(compute_positions(BUMP_DIRECTIONS, 5)))
