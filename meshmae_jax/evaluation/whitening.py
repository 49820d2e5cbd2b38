"""Whitens embeddings, so that the directions of largest variance do not dominate a distance."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshmae_jax.evaluation.embeddings import embed_shapes
from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.evaluation.shape_index import ShapeIndex
from meshmae_jax.spec import Arrays
from meshmae_jax.tasks.pretrain import Pretrain
from meshmae_jax.types import Batch, Params

MAX_SHAPES, VARIANT_COUNT = 4096, 4
NEIGHBOR_COUNT = 3
MIN_STD = 1e-4  # of a feature, which is about 1 after a layer normalization


def fit_whitening(
    samples: Float[np.ndarray, "samples width"], std: Float[np.ndarray, " width"], shrinkage: float
) -> Arrays:
    """Returns the `mean`, and the matrix `whitening`, whose columns are principal components by increasing variance.

    Each feature is divided by `std`, and `shrinkage` is added to the diagonal of their covariance.
    """
    mean = samples.mean(axis=0)
    standardized = (samples - mean) / std
    eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(samples))
    return {"mean": mean, "whitening": (eigenvectors / np.sqrt(eigenvalues + shrinkage) / std[:, None]).astype("f4")}


def fit_search_projection(params: Params, train_shapes: DatasetShapes) -> Arrays:
    """Returns the checkpoint item `search`, which maps search features to embeddings; empty for very few shapes.

    It whitens the differences between shapes that the last block finds similar, and keeps the directions in which all
    shapes then vary most.
    """
    shapes, task = train_shapes.subsample(MAX_SHAPES), train_shapes.task
    assert isinstance(task, Pretrain)
    if len(shapes) <= NEIGHBOR_COUNT:
        return {}

    def compute_features(params: Params, batch: Batch) -> Float[Array, "rows segments features"]:
        return jnp.concatenate(task.compute_search_features(params, batch), axis=-1)

    width, feature_count = task.embedding_width, task.spec.model.general_depth * task.embedding_width
    outputs = embed_shapes(compute_features, params, shapes, feature_count + width, VARIANT_COUNT).astype(float)
    mean = outputs.mean(axis=0)
    features, pooled = np.split(outputs - mean, [feature_count], axis=1)
    neighbors, _ = ShapeIndex(pooled).find_own_neighbors(NEIGHBOR_COUNT)
    differences = (features[:, None] - features[neighbors]).reshape(-1, feature_count) / np.sqrt(2)
    # The shrinkage keeps a small library's whitened embeddings from all being equally far apart.
    whitening = fit_whitening(differences, features.std(axis=0) + MIN_STD, feature_count / len(shapes))["whitening"]
    whitened = features @ whitening
    components = np.linalg.eigh(whitened.T @ whitened).eigenvectors[:, ::-1][:, :width]
    return {"mean": mean[:feature_count].astype("f4"), "whitening": (whitening @ components).astype("f4")}
