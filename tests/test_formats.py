"""Datasets and runs stored in each format, which every later release must open. Never regenerate them."""

import json
import shutil

import numpy as np
import pytest
from ml_collections import ConfigDict

import meshmae_jax
from helpers import (
    DATA,
    SIZE_FROM_CHECKPOINT,
    enable_optimizations,
    preprocess,
    read_metric,
    read_result,
    run_command,
    train,
)
from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import resolve_config
from meshmae_jax.data.source import open_data_source
from meshmae_jax.experiment import run
from meshmae_preprocess import Mesh, cli, read_mesh

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4, FORMAT_6 = (DATA / f"format_{version}" for version in (1, 2, 3, 4, 6))
FORMAT_7, FORMAT_8 = DATA / "format_7", DATA / "format_8"


def resume_run(stored_workdir, dataset, workdir):
    stored_config = json.loads((shutil.copytree(stored_workdir, workdir) / "config.json").read_text())
    config = load_config(stored_config["task"]).unlock()
    config.update(ConfigDict(stored_config))
    config.data.dir = str(dataset)
    return run(config, workdir)


def test_stored_classifier_gives_its_stored_outputs():
    model, meshes = meshmae_jax.load(FORMAT_1 / "run"), [FORMAT_1 / "remeshed.obj"]
    np.testing.assert_allclose(model.embed(meshes), np.load(FORMAT_1 / "embeddings.npy"), atol=1e-4)
    assert model.predict(meshes) == ["ball"] and model.probabilities(meshes)[0][0] == pytest.approx(0.96, abs=1e-3)


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2], ids=lambda path: path.name)
def test_finished_run_restores_on_its_stored_dataset(stored, tmp_path):
    preprocess("inspect", stored / "dataset")
    assert resume_run(stored / "run", stored / "dataset", tmp_path / "run")["steps"] == 20
    assert json.loads((tmp_path / "run/config.json").read_text())["data"]["split_version"] == 1


def test_unfinished_run_is_reported_and_resumes_with_its_stored_losses(tmp_path, caplog):
    meshmae_jax.load(FORMAT_3 / "unfinished")
    assert "is unfinished, at step 10" in caplog.text
    with enable_optimizations():  # as for the stored losses; training amplifies differences in rounding
        resume_run(FORMAT_3 / "unfinished", FORMAT_1 / "dataset", tmp_path / "run")
    assert read_metric(tmp_path / "run", "step") == list(range(1, 21))
    expected = np.load(FORMAT_3 / "unfinished_losses.npy")
    np.testing.assert_allclose(read_metric(tmp_path / "run", "loss"), expected, atol=2e-3)


def test_unfinished_run_keeps_the_defaults_of_its_release(tmp_path):
    workdir = shutil.copytree(FORMAT_3 / "unfinished", tmp_path / "run")
    config = load_config("classify", [f"--config.data.dir={FORMAT_1 / 'dataset'}", "--config.dtype=float32"])
    resolved = resolve_config(config, workdir)
    assert (resolved.training.batch_size, resolved.training.loop.steps) == (16, 20)
    assert (resolved.task.spec.model.falloff, resolved.training.optimizer.block_size) == ("linear", 0)


def test_stored_shape_model_gives_its_stored_outputs_and_aligns_a_moved_mesh():
    model, mesh = meshmae_jax.load(FORMAT_2 / "run"), read_mesh(FORMAT_2 / "starfish.ply")
    stored_pose, moved = model.predict([mesh, Mesh(mesh.vertices[:, [1, 2, 0]] / 1000 + 5, mesh.faces)])
    expected = np.load(FORMAT_2 / "reconstruction.npy")
    np.testing.assert_allclose(stored_pose.vertices, expected, atol=1e-3)
    errors = [
        np.abs(vertices - mesh.vertices).mean() for vertices in (expected, 1000 * (moved.vertices - 5)[:, [2, 0, 1]])
    ]
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("stored", [FORMAT_2, FORMAT_3], ids=lambda path: path.name)
def test_stored_segmenter_gives_its_stored_outputs(stored):
    [probabilities] = meshmae_jax.load(stored / "segmenter").probabilities([FORMAT_1 / "remeshed.obj"])
    np.testing.assert_allclose(probabilities, np.load(stored / "probabilities.npy"), atol=1e-3)


def read_moved_mesh(path):
    vertices, faces = read_mesh(path)
    return Mesh(vertices[:, [1, 2, 0]] / 1000 + 0.1, faces)


@pytest.mark.parametrize("stored", [FORMAT_4, DATA / "format_5"], ids=lambda path: path.name)
def test_stored_pose_model_gives_its_stored_outputs(stored):
    embeddings = meshmae_jax.load(stored / "classifier").embed([read_moved_mesh(FORMAT_1 / "remeshed.obj")])
    np.testing.assert_allclose(embeddings, np.load(stored / "embeddings.npy"), atol=1e-3)


def test_stored_alignment_gives_its_stored_outputs():
    [mesh] = meshmae_jax.load(FORMAT_4 / "shapes").predict([read_moved_mesh(FORMAT_2 / "starfish.ply")])
    np.testing.assert_allclose(mesh.vertices, np.load(FORMAT_4 / "reconstruction.npy"), atol=1e-6)


def test_stored_segmenter_of_open_scans_gives_its_stored_outputs():
    model, meshes = meshmae_jax.load(FORMAT_6 / "segmenter"), [FORMAT_6 / "scan.ply"]
    # Another CPU may round differently, and so collapse other edges.
    assert np.abs(model.probabilities(meshes)[0] - np.load(FORMAT_6 / "probabilities.npy")).mean() < 0.01
    assert np.mean(model.predict(meshes)[0] == np.load(FORMAT_6 / "labels.npy")) > 0.99


def test_stored_cross_attention_decoder_gives_its_stored_loss_on_its_dataset(tmp_path):
    preprocess("inspect", FORMAT_6 / "dataset")
    result = resume_run(FORMAT_6 / "pretrained", FORMAT_6 / "dataset", tmp_path / "run")
    assert result == pytest.approx(read_result(FORMAT_6 / "pretrained"), abs=1e-3)


def test_older_segmenter_keeps_its_head_as_init_checkpoint(dataset, tmp_path):
    stored = FORMAT_2 / "segmenter"
    train("segment", dataset, tmp_path, init__checkpoint=stored, epochs=0, data__test=False, **SIZE_FROM_CHECKPOINT)
    np.testing.assert_equal(meshmae_jax.load(tmp_path).params, meshmae_jax.load(stored).params)


def test_newer_dataset_is_rejected_with_its_version(tmp_path):
    metadata = shutil.copytree(FORMAT_1 / "dataset", tmp_path / "dataset") / "metadata.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"format_version": 99}))
    assert "format version 99" in run_command(cli.main, "inspect", tmp_path / "dataset")


@pytest.mark.parametrize("name", ["regression", "regression.safetensors"])
def test_stored_regression_gives_its_stored_interval(name):
    model, inputs = meshmae_jax.load(FORMAT_7 / name), {"depth": [2], "coating": ["zinc"]}
    [interval] = model.predict_intervals([FORMAT_7 / "remeshed.ply"], inputs)
    np.testing.assert_allclose(interval, np.load(FORMAT_7 / "interval.npy"), rtol=1e-3)
    assert model.flag_out_of_distribution([FORMAT_1 / "remeshed.obj"], inputs) == [True]


def test_stored_dataset_keeps_its_measurements():
    area, volume = open_data_source(str(FORMAT_7 / "dataset")).shapes.areas_and_volumes.T
    assert len(area) == 8 and (area > 0).all()
    assert (36 * np.pi * volume**2 < area**3).all()  # the isoperimetric inequality, which swapped columns would break


def test_stored_pca_model_gives_its_stored_outputs():
    [mesh] = meshmae_jax.load(FORMAT_7 / "pca").predict([FORMAT_7 / "starfish.ply"])
    np.testing.assert_allclose(mesh.vertices, np.load(FORMAT_7 / "reconstruction.npy"), atol=1e-3)


def test_stored_search_encoder_gives_its_stored_embedding():
    embeddings = meshmae_jax.load(FORMAT_8 / "search").embed([FORMAT_7 / "remeshed.ply"])
    np.testing.assert_allclose(embeddings, np.load(FORMAT_8 / "embeddings.npy"), atol=1e-4)
