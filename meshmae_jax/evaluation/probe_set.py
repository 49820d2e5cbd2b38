"""The labelled shapes on which an encoder is probed repeatedly."""

import numpy as np
from jaxtyping import Float

from meshmae_jax.data.source import DataSource
from meshmae_jax.data.splits import assign_folds
from meshmae_jax.evaluation import embedding_probes
from meshmae_jax.evaluation.embeddings import embed_shapes, make_embedding_function
from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.evaluation.linear_probe import FOLDS
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.types import NO_LABEL, Params
from meshmae_preprocess.errors import InputError, format_count
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind

PROBES = {"knn": embedding_probes.predict_with_neighbors, "linear": embedding_probes.predict_with_ridge}


class ProbeSet:
    """Up to `max_count` training and validation shapes each, with their targets. Test shapes are never probed.

    Attributes:
        metric: `mean_class_accuracy` for classes, and `r2` for numbers.
        baseline: The metric of a constant prediction.
    """

    def __init__(
        self,
        task: PatchTask,
        source: DataSource,
        targets: Attribute,
        splits: tuple[Indices, Indices],
        max_count: int,
        seed: int,
        all_layers: bool = False,
    ) -> None:
        """`splits` are the training shapes and the validation shapes. Without the latter, it cross-validates."""
        is_categorical, rng = targets.kind == Kind.CATEGORY, np.random.default_rng(seed)
        strata = targets.values if is_categorical else np.zeros(len(targets.values), int)
        values = targets.values.reshape(len(strata), -1)
        is_complete = np.isfinite(values).all(axis=1) & (strata != NO_LABEL)
        train_shapes, validation_shapes = (
            _sample_classes(shapes[is_complete[shapes]], strata, max_count, rng) for shapes in splits
        )
        shapes = np.concatenate([train_shapes, validation_shapes])
        train_folds = assign_folds(source.shapes, train_shapes, FOLDS, seed)
        if len(np.unique(train_folds)) < 2:
            raise InputError("a probe needs at least 2 labelled training meshes that are not in one group")
        self._folds = np.concatenate([train_folds, np.full(len(validation_shapes), embedding_probes.HELD_OUT)])
        self._is_scored = embedding_probes.select_scored_shapes(self._folds)
        self._labels = np.unique(strata[shapes], return_inverse=True)[1]
        train_counts = np.bincount(self._labels[: len(train_shapes)], minlength=self._labels.max() + 1)
        self._weights = 1 / np.maximum(train_counts, 1)[self._labels]
        if is_categorical:
            self._targets = np.eye(len(train_counts))[self._labels]
            self.metric, self.baseline = "mean_class_accuracy", 1 / len(np.unique(self._labels[self._is_scored]))
        else:
            values = values[shapes].astype(float)
            self._targets = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), np.finfo(float).tiny)
            self.metric, self.baseline = "r2", 0.0
        # The shapes of one dataset share its orientation, so none is reoriented.
        self._shapes = DatasetShapes(task, source, shapes, is_training_set=True)
        self._layer_count = task.spec.model.depth if all_layers else 1
        self._compute_embeddings = make_embedding_function(task, all_layers)  # once, so that it is compiled once

    def describe(self) -> str:
        validation_count = int(np.count_nonzero(self._folds == embedding_probes.HELD_OUT))
        train_meshes = format_count(len(self._folds) - validation_count, "training mesh", "training meshes")
        if validation_count:
            return f"probes are fitted to {train_meshes}, and scored on {validation_count:,} for validation"
        return f"probes are cross-validated on {train_meshes}"

    def score_encoder(self, encoder_params: Params) -> list[dict[str, float]]:
        """Returns the metric of each of PROBES for each layer, from the first variant of each shape."""
        width, params = self._shapes.task.spec.model.width, {"encoder": encoder_params}
        embeddings = embed_shapes(self._compute_embeddings, params, self._shapes, self._layer_count * width, 1)
        return [
            {
                name: self._score(predict(layer, self._targets, self._weights, self._folds))
                for name, predict in PROBES.items()
            }
            for layer in np.split(embeddings, self._layer_count, axis=1)
        ]

    def _score(self, outputs: Float[np.ndarray, "shapes outputs"]) -> float:
        outputs, targets, labels = (values[self._is_scored] for values in (outputs, self._targets, self._labels))
        if self.metric == "r2":
            variances = np.maximum(targets.var(axis=0), embedding_probes.MIN_STD)
            return float(np.mean(1 - np.square(outputs - targets).mean(axis=0) / variances))
        is_correct = outputs.argmax(axis=1) == labels
        return float(np.mean([is_correct[labels == label].mean() for label in np.unique(labels)]))


def _sample_classes(shapes: Indices, labels: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns up to `max_count` of `shapes`, drawn from each class in turn, so that small classes stay complete."""
    shapes = rng.permutation(shapes)
    shapes = shapes[np.argsort(labels[shapes], kind="stable")]
    ranks = np.arange(len(shapes)) - np.searchsorted(labels[shapes], labels[shapes])
    return np.sort(shapes[np.argsort(ranks, kind="stable")[:max_count]])
