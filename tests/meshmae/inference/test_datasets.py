import csv

import jax
import numpy as np
import pytest

import meshmae_jax
from helpers import are_trees_equal, run_command
from meshmae_jax import cli
from meshmae_jax.evaluation.embeddings import make_embedding_function
from meshmae_preprocess.errors import InputError


def test_embed_reads_a_dataset_as_it_does_the_files(pretrained, dataset, meshes, tmp_path):
    assert run_command(cli.main, "embed", pretrained, dataset, "--layer", 1, "--out", tmp_path) == 0
    rows = list(csv.DictReader((tmp_path / "meshes.csv").read_text().splitlines()))
    assert len(rows) == 32 and all(row["file"].startswith(f"{row['label']}/{row['split']}/") for row in rows)
    expected = meshmae_jax.load(pretrained, layer=1).embed([meshes / row["file"] for row in rows[::12]])
    np.testing.assert_allclose(np.load(tmp_path / "embeddings.npy")[::12], expected, atol=1e-2)

    for arguments, message in {
        (meshes,): "choose another output directory",
        (dataset, meshes): "embed it alone",
        (dataset, "--per-face"): "needs the mesh files",
        (dataset, "--layer", 3): "layer must be from 1 to 2",
    }.items():
        assert message in run_command(cli.main, "embed", pretrained, *arguments, "--out", tmp_path)


def test_truncated_encoder_matches_layers_of_one_pass(pretrained, dataset):
    model = meshmae_jax.load(pretrained)
    [batch] = meshmae_jax.load_batches(dataset, model, "test")
    layers = jax.jit(make_embedding_function(model.task, all_layers=True))(model.params, batch)
    for layer in (1, 2):
        truncated = model.truncate_encoder(layer)
        expected = jax.jit(truncated.task.compute_embeddings)(truncated.params, batch)
        np.testing.assert_allclose(layers[:, :, layer - 1], expected, atol=1e-5)
    assert model.truncate_encoder(1).fingerprint != model.fingerprint


def test_batches_cover_an_epoch_and_resume_at_any_step(pretrained, dataset):
    model = meshmae_jax.load(pretrained)
    batches = meshmae_jax.load_batches(dataset, model, batch_size=5)
    epoch = jax.device_get(list(batches))
    ids, labels = (np.concatenate([getattr(batch, name) for batch in epoch]) for name in ("example_ids", "labels"))
    files = [batches.files[index] for index in ids[ids >= 0]]
    assert len(epoch) == len(batches) == 5
    assert sorted(files) == sorted(file for file in batches.files if "/train/" in file)
    assert [batches.classes[label] for label in labels[ids >= 0]] == [file.split("/")[0] for file in files]
    assert 0 < max(batch.face_labels.max() for batch in epoch) < len(batches.face_classes)
    resumed, next_epoch = batches.iterate([3, 8])
    assert are_trees_equal(resumed, epoch[3]) and not are_trees_equal(next_epoch, epoch[3])
    with pytest.raises(InputError, match="no split 'validation'; it has train, test"):
        meshmae_jax.load_batches(dataset, model, "validation")
