import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import meshmae_jax
from helpers import DATA, SAVED_FILES, read_directory, read_result, run_command
from meshmae_jax import cli
from meshmae_jax.cli.embedding import group_by_directory
from meshmae_preprocess import read_mesh
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.io.write import encode_mesh

SHAPE_MODEL, STARFISH = DATA / "format_2/run", DATA / "format_2/starfish.ply"
QUADS = SAVED_FILES / "obj_quads.obj"  # 88 polygons


@pytest.fixture(scope="module")
def test_files(meshes):
    return sorted(meshes.glob("*/test/*.ply"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_meshmae(*argv):
    return run_command(cli.main, *argv)


def read_table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_ras_mesh(path, mesh):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(encode_mesh(mesh, ".ply", space="RAS"))


def list_files(directory):
    return sorted(path.name for path in Path(directory).iterdir() if not path.name.startswith("."))


def test_predict_writes_the_classes_that_evaluation_scored(classifier, test_files):
    assert run_meshmae("predict", classifier, *test_files, "--out", "out") == 0
    rows, model = read_table("out/predictions.csv"), meshmae_jax.load(classifier)
    probabilities = np.array(model.probabilities(test_files))
    assert [row["file"] for row in rows] == list(map(str, test_files))
    assert [row["label"] for row in rows] == [model.spec.classes[index] for index in probabilities.argmax(axis=1)]
    np.testing.assert_allclose([float(row["probability"]) for row in rows], probabilities.max(axis=1), atol=1e-5)
    accuracy = np.mean([row["label"] == path.parts[-3] for row, path in zip(rows, test_files, strict=True)])
    assert accuracy == read_result(classifier)["test_accuracy"] >= 0.75


def test_predict_writes_face_labels_in_the_users_order_and_values(segmenter, test_files):
    assert run_meshmae("predict", segmenter, *test_files, QUADS, "--out", "out", "--pictures") == 0
    actual = np.concatenate([np.loadtxt(f"out/{path.stem}.seg") for path in test_files])
    expected = np.concatenate([np.loadtxt(path.with_suffix(".seg")) for path in test_files])
    majority_accuracy = np.unique_counts(expected).counts.max() / len(expected)
    assert np.mean(actual == expected) == pytest.approx(read_result(segmenter)["test_accuracy"], abs=1e-3)
    assert np.mean(actual == expected) > majority_accuracy + 0.1
    assert len(np.loadtxt("out/obj_quads.seg")) == 88
    colors, labels = read_mesh_file("out/planet_003.ply").attributes["colors"].values, np.loadtxt("out/planet_003.seg")
    np.testing.assert_array_equal((colors == colors[0]).all(axis=1), labels == labels[0])
    assert len(Image.open("out/planet_003.png").getcolors(10**6)) > 50


def test_predict_reports_bad_files_and_escapes_names(classifier):
    samples = {"=1+1.obj": "obj_clean.obj", 'a, "é".obj': "geo_torus.obj", "bad.obj": "refuse_07.obj"}
    for name, sample in samples.items():
        shutil.copy(SAVED_FILES / sample, name)
    assert run_meshmae("predict", classifier, *samples, "missing.obj", "--out", "out") == 1
    assert [row["file"] for row in read_table("out/predictions.csv")] == ["'=1+1.obj", 'a, "é".obj']
    _, bad, missing = Path("out/failures.tsv").read_text().splitlines()
    assert bad.startswith("bad.obj\t") and "out of range" in bad and missing.startswith("missing.obj\t")


def test_predict_keeps_the_result_of_another_input_with_the_same_stem(segmenter):
    write_ras_mesh("batch1/scan.ply", read_mesh(SAVED_FILES / "obj_clean.obj"))
    Path("batch2").mkdir()
    shutil.copy(QUADS, "batch2/scan.obj")
    for directory in ("batch1", "batch2", "batch1"):
        assert run_meshmae("predict", segmenter, directory, "--out", "out") == 0
    stems = {row["file"]: row["stem"] for row in read_table("out/outputs.csv")}
    assert stems == {"batch1/scan.ply": "scan", "batch2/scan.obj": "scan-2"}
    assert [len(np.loadtxt(f"out/{stem}.seg")) for stem in ("scan", "scan-2")] == [180, 88]
    assert [read_mesh_file(f"out/{stem}.ply").space for stem in ("scan", "scan-2")] == ["RAS", ""]


def test_commands_never_overwrite_the_users_files(segmenter, meshes, tmp_path):
    for directory in ("mugs", "mugs/second"):
        shutil.copytree(meshes / "mug/train", directory)
    Path("mugs/mug_000.png").write_text("a texture")
    before = read_directory(tmp_path)
    assert "overwrite" in run_meshmae("predict", segmenter, "mugs/mug_000.obj", "--out", "mugs")
    assert "overwrite" in run_meshmae("predict", segmenter, "mugs", "--out", "mugs/second")
    assert "overwrite" in run_meshmae("show-patches", "mugs/mug_000.obj", "--out", "mugs")
    assert read_directory(tmp_path) == before


def test_embed_merges_calls_and_survives_a_mistyped_path(pretrained, test_files):
    assert run_meshmae("embed", pretrained, *test_files[:3], "--out", "out") == 0
    assert run_meshmae("embed", pretrained, *test_files[2:], "--out", "out") == 0
    assert run_meshmae("embed", pretrained, "mistyped", "--out", "out") == 1
    assert Path("out/files.txt").read_text().splitlines() == list(map(str, test_files))
    np.testing.assert_allclose(np.load("out/embeddings.npy"), meshmae_jax.load(pretrained).embed(test_files), atol=1e-5)
    assert list_files("out") == ["embeddings.npy", "embeddings.png", "failures.tsv", "files.txt"]


def test_embed_rejects_a_directory_of_another_command_or_model(pretrained, classifier, test_files, tmp_path):
    assert run_meshmae("embed", pretrained, test_files[0], "--out", "out") == 0
    before = read_directory(tmp_path)
    assert "another model's" in run_meshmae("embed", classifier, test_files[1], "--out", "out")
    assert "outputs of `embed`" in run_meshmae("predict", classifier, test_files[0], "--out", "out")
    assert read_directory(tmp_path) == before


def test_embed_per_face_writes_a_row_for_each_polygon(pretrained):
    assert run_meshmae("embed", pretrained, QUADS, "--out", "out", "--per-face") == 0
    [expected] = meshmae_jax.load(pretrained).embed_faces([QUADS])
    assert expected.shape == (88, 32)
    np.testing.assert_allclose(np.load("out/obj_quads.npy"), expected, atol=1e-6)


def test_group_by_directory_finds_the_classes():
    paths = ["/data/train/cup/a.obj", "/data/test/cup/b.obj", "/data/mug/Test/x/c.obj", "/data/d.obj"]
    assert group_by_directory(paths) == ["cup", "cup", "mug", ""]
    assert group_by_directory(paths[:2]) == ["", ""]


def test_commands_reject_the_wrong_kind_of_run_before_writing(pretrained, classifier, tmp_path):
    assert "only pretrained" in run_meshmae("predict", pretrained, QUADS, "--out", "out")
    assert "decoder" in run_meshmae("reconstruct", classifier, QUADS, "--out", "out")
    assert "does not apply" in run_meshmae("show-fields", classifier, QUADS, "--out", "out")
    assert "does not apply" in run_meshmae("embed", SHAPE_MODEL, STARFISH, "--per-face", "--out", "out")
    assert "needs a shape model" in run_meshmae("sample", classifier, "--out", "out")
    assert "no checkpoint" in run_meshmae("embed", tmp_path, QUADS, "--out", "out")
    assert not Path("out").exists()


def test_reconstruct_writes_each_mask_ratio_in_the_inputs_space(pretrained):
    write_ras_mesh("a.ply", read_mesh(SAVED_FILES / "geo_far_from_origin.obj"))
    assert run_meshmae("reconstruct", pretrained, "a.ply", "--out", "out", "--mask-ratio", 0.5, 0.75) == 0
    assert Image.open("out/a.png").size == (1200, 856)
    half, quarter = read_mesh("out/a-masked-0.5.ply"), read_mesh("out/a-masked-0.75.ply")
    assert len(half.faces) == 2 * len(quarter.faces)
    assert [b"SPACE=RAS" in path.read_bytes() for path in Path("out").glob("*.ply")] == [True] * 5


def test_show_patches_does_not_import_jax():
    code = "import sys; from meshmae_jax.cli import main; main(); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "show-patches", QUADS, "--out", "out"]).returncode == 0
    image = np.array(Image.open("out/obj_quads.png"), int)
    saturation = np.ptp(image, axis=2)
    assert image.shape == (428, 800, 3) and saturation[:, :400].max() < 20 < np.mean(saturation[:, 400:])


def test_shape_model_commands_agree_on_the_reconstruction():
    write_ras_mesh("a.ply", read_mesh(STARFISH))
    assert run_meshmae("embed", SHAPE_MODEL, "a.ply", "--out", "codes") == 0
    assert run_meshmae("decode", SHAPE_MODEL, "codes/embeddings.npy", "--out", "decoded") == 0
    assert run_meshmae("reconstruct", SHAPE_MODEL, "a.ply", "--out", "errors") == 0
    assert run_meshmae("interpolate", SHAPE_MODEL, "a.ply", STARFISH, "--steps", 2, "--out", "steps") == 0
    expected = np.load(DATA / "format_2/reconstruction.npy").reshape(-1, 3)
    for path in ("decoded/decoded-000.ply", "errors/a.ply", "steps/step-001.ply"):
        np.testing.assert_allclose(read_mesh(path).vertices, expected, atol=1e-2)
    assert read_mesh_file("errors/a.ply").space == read_mesh_file("steps/step-000.ply").space == "RAS"
    [row] = read_table("errors/errors.csv")
    distances = np.linalg.norm(expected - read_mesh(STARFISH).vertices, axis=1)
    assert float(row["error_mean"]) == pytest.approx(distances.mean(), rel=1e-3)

    shutil.copy("codes/embeddings.npy", "other.npy")
    assert "is the result for codes/embeddings.npy" in run_meshmae(
        "decode", SHAPE_MODEL, "other.npy", "--out", "decoded"
    )


def test_sample_replaces_a_longer_series():
    for count in (3, 1):
        assert run_meshmae("sample", SHAPE_MODEL, "--count", count, "--out", "out") == 0
    assert list_files("out") == ["sample-000.ply", "sample-codes.npy", "sample.png"]
    [expected] = meshmae_jax.load(SHAPE_MODEL).decode(np.load("out/sample-codes.npy"))
    np.testing.assert_allclose(read_mesh("out/sample-000.ply").vertices, expected.vertices, atol=1e-4)


def test_seed_may_be_zero():
    assert run_meshmae("sample", SHAPE_MODEL, "--seed", 0, "--count", 1, "--out", "out") == 0
    assert "sample-000.ply" in list_files("out")


@pytest.mark.parametrize(
    ("flag", "value", "allowed"),
    [("--seed", 2**32, "from 0 to 4294967295"), ("--count", 0, "of 1 or more"), ("--count", "two", "of 1 or more")],
)
def test_invalid_integer_flag_states_its_range(flag, value, allowed, capsys):
    assert run_meshmae("sample", SHAPE_MODEL, flag, value, "--out", "out") == 2
    assert f"{flag}: must be an integer {allowed}, not '{value}'" in capsys.readouterr().err
