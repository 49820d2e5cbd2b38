import numpy as np
import pytest

from meshmae_jax.evaluation.shape_index import ShapeIndex
from meshmae_jax.visualization.explorer import MAX_CATEGORIES, make_category_coloring, make_number_coloring
from meshmae_jax.visualization.projection import NEIGHBOR_COUNT, project_to_plane


def get_labels(coloring):
    return [coloring.legend[code][0] for code in coloring.codes]


def project(embeddings):
    index = ShapeIndex(embeddings)
    return project_to_plane(index.vectors, *index.find_own_neighbors(NEIGHBOR_COUNT))


def test_number_coloring_labels_each_value_with_its_range():
    assert get_labels(make_number_coloring("n", np.array([2, np.nan, 1, 2]))) == ["2", "(none)", "1", "2"]
    numbers = np.array([*range(17), 1e6])
    ranges = [[float(end) for end in label.split(" to ")] for label in get_labels(make_number_coloring("n", numbers))]
    assert all(ends[0] <= number <= ends[-1] for number, ends in zip(numbers, ranges, strict=True))
    assert len(set(map(tuple, ranges))) == 6


def test_category_coloring_merges_rare_values():
    frequent = [str(index) for index in range(MAX_CATEGORIES)] * 2
    assert get_labels(make_category_coloring("c", ["rare", "", *frequent])) == ["(other)", "(none)", *frequent]


def test_projection_separates_clusters():
    clusters = np.arange(30) % 3
    coordinates = project(np.eye(8)[clusters] + np.random.default_rng(0).normal(0, 0.05, (30, 8)))
    distances = np.linalg.norm(coordinates[:, None] - coordinates, axis=-1)
    assert (clusters[distances.argsort(axis=1)[:, 1]] == clusters).all()


@pytest.mark.parametrize("count", [1, 2, 12])
def test_projection_of_identical_shapes_is_finite(count):
    coordinates = project(np.ones((count, 4)))
    assert coordinates.shape == (count, 2) and np.isfinite(coordinates).all()
