"""Flags a mesh whose embedding is farther from the training embeddings than those are from each other.

The distance is Mahalanobis's, with a shrunk covariance, so a checkpoint stores no training mesh's embedding.
"""

import numpy as np
from jaxtyping import Float

from meshmae_jax.data.splits import assign_folds
from meshmae_jax.evaluation.embeddings import embed_shapes
from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.evaluation.whitening import fit_whitening
from meshmae_jax.spec import Arrays
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.types import Params

type Embeddings = Float[np.ndarray, "_shapes width"]

VARIANT_COUNT = 2  # whose embeddings are averaged
MAX_SHAPES, FOLDS = 512, 10
SHRINKAGE = 0.1  # added to the correlation matrix's diagonal
QUANTILE, MARGIN = 0.97, 1.1  # of the cross-validated distances; fine-tuning pulls training meshes closer than new ones


def fit_distribution(params: Params, train_shapes: DatasetShapes) -> Arrays:
    """Returns the checkpoint item `distribution`, or nothing for fewer than three distinct meshes."""
    shapes, task = train_shapes.subsample(MAX_SHAPES), train_shapes.task
    assert isinstance(task, PatchTask)
    folds = assign_folds(shapes.source.shapes, shapes.shapes, FOLDS, seed=0)
    if len(np.unique(folds)) < 3:
        return {}
    width = task.embedding_width + len(task.spec.mesh_input_mean)
    embeddings = embed_shapes(task.compute_mean_embeddings, params, shapes, width, VARIANT_COUNT).astype(float)
    distances = [
        compute_distances(_fit_gaussian(embeddings[folds != fold], task.embedding_width), embeddings[folds == fold])
        for fold in np.unique(folds)
    ]
    threshold = MARGIN * np.quantile(np.concatenate(distances), QUANTILE, method="weibull")
    return _fit_gaussian(embeddings, task.embedding_width) | {"threshold": np.array([threshold])}


def is_out_of_distribution(distribution: Arrays, variant_embeddings: Embeddings) -> bool:
    [distance] = compute_distances(distribution, variant_embeddings.mean(axis=0, keepdims=True))
    return not distance <= distribution["threshold"][0]


def compute_distances(distribution: Arrays, embeddings: Embeddings) -> Float[np.ndarray, " _shapes"]:
    return np.linalg.norm((embeddings - distribution["mean"]) @ distribution["whitening"], axis=1)


def _fit_gaussian(embeddings: Embeddings, width: int) -> Arrays:
    """The columns after `width` are the meshes' inputs, which are standardized already."""
    std = np.where(np.arange(embeddings.shape[1]) < width, embeddings.std(axis=0) + 1e-6, 1)
    return fit_whitening(embeddings, std, SHRINKAGE)
