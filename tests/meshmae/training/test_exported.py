import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from etils import epath

import meshmae_jax
from helpers import DATA, SIZE_FROM_CHECKPOINT, are_trees_equal, run_command, train
from meshmae_jax import cli
from meshmae_jax.training import exported
from meshmae_preprocess.errors import InputError


@pytest.fixture
def exported_file(classifier, tmp_path):
    assert run_command(cli.main, "export", classifier, tmp_path / "model.safetensors") == 0
    return tmp_path / "model.safetensors"


def test_export_keeps_weights_spec_and_arrays_and_no_path(classifier, dataset, exported_file):
    expected, actual = meshmae_jax.load(classifier), meshmae_jax.load(exported_file)
    assert actual.spec.to_json() == expected.spec.to_json()
    assert are_trees_equal((actual.params, actual.spec.arrays), (expected.params, expected.spec.arrays))
    assert str(dataset).encode() not in exported_file.read_bytes()


def test_exported_shape_model_samples_like_its_workdir(tmp_path):
    workdir = next(path.parent for path in sorted(DATA.glob("format_*/*/codes.json")))
    assert run_command(cli.main, "export", workdir, tmp_path / "shapes.safetensors") == 0
    expected, actual = (meshmae_jax.load(path).sample(1)[0] for path in (workdir, tmp_path / "shapes.safetensors"))
    np.testing.assert_array_equal(actual.vertices, expected.vertices)


def test_builtin_name_serves_as_init_checkpoint(exported_file, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(exported, "BUILTIN_DIRECTORY", epath.Path(tmp_path))
    train("probe", dataset, tmp_path / "probe", init__checkpoint="builtin:model", **SIZE_FROM_CHECKPOINT)
    expected = meshmae_jax.load(exported_file).params["encoder"]
    assert are_trees_equal(meshmae_jax.load(tmp_path / "probe").params["encoder"], expected)
    with pytest.raises(InputError, match=r"builtin:../model is not a built-in model; .* has builtin:model$"):
        meshmae_jax.load("builtin:../model")


def test_export_replaces_only_its_own_file(classifier, exported_file, tmp_path):
    assert run_command(cli.main, "export", classifier, exported_file) == 0
    (tmp_path / "notes.txt").write_text("notes")
    assert "would overwrite" in run_command(cli.main, "export", classifier, tmp_path / "notes.txt")
    assert "is a directory" in run_command(cli.main, "export", classifier, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "notes"


def test_load_rejects_other_and_damaged_files(exported_file):
    data, tensors = exported_file.read_bytes(), safetensors.numpy.load_file(exported_file)
    with safetensors.safe_open(exported_file, "numpy") as file:
        metadata = file.metadata()
    future = json.loads(metadata["meshmae"])
    future["spec"]["format_version"] = 999
    for contents, message in [
        (b"", "neither a workdir nor"),
        (pickle.dumps(tensors), "neither a workdir nor"),
        (safetensors.numpy.save(tensors), "neither a workdir nor"),
        (data[:-100], "truncated or corrupt"),
        (safetensors.numpy.save(tensors, {"meshmae": "[]"}), "truncated or corrupt"),
        (safetensors.numpy.save(tensors, {"meshmae": json.dumps(future)}), "upgrade meshmae-jax"),
        (safetensors.numpy.save(tensors | {"params/head/bias": np.zeros(1)}, metadata), "do not match its spec"),
    ]:
        exported_file.write_bytes(contents)
        with pytest.raises(InputError, match=message):
            meshmae_jax.load(exported_file)
