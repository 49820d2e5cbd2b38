import pytest
from PIL import Image

import meshmae_jax
from helpers import make_config_flags, read_evaluations, read_probe_scores, train
from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import resolve_config
from meshmae_jax.data.source import open_data_source
from meshmae_jax.probing import make_evaluation_function
from meshmae_preprocess.errors import InputError


def test_probes_during_pretraining_match_those_of_kept_checkpoints(dataset, pretrained, tmp_path):
    evaluations = read_evaluations(pretrained)
    assert list(evaluations) == [70, 140, 180] and evaluations[180]["probe_baseline_mean_class_accuracy"] == 1 / 8
    assert b"probe_knn_mean_class_accuracy" in next(pretrained.glob("events.*")).read_bytes()

    fields = {"probes__all_checkpoints": True, "probes__all_layers": True, "few_shot__ways": "2,8"}
    fields |= {"few_shot__shots": 1, "few_shot__episodes": 50}
    result = train("probe", dataset, tmp_path, init__checkpoint=pretrained, **fields)
    rows = read_probe_scores(tmp_path)
    assert [(int(row["step"]), row["layer"]) for row in rows] == [(step, n) for step in evaluations for n in "12"]
    for row in rows[1::2]:
        for name in ("knn_mean_class_accuracy", "linear_mean_class_accuracy"):
            assert float(row[name]) == pytest.approx(evaluations[int(row["step"])][f"probe_{name}"], abs=1e-4)
    assert Image.open(tmp_path / "probes.png").size == (720, 540)
    low, high = result["8_way_1_shot_accuracy_interval"]
    assert 2 / 8 < low < result["8_way_1_shot_accuracy"] < high < result["2_way_1_shot_accuracy"]


def test_evaluation_function_gives_the_results_validation_metrics(dataset, classifier, tmp_path):
    fields = {"init__checkpoint": classifier, "epochs": 0, "data__validation": 0.3, "data__test": False}
    result = train("classify", dataset, tmp_path, **fields)
    config = load_config("classify", make_config_flags("classify", dataset, eval_every=5, **fields))
    values = make_evaluation_function(resolve_config(config, tmp_path))(meshmae_jax.load(classifier).params)
    for name in ("validation_accuracy", "validation_loss"):
        assert values[name] == pytest.approx(result[name])


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ("classify", {"eval_every": 5}, "eval_every has no validation split"),
        ("pretrain", {"probes__dir": "labelled"}, "eval_every is 0"),
        ("pretrain", {"probes__dir": "labelled", "eval_every": 5}, "labelled does not exist"),
        ("probe", {"probes__all_checkpoints": True}, "needs a run's workdir"),
        ("probe", {"few_shot__shots": "one"}, "few_shot.shots must be integers of 1 or more"),
        ("probe", {"few_shot__shots": 4}, "needs 5 classes that have 4 training meshes"),
    ],
)
def test_bad_setting_leaves_no_workdir(dataset, tmp_path, task, fields, message):
    with pytest.raises(InputError, match=message):
        train(task, dataset, tmp_path / "run", **fields)
    assert not (tmp_path / "run").exists()


def test_pretraining_probes_numbers_from_a_table(dataset, pretrained, tmp_path):
    """The target is a function of the class, which the encoder tells apart. One cell is empty."""
    files = open_data_source(str(dataset)).shapes.files
    rows = [f"{file},{len(file.split('/')[0])}.5" for file in files[1:]]
    (tmp_path / "table.csv").write_text("\n".join(["file,letters", f"{files[0]},", *rows]))
    flags = make_config_flags("pretrain", dataset, eval_every=5, data__table=tmp_path / "table.csv")
    resolved = resolve_config(load_config("pretrain", [*flags, "--config.data.target=letters"]), tmp_path / "run")
    values = make_evaluation_function(resolved)(meshmae_jax.load(pretrained).params)
    assert values["probe_baseline_r2"] == 0 and values["probe_knn_r2"] > 0.3 and values["probe_linear_r2"] > 0


def test_probes_dir_replaces_the_runs_own_meshes(dataset, tmp_path):
    flags = make_config_flags("pretrain", dataset, eval_every=5, data__train_share=0.3, probes__dir=dataset)
    resolved = resolve_config(load_config("pretrain", flags), tmp_path)
    make_evaluation_function(resolved)
    assert len(resolved.splits["train"]) == 8
    assert resolved.messages[-1] == "probes are cross-validated on 24 training meshes"
