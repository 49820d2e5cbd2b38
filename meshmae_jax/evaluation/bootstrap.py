"""Confidence intervals of a task's metrics, from resampling the groups of the evaluated shapes."""

import numpy as np

from meshmae_jax.tasks.base import Scores, Task
from meshmae_preprocess.geometry.mesh import Indices

TAIL_PROBABILITY = 0.025
MIN_RESAMPLES, MAX_RESAMPLES, MAX_RESAMPLED_VALUES = 100, 1000, 10**8


def compute_intervals(task: Task, scores: Scores, group_ids: Indices) -> dict[str, list[float]]:
    """Returns each metric's 95% percentile interval, or none if the shapes are of one group."""
    _, groups = np.unique(group_ids, return_inverse=True)
    group_count, rng = groups.max() + 1, np.random.default_rng(0)
    if group_count < 2:
        return {}
    value_count = sum(values.size for values in scores.values())
    summaries = []
    for _ in range(np.clip(MAX_RESAMPLED_VALUES // value_count, MIN_RESAMPLES, MAX_RESAMPLES)):
        repeats = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)[groups]
        summaries.append(task.summarize_scores({name: values.repeat(repeats, 0) for name, values in scores.items()}))
    intervals = {}
    for name in task.summarize_scores(scores):
        values = np.array([summary.get(name, np.nan) for summary in summaries])
        if np.isfinite(values).any():
            low, high = np.quantile(values[np.isfinite(values)], [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
            # No resample of a perfect score differs from it, so that takes the exact binomial bound.
            is_perfect = low == 1 and name.endswith(("accuracy", "auc"))
            intervals[name] = [float(TAIL_PROBABILITY ** (1 / group_count)) if is_perfect else low, high]
    return intervals
