"""Numbers on each vertex, such as a thickness or a stress. They are learned and scored on the patches' faces."""

from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from meshmae_jax.data.mesh_inputs import compute_mesh_inputs
from meshmae_jax.data.packing import GEOMETRY_FIELDS, stack_inputs
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.statistics import read_sample, subsample_evenly
from meshmae_jax.models.heads import Segmenter
from meshmae_jax.ops.segments import segment_sum
from meshmae_jax.spec import Arrays, Spec
from meshmae_jax.tasks.base import AttributeDescriptor, Losses, Metrics, Scores, ShapeSet, SpecRequest
from meshmae_jax.tasks.calibration import compute_half_widths
from meshmae_jax.tasks.face_values import FaceValues
from meshmae_jax.tasks.regression_task import RegressionTask, fit_linear_arrays
from meshmae_jax.tasks.scores import collect_scores, name_target_columns, score_numbers, summarize_numbers
from meshmae_jax.tasks.target_transform import apply_transform, choose_transform
from meshmae_jax.types import Batch, Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level
from meshmae_preprocess.settings import count_channels

SAMPLE_SIZE, FACES_PER_SHAPE = 128, 256  # for the statistics of the targets, and for calibration


class RegressVertices(RegressionTask):
    name = "regress_vertices"
    output = AttributeDescriptor(Level.VERTEX, Kind.NUMBER)
    label_fields = ("face_labels",)  # which makes the sampler pack the faces' targets

    @classmethod
    def read_targets(cls, source: DataSource) -> Attribute | None:
        """The values themselves are in the records."""
        return source.targets

    @classmethod
    def fit_arrays(cls, spec: Spec, request: SpecRequest) -> dict[str, Arrays]:
        """The linear model predicts each mesh's mean."""
        for name in spec.target_names:
            if count_channels(name) > 1:
                raise InputError(f"data.target has {name!r}, which has several channels; store each under its own name")
        shapes = subsample_evenly(np.setdiff1d(request.train_shapes, request.calibration_shapes), SAMPLE_SIZE)
        examples = read_sample(request.source, shapes, SAMPLE_SIZE, GEOMETRY_FIELDS)
        values = np.array([_sample_faces(stack_inputs(example, spec.target_names)) for example in examples], float)
        transform = np.column_stack(
            [
                choose_transform(values[..., index].ravel(), name, lambda column: column - np.nanmean(column))
                for index, name in enumerate(spec.target_names)
            ]
        )
        transformed = apply_transform(values, transform)
        means = np.ma.masked_invalid(transformed).mean(axis=1).filled(np.nan)
        inputs = np.array([compute_mesh_inputs(example, spec) for example in examples])
        arrays, mean_residuals = fit_linear_arrays(inputs, means, request.source.shapes.group_ids[shapes])
        residuals = (transformed + (mean_residuals - means)[:, None]).reshape(-1, len(spec.target_names))
        scales = np.maximum(arrays["scales"], np.nanstd(residuals, axis=0))
        arrays |= {"transform": transform, "scales": scales, "half_widths": compute_half_widths(residuals)}
        return {"targets": arrays}

    def make_module(self) -> nn.Module:
        return Segmenter(self.spec, self.compute)

    def compute_outputs(
        self, params: Params, batch: Batch, keys: Key[Array, "rows segments"] | None = None
    ) -> Float[Array, "rows length 64 targets"]:
        inputs = self.inputs(batch, keys)
        assert inputs.mesh_inputs is not None
        return self.add_linear_model(self.apply_module(params, inputs)[1], inputs.mesh_inputs[:, :, None])

    def compute_losses(self, params: Params, batch: Batch, keys: Key[Array, "rows segments"]) -> Losses:
        assert batch.face_targets is not None
        errors = self.compute_errors(self.compute_outputs(params, batch, keys), batch.face_targets)
        totals, counts = (
            segment_sum(values.sum((2, 3), jnp.float32), batch.segments, keys.shape[1])
            for values in (errors, jnp.isfinite(batch.face_targets))
        )
        return {"loss": totals / jnp.maximum(counts, 1)}

    def predict(self, variants: Sequence[Example], outputs: Sequence[Any]) -> Attribute:
        """The variants' `original_slots` are those of the file's vertices."""
        transformed = FaceValues(variants, outputs).to_array() + self.spec.arrays["targets"]["weights"][-1]
        return self.make_prediction(Level.VERTEX, transformed)

    @classmethod
    def count_calibration_shapes(cls, train_count: int) -> int:
        return min(train_count // 6, 32)

    def calibrate(self, params: Params, shapes: ShapeSet) -> Spec:
        transform = self.spec.arrays["targets"]["transform"]
        residuals = np.zeros((len(shapes), FACES_PER_SHAPE, self.spec.output_count))
        for index, transformed, targets in self._run_first_variants(params, shapes):
            residuals[index] = _sample_faces(apply_transform(targets, transform) - transformed)
        half_widths = compute_half_widths(shapes.sum_over_hosts(residuals).reshape(-1, self.spec.output_count))
        return self.update_target_arrays(half_widths=half_widths)

    def fit_baseline(self, train_shapes: ShapeSet) -> Float[np.ndarray, " targets"]:
        """Returns the median training value."""
        sample = train_shapes.subsample(SAMPLE_SIZE)
        values = np.zeros((len(sample), FACES_PER_SHAPE, self.spec.output_count))
        for [example] in sample.read(max_variants=1):
            values[example["index"]] = _sample_faces(stack_inputs(example, self.spec.target_names))
        return np.nanmedian(sample.sum_over_hosts(values), axis=(0, 1))

    def evaluate(self, params: Params, shapes: ShapeSet, baseline: Any) -> Metrics:
        rows = (
            (index, score_numbers(self.make_prediction(Level.FACE, transformed), targets, baseline))
            for index, transformed, targets in self._run_first_variants(params, shapes)
        )
        return self.make_metrics(collect_scores(shapes, rows))

    def summarize_scores(self, scores: Scores) -> dict[str, float]:
        return summarize_numbers(scores, self.spec.target_names)

    def tabulate_scores(self, scores: Scores) -> Scores:
        """`target` and `prediction` are means over the shape."""
        columns = {name: scores[name] for name in ("target", "prediction")} | {"mae": scores["error"]}
        return name_target_columns(columns, self.spec.target_names)

    def _run_first_variants(self, params: Params, shapes: ShapeSet) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each shape's index, and the transformed prediction and the target of each face, (faces, targets)."""
        bias, names = self.spec.arrays["targets"]["weights"][-1], self.spec.target_names
        for [example], [output] in shapes.run(self.compute_outputs, params, per_patch=True, max_variants=1):
            targets = stack_inputs(example, names).astype(float)
            yield example["index"], output.reshape(-1, len(names)) + bias, targets.reshape(-1, len(names))


def _sample_faces(values: Float[np.ndarray, "... targets"]) -> Float[np.ndarray, "sample targets"]:
    rows = values.reshape(-1, values.shape[-1])
    return rows[np.random.default_rng(0).integers(len(rows), size=FACES_PER_SHAPE)]
