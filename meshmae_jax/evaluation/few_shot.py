"""Few-shot episodes on frozen embeddings, with the nearest class mean as the classifier (Wang et al. 2019)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_jax.evaluation.embedding_probes import normalize_embeddings
from meshmae_preprocess.errors import InputError

QUERIES_PER_CLASS = 20
NORMAL_QUANTILE = 1.96  # of a 95% interval

type Rows = Int[np.ndarray, " _"]


class Episode(NamedTuple):
    """For each of the episode's classes, its labelled examples and those to classify, as rows of the embeddings."""

    support: list[Rows]
    queries: list[Rows]


class EpisodeSampler:
    """Draws `ways` classes, and `shots` shapes of each from `support_rows`.

    The queries come from `query_rows`, and never share a group with a support shape. Both may be the same rows.
    """

    def __init__(
        self,
        labels: Int[np.ndarray, " shapes"],
        groups: Int[np.ndarray, " shapes"],
        support_rows: Rows,
        query_rows: Rows,
        ways: int,
        shots: int,
    ) -> None:
        self.ways, self.shots, self._groups = ways, shots, groups
        self._pools = []
        for label in np.unique(labels[query_rows]):
            support, queries = (rows[labels[rows] == label] for rows in (support_rows, query_rows))
            query_groups = np.unique(groups[queries])
            has_query = len(query_groups) > shots or not np.isin(query_groups, groups[support]).all()
            if len(support) >= shots and has_query:
                self._pools.append((support, queries))
        self.class_count = len(self._pools)
        if self.class_count < ways:
            raise InputError(
                f"few_shot.ways={ways} with few_shot.shots={shots} needs {ways} classes that have {shots} training "
                f"meshes and a held-out one, and the dataset has {self.class_count}"
            )

    def sample_episode(self, rng: np.random.Generator) -> Episode:
        episode = Episode([], [])
        for class_index in rng.choice(self.class_count, self.ways, replace=False):
            support, queries = self._pools[class_index]
            support = rng.choice(support, self.shots, replace=False)
            queries = queries[~np.isin(self._groups[queries], self._groups[support])]
            episode.support.append(support)
            episode.queries.append(rng.choice(queries, min(len(queries), QUERIES_PER_CLASS), replace=False))
        return episode


def evaluate_episodes(
    embeddings: Float[np.ndarray, "shapes width"], train_rows: Rows, sampler: EpisodeSampler, count: int, seed: int
) -> dict[str, float]:
    """Returns the mean class accuracy over `count` episodes, its 95% interval and the episodes' standard deviation."""
    vectors = normalize_embeddings(embeddings, embeddings[train_rows])
    rng, accuracies = np.random.default_rng([seed, sampler.ways, sampler.shots]), np.zeros(count)
    for index in range(count):
        episode = sampler.sample_episode(rng)
        means = np.array([vectors[rows].mean(axis=0) for rows in episode.support])
        offsets = 0.5 * np.square(means).sum(axis=1)  # the nearest mean maximizes x . mean - offset
        predictions = [(vectors[rows] @ means.T - offsets).argmax(axis=1) for rows in episode.queries]
        accuracies[index] = np.mean([np.mean(predicted == label) for label, predicted in enumerate(predictions)])
    mean, std = float(accuracies.mean()), float(accuracies.std(ddof=1))
    margin = NORMAL_QUANTILE * std / count**0.5
    return {"accuracy": mean, "low": max(0.0, mean - margin), "high": min(1.0, mean + margin), "std": std}
