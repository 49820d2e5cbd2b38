"""Plots of numbers: a confusion matrix, predictions, cumulative curves, and a map of embeddings."""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from meshmae_jax.visualization.colors import SURFACE_COLOR, make_palette
from meshmae_preprocess.errors import escape_filename

DOTS_PER_INCH = 100
MAX_LABEL_LENGTH = 28
MAX_PANELS = 12
LOG_SCALE_RATIO = 20  # of the largest value to the smallest
MAX_LEGEND_ENTRIES = 30
MAX_NAMED_CLASSES = 80  # with more, the ticks are class indices
MAX_ANNOTATED_CLASSES = 40  # with more, the cells show no counts


def plot_confusion_matrix(confusion: Int[np.ndarray, "classes classes"], classes: Sequence[object]) -> Image.Image:
    """Plots the counts in `confusion`, whose rows are the true classes. A cell's shade is its fraction of its row."""
    class_count = len(classes)
    fractions = confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    side_inches = float(np.clip(3.5 + 0.3 * class_count, 5, 14))
    with _create_axes(side_inches + 1, side_inches) as axes:
        cells = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.figure.colorbar(cells, label="fraction of the true class", shrink=0.7)
        axes.set(xlabel="predicted", ylabel="true")
        if class_count <= MAX_NAMED_CLASSES:
            labels = [_format_label(name) for name in classes]
            rotation = 90 if max(map(len, labels)) > 2 else 0
            axes.set_xticks(range(class_count), labels, rotation=rotation, fontsize=9)
            axes.set_yticks(range(class_count), labels, fontsize=9)
        if class_count <= MAX_ANNOTATED_CLASSES:
            cell_points = 72 * (side_inches - 2) / class_count
            font_size = min(9, 1.4 * cell_points / len(str(confusion.max())))
            for row, column in np.argwhere(confusion):
                style = {"color": "white" if fractions[row, column] > 0.5 else "black", "fontsize": font_size}
                axes.text(column, row, confusion[row, column], ha="center", va="center", in_layout=False, **style)
        return _render_axes(axes)


def plot_curves(thresholds: Sequence[float], curves: Mapping[str, Sequence[float]], axis_label: str) -> Image.Image:
    """Plots each of `curves`, by name, which gives a fraction from 0 to 1 for each of `thresholds`."""
    with _create_axes(7.2, 5.4) as axes:
        lines = [axes.plot(thresholds, fractions, linewidth=2, clip_on=False)[0] for fractions in curves.values()]
        axes.set(xlabel=axis_label, ylabel="cumulative fraction", xlim=(0, thresholds[-1]), ylim=(0, 1))
        axes.grid(color="lightgray")
        axes.legend(lines, [_format_label(name) for name in curves], loc="lower right")
        return _render_axes(axes)


def plot_predictions(
    targets: Float[np.ndarray, "shapes targets"], predictions: Float[np.ndarray, "shapes targets"], names: Sequence[str]
) -> Image.Image:
    """Plots each shape's prediction against its target, in a panel for each of the first targets."""
    panel_count = min(targets.shape[1], MAX_PANELS)
    column_count = min(panel_count, 3)
    grid = -(-panel_count // column_count), column_count
    with _create_axes(4.8 * grid[1], 4.8 * grid[0]) as first_axes:
        figure = first_axes.figure
        first_axes.remove()
        for index in range(panel_count):
            axes, points = figure.add_subplot(*grid, index + 1), np.stack([targets[:, index], predictions[:, index]])
            points = points[:, np.isfinite(points).all(axis=0)]
            axes.set(xlabel="target", ylabel="prediction", title=_format_label(names[index]) if names else "")
            if points.size:
                limits = points.min(), points.max()
                scale = "log" if 0 < LOG_SCALE_RATIO * limits[0] < limits[1] else "linear"
                axes.plot(limits, limits, color="gray", linewidth=1)
                axes.scatter(*points, s=18, alpha=0.7, linewidths=0)
                axes.set(xscale=scale, yscale=scale)
                for axis in (axes.xaxis, axes.yaxis):
                    axis.set_major_formatter("{x:g}")  # the default for a log scale is mathtext, which is off
                    axis.set_minor_formatter("")
        return _render_axes(axes)


def plot_histogram(name: str, values: Float[np.ndarray, " shapes"]) -> Image.Image:
    with _create_axes(6.4, 4.8) as axes:
        axes.hist(values[np.isfinite(values)], bins=20)
        axes.set(xlabel=name, ylabel="meshes")
        return _render_axes(axes)


def plot_probe_scores(
    scores: Mapping[str, Float[np.ndarray, "steps layers"]],
    steps: Sequence[int],
    layers: Sequence[int],
    metric: str,
    baseline: float,
) -> Image.Image:
    """Plots each probe's `scores` against the step or, for several layers, against the layer with a line per step."""
    with _create_axes(7.2, 5.4) as axes:
        from matplotlib import cm, colors, ticker

        is_by_step = len(layers) == 1 and len(steps) > 0
        step_colors = cm.ScalarMappable(colors.Normalize(0, max(steps, default=1)), "viridis_r")
        has_step_colors = not is_by_step and len(steps) > 1
        for (name, grid), style in zip(scores.items(), ("s--", "o-"), strict=True):
            for index, values in enumerate(grid.T if is_by_step else grid):
                color = step_colors.to_rgba(np.array(steps))[index] if has_step_colors else None
                [line] = axes.plot(steps if is_by_step else layers, values, style, color=color, markersize=4)
            line.set_label(name)
        if has_step_colors:
            axes.figure.colorbar(step_colors, ax=axes, label="step")
        axes.set(xlabel="step" if is_by_step else "layer", ylabel=f"{metric} (baseline {baseline:.2f})")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.grid(color="lightgray")
        axes.legend(loc="lower right")
        return _render_axes(axes)


def plot_embeddings(embeddings: Float[np.ndarray, "meshes width"], groups: Sequence[str]) -> Image.Image:
    """Plots the first two principal components. The largest of `groups`, one name for each mesh, get colors."""
    coordinates = project_to_principal_plane(embeddings)
    names = sorted(name for name, _ in collections.Counter(filter(None, groups)).most_common(MAX_LEGEND_ENTRIES))
    group_array = np.array(groups)
    with _create_axes(8.9, 7.2) as axes:
        style = {"s": float(np.clip(40_000 / len(groups), 2, 40)), "linewidths": 0}
        axes.scatter(*coordinates[~np.isin(group_array, names)].T, color=np.multiply(SURFACE_COLOR, 0.7 / 255), **style)
        markers = [
            axes.scatter(*coordinates[group_array == name].T, color=color, **style)
            for name, color in zip(names, make_palette(len(names)) / 255, strict=True)
        ]
        axes.set(xlabel="principal component 1", ylabel="principal component 2")
        if names:
            labels, marker_scale = [_format_label(name) for name in names], (40 / style["s"]) ** 0.5
            axes.figure.legend(markers, labels, loc="outside right upper", frameon=False, markerscale=marker_scale)
        return _render_axes(axes)


def project_to_principal_plane(embeddings: Float[np.ndarray, "meshes width"]) -> Float[np.ndarray, "meshes 2"]:
    centered = embeddings - embeddings.mean(axis=0)
    _, eigenvectors = np.linalg.eigh(centered.T @ centered)  # in ascending order of variance
    coordinates = centered @ eigenvectors[:, ::-1][:, :2]
    return np.pad(coordinates, ((0, 0), (0, 2 - coordinates.shape[1])))  # A width of 1 has no second component.


def _format_label(name: object) -> str:
    text = escape_filename(str(name))
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 1]}…"


@contextlib.contextmanager
def _create_axes(width_inches: float, height_inches: float) -> Iterator[Any]:
    """Yields the matplotlib axes of a new figure. Within the block, text is literal whatever the user's settings."""
    import matplotlib.style  # This import is slow, and most commands draw no plot.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
        canvas = FigureCanvasAgg(Figure((width_inches, height_inches), DOTS_PER_INCH, layout="constrained"))
        yield canvas.figure.add_subplot()


def _render_axes(axes: Any) -> Image.Image:
    axes.figure.canvas.draw()
    return Image.fromarray(np.asarray(axes.figure.canvas.buffer_rgba())).convert("RGB")
