import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshmae_preprocess.attributes.graph_cut import LabelCosts, minimize_potts_cost

NODE_COUNT = 7


def make_problem(seed, label_count):
    rng = np.random.default_rng(seed)
    edges = np.array([pair for pair in itertools.combinations(range(NODE_COUNT), 2) if rng.random() < 0.4] + [(0, 1)])
    costs, weights = rng.random((NODE_COUNT, label_count)), rng.random(len(edges)) * rng.uniform(0, 0.6)
    labels = minimize_potts_cost(LabelCosts(costs.argsort(1), np.sort(costs, 1), np.ones(NODE_COUNT)), edges, weights)

    def compute_cost(labels):
        return costs[range(NODE_COUNT), labels].sum() + weights @ np.not_equal(*np.array(labels)[edges.T])

    return labels, costs.argmin(1), compute_cost


@given(st.integers(0, 10**6))
def test_last_expansion_is_optimal_and_cost_never_rises(seed):
    labels, initial_labels, compute_cost = make_problem(seed, label_count=3)
    assert compute_cost(labels) <= compute_cost(initial_labels) + 1e-6
    for is_changed in itertools.product((False, True), repeat=NODE_COUNT):
        assert compute_cost(labels) <= compute_cost(np.where(is_changed, initial_labels.max(), labels)) + 1e-6


def test_large_graph_loses_uncertain_speck_and_keeps_certain_one():
    node_count = 5000
    labels, costs = np.tile([0, 1], (node_count, 1)), np.tile([0.0, 9.0], (node_count, 1))
    labels[[100, 101, 3000]], costs[[100, 101]] = (1, 0), (0, 0.5)
    edges = np.column_stack([np.arange(node_count - 1), np.arange(1, node_count)])
    result = minimize_potts_cost(LabelCosts(labels, costs, np.full(node_count, 9.0)), edges, np.ones(len(edges)))
    assert np.flatnonzero(result).tolist() == [3000]
