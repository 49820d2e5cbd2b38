"""Minimizes a labelling's cost on a graph by alpha-expansion (Boykov, Veksler and Zabih 2001).

The cost is that of each node's label, plus the weight of each edge whose two nodes have different labels.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from meshmae_preprocess.geometry.mesh import Indices, Values

MAX_CAPACITY = 2**29  # SciPy's capacities are int32, and a residual one can be twice as large
MAX_EXHAUSTIVE_NODES = 2000  # in a graph this small, every node may take every label


class LabelCosts(NamedTuple):
    """Each node's cheapest labels, in ascending order of cost. Memory does not grow with the number of labels."""

    labels: Int[np.ndarray, "nodes candidates"]
    costs: Float[np.ndarray, "nodes candidates"]
    max_costs: Float[np.ndarray, " nodes"]  # of any other label; a node takes a label only if it costs less

    def get_costs(self, nodes: Indices, labels: Indices | int) -> Values:
        is_match = self.labels[nodes] == np.reshape(labels, (-1, 1))
        return np.where(is_match, self.costs[nodes], self.max_costs[nodes, None]).min(axis=1)


def minimize_potts_cost(unary: LabelCosts, edges: Int[np.ndarray, "edges 2"], weights: Values) -> Indices:
    """Returns a label for each node. Each label expands once, over the nodes that have it as a candidate."""
    labels, is_exhaustive = unary.labels[:, 0].copy(), len(unary.labels) <= MAX_EXHAUSTIVE_NODES
    is_candidate = unary.costs < unary.max_costs[:, None]
    if not is_exhaustive:  # a node with one candidate never changes
        is_uncertain = is_candidate[:, 1:].any(axis=1)
        is_relevant = is_uncertain[edges[:, 0]] | is_uncertain[edges[:, 1]]
        edges, weights = edges[is_relevant], weights[is_relevant]
        is_candidate &= is_uncertain[:, None]
    candidate_nodes, candidate_labels = np.nonzero(is_candidate)[0], unary.labels[is_candidate]
    for label in np.unique(labels).tolist():
        is_free = np.full(len(labels), is_exhaustive)
        is_free[candidate_nodes[candidate_labels == label]] = True
        is_free &= labels != label
        if is_free.any():
            labels[_find_expansion(unary, edges, weights, labels, label, is_free)] = label
    return labels


def _find_expansion(
    unary: LabelCosts,
    edges: Int[np.ndarray, "edges 2"],
    weights: Values,
    labels: Indices,
    label: int,
    is_free: Bool[np.ndarray, " nodes"],
) -> Indices:
    """Returns the subset of the free nodes whose change to `label` lowers the cost most."""
    nodes, local_indices = np.flatnonzero(is_free), np.cumsum(is_free) - 1
    is_incident = is_free[edges[:, 0]] | is_free[edges[:, 1]]
    edges, weights = edges[is_incident], weights[is_incident]
    is_cut, is_inner = labels[edges[:, 0]] != labels[edges[:, 1]], is_free[edges].all(axis=1)

    gains = unary.get_costs(nodes, labels[nodes]) - unary.get_costs(nodes, label)
    for node, neighbour in (edges.T, edges.T[::-1]):
        # A cut edge between two free nodes vanishes only if both change: half is each one's gain, and half links them.
        edge_gains = np.where(is_inner, is_cut / 2, 1.0 * is_cut - (labels[neighbour] != label)) * weights
        gains = gains + np.bincount(local_indices[node[is_free[node]]], edge_gains[is_free[node]], len(nodes))
    link_weights = np.where(is_cut, weights / 2, weights)[is_inner]
    return nodes[_find_source_side(gains, local_indices[edges[is_inner]], link_weights)]


def _find_source_side(gains: Values, links: Int[np.ndarray, "links 2"], link_weights: Values) -> Indices:
    """Returns the set of nodes that maximizes their `gains` minus the weights of the links that leave it."""
    from scipy.sparse import csr_array  # slow to import, and only segmenters need it
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    total_gain, nodes = gains.clip(0).sum(), np.arange(len(gains))
    if not total_gain:
        return nodes[:0]
    source, sink = len(gains), len(gains) + 1
    tails = np.concatenate([*links.T, np.where(gains > 0, source, nodes)]).astype(np.int32)
    heads = np.concatenate([*links.T[::-1], np.where(gains > 0, nodes, sink)]).astype(np.int32)
    graph = csr_array((np.concatenate([link_weights, link_weights, np.abs(gains)]), (tails, heads)), (sink + 1,) * 2)
    # No flow exceeds the total gain, so a larger capacity is as good as infinite.
    graph.data = np.rint(np.minimum(graph.data / (2 * total_gain), 1) * MAX_CAPACITY).astype(np.int32)
    residual = graph - maximum_flow(graph, source, sink).flow
    residual.eliminate_zeros()
    return breadth_first_order(residual, source, return_predecessors=False)[1:]
