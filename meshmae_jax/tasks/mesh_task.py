"""The base class of the tasks that predict one value for each mesh, with a head on the pooled embedding."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Key, Shaped

from meshmae_jax.models.meshmae import Encoder, pool_tokens
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.ops.segments import segment_max
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import AttributeDescriptor, Losses, Metrics, Scores, ShapeSet
from meshmae_jax.tasks.calibration import fit_temperature
from meshmae_jax.tasks.metrics import compute_cross_entropy
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.tasks.scores import (
    collect_scores,
    compute_auc,
    name_target_columns,
    score_numbers,
    summarize_class_counts,
    summarize_numbers,
)
from meshmae_jax.types import Batch, Inputs, Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level

MIN_CALIBRATION_COUNT, MAX_CALIBRATION_COUNT = 8, 500


class EncoderWithHead(nn.Module):
    spec: Spec
    compute: ComputeConfig
    head: nn.Module

    @nn.compact
    def __call__(self, inputs: Inputs, max_segments: int) -> Float[Array, "rows segments outputs"]:
        tokens = Encoder(self.spec, self.compute, name="encoder")(inputs)
        embeddings = pool_tokens(tokens, inputs.segments, max_segments, self.spec)
        if inputs.mesh_inputs is not None:
            mesh_inputs = segment_max(inputs.mesh_inputs, inputs.segments, max_segments)
            embeddings = jnp.concatenate([embeddings, mesh_inputs], axis=-1)
        return self.head(embeddings)


class MeshTask(PatchTask):
    """A subclass sets `name` and `output`, and defines `read_targets`, `make_head` and `compute_loss`.

    The head returns logits if `output.kind` is `Kind.CATEGORY`, and the values themselves if it is `Kind.NUMBER`.
    """

    output: ClassVar[AttributeDescriptor]

    @abc.abstractmethod
    def make_head(self) -> nn.Module:
        """Returns a module from embeddings, followed by any per-mesh inputs, to outputs (..., outputs)."""

    @abc.abstractmethod
    def compute_loss(self, outputs: Float[Array, "... outputs"], targets: Shaped[Array, "..."]) -> Float[Array, "..."]:
        """Returns each mesh's loss. `targets` are class indices (...), or numbers (..., outputs)."""

    def make_module(self) -> nn.Module:
        return EncoderWithHead(self.spec, self.compute, self.make_head())

    def make_module_arguments(self, inputs: Inputs, keys: Key[Array, "rows segments"]) -> tuple[Inputs, int]:
        return inputs, keys.shape[1]

    def compute_outputs(
        self, params: Params, batch: Batch, keys: Key[Array, "rows segments"] | None = None
    ) -> Float[Array, "rows segments outputs"]:
        return self.apply_module(params, self.inputs(batch, keys), batch.example_ids.shape[1])

    def compute_losses(self, params: Params, batch: Batch, keys: Key[Array, "rows segments"]) -> Losses:
        outputs = self.compute_outputs(params, batch, keys)
        if self.output.kind != Kind.CATEGORY:
            assert batch.targets is not None
            return {"loss": self.compute_loss(outputs, batch.targets)}
        return {
            "loss": self.compute_loss(outputs, batch.labels),
            "accuracy": 1.0 * (outputs.argmax(-1) == batch.labels),
        }

    def compute_probabilities(self, variants: Sequence[Example], outputs: Sequence[Any]) -> np.ndarray:
        """The variants vote with their mean logits."""
        return scipy.special.softmax(np.mean(outputs, axis=0, dtype=float) / self.spec.temperature)

    def predict(self, variants: Sequence[Example], outputs: Sequence[Any]) -> Attribute:
        if self.output.kind != Kind.CATEGORY:
            return Attribute(Level.MESH, self.output.kind, np.mean(outputs, axis=0))
        probabilities = self.compute_probabilities(variants, outputs)
        label = self.spec.classes[probabilities.argmax()]
        return Attribute(Level.MESH, Kind.CATEGORY, np.array(label), confidence=np.array(probabilities.max()))

    @classmethod
    def count_calibration_shapes(cls, train_count: int) -> int:
        count = min(train_count // 10, MAX_CALIBRATION_COUNT)
        return min(max(count, MIN_CALIBRATION_COUNT), train_count // 4) if cls.output.kind == Kind.CATEGORY else 0

    def calibrate(self, params: Params, shapes: ShapeSet) -> Spec:
        results = shapes.run(self.compute_outputs, params)
        rows = ((variants[0]["index"], {"outputs": np.mean(outputs, axis=0)}) for variants, outputs in results)
        return self.calibrate_outputs(collect_scores(shapes, rows)["outputs"].astype(float), shapes.read_targets())

    def calibrate_outputs(self, outputs: Float[np.ndarray, "shapes outputs"], targets: np.ndarray) -> Spec:
        """Returns the spec that is calibrated on the mean outputs of shapes that the model has not trained on."""
        return dataclasses.replace(self.spec, temperature=fit_temperature(outputs, targets))

    def encode_probe_targets(self, targets: np.ndarray) -> Float[np.ndarray, "shapes outputs"]:
        """Returns the outputs that a closed-form head is fitted to, with NaN for a missing one."""
        return targets.reshape(len(targets), -1)

    def fit_baseline(self, train_shapes: ShapeSet) -> np.ndarray:
        """Returns the most frequent class, or the median of each number."""
        targets = train_shapes.read_targets()
        if self.output.kind == Kind.CATEGORY:
            return np.array(np.bincount(targets).argmax())
        return np.nanmedian(targets.reshape(len(targets), -1), axis=0)

    def evaluate(self, params: Params, shapes: ShapeSet, baseline: Any) -> Metrics:
        targets = shapes.read_targets()
        rows = (
            (variants[0]["index"], self.score_shape(variants, outputs, targets[variants[0]["index"]], baseline))
            for variants, outputs in shapes.run(self.compute_outputs, params)
        )
        return self.make_metrics(collect_scores(shapes, rows))

    def score_shape(
        self, variants: Sequence[Example], outputs: Sequence[Any], target: Any, baseline: np.ndarray
    ) -> dict[str, Any]:
        if self.output.kind != Kind.CATEGORY:
            target = np.atleast_1d(target).astype(float)
            loss = self._compute_loss_on_host(np.mean(outputs, axis=0), target)
            return score_numbers(self.predict(variants, outputs), target, baseline) | {"loss": float(loss)}
        probabilities = self.compute_probabilities(variants, outputs)
        return {
            "target": target,
            "prediction": probabilities.argmax(),
            "baseline_prediction": baseline,
            "probability": probabilities.max(),
            "last_probability": probabilities[-1],
            "accuracy_without_voting": np.mean(np.argmax(outputs, axis=1) == target),
            "loss": compute_cross_entropy(probabilities[target]),
        }

    @functools.cached_property
    def _compute_loss_on_host(self) -> Any:
        return jax.jit(self.compute_loss)

    def summarize_scores(self, scores: Scores) -> dict[str, float]:
        means = {name: scores[name].mean() for name in ("accuracy_without_voting", "loss") if name in scores}
        if self.output.kind != Kind.CATEGORY:
            return summarize_numbers(scores, self.spec.target_names or self.output.names) | means
        labels = scores["target"]
        correct_counts, baseline_counts = (
            np.bincount(labels, scores[name] == labels) for name in ("prediction", "baseline_prediction")
        )
        summary = summarize_class_counts(correct_counts, np.bincount(labels) * 1.0, baseline_counts) | means
        if len(self.spec.classes) == 2:
            summary |= {"auc": compute_auc(labels == 1, scores["last_probability"]), "baseline_auc": 0.5}
        return summary

    def tabulate_scores(self, scores: Scores) -> Scores:
        if self.output.kind != Kind.CATEGORY:
            columns: Scores = {
                name: scores[name] for name in ("target", "prediction", "lower", "upper") if name in scores
            }
            return name_target_columns(columns, self.spec.target_names or self.output.names)
        names = np.array(self.spec.classes, object)
        return {name: names[scores[name]] for name in ("target", "prediction")} | {"probability": scores["probability"]}

    def make_metrics(self, scores: Scores, confusion: np.ndarray | None = None) -> Metrics:
        if self.output.kind == Kind.CATEGORY:
            confusion = np.zeros((len(self.spec.classes),) * 2, np.int64)
            np.add.at(confusion, (scores["target"], scores["prediction"]), 1)
        return super().make_metrics(scores, confusion)
