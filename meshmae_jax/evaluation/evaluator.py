"""Evaluates a task on a dataset's splits, with the shapes divided between the hosts."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from meshmae_jax.data.prefetch import prefetch
from meshmae_jax.data.sampler import get_target_fields
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.statistics import subsample_evenly
from meshmae_jax.evaluation.batch_runner import make_batch_runner
from meshmae_jax.evaluation.pca import compute_pca
from meshmae_jax.tasks.base import BatchFunction, Metrics, Task
from meshmae_jax.training.sharding import gather_from_hosts, sum_over_hosts
from meshmae_jax.types import Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.geometry.mesh import Indices
from meshmae_preprocess.settings import Settings

MESHES_PER_PCA_BLOCK = 64
REMOTE_SHAPE_READERS = 16  # threads that read shapes ahead from a bucket


@dataclasses.dataclass(frozen=True)
class DatasetShapes:
    """Implements `ShapeSet`. Each example also has the `index` of its shape within `shapes`."""

    task: Task
    source: DataSource
    shapes: Indices
    is_training_set: bool = False

    def __len__(self) -> int:
        return len(self.shapes)

    def run(
        self,
        function: BatchFunction,
        params: Params,
        per_patch: bool = False,
        fields: Sequence[str] = (),
        max_variants: int | None = None,
    ) -> Iterator[tuple[Sequence[Example], list[Any]]]:
        variant_counts = np.diff(self.source.shapes.starts)[self.shapes].clip(max=self._get_variant_limit(max_variants))
        sizes = np.repeat(self.source.shapes.sizes[self.shapes], variant_counts)
        runner = make_batch_runner(function, params, self.task.spec, per_patch, sizes)
        meshes = ((None, variants) for variants in self.read(fields, max_variants))
        return ((variants, outputs) for _, variants, outputs in runner(meshes))

    def sum_over_hosts(self, values: np.ndarray) -> np.ndarray:
        return sum_over_hosts(values)

    def gather_from_hosts[Value](self, value: Value) -> list[Value]:
        return gather_from_hosts(value)

    def subsample(self, max_count: int) -> "DatasetShapes":
        return dataclasses.replace(self, shapes=subsample_evenly(self.shapes, max_count))

    def compute_pca(self, component_count: int) -> tuple[np.ndarray, np.ndarray]:
        def read_blocks() -> Iterator[np.ndarray]:
            for block in itertools.batched(self.read(), MESHES_PER_PCA_BLOCK):
                yield np.array([example["positions"] for [example] in block], float)

        return compute_pca(read_blocks, len(self), len(self.task.spec.template.vertices), component_count)

    def read_targets(self) -> np.ndarray:
        targets = self.task.read_targets(self.source)
        assert targets is not None
        return targets.values[self.shapes]

    def read(self, fields: Sequence[str] = (), max_variants: int | None = None) -> Iterator[Sequence[Example]]:
        targets, fields = self.task.read_targets(self.source), (*self.task.record_fields, *fields)

        def read_shape(index: int) -> Sequence[Example]:
            records = self.source.get_records(self.shapes[index])[: self._get_variant_limit(max_variants)]
            extra_fields = {"index": index, **get_target_fields(targets, self.shapes[index])}
            if max_variants == 1:  # random masks must then differ between shapes, not between variants
                extra_fields["id"] = records[0]
            variants = self.source.map_reads(lambda record: self.source.read(record, fields) | extra_fields, records)
            return (
                self.task.prepare_training_mesh(variants) if self.is_training_set else self.task.canonicalize(variants)
            )

        indices = range(jax.process_index(), len(self), jax.process_count())
        disable = True if jax.process_index() else None
        results = prefetch(read_shape, indices, threads=REMOTE_SHAPE_READERS if self.source.is_remote else 1)
        return iter(tqdm(results, "evaluating", len(indices), leave=False, unit="mesh", disable=disable))

    def _get_variant_limit(self, max_variants: int | None) -> int | None:
        """A held-out shape gets the variants that `predict` would make of its file."""
        settings = self.task.spec.preprocessing
        default_count = settings.variants if isinstance(settings, Settings) and not self.is_training_set else None
        return max_variants or default_count


def evaluate_splits(
    task: Task, params: Params, train_shapes: DatasetShapes, splits: Mapping[str, Indices]
) -> dict[str, Metrics]:
    """Returns the task's metrics on each of `splits`, beside a baseline that is fitted to `train_shapes`.

    The `index` of their scores refers to the source's shapes.
    """
    baseline, metrics = task.fit_baseline(train_shapes) if splits else None, {}
    for name, shapes in splits.items():
        metrics[name] = task.evaluate(params, DatasetShapes(task, train_shapes.source, shapes), baseline)
        if (scores := metrics[name].scores) is not None:
            scores["index"] = shapes[scores["index"]]
    return metrics


def pool_metrics(task: Task, fold_metrics: Sequence[Metrics], shape_counts: Indices) -> Metrics:
    """Returns the metrics of all folds' shapes together. Those that no scores give are means over the folds."""

    def average(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {name: np.average([values[name] for values in mappings], 0, shape_counts) for name in mappings[0]}

    all_values, all_baseline_values, confusions, all_scores = zip(*fold_metrics, strict=True)
    confusion = None if confusions[0] is None else np.sum(confusions, axis=0)
    pooled = Metrics({}, {}, confusion)
    if all_scores[0] is not None:
        scores = {name: np.concatenate([scores[name] for scores in all_scores]) for name in all_scores[0]}
        order = scores["index"].argsort()
        pooled = task.make_metrics({name: values[order] for name, values in scores.items()}, confusion)
    values, baseline_values = (
        average([{name: fold[name] for name in folds[0] if name not in known} for fold in folds]) | dict(known)
        for folds, known in ((all_values, pooled.values), (all_baseline_values, pooled.baseline_values))
    )
    return pooled._replace(values=values, baseline_values=baseline_values)
