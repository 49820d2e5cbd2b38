from unittest import mock

import matplotlib
import numpy as np
import pytest
from matplotlib.axes import Axes

from meshmae_jax.visualization.colors import make_palette
from meshmae_jax.visualization.plots import plot_confusion_matrix, plot_curves, plot_embeddings

pytestmark = pytest.mark.filterwarnings("error")


def find_pixels(image, color):
    """Returns the (row, column) of each pixel that has `color`."""
    return np.argwhere((np.array(image) == color).all(axis=-1))


def test_plot_confusion_matrix_draws_any_name_as_text_with_true_classes_in_rows():
    classes = [r"$\notacommand$", "椅子 \udcff\n", "x" * 500]
    with matplotlib.rc_context({"text.usetex": True}):
        image = plot_confusion_matrix(np.array([[0, 0, 7], [0, 0, 0], [0, 0, 0]]), classes)
    cell_row, cell_column = np.median(find_pixels(image, (8, 48, 107)), axis=0)
    center_row, center_column = np.median(find_pixels(image, (247, 251, 255)), axis=0)
    assert cell_row < center_row - 30 and cell_column > center_column + 30


def test_plot_curves_lists_a_name_that_starts_with_an_underscore():
    image = plot_curves([0.0, 1.0], {"_static": [0.9, 0.9]}, "error")
    assert find_pixels(image, (31, 119, 180))[:, 0].max() > 0.7 * image.height


@pytest.mark.parametrize("width", [1, 5])
def test_plot_embeddings_puts_the_largest_variance_on_the_horizontal_axis(width):
    embeddings = np.random.default_rng(0).normal(size=(40, width))
    embeddings[20:, -1] += 100
    image = plot_embeddings(embeddings, ["_a"] * 20 + ["$b"] * 20)
    first, second = (np.median(find_pixels(image, color)[:, 1]) for color in make_palette(2))
    assert abs(first - second) > image.width / 2


@pytest.mark.parametrize(("classes", "expected_rotation"), [([1, 12], 0), (["bed", "sofa"], 90)])
def test_plot_confusion_matrix_rotates_names_that_would_overlap(classes, expected_rotation):
    with mock.patch.object(Axes, "set_xticks", autospec=True) as set_xticks:
        plot_confusion_matrix(np.eye(2, dtype=int), classes)
    assert set_xticks.call_args.kwargs["rotation"] == expected_rotation
