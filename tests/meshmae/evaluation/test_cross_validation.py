import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from helpers import SHORT_RUN, make_config_flags, read_directory, read_result, read_table_rows, run_command, train
from meshmae_jax import main
from meshmae_jax.evaluation.bootstrap import compute_intervals
from meshmae_jax.formatting import format_summary
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.classify import Classify
from meshmae_preprocess import Mesh, write_mesh
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.procedural import make_starfish
from model_helpers import make_small_spec


def test_random_labels_of_rescans_score_at_chance_in_one_command(tmp_path, capsys):
    rng, lines = np.random.default_rng(0), ["scan,label"]
    (tmp_path / "raw").mkdir()
    for specimen in range(12):
        vertices, faces = make_starfish(rng, 12)
        vertices = vertices * rng.uniform(0.6, 1.4, 3)
        for scan in range(2):
            rescan = Rotation.from_rotvec(rng.normal(0, 0.02, 3)).apply(vertices + rng.normal(0, 0.02, vertices.shape))
            write_mesh(tmp_path / "raw" / f"s{specimen}_{scan}.ply", Mesh(rescan, faces))
            lines.append(f"s{specimen}_{scan},{'=+-'[specimen % 3]}x")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    fields = {"data.table": tmp_path / "labels.csv", "data.target": "label", "reorient": False}
    flags = make_config_flags("probe", tmp_path / "raw", **fields)
    assert run_command(main.main, "--config", "probe", "--workdir", tmp_path / "run", *flags) == 0
    result, output = read_result(tmp_path / "run"), capsys.readouterr().out
    assert "12 meshes are near-identical" in output and "95% interval" in output
    assert result["validation_meshes"] == 24 and result["validation_accuracy"] < 0.7
    assert {row["target"] for row in read_table_rows(tmp_path / "run" / "validation_predictions.csv")} == {
        "'=x",
        "'+x",
        "'-x",
    }

    dataset = read_directory(tmp_path / "run" / "preprocessed")
    with pytest.raises(InputError, match="contains a different run"):
        train("pretrain", tmp_path / "raw", tmp_path / "run")
    assert read_directory(tmp_path / "run" / "preprocessed") == dataset


def test_folds_pool_their_predictions_and_leave_the_test_split_to_the_final_model(dataset, tmp_path, capsys):
    result = train("classify", dataset, tmp_path, data__folds=2, reorient=False, model__depth=1, **SHORT_RUN)
    fold_rows = [read_table_rows(tmp_path / f"fold_{fold}" / "validation_predictions.csv") for fold in range(2)]
    rows = read_table_rows(tmp_path / "validation_predictions.csv")
    assert rows == sorted(fold_rows[0] + fold_rows[1], key=lambda row: row["file"])
    assert len(rows) == result["train_meshes"] == 24 and not any("/test/" in row["file"] for row in rows)
    assert result["validation_accuracy"] == pytest.approx(np.mean([row["target"] == row["prediction"] for row in rows]))
    assert "test_accuracy" in result and "test_accuracy" not in read_result(tmp_path / "fold_0")
    assert capsys.readouterr().out.count("model.frame=") == 1


def make_class_scores(labels, predictions):
    scores = {"target": labels, "prediction": predictions, "baseline_prediction": 0 * labels}
    return scores | {"last_probability": 1.0 * predictions}


def test_interval_resamples_groups_and_bounds_a_perfect_score():
    task, labels = Classify(Spec("classify", make_small_spec().model, classes=("a", "b"))), np.arange(400) // 200
    scores = make_class_scores(labels, np.arange(400) // 4 % 2)
    widths = [np.ptp(compute_intervals(task, scores, np.arange(400) // size)["accuracy"]) for size in (1, 4)]
    assert widths == pytest.approx([2 * 1.96 * 0.5 / count**0.5 for count in (400, 100)], rel=0.12)
    perfect = make_class_scores(labels[195:206], labels[195:206])
    assert compute_intervals(task, perfect, np.arange(11))["accuracy"] == pytest.approx([0.715, 1], abs=1e-3)


def test_summary_of_imbalanced_classes_starts_with_the_balanced_metric():
    task, labels = Classify(Spec("classify", make_small_spec().model, classes=("a", "b"))), np.arange(100) // 95
    metrics = task.make_metrics(make_class_scores(labels, 0 * labels))
    result = {f"test_{name}": value for name, value in metrics.values.items()} | metrics.baseline_values
    assert format_summary(result) == [
        "test_mean_class_accuracy 0.5000 (baseline 0.5000)",
        "test_accuracy 0.9500 (baseline 0.9500)",
        "test_auc 0.5000 (baseline 0.5000)",
    ]
