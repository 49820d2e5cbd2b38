import importlib.util

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import meshmae_jax
from helpers import GOLDEN, SHORT_RUN, run_command, train
from meshmae_jax import cli

# Importing PyTorch here would cost each worker seconds.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def import_checkpoint(path, workdir, heads=4):
    return run_command(cli.main, "import-torch", path, workdir, "--heads", heads)


def test_imported_checkpoints_give_the_references_outputs(dataset, tmp_path):
    expected, meshes = np.load(GOLDEN / "meshmae_expected.npz"), [GOLDEN / "blob-0.obj"]
    for name in ("pretrained", "classifier"):
        assert import_checkpoint(GOLDEN / f"{name}.pkl", tmp_path / name) == 0
    [embedding] = meshmae_jax.load(tmp_path / "pretrained").embed(meshes)
    np.testing.assert_allclose(embedding, expected["embedding_padded"], atol=5e-5)
    model, logits = meshmae_jax.load(tmp_path / "classifier"), expected["logits_padded"]
    np.testing.assert_allclose(np.log(model.probabilities(meshes)[0]), log_softmax(logits), atol=5e-5)
    assert model.predict(meshes) == [str(logits.argmax())]

    fields = {"init__checkpoint": tmp_path / "pretrained", "model__heads": None, "data__test": False, "reorient": False}
    train("classify", dataset, tmp_path / "fine-tuned", **SHORT_RUN, **fields)
    before, after = (meshmae_jax.load(tmp_path / name).params["encoder"] for name in ("pretrained", "fine-tuned"))
    changes = jax.tree.leaves(jax.tree.map(lambda first, second: np.abs(first - second).max(), before, after))
    assert min(changes) > 0 and max(changes) < 0.01  # three steps, at a rate of at most 0.003
    assert "different run" in import_checkpoint(GOLDEN / "pretrained.pkl", tmp_path / "fine-tuned")
    assert "heads" in import_checkpoint(GOLDEN / "pretrained.pkl", tmp_path / "new", heads=5)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_import_runs_no_code(tmp_path):
    import torch

    torch.save({"weight": CreatesFileWhenUnpickled(tmp_path / "created")}, tmp_path / "a.pkl")
    assert "not a file of plain PyTorch weights" in import_checkpoint(tmp_path / "a.pkl", tmp_path / "run")
    assert not (tmp_path / "created").exists()
