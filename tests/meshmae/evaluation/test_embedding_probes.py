import numpy as np
import pytest

from meshmae_jax.evaluation.embedding_probes import HELD_OUT, predict_with_neighbors, predict_with_ridge
from meshmae_jax.evaluation.few_shot import EpisodeSampler, evaluate_episodes
from meshmae_preprocess.errors import InputError

LABELS = np.arange(120) % 4
ROWS = np.arange(120)


def make_embeddings(separation):
    """Returns noise around each class's centre, with a common offset and scale like those of pooled tokens."""
    noise = np.random.default_rng(0).normal(size=(len(LABELS), 16))
    return (50 + np.geomspace(0.1, 10, 16) * (noise + separation * np.tile(np.eye(4), 4)[LABELS])).astype(np.float32)


@pytest.mark.parametrize("predict", [predict_with_neighbors, predict_with_ridge])
@pytest.mark.parametrize("folds", [ROWS % 5, np.where(ROWS < 40, HELD_OUT, ROWS % 5)])
def test_probe_separates_clusters_and_never_sees_a_scored_target(predict, folds):
    targets, weights, is_scored = np.eye(4)[LABELS], np.ones(len(LABELS)), folds == folds[0]
    outputs = predict(make_embeddings(4), targets, weights, folds)
    assert np.array_equal(outputs.argmax(axis=1)[is_scored], LABELS[is_scored])
    assert np.mean(predict(make_embeddings(0), targets, weights, folds).argmax(axis=1)[:40] == LABELS[:40]) < 0.45
    if folds[0] == HELD_OUT:
        other_targets = np.where(is_scored[:, None], 1 - targets, targets)
        np.testing.assert_allclose(predict(make_embeddings(4), other_targets, weights, folds), outputs, atol=1e-9)


def test_episodes_have_their_shape_and_share_no_group():
    groups = ROWS % 40
    sampler, rng = EpisodeSampler(LABELS, groups, ROWS, ROWS, ways=3, shots=5), np.random.default_rng(0)
    for _ in range(20):
        episode = sampler.sample_episode(rng)
        assert len({LABELS[support[0]] for support in episode.support}) == 3
        for support, queries in zip(*episode, strict=True):
            assert (
                len(set(support)) == 5 and 15 <= len(queries) <= 20 and len({*LABELS[support], *LABELS[queries]}) == 1
            )
            assert not set(groups[support]) & set(groups[queries])
    with pytest.raises(InputError, match=r"shots=10 needs 3 classes .* has 0"):
        EpisodeSampler(LABELS, groups, ROWS, ROWS, ways=3, shots=10)


def test_episodes_score_clusters_and_noise():
    sampler = EpisodeSampler(LABELS, ROWS, ROWS[:60], ROWS[60:], ways=2, shots=1)
    assert evaluate_episodes(make_embeddings(8), ROWS[:60], sampler, 50, 0)["accuracy"] == 1
    first, again, other = (evaluate_episodes(make_embeddings(0), ROWS[:60], sampler, 100, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first["accuracy"] == pytest.approx(0.5, abs=0.05)
    assert first["high"] - first["low"] == pytest.approx(2 * 1.96 * first["std"] / 10)
