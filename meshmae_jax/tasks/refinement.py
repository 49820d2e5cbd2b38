"""Refines a segmenter's boundaries on the input file's own faces, by a graph cut.

The training labels give the cost of a boundary at each dihedral angle, so boundaries follow the creases that they
follow there, and never cross a plane if none does there. Lengths are in units of the side of an average patch face, so
that the result depends little on the file's resolution.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from meshmae_jax.tasks.face_values import FaceValues
from meshmae_preprocess.attributes.graph_cut import LabelCosts, minimize_potts_cost
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.geometry.mesh import Indices, Values
from meshmae_preprocess.patches import FACES_PER_PATCH

EDGE_FIELDS = ("original_areas", "original_edges", "original_edge_geometry")
ANGLE_LIMITS = np.array([0.01, 0.05, 0.1, 0.2, 0.35, 0.5, 0.8, 1.2])  # radians
ANGLE_BINS = np.concatenate([-ANGLE_LIMITS[::-1], ANGLE_LIMITS])  # stored `boundary_costs` depend on these
MAX_ANGLE_GAIN = 4.0  # a fine mesh spreads a crease over several edges, but its noise must not become one
PRIOR_LENGTH = 10.0  # of edges with the mean boundary frequency, which each bin starts with
MIN_BOUNDARY_COST = 0.1
# The cut only decides among edges near a predicted boundary, where a crease is far more often the true one.
COST_EXPONENT = 3
MIN_PROBABILITY, CANDIDATE_COUNT = 0.002, 4  # a face may take its most probable labels, down to this probability
MIN_FACE_AREA = 1e-3


def fit_boundary_costs(examples: Sequence[Example], classes: Sequence[Any]) -> tuple[float, ...]:
    """Returns a power of the negative log frequency of label boundaries in each bin of angles, if there are any."""
    lengths, boundary_lengths = np.zeros((2, len(ANGLE_BINS) + 1))
    for example in examples:
        edge_lengths, bins = _measure_edges(example)
        labels = example["original_labels"][example["original_edges"]]
        edge_lengths = edge_lengths * np.isin(labels, classes).all(axis=1)
        lengths += np.bincount(bins, edge_lengths, len(lengths))
        boundary_lengths += np.bincount(bins, edge_lengths * (labels[:, 0] != labels[:, 1]), len(lengths))
    if not boundary_lengths.any():
        return ()
    frequencies = (boundary_lengths + PRIOR_LENGTH * boundary_lengths.sum() / lengths.sum()) / (lengths + PRIOR_LENGTH)
    costs = np.maximum(-np.log(frequencies), MIN_BOUNDARY_COST)
    return tuple(np.maximum(costs.max() * (costs / costs.max()) ** COST_EXPONENT, MIN_BOUNDARY_COST).tolist())


class BoundaryRefiner:
    """One mesh's most probable classes, and the graph of its faces. `example` has the `EDGE_FIELDS`."""

    def __init__(self, probabilities: FaceValues, example: Example, boundary_costs: Sequence[float]) -> None:
        candidates = [_select_candidates(chunk) for chunk in probabilities.iterate_chunks()]
        self._classes, self._probabilities = (np.concatenate(arrays) for arrays in zip(*candidates, strict=True))
        self._example, self._boundary_costs = example, np.array(boundary_costs)

    def refine_classes(self, strength: float) -> Indices:
        """Returns each face's class index. At `strength` 0 it is the most probable one."""
        if not strength or not len(self._example.get("original_edges", ())):
            return self._classes[:, 0]
        areas = np.maximum(_get_face_areas(self._example), MIN_FACE_AREA).astype(np.float32)
        costs = -areas[:, None] * np.log(np.maximum(self._probabilities / MIN_PROBABILITY, 1))
        lengths, bins = _measure_edges(self._example)
        weights = strength * self._boundary_costs[bins] * lengths
        unary = LabelCosts(self._classes, costs, max_costs=np.zeros_like(areas))
        return minimize_potts_cost(unary, self._example["original_edges"], weights)

    def get_probabilities(self, class_indices: Indices) -> Values:
        """Returns the model's probability of each face's class, or 0 for one that is not among its most probable."""
        return (self._probabilities * (self._classes == class_indices[:, None])).sum(axis=1)


def _select_candidates(
    probabilities: Float[np.ndarray, "faces classes"],
) -> tuple[Int[np.ndarray, "faces candidates"], Float[np.ndarray, "faces candidates"]]:
    """Returns the most probable classes, in descending order, and their probabilities. It modifies its argument."""
    faces, classes, values = np.arange(len(probabilities)), [], []
    for _ in range(min(CANDIDATE_COUNT, probabilities.shape[1])):
        classes.append(probabilities.argmax(axis=1).astype(np.int16))
        values.append(probabilities[faces, classes[-1]])
        probabilities[faces, classes[-1]] = -1
    return np.stack(classes, axis=1), np.stack(values, axis=1)


def _get_face_areas(example: Example) -> Values:
    # A dataset stores float32, and evaluation must give the same labels as `predict`.
    return example["original_areas"].astype(np.float32) * (FACES_PER_PATCH * len(example["vertices"]))


def _measure_edges(example: Example) -> tuple[Values, Indices]:
    """Returns each edge's length, and the bin of the angle by which the surface bends there within a unit length."""
    unit_lengths, angles = example["original_edge_geometry"].T
    lengths = unit_lengths * math.sqrt(FACES_PER_PATCH * len(example["vertices"]))
    # The centroids of two triangles are a third of their heights away from their common edge.
    centroid_distances = 2 / 3 * _get_face_areas(example)[example["original_edges"]].sum(axis=1) / (lengths + 1e-12)
    gains = 1 / centroid_distances.clip(1 / MAX_ANGLE_GAIN, 1)
    return lengths, np.searchsorted(ANGLE_BINS, angles * gains)
