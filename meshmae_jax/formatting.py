"""Formats metrics for the terminal."""

from collections.abc import Mapping
from typing import Any

# Each with the name of its trivial baseline in result.json.
HEADLINE_METRICS = {
    **{
        name: f"baseline_{name}" for name in ("mean_class_accuracy", "accuracy", "mean_iou", "auc", "mae", "r2", "loss")
    },
    "error_mean": "pca_error_mean",
}
CONTROLS = ("static", "constant")
IMBALANCE_RATIO = 1.3  # of the largest class to the mean class


def format_metric(name: str, value: float | None) -> str:
    """An error is in the data's units, which may be metres, and so gets significant digits and not decimals."""
    if value is None or isinstance(value, int):
        return "undefined" if value is None else str(value)
    return format(value, ".4g" if "error" in name or "mae" in name else ".4f")


def make_interval_key(key: str) -> str:
    """Returns the key of a metric's interval in result.json. A key may end in a slash and a target's name."""
    name, slash, target = key.partition("/")
    return f"{name}_interval{slash}{target}"


def format_summary(result: Mapping[str, Any]) -> list[str]:
    """Returns a line for each headline metric in `result`, with its interval and its baselines."""
    lines: list[str] = []
    for split, baseline_prefix in (("validation", "validation_"), ("test", "")):
        for name, baseline_name in HEADLINE_METRICS.items():
            baseline_key = baseline_prefix + baseline_name
            if baseline_key not in result:  # PCA's own baseline is the mean shape
                baseline_key = f"{baseline_prefix}baseline_{name}"
            if name == "loss" and baseline_key not in result and any(line.startswith(split) for line in lines):
                continue
            if name == "mean_class_accuracy" and not _is_imbalanced(result, baseline_prefix):
                continue
            key = f"{split}_{name}"
            suffixes = [other.removeprefix(key) for other in result if other.startswith(f"{key}/")]
            for suffix in suffixes or [""] * (key in result):
                lines.append(_format_line(result, key + suffix, baseline_key + suffix))
    return lines + _compare_with_pca(result)


def _compare_with_pca(result: Mapping[str, Any]) -> list[str]:
    for split, baseline_prefix in (("validation", "validation_"), ("test", "")):
        pca_error, error = result.get(f"{baseline_prefix}pca_error_mean"), result.get(f"{split}_error_mean")
        if pca_error is not None and error is not None:
            winner = "PCA (--config pca)" if pca_error <= error else "the network"
            return [f"{winner} is the better shape model on the {split} meshes"]
    return []


def _is_imbalanced(result: Mapping[str, Any], prefix: str) -> bool:
    majority_fraction = result.get(f"{prefix}baseline_accuracy", 0)
    return bool(majority_fraction > IMBALANCE_RATIO * result.get(f"{prefix}baseline_mean_class_accuracy", 1))


def _format_line(result: Mapping[str, Any], key: str, baseline_key: str) -> str:
    interval = result.get(make_interval_key(key))
    details = ["95% interval " + " to ".join(format_metric(key, bound) for bound in interval)] if interval else []
    baselines = {"PCA" if "pca_" in baseline_key else "baseline": baseline_key}
    baselines |= {f"{control} control": f"{control}_{key}" for control in CONTROLS}
    details += [f"{label} {format_metric(key, result[name])}" for label, name in baselines.items() if name in result]
    return f"{key} {format_metric(key, result[key])}" + (f" ({'; '.join(details)})" if details else "")
