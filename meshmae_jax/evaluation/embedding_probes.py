"""k-NN and linear probes that are quick enough to repeat for many steps and layers.

The targets are a matrix: one-hot classes, or standardized numbers. Each class has the same total weight.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from meshmae_jax.evaluation.linear_probe import solve_ridge

NEIGHBOR_COUNT, NEIGHBOR_TEMPERATURE = 20, 0.07  # as in DINO (Caron et al. 2021)
QUERIES_PER_BLOCK = 1024
MIN_STD = 1e-6
HELD_OUT = -1  # the fold of a validation shape

type Embeddings = Float[np.ndarray, "shapes width"]
type Targets = Float[np.ndarray, "shapes outputs"]
type Weights = Float[np.ndarray, " shapes"]
type Folds = Int[np.ndarray, " shapes"]


def select_scored_shapes(folds: Folds) -> Bool[np.ndarray, " shapes"]:
    """A probe is scored on the validation shapes or, without any, on each fold of the training shapes in turn."""
    return folds == HELD_OUT if (folds == HELD_OUT).any() else np.ones(len(folds), bool)


def normalize_embeddings(embeddings: Embeddings, reference: Float[np.ndarray, "_ width"]) -> Embeddings:
    """Standardizes each channel by its values in `reference`, and scales each row to unit length."""
    standardized = (embeddings - reference.mean(axis=0)) / np.maximum(reference.std(axis=0), MIN_STD)
    return standardized / np.maximum(np.linalg.norm(standardized, axis=1, keepdims=True), MIN_STD)


def predict_with_neighbors(embeddings: Embeddings, targets: Targets, weights: Weights, folds: Folds) -> Targets:
    """Returns the weighted mean target of each scored shape's nearest training shapes outside its own fold."""
    vectors, outputs = normalize_embeddings(embeddings, embeddings[folds != HELD_OUT]), np.zeros_like(targets)
    for fold in np.unique(folds[select_scored_shapes(folds)]):
        train_rows, query_rows = np.flatnonzero((folds != fold) & (folds != HELD_OUT)), np.flatnonzero(folds == fold)
        train_vectors, count = vectors[train_rows], min(NEIGHBOR_COUNT, len(train_rows))
        for rows in np.array_split(query_rows, -(-len(query_rows) // QUERIES_PER_BLOCK)):
            similarities = vectors[rows] @ train_vectors.T
            nearest = np.argpartition(-similarities, count - 1, axis=1)[:, :count]
            votes = np.exp(np.take_along_axis(similarities, nearest, axis=1) / NEIGHBOR_TEMPERATURE)
            votes = votes * weights[train_rows[nearest]]
            outputs[rows] = np.einsum(
                "qn,qno->qo", votes / votes.sum(axis=1, keepdims=True), targets[train_rows[nearest]]
            )
    return outputs


def predict_with_ridge(embeddings: Embeddings, targets: Targets, weights: Weights, folds: Folds) -> Targets:
    """Returns each shape's output from a ridge regression on the training shapes outside its own fold.

    The penalty has the least cross-validated error on the training shapes.
    """
    inputs = np.column_stack([embeddings.astype(float), np.ones(len(embeddings))])
    weighted_inputs = inputs * (weights * (folds != HELD_OUT))[:, None]
    gram, cross_products = weighted_inputs.T @ inputs, weighted_inputs.T @ targets

    def solve_without(is_excluded: Bool[np.ndarray, " shapes"]) -> Float[np.ndarray, "_ _ outputs"]:
        excluded = weighted_inputs[is_excluded].T
        return solve_ridge(gram - excluded @ inputs[is_excluded], cross_products - excluded @ targets[is_excluded])

    fold_outputs = {fold: inputs[folds == fold] @ solve_without(folds == fold) for fold in np.unique(folds)}
    errors = [
        np.square(outputs - targets[folds == fold]).sum(axis=2) @ weights[folds == fold]
        for fold, outputs in fold_outputs.items()
        if fold != HELD_OUT
    ]
    penalty_index, outputs = np.sum(errors, axis=0).argmin(), np.zeros_like(targets)
    for fold, outputs_by_penalty in fold_outputs.items():
        outputs[folds == fold] = outputs_by_penalty[penalty_index]
    return outputs
