"""One label for each face."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Key

from meshmae_jax.data.augmentation import rotate_180_degrees
from meshmae_jax.data.mirroring import find_mirror
from meshmae_jax.data.packing import find_class_indices
from meshmae_jax.data.pose_frame import have_planar_faces
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.statistics import read_sample, subsample_evenly
from meshmae_jax.models.heads import Segmenter
from meshmae_jax.ops.segments import segment_sum
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import AttributeDescriptor, Losses, Metrics, Scores, ShapeSet, SpecRequest
from meshmae_jax.tasks.calibration import fit_rescaling, rescale_probabilities
from meshmae_jax.tasks.face_values import FaceValues
from meshmae_jax.tasks.metrics import compute_class_weights, compute_cross_entropy
from meshmae_jax.tasks.patch_task import STATISTICS_SAMPLE_SIZE, PatchTask, get_default_rotation, read_labelled_sample
from meshmae_jax.tasks.refinement import EDGE_FIELDS, BoundaryRefiner, fit_boundary_costs
from meshmae_jax.tasks.scores import collect_scores, compute_auc, summarize_class_counts
from meshmae_jax.types import NO_LABEL, PADDING, Batch, Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind, Level

PATCH_LOSS_WEIGHT = 0.5
DEFAULT_DEFORMATION = 0.3
MAX_FACE_CLASSES = 1000
ORIGINAL_FACE_FIELDS = ("original_labels", "original_slots", "face_sources", *EDGE_FIELDS)
BOUNDARY_SAMPLE_SIZE = 64  # shapes
REFINEMENT_STRENGTHS, DEFAULT_STRENGTH = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4), 0.2
MIN_CALIBRATED_TRAIN_COUNT = 24  # a smaller set cannot spare shapes, and keeps DEFAULT_STRENGTH
ACCURACY_TOLERANCE = 5e-4
CALIBRATION_VALUES, CALIBRATION_VARIANTS = 100_000, 10  # the probabilities that each variant gives to the fit
PREDICTION_FIELDS = ("votes_turned", "boundary_costs", "refinement_strength", "class_biases")  # of the spec


@dataclasses.dataclass(frozen=True)
class Segment(PatchTask):
    """A face whose value is not among `spec.classes` is unlabelled, and counts in no loss or metric."""

    name = "segment"
    output = AttributeDescriptor(Level.FACE, Kind.CATEGORY)
    label_fields = ("face_labels",)
    target_description = "per-face labels"

    label_smoothing: float = 0.0

    @classmethod
    def read_targets(cls, source: DataSource) -> Attribute:
        """The labels themselves are in the records."""
        return Attribute(Level.FACE, Kind.CATEGORY, np.empty(0), valid=source.shapes.has_face_labels)

    @classmethod
    def get_classes(cls, source: DataSource) -> tuple[int, ...]:
        classes = tuple(source.metadata[0].face_classes)
        if len(classes) > MAX_FACE_CLASSES:
            raise InputError(f"the faces have {len(classes):,} distinct labels; the limit is {MAX_FACE_CLASSES:,}")
        return classes

    @classmethod
    def make_spec(cls, request: SpecRequest) -> Spec:
        spec = super().make_spec(request)
        if names := {value: name for name, value in request.source.metadata[0].face_class_names.items()}:
            spec = dataclasses.replace(
                spec, part_names=tuple(names.get(int(value), str(value)) for value in spec.classes)
            )
        has_vertex_labels = request.source.shapes.has_vertex_labels[request.train_shapes].any()
        spec = dataclasses.replace(spec, has_vertex_labels=bool(has_vertex_labels))
        if request.pretrained_spec and request.evaluates_only:
            return dataclasses.replace(
                spec, **{name: getattr(request.pretrained_spec, name) for name in PREDICTION_FIELDS}
            )
        rotation = request.rotation or get_default_rotation(spec)
        return _add_label_statistics(dataclasses.replace(spec, votes_turned=rotation in ("flip", "any")), request)

    @classmethod
    def infer_config_defaults(cls, spec: Spec, request: SpecRequest) -> dict[str, Any]:
        if request.evaluates_only:
            return {}
        defaults = super().infer_config_defaults(spec, request)
        # A deformation would bend the planes that define a machined feature.
        if have_planar_faces(read_sample(request.source, request.train_shapes, STATISTICS_SAMPLE_SIZE)):
            defaults["augment.deformation"] = 0.0
        return defaults

    @classmethod
    def get_config_defaults(cls, spec: Spec, base_rate: float, batch_size: int) -> dict[str, Any]:
        return super().get_config_defaults(spec, base_rate, batch_size) | {"augment.deformation": DEFAULT_DEFORMATION}

    @classmethod
    def describe_spec(cls, spec: Spec) -> list[str]:
        names, lines = spec.part_names or spec.classes, super().describe_spec(spec)
        if spec.mirrored_classes:
            swaps = [
                f"{names[index]} and {names[image]}"
                for index, image in enumerate(spec.mirrored_classes)
                if index < image
            ]
            lines.append(
                f"training mirrors along {'xyz'[spec.mirror_axis]}, and swaps {', '.join(swaps) or 'no labels'}"
            )
        return lines

    def make_module(self) -> nn.Module:
        return Segmenter(self.spec, self.compute)

    def compute_losses(self, params: Params, batch: Batch, keys: Key[Array, "rows segments"]) -> Losses:
        assert batch.face_labels is not None
        patch_logits, face_logits = self.apply_module(params, self.inputs(batch, keys))
        is_labelled = (batch.face_labels != NO_LABEL) & (batch.patch_index != PADDING)[..., None]
        one_hot = jax.nn.one_hot(batch.face_labels, face_logits.shape[-1])
        face_weights = 1.0 * is_labelled  # an unlabelled face has a target of zeros, and so no cross-entropy
        if self.spec.class_weights:
            face_weights *= (one_hot * np.array(self.spec.class_weights, np.float32)).sum(-1)
        targets = optax.smooth_labels(one_hot, self.label_smoothing) * face_weights[..., None]
        face_losses = optax.softmax_cross_entropy(face_logits, targets).sum(-1)
        patch_losses = optax.softmax_cross_entropy(patch_logits, targets.sum(2))
        is_correct = is_labelled & (face_logits.argmax(-1) == batch.face_labels)

        def sum_over_patches(values: Float[Array, "rows length"]) -> Float[Array, "rows segments"]:
            return segment_sum(values, batch.segments, keys.shape[1])

        labelled_counts = jnp.maximum(sum_over_patches(is_labelled.sum(-1, jnp.float32)), 1)
        return {
            "loss": sum_over_patches(face_losses + PATCH_LOSS_WEIGHT * patch_losses) / labelled_counts,
            "accuracy": sum_over_patches(is_correct.sum(-1, jnp.float32)) / labelled_counts,
        }

    def compute_outputs(self, params: Params, batch: Batch) -> Float[Array, "rows length 64 classes"]:
        """Returns the class probabilities of each patch face."""
        inputs = self.inputs(batch)
        if self.spec.votes_turned:
            inputs = rotate_180_degrees(inputs, batch.example_ids)
        _, face_logits = self.apply_module(params, inputs)
        return jax.nn.softmax(face_logits)

    def compute_probabilities(self, variants: Sequence[Example], outputs: Sequence[Any]) -> np.ndarray:
        return self._vote(variants, outputs).to_array()

    def predict(self, variants: Sequence[Example], outputs: Sequence[Any]) -> Attribute:
        probabilities = self._vote(variants, outputs)
        refiner = BoundaryRefiner(probabilities, variants[0], self.spec.boundary_costs)
        class_indices = refiner.refine_classes(self.spec.refinement_strength)
        return Attribute(
            Level.FACE,
            Kind.CATEGORY,
            np.array(self.spec.classes)[class_indices],
            confidence=refiner.get_probabilities(class_indices),
            iterate_probabilities=probabilities.iterate_chunks,
        )

    @classmethod
    def count_calibration_shapes(cls, train_count: int) -> int:
        """That is a twelfth of a small set up to 8, and a fiftieth of a large one up to 64."""
        if train_count < MIN_CALIBRATED_TRAIN_COUNT:
            return 0
        return max(min(8, train_count // 12), min(64, train_count // 50))

    def calibrate(self, params: Params, shapes: ShapeSet) -> Spec:
        temperature, biases = self._fit_rescaling(params, shapes)
        task = dataclasses.replace(
            self, spec=dataclasses.replace(self.spec, temperature=temperature, class_biases=biases)
        )
        strength = task._choose_refinement_strength(params, shapes) if self.spec.boundary_costs else 0.0
        return dataclasses.replace(task.spec, refinement_strength=strength)

    def _fit_rescaling(self, params: Params, shapes: ShapeSet) -> tuple[float, tuple[float, ...]]:
        face_count, samples = CALIBRATION_VALUES // (len(shapes) * len(self.spec.classes)) + 1, []
        for variants, outputs, true_classes in self._run_on_labelled_shapes(params, shapes):
            faces = subsample_evenly(np.flatnonzero(true_classes != NO_LABEL), face_count)
            values = [
                output.reshape(-1, output.shape[-1])[variant["original_slots"][faces]]
                for variant, output in zip(variants, outputs, strict=True)
            ]
            samples.append((np.resize(values, (CALIBRATION_VARIANTS, *values[0].shape)), true_classes[faces]))
        probabilities, labels = zip(*itertools.chain(*shapes.gather_from_hosts(samples)), strict=True)
        return fit_rescaling(np.concatenate(probabilities, axis=1), np.concatenate(labels), self.spec.class_weights)

    def _choose_refinement_strength(self, params: Params, shapes: ShapeSet) -> float:
        """Of the strengths that are about as accurate as the best, it takes the middle one."""
        class_weights = np.array(self.spec.class_weights or [1.0] * len(self.spec.classes))
        totals = np.zeros((len(REFINEMENT_STRENGTHS), 2))
        for variants, outputs, true_classes in self._run_on_labelled_shapes(params, shapes):
            refiner = BoundaryRefiner(self._vote(variants, outputs), variants[0], self.spec.boundary_costs)
            weights = np.where(true_classes == NO_LABEL, 0, class_weights[true_classes])
            for index, strength in enumerate(REFINEMENT_STRENGTHS):
                totals[index] += weights @ (refiner.refine_classes(strength) == true_classes), weights.sum()
        correct_weights, total_weights = shapes.sum_over_hosts(totals).T
        best_indices = np.flatnonzero(correct_weights >= correct_weights.max() - ACCURACY_TOLERANCE * total_weights)
        return REFINEMENT_STRENGTHS[best_indices[len(best_indices) // 2]]

    def _vote(self, variants: Sequence[Example], outputs: Sequence[Any]) -> FaceValues:
        calibration = self.spec.temperature, self.spec.class_biases
        return FaceValues(variants, [rescale_probabilities(output, *calibration) for output in outputs])

    def describe_model(self) -> dict[str, Any]:
        return {"refinement_strength": self.spec.refinement_strength} if self.spec.boundary_costs else {}

    def _run_on_labelled_shapes(
        self, params: Params, shapes: ShapeSet
    ) -> Iterator[tuple[Sequence[Example], list[Any], Indices]]:
        """Yields each shape's variants and outputs, and the class index of each of its faces, or NO_LABEL."""
        for variants, outputs in shapes.run(self.compute_outputs, params, per_patch=True, fields=ORIGINAL_FACE_FIELDS):
            true_classes = find_class_indices(variants[0]["original_labels"], self.spec.classes)
            if (true_classes != NO_LABEL).any():
                yield *_select_comparable_variants(variants, outputs), true_classes

    def fit_baseline(self, train_shapes: ShapeSet) -> int:
        """Returns the index of the most frequent class."""
        sample, counts = train_shapes.subsample(BOUNDARY_SAMPLE_SIZE), np.zeros(len(self.spec.classes), int)
        for [example] in sample.read(["face_labels"], max_variants=1):
            indices = find_class_indices(example["face_labels"], self.spec.classes)
            counts += _count_labels([{"face_labels": indices}], len(counts))
        return int(sample.sum_over_hosts(counts).argmax())

    def evaluate(self, params: Params, shapes: ShapeSet, baseline: int) -> Metrics:
        """Pools the labelled faces of the input files."""
        classes = np.array(self.spec.classes)
        confusion, rows = np.zeros((len(classes),) * 2, np.int64), []
        for variants, outputs, true_classes in self._run_on_labelled_shapes(params, shapes):
            is_labelled = true_classes != NO_LABEL
            class_indices, areas = true_classes[is_labelled], variants[0]["original_areas"][is_labelled]
            predictions = np.searchsorted(classes, self.predict(variants, outputs).values[is_labelled])
            np.add.at(confusion, (class_indices, predictions), 1)

            is_correct = predictions == class_indices
            correct_counts = [
                np.count_nonzero(output.argmax(axis=-1).ravel()[variant["original_slots"]] == true_classes)
                for variant, output in zip(variants, outputs, strict=True)
            ]
            true_class_probabilities = self._vote(variants, outputs).take_channels(true_classes)[is_labelled]
            counted = {"true": class_indices, "predicted": predictions, "correct": predictions[is_correct]}
            scores: dict[str, Any] = {
                name: np.bincount(values, minlength=len(classes)) for name, values in counted.items()
            }
            scores |= {
                "baseline_class": baseline,
                "correct_without_voting": np.mean(correct_counts),
                "total_loss": compute_cross_entropy(true_class_probabilities),
                "accuracy_by_area": areas[is_correct].sum() / max(areas.sum(), np.finfo(float).tiny),
            }
            if len(classes) == 2:
                is_positive = class_indices == 1
                positive_probabilities = np.where(is_positive, true_class_probabilities, 1 - true_class_probabilities)
                scores["auc"] = compute_auc(is_positive, positive_probabilities)
            rows.append((variants[0]["index"], scores))
        return self.make_metrics(collect_scores(shapes, rows), shapes.sum_over_hosts(confusion))

    def summarize_scores(self, scores: Scores) -> dict[str, float]:
        true, predicted, correct = (scores[name].sum(axis=0, dtype=float) for name in ("true", "predicted", "correct"))
        constant, class_count = scores["baseline_class"], len(true)
        baseline_correct = np.bincount(constant, scores["true"][np.arange(len(constant)), constant], class_count)
        baseline_predicted = np.bincount(constant, scores["true"].sum(axis=1), class_count)
        summary = summarize_class_counts(correct, true, baseline_correct) | {
            "accuracy_without_voting": scores["correct_without_voting"].sum() / true.sum(),
            "accuracy_by_area": scores["accuracy_by_area"].mean(),
            "mean_iou": _compute_mean_iou(true, predicted, correct),
            "baseline_mean_iou": _compute_mean_iou(true, baseline_predicted, baseline_correct),
            "loss": scores["total_loss"].sum() / true.sum(),
        }
        if len(aucs := [auc for auc in scores.get("auc", ()) if np.isfinite(auc)]):
            summary |= {"auc": np.median(aucs), "baseline_auc": 0.5}
        return summary

    def tabulate_scores(self, scores: Scores) -> Scores:
        counts = scores["true"], scores["predicted"], scores["correct"]
        return {
            "accuracy": scores["correct"].sum(axis=1) / scores["true"].sum(axis=1),
            "mean_iou": np.array([_compute_mean_iou(*row) for row in zip(*counts, strict=True)]),
            **({"auc": scores["auc"]} if "auc" in scores else {}),
        }


def _compute_mean_iou(true_counts: np.ndarray, predicted_counts: np.ndarray, correct_counts: np.ndarray) -> float:
    """Averages over the classes that are either true or predicted somewhere."""
    unions = true_counts + predicted_counts - correct_counts
    return float(np.mean(correct_counts[unions > 0] / unions[unions > 0]))


def _add_label_statistics(spec: Spec, request: SpecRequest) -> Spec:
    """Adds what the training labels determine: the class weights, the mirror, and the costs of boundaries."""
    source, shapes, class_count = request.source, request.train_shapes, len(spec.classes)
    sample = read_labelled_sample(source, shapes)
    if request.balance:
        spec = dataclasses.replace(spec, class_weights=compute_class_weights(_count_labels(sample, class_count)))
    if request.mirror:
        axis, mirrored_classes = find_mirror(sample, class_count, keeps_pose=spec.model.frame != "principal")
        spec = dataclasses.replace(spec, mirror_axis=axis, mirrored_classes=mirrored_classes)
    if request.refine:
        sample = read_sample(source, shapes, BOUNDARY_SAMPLE_SIZE, ("original_labels", *EDGE_FIELDS))
        costs = fit_boundary_costs(sample, spec.classes)
        spec = dataclasses.replace(spec, boundary_costs=costs, refinement_strength=DEFAULT_STRENGTH if costs else 0.0)
    return spec


def _count_labels(examples: Sequence[Example], class_count: int) -> Indices:
    labels = np.concatenate([example["face_labels"].ravel() for example in examples])
    return np.bincount(labels[labels != NO_LABEL], minlength=class_count)


def _select_comparable_variants(
    variants: Sequence[Example], outputs: Sequence[Any]
) -> tuple[Sequence[Example], list[Any]]:
    """Already remeshed files that label only their own faces share no input faces, and so cannot vote."""
    first_labels = variants[0]["original_labels"]
    indices = [
        index
        for index, variant in enumerate(variants)
        if not variant["as_stored"] or np.array_equal(variant["original_labels"], first_labels)
    ]
    return [variants[index] for index in indices], [outputs[index] for index in indices]
