"""The linear probe: ridge regression from a frozen encoder's embeddings to one-hot classes or numbers.

X has a row for each variant: its embedding, the mesh's inputs, and 1 for the bias. Each shape has a total weight of 1,
so the regression needs only each shape's mean row and the variants' scatter, whatever the number of variants.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshmae_jax.data.splits import assign_folds
from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.tasks.base import Metrics
from meshmae_jax.tasks.mesh_task import MeshTask
from meshmae_jax.tasks.scores import stack_scores
from meshmae_jax.types import Batch, Params
from meshmae_preprocess.geometry.mesh import Indices, Kind

FOLDS = 5
PENALTIES = 10.0 ** np.arange(-5, 1.5, 0.5)  # on standardized embeddings, relative to the mean squared error
INPUT_GAINS = (1.0, 10.0, 1000.0)  # a few inputs may matter more than all of the embedding, and get a smaller penalty
MIN_VARIANCE = 1e-8


class ProbeRows(NamedTuple):
    shapes: DatasetShapes
    means: Float[np.ndarray, "shapes columns"]
    scatter: Float[np.ndarray, "columns columns"]  # the covariance of one shape's rows, averaged over the shapes

    def select(self, is_selected: np.ndarray) -> "ProbeRows":
        shapes = dataclasses.replace(self.shapes, shapes=self.shapes.shapes[is_selected])
        return ProbeRows(shapes, self.means[is_selected], self.scatter)


class FittedProbe(NamedTuple):
    task: MeshTask  # calibrated on the cross-validated outputs
    weights: Float[np.ndarray, "columns outputs"]
    result: dict[str, float]  # the penalty that cross-validation chose and, for classes, its accuracy

    @property
    def head(self) -> Params:
        return {"kernel": self.weights[:-1].astype(np.float32), "bias": self.weights[-1].astype(np.float32)}


def compute_probe_rows(params: Params, shapes: DatasetShapes) -> ProbeRows:
    task = shapes.task

    def compute_features(params: Params, batch: Batch) -> Float[Array, "rows segments features"]:
        embeddings = task.compute_embeddings(params, batch)
        return embeddings if batch.mesh_inputs is None else jnp.concatenate([embeddings, batch.mesh_inputs], axis=-1)

    column_count = task.embedding_width + len(task.spec.mesh_input_mean) + 1
    means, scatter = np.zeros((len(shapes), column_count)), np.zeros((column_count, column_count))
    for variants, features in shapes.run(compute_features, params):
        rows = np.column_stack([np.array(features, float), np.ones(len(features))])
        means[variants[0]["index"]] = mean = rows.mean(axis=0)
        scatter += np.einsum("vi,vj->ij", rows - mean, (rows - mean) / len(rows))
    return ProbeRows(shapes, shapes.sum_over_hosts(means), shapes.sum_over_hosts(scatter) / len(shapes))


def fit_probe(rows: ProbeRows, seed: int = 0) -> FittedProbe:
    """Chooses the penalty by cross-validation over groups: one for all classes, or one for each number."""
    task, targets = rows.shapes.task, rows.shapes.read_targets()
    assert isinstance(task, MeshTask)
    encoded, is_classifier = task.encode_probe_targets(targets), task.output.kind == Kind.CATEGORY
    shape_weights = encoded @ task.spec.class_weights if task.spec.class_weights else np.ones(len(encoded))
    folds = assign_folds(rows.shapes.source.shapes, rows.shapes.shapes, FOLDS, seed)
    fits = [
        _fit_outputs(rows, columns, shape_weights * np.isfinite(columns[:, 0]), folds)
        for columns in np.split(encoded, 1 if is_classifier else encoded.shape[1], axis=1)
    ]
    weights, held_out_outputs, penalties = (np.concatenate(arrays, axis=-1) for arrays in zip(*fits, strict=True))
    result = {"ridge_penalty": float(np.median(penalties))}
    if is_classifier:
        result["cross_validation_accuracy"] = float(np.mean(held_out_outputs.argmax(axis=1) == targets))
    spec = task.calibrate_outputs(held_out_outputs, targets)
    return FittedProbe(dataclasses.replace(task, spec=spec), weights, result)


def cross_validate_probe(rows: ProbeRows, folds: Indices, seed: int) -> Metrics:
    """Scores each fold with a probe whose penalty and calibration come from the other folds alone."""
    targets, shape_scores = rows.shapes.read_targets(), []
    for fold in np.unique(folds):
        train_rows = rows.select(folds != fold)
        task, weights, _ = fit_probe(train_rows, seed)
        baseline = task.fit_baseline(train_rows.shapes)
        for index in np.flatnonzero(folds == fold):
            scores = task.score_shape([], [rows.means[index] @ weights], targets[index], baseline)
            scores.pop("accuracy_without_voting", None)  # a mean row is the vote already
            shape_scores.append((rows.shapes.shapes[index], scores))
    return rows.shapes.task.make_metrics(stack_scores(shape_scores))


def _fit_outputs(
    rows: ProbeRows, targets: Float[np.ndarray, "shapes outputs"], shape_weights: np.ndarray, folds: Indices
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the weights, the held-out outputs and the penalty. A shape with a missing target has the weight 0."""
    targets, width = np.nan_to_num(targets), rows.shapes.task.embedding_width
    is_input = np.arange(rows.means.shape[1] - 1) >= width
    all_gains = [np.where(is_input, gain, 1) for gain in INPUT_GAINS[: None if is_input.any() else 1]]

    def solve(weights: np.ndarray) -> Float[np.ndarray, "candidates columns outputs"]:
        if not weights.any():
            return np.zeros((len(all_gains) * len(PENALTIES), rows.means.shape[1], targets.shape[1]))
        weighted = rows.means.T * weights
        gram = weighted @ rows.means + weights.sum() * rows.scatter
        return np.concatenate([solve_ridge(gram, weighted @ targets, gains) for gains in all_gains])

    held_out_outputs = np.zeros((len(all_gains) * len(PENALTIES), *targets.shape))
    for fold in np.unique(folds):
        held_out_outputs[:, folds == fold] = rows.means[folds == fold] @ solve(shape_weights * (folds != fold))
    best_index = (np.square(held_out_outputs - targets).sum(axis=2) @ shape_weights).argmin()
    return solve(shape_weights)[best_index], held_out_outputs[best_index], PENALTIES[[best_index % len(PENALTIES)]]


def solve_ridge(
    gram: Float[np.ndarray, "columns columns"],
    cross_products: Float[np.ndarray, "columns classes"],
    gains: Float[np.ndarray, " inputs"] | float = 1.0,
) -> Float[np.ndarray, "penalties columns classes"]:
    """From X'X and X'Y, returns the kernel for each of PENALTIES, with the unpenalized bias as its last row.

    With the covariance R = V diag(e) V' of the inputs, scaled to the standard deviations `gains`, and their covariance
    C with the targets, the solution is V diag(1 / (e + penalty)) V' C. So one eigendecomposition serves all penalties.
    """
    total_weight = gram[-1, -1]
    input_mean, target_mean = gram[-1, :-1] / total_weight, cross_products[-1] / total_weight
    input_covariance = gram[:-1, :-1] / total_weight - np.outer(input_mean, input_mean)
    target_covariance = cross_products[:-1] / total_weight - np.outer(input_mean, target_mean)
    input_std = (np.sqrt(np.maximum(input_covariance.diagonal(), MIN_VARIANCE)) / gains)[:, None]

    eigenvalues, eigenvectors = np.linalg.eigh(input_covariance / input_std / input_std.T)
    projections = eigenvectors.T @ (target_covariance / input_std)
    standardized_kernels = eigenvectors @ (projections / (eigenvalues[:, None] + PENALTIES[:, None, None]))
    kernels = standardized_kernels / input_std
    biases = target_mean - input_mean @ kernels
    return np.concatenate([kernels, biases[:, None]], axis=1)
