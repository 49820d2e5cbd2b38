"""Turns a split's metrics into entries of result.json, a table of its predictions, and a plot."""

from typing import Any

import jax
import numpy as np
from etils import epath

from meshmae_jax.data.source import ShapeIndex
from meshmae_jax.evaluation.bootstrap import compute_intervals
from meshmae_jax.formatting import HEADLINE_METRICS, make_interval_key
from meshmae_jax.tasks.base import Metrics, Scores, Task
from meshmae_jax.visualization.figures import save_image
from meshmae_jax.visualization.plots import plot_confusion_matrix, plot_histogram, plot_predictions
from meshmae_preprocess.tables import write_table


def report_split(task: Task, split: str, metrics: Metrics, shapes: ShapeIndex, workdir: epath.Path) -> dict[str, Any]:
    """Returns the entries of result.json, and writes the files on the main process.

    The `index` of `metrics.scores` refers to `shapes`.
    """
    result = {f"{split}_{name}": _to_json(value) for name, value in metrics.values.items()}
    baseline_prefix = "" if split == "test" else f"{split}_"
    result |= {baseline_prefix + name: _to_json(value) for name, value in metrics.baseline_values.items()}
    if metrics.scores is not None:
        intervals = compute_intervals(task, metrics.scores, shapes.group_ids[metrics.scores["index"]])
        for name, interval in intervals.items():
            if name.partition("/")[0] in HEADLINE_METRICS:
                result[make_interval_key(f"{split}_{name}")] = interval
    if jax.process_index() == 0:
        _write_files(task, split, metrics, shapes, workdir)
    return result


def _write_files(task: Task, split: str, metrics: Metrics, shapes: ShapeIndex, workdir: epath.Path) -> None:
    if metrics.confusion is not None:
        image = plot_confusion_matrix(metrics.confusion, task.spec.part_names or task.spec.classes)
        save_image(workdir / f"{split}_confusion.png", image)
    if metrics.scores is None:
        return
    files = np.array([shapes.files[shape] for shape in metrics.scores["index"]], object)
    columns = task.tabulate_scores(metrics.scores)
    write_table(workdir / f"{split}_predictions.csv", _format_rows({"file": files} | columns))
    if metrics.confusion is not None:
        return
    if "target" in columns:
        names = task.spec.target_names or (task.output.names if task.output else ())
        image = plot_predictions(columns["target"], columns["prediction"], names)
    else:
        image = plot_histogram(*next(iter(columns.items())))
    save_image(workdir / f"{split}_predictions.png", image)


def _format_rows(columns: Scores) -> list[list[str]]:
    arrays = np.broadcast_arrays(*(values.reshape(len(values), -1) for values in columns.values()))
    cells = zip(*(values.ravel().tolist() for values in arrays), strict=True)
    return [list(columns), *([_format_cell(value) for value in row] for row in cells)]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}" if np.isfinite(value) else ""
    return str(value)


def _to_json(value: Any) -> Any:
    """An undefined metric, such as the R² of equal targets, becomes null."""
    array = np.asarray(value, float)
    return array.tolist() if np.isfinite(array).all() else None
