import json
import shutil

import numpy as np
import pytest

import meshmae_jax
from helpers import (
    SAVED_FILES,
    SHORT_RUN,
    SIZE_FROM_CHECKPOINT,
    are_trees_equal,
    make_config_flags,
    preprocess,
    read_directory,
    read_metric,
    read_result,
    run_command,
    train,
)
from meshmae_jax import main
from meshmae_preprocess.errors import InputError


def test_pretraining_beats_mean_patch(pretrained):
    assert read_result(pretrained)["test_loss"] < 0.9 * read_result(pretrained)["baseline_loss"]
    assert read_metric(pretrained, "step") == list(range(1, 181))
    assert list(pretrained.glob("events.out.tfevents.*"))


def test_classifier_learns(classifier):
    assert read_result(classifier)["test_accuracy"] >= 7 / 8 and (classifier / "test_confusion.png").exists()


def test_segmenter_learns(segmenter):
    assert read_result(segmenter)["test_accuracy_by_area"] > 0.9 and read_result(segmenter)["test_mean_iou"] > 0.75


def test_probe_uses_checkpoint_and_rejects_retrained_one(dataset, pretrained, classifier, tmp_path):
    (tmp_path / "latest").symlink_to(pretrained)
    fields = {"init__checkpoint": tmp_path / "latest", **SIZE_FROM_CHECKPOINT}
    result = train("probe", dataset, tmp_path / "probe", **fields)
    assert are_trees_equal(*(meshmae_jax.load(run).params["encoder"] for run in (pretrained, tmp_path / "probe")))
    assert min(result["test_accuracy"], result["cross_validation_accuracy"]) >= 5 / 8  # chance is 1 / 8
    assert train("probe", dataset, tmp_path / "probe", **fields) == result

    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to(classifier)
    with pytest.raises(InputError, match=r"init\.checkpoint has other weights"):
        train("probe", dataset, tmp_path / "probe", **fields)


def test_frozen_fine_tuning_keeps_encoder_and_tracks_its_checkpoint(dataset, pretrained, classifier, tmp_path, capsys):
    (tmp_path / "latest").symlink_to(pretrained)
    fields = {"init__checkpoint": tmp_path / "latest", "freeze_encoder": True, "epochs": 2, "data__test": False}
    result = train("classify", dataset, tmp_path / "run", **fields)
    assert "the head is reinitialized" in capsys.readouterr().out
    params = meshmae_jax.load(tmp_path / "run").params
    assert are_trees_equal(params["encoder"], meshmae_jax.load(pretrained).params["encoder"])
    assert params["head"]["kernel"].any()

    (tmp_path / "latest").unlink()
    assert train("classify", dataset, tmp_path / "run", **fields) == result  # a deleted checkpoint is no obstacle
    (tmp_path / "latest").symlink_to(classifier)
    with pytest.raises(InputError, match=r"init\.checkpoint has other weights"):
        train("classify", dataset, tmp_path / "run", **fields)


def test_first_layer_share_of_zero_freezes_embeddings_only(dataset, pretrained, tmp_path):
    fields = {"optimizer__first_layer_share": 0, "data__test": False, **SHORT_RUN}
    train("classify", dataset, tmp_path, init__checkpoint=pretrained, **fields)
    before, after = (meshmae_jax.load(run).params["encoder"] for run in (pretrained, tmp_path))
    assert are_trees_equal(after["patch"], before["patch"])
    assert not are_trees_equal(after["transformer"]["block_1"], before["transformer"]["block_1"])


def test_accumulation_and_remat_give_the_same_losses(dataset, pretrained, tmp_path):
    """The nine steps are the warm-up of the longer run."""
    fields = {"epochs": 3, "optimizer__warmup": 1.0, "reorient": False, "data__test": False}
    train("pretrain", dataset, tmp_path, sharding__accumulate=2, sharding__remat=True, **fields)
    np.testing.assert_allclose(read_metric(tmp_path, "loss"), read_metric(pretrained, "loss")[:9], atol=2e-3)


def test_pretraining_on_several_datasets_in_bfloat16_learns_and_profiles(dataset, tmp_path):
    preprocess("patches", SAVED_FILES / "geo_torus.obj", tmp_path / "other", "--variants", 1)
    fields = {
        "epochs": 3,
        "dtype": "bfloat16",
        "profile": True,
        "batch_size": 2,
        "data__test": False,
        "model__depth": 1,
    }
    result = train("pretrain", f"{dataset},{tmp_path / 'other'}", tmp_path / "run", **fields)
    losses = read_metric(tmp_path / "run", "loss")
    assert result["train_meshes"] == 25 and np.mean(losses[-5:]) < 0.6 * losses[0]
    assert list((tmp_path / "run").rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config.epocs=3", "did you mean 'epochs'"),
        ("--config.epochs=many", "--config.epochs=many"),
        ("--config.batch_size=0", "batch_size must be 1 or more"),
        ("--config.model.position=center", "model.position must be one of"),
        ("--config.dtype=float16", "dtype must be"),
        ("--config.task=regres", "task must be one of"),
        ("--config.task=classify", "has no dataclass field"),
        ("--config.data.dir=nowhere", "does not exist"),
        (f"--config.data.dir={SAVED_FILES / 'README.md'}", "does not exist"),
        ("--config.init.checkpoint=nowhere", "does not exist"),
        ("--config=pretrain:huge", "size must be one of"),
        ("--config=pretrian", "no config 'pretrian'"),
        ("--epochs=2", "unknown argument '--epochs=2'"),
        ("--num_hosts=2", "together"),
    ],
)
def test_bad_flag_gives_one_line_and_no_workdir(dataset, tmp_path, flag, cause):
    flags = make_config_flags("pretrain", dataset, reorient=False)
    message = run_command(main.main, "--config=pretrain", "--workdir", tmp_path / "run", *flags, flag)
    assert cause in message and "\n" not in message and not (tmp_path / "run").exists()


def test_other_runs_workdir_is_unchanged(dataset, pretrained):
    before = read_directory(pretrained)
    with pytest.raises(InputError, match="different run: seed was 0, and is now 1"):
        train("pretrain", dataset, pretrained, epochs=60, seed=1)
    with pytest.raises(InputError, match="different run: task was 'pretrain'"):
        train("probe", dataset, pretrained)
    assert read_directory(pretrained) == before


def test_nan_loss_stops_run_and_unfinished_run_predicts_only_by_step(dataset, meshes, tmp_path):
    with pytest.raises(InputError, match="became NaN at step"):
        train("classify", dataset, tmp_path, epochs=5, optimizer__learning_rate=1e20, checkpoint_every=1)
    assert not (tmp_path / "result.json").exists() and np.isfinite(read_metric(tmp_path, "loss")).all()
    model = meshmae_jax.load(tmp_path)
    assert all(np.isfinite(values).all() for values in model.params["head"].values())
    with pytest.raises(InputError, match=r"unfinished, at step \d+ of 15"):
        model.predict([next(meshes.rglob("*.obj"))])
    assert meshmae_jax.load(model.checkpoint).predict([]) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"feature_names": ["area"]}, "features are area"),
        ({"classes": ["a", "b"]}, "head/bias"),
        ({"task": "os.system"}, "task must be one of"),
    ],
)
def test_checkpoint_with_foreign_spec_is_rejected(classifier, tmp_path, change, cause):
    spec_path = shutil.copytree(classifier, tmp_path / "run") / "checkpoints/180/spec/metadata"
    spec_path.write_text(json.dumps(json.loads(spec_path.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        meshmae_jax.load(tmp_path / "run")
