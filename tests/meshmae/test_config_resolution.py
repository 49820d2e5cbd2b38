import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from helpers import SMALL_PATCHES, make_config_flags, preprocess
from meshmae_jax import config_resolution
from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import resolve_config
from meshmae_preprocess import Mesh, read_mesh, write_mesh
from meshmae_preprocess.errors import InputError


def resolve(task, dataset, workdir, **fields):
    return resolve_config(load_config(task, make_config_flags(task, dataset, **fields)), workdir)


def test_mismatched_checkpoint_is_rejected(dataset, pretrained, classifier, tmp_path):
    with pytest.raises(InputError, match=r"model\.heads=4 does not match model\.heads=2 in init\.checkpoint"):
        resolve("classify", dataset, tmp_path, init__checkpoint=pretrained, model__heads=4)
    with pytest.raises(InputError, match="other classes"):
        resolve("segment", dataset, tmp_path, init__checkpoint=classifier, epochs=0)


def test_fine_tuning_takes_frame_from_its_own_meshes_or_an_override(meshes, dataset, pretrained, tmp_path):
    rotations = iter(Rotation.random(24, rng=np.random.default_rng(0)))
    for path in meshes.glob("*/train/*.[op]*"):
        mesh, output_path = read_mesh(path), tmp_path / "meshes" / path.relative_to(meshes)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_mesh(output_path, Mesh(next(rotations).apply(mesh.vertices), mesh.faces))
    preprocess("patches", tmp_path / "meshes", tmp_path / "rotated", "--variants", 1, *SMALL_PATCHES)

    def get_frame(dataset, **fields):
        record = resolve("classify", dataset, tmp_path / "run", init__checkpoint=pretrained, **fields).record
        return record["model"]["frame"], record["augment"]["rotation"]

    assert get_frame(dataset, reorient=False) == ("centred", "none")
    assert get_frame(tmp_path / "rotated") == get_frame(dataset, model__frame="principal") == ("principal", "flip")


def test_pretraining_on_validation_meshes_is_reported(dataset, pretrained, tmp_path, caplog):
    resolve("classify", dataset, tmp_path, init__checkpoint=pretrained, data__validation=0.3, reorient=False)
    assert "trained on some of this run's validation meshes" in caplog.text


def test_exported_copy_of_training_mesh_is_not_evaluated(meshes, tmp_path):
    for name in ("mug", "vase"):
        shutil.copytree(meshes / name, tmp_path / "meshes" / name)
    write_mesh(tmp_path / "meshes/mug/test/copy.ply", read_mesh(meshes / "mug/train/mug_000.obj"))
    preprocess("patches", tmp_path / "meshes", tmp_path / "dataset", "--variants", 1, *SMALL_PATCHES)
    resolved = resolve("classify", tmp_path / "dataset", tmp_path / "run", reorient=False)
    assert resolved.copy_counts == {"test": 1} and len(resolved.evaluated_splits["test"]) == 2


def test_resumed_run_keeps_its_batch_size_on_other_hardware(dataset, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(config_resolution, "choose_batch_size", lambda *_: 128)
    unset_fields = {"batch_size": None, "optimizer__learning_rate": None}
    new, resumed = (
        resolve("pretrain", dataset, workdir, **unset_fields).training for workdir in (tmp_path, pretrained)
    )
    assert (new.batch_size, new.optimizer.learning_rate) == (128, 6e-3)
    assert (resumed.batch_size, resumed.optimizer.learning_rate) == (8, 3e-3)


def test_paper_recipe_keeps_the_papers_settings():
    config = load_config("pretrain_paper:base")
    assert (config.optimizer.name, config.optimizer.learning_rate, config.optimizer.weight_decay) == (
        "adamw",
        1e-4,
        0.05,
    )
    assert (config.model.features, config.model.frame, config.model.locality) == ("raw", "reference", 0)
    assert (config.mask_ratio, config.loss.chamfer_weight, config.batch_size, config.epochs) == (0.5, 0.5, 32, 100)
    assert (config.model.decoder_attention, config.loss.predicted_fraction) == ("self", 1)
    assert (config.model.decoder_width, config.model.decoder_depth, config.model.decoder_heads) == (512, 6, 16)
