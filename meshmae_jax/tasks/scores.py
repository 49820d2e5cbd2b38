"""Each shape's scores, and the metrics that they give. Folds pool the scores, and the bootstrap resamples them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from meshmae_jax.tasks.base import Scores, ShapeSet
from meshmae_preprocess.geometry.mesh import Attribute, Mask, Values


def collect_scores(shapes: ShapeSet, rows: Iterable[tuple[int, Mapping[str, Any]]]) -> Scores:
    """Stacks the numeric scores that each host computed for the shapes with the given indices."""
    return stack_scores(row for host_rows in shapes.gather_from_hosts(list(rows)) for row in host_rows)


def stack_scores(rows: Iterable[tuple[int, Mapping[str, Any]]]) -> Scores:
    by_index = dict(sorted(rows, key=lambda row: row[0]))
    names = next(iter(by_index.values()), ())
    scores = {name: np.array([values[name] for values in by_index.values()]) for name in names}
    return scores | {"index": np.array(list(by_index), int)}


def score_numbers(prediction: Attribute, targets: np.ndarray, baseline: np.ndarray) -> dict[str, np.ndarray]:
    """Returns means for each target over one shape's values, which are NaN if it has none."""
    lower, upper = prediction.interval if prediction.interval is not None else (prediction.values,) * 2
    values = {
        "target": targets,
        "prediction": prediction.values,
        "error": np.abs(prediction.values - targets),
        "squared_error": np.square(prediction.values - targets),
        "baseline_error": np.abs(baseline - targets),
        "baseline_squared_error": np.square(baseline - targets),
    }
    if prediction.interval is not None:
        values |= {"lower": lower, "upper": upper, "is_covered": (lower <= targets) & (targets <= upper)}
    is_present = np.isfinite(targets).reshape(-1, targets.shape[-1])

    def average(array: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.sum(array.reshape(is_present.shape), axis=0, where=is_present) / is_present.sum(axis=0)

    means = {name: average(array) for name, array in values.items()}
    return means | {"variance": average(np.square(targets - means["target"]))}


def summarize_numbers(scores: Scores, names: Sequence[str]) -> dict[str, float]:
    """Gives each shape the same weight. With several targets it returns each one's metrics, and their means."""
    is_present = np.isfinite(scores["target"])

    def average(values: Float[np.ndarray, "shapes targets"]) -> Float[np.ndarray, " targets"]:
        return np.sum(values, axis=0, where=is_present) / is_present.sum(axis=0)

    with np.errstate(invalid="ignore", divide="ignore"):
        variance = average(scores["variance"] + np.square(scores["target"] - average(scores["target"])))
        metrics = {"interval_coverage": average(scores["is_covered"])} if "is_covered" in scores else {}
        for prefix in ("", "baseline_"):
            metrics[f"{prefix}mae"] = average(scores[f"{prefix}error"])
            metrics[f"{prefix}r2"] = 1 - average(scores[f"{prefix}squared_error"]) / variance
    summary = {name: values.mean() for name, values in metrics.items()}
    for index, target in enumerate(names if len(names) > 1 else ()):
        summary |= {f"{name}/{target}": values[index] for name, values in metrics.items()}
    return summary


def name_target_columns(columns: Scores, names: Sequence[str]) -> Scores:
    """With several targets, a table has a row for each shape and target, whose `name` says which."""
    shape_count = len(columns["target"])
    return columns | ({"name": np.tile(np.array(names, object), (shape_count, 1))} if len(names) > 1 else {})


def summarize_class_counts(correct_counts: Values, true_counts: Values, baseline_counts: Values) -> dict[str, float]:
    """The arguments count, for each true class, the correct elements, all, and those that the baseline gets right."""
    is_present = true_counts > 0
    return {
        prefix + name: value
        for prefix, counts in (("", correct_counts), ("baseline_", baseline_counts))
        for name, value in (
            ("accuracy", counts.sum() / true_counts.sum()),
            ("mean_class_accuracy", np.mean(counts[is_present] / true_counts[is_present])),
        )
    }


def compute_auc(is_positive: Mask, values: Values) -> float:
    """Returns the probability that a positive element has a larger value than a negative one; NaN without both."""
    negatives = np.sort(values[~is_positive])
    if not 0 < len(negatives) < len(values):
        return np.nan
    ranks = sum(np.searchsorted(negatives, values[is_positive], side) for side in ("left", "right"))  # type: ignore[call-overload]
    return float(np.mean(ranks) / (2 * len(negatives)))
