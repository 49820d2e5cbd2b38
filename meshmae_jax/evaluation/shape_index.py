"""Exact nearest neighbors among embeddings, by cosine distance."""

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.geometry.mesh import Indices

type Neighbors = tuple[Int[np.ndarray, "queries k"], Float[np.ndarray, "queries k"]]  # indices and distances

MAX_DISTANCES_PER_CHUNK = 2**23
OUTLIER_NEIGHBOR_COUNT, MAX_OUTLIERS = 5, 100
OUTLIER_FENCE = 1.5  # in interquartile ranges above the third quartile, as in Tukey's box plot


class ShapeIndex:
    """One BLAS product scans 100,000 embeddings in milliseconds, so an approximate index would only lose neighbors."""

    def __init__(self, embeddings: Float[np.ndarray, "shapes width"]) -> None:
        self.vectors = _normalize_rows(embeddings)

    def find_neighbors(self, queries: Float[np.ndarray, "queries width"], count: int) -> Neighbors:
        """Returns the `count` closest shapes of each query, or all if there are fewer, the closest first."""
        count, chunk_size = min(count, len(self.vectors)), max(1, MAX_DISTANCES_PER_CHUNK // len(self.vectors))
        indices, distances = np.empty((len(queries), count), np.int32), np.empty((len(queries), count), np.float32)
        for start in range(0, len(queries), chunk_size):
            rows = slice(start, start + chunk_size)
            all_distances = 1 - _normalize_rows(queries[rows]) @ self.vectors.T
            closest = np.sort(np.argpartition(all_distances, count - 1, axis=1)[:, :count], axis=1)
            order = np.argsort(np.take_along_axis(all_distances, closest, axis=1), axis=1, kind="stable")
            indices[rows] = np.take_along_axis(closest, order, axis=1)
            distances[rows] = np.take_along_axis(all_distances, indices[rows], axis=1).clip(0)
        return indices, distances

    def find_own_neighbors(self, count: int) -> Neighbors:
        """Returns the closest other shapes of each shape in the index."""
        indices, distances = self.find_neighbors(self.vectors, count + 1)
        is_other = indices != np.arange(len(indices))[:, None]
        is_other[is_other.all(axis=1), -1] = False  # identical shapes have displaced the shape itself
        shape = len(indices), indices.shape[1] - 1
        return indices[is_other].reshape(shape), distances[is_other].reshape(shape)

    def find_outliers(self) -> Indices:
        """Returns the shapes that are unusually far from their neighbors, the farthest first."""
        if len(self.vectors) <= OUTLIER_NEIGHBOR_COUNT:
            return np.empty(0, int)
        scores = self.find_own_neighbors(OUTLIER_NEIGHBOR_COUNT)[1].mean(axis=1)
        lower, upper = np.quantile(scores, [0.25, 0.75])
        farthest = np.argsort(-scores, kind="stable")[:MAX_OUTLIERS]
        return farthest[scores[farthest] > upper + OUTLIER_FENCE * (upper - lower)]


def _normalize_rows(vectors: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows width"]:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30), np.float32)
