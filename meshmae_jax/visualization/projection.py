"""A two-dimensional map of embeddings that keeps neighbors close."""

import numpy as np
from jaxtyping import Float, Int

from meshmae_jax.visualization.plots import project_to_principal_plane

NEIGHBOR_COUNT = 60  # t-SNE needs three times its perplexity
MIN_TSNE_POINTS = 10
INITIAL_STD = 1e-4  # openTSNE's own


def project_to_plane(
    vectors: Float[np.ndarray, "points width"],
    neighbors: Int[np.ndarray, "points k"],
    distances: Float[np.ndarray, "points k"],
) -> Float[np.ndarray, "points 2"]:
    """Returns the t-SNE of unit `vectors`, given their neighbors' cosine distances, or the PCA of a few vectors."""
    coordinates = project_to_principal_plane(vectors).astype(float)
    coordinates /= coordinates[:, 0].std() + 1e-6
    # Identical points would have no gradient that separates them.
    coordinates += np.random.default_rng(0).normal(0, 0.02, coordinates.shape)
    if len(vectors) < MIN_TSNE_POINTS:
        return coordinates
    from openTSNE import TSNE, affinity, nearest_neighbors

    chord_lengths = np.sqrt(2 * distances.astype(float) / (distances.mean() + 1e-12))
    graph = nearest_neighbors.PrecomputedNeighbors(neighbors, chord_lengths)
    affinities = affinity.PerplexityBasedNN(perplexity=neighbors.shape[1] / 3, knn_index=graph)
    return np.array(TSNE(random_state=0).fit(affinities=affinities, initialization=INITIAL_STD * coordinates))
