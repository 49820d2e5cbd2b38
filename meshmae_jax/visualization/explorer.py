"""The page of `meshmae explore`: one HTML file with its data, its thumbnails and BokehJS inside."""

import base64
import collections
import importlib.resources
import json
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_jax.visualization.colors import make_palette
from meshmae_preprocess.errors import InputError, logger

if TYPE_CHECKING:
    from meshmae_preprocess.attributes.table import Table

MAX_CATEGORIES, MAX_CELL_LENGTH = 40, 200
NUMBER_COLORS = ("#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#e8d000")  # after viridis
OTHER_COLOR, MISSING_COLOR = "#8a8f98", "#c9cdd4"


class Library(NamedTuple):
    """The results for each shape. `neighbors`, `duplicates` and `outliers` contain the shapes' indices."""

    thumbnails: Sequence[bytes]
    face_counts: Sequence[int]
    coordinates: Float[np.ndarray, "shapes 2"]
    neighbors: Int[np.ndarray, "shapes k"]
    distances: Float[np.ndarray, "shapes k"]
    duplicates: Sequence[Sequence[int]]
    outliers: Sequence[int]


class Coloring(NamedTuple):
    name: str
    legend: Sequence[tuple[str, str]]  # labels and CSS colors
    codes: Sequence[int]  # for each shape, an index into `legend`
    cells: Sequence[str]  # for each shape, the text to show

    def select(self, rows: Sequence[int]) -> "Coloring":
        return self._replace(codes=[self.codes[row] for row in rows], cells=[self.cells[row] for row in rows])


def make_category_coloring(name: str, cells: Sequence[str]) -> Coloring:
    """The most frequent values get a color each."""
    cells = [cell[:MAX_CELL_LENGTH] for cell in cells]
    labels = sorted(cell for cell, _ in collections.Counter(filter(None, cells)).most_common(MAX_CATEGORIES))
    legend = [
        (label, f"#{color.tobytes().hex()}") for label, color in zip(labels, make_palette(len(labels)), strict=True)
    ]
    codes = {label: code for code, label in enumerate(labels)} | {"": len(labels) + 1}
    legend += [("(other)", OTHER_COLOR), ("(none)", MISSING_COLOR if labels else NUMBER_COLORS[2])]
    return Coloring(name, legend, [codes.get(cell, len(labels)) for cell in cells], cells)


def make_number_coloring(name: str, numbers: Float[np.ndarray, " shapes"]) -> Coloring:
    """Each color gets about as many shapes, so that one extreme value does not flatten the scale."""
    is_known = ~np.isnan(numbers)
    quantiles = np.arange(len(NUMBER_COLORS)) / len(NUMBER_COLORS)
    distinct = np.unique(numbers[is_known])
    starts = distinct
    if len(distinct) > len(NUMBER_COLORS):
        starts = np.unique(np.quantile(numbers[is_known], quantiles, method="lower"))
    ends = np.append(distinct[np.searchsorted(distinct, starts[1:]) - 1], distinct[-1])
    color_indices = np.linspace(0, len(NUMBER_COLORS) - 1, len(starts)).round().astype(int)
    legend = [
        (f"{start:g}" if start == end else f"{start:g} to {end:g}", NUMBER_COLORS[index])
        for start, end, index in zip(starts, ends, color_indices, strict=True)
    ]
    codes = np.where(is_known, np.searchsorted(starts, numbers, side="right") - 1, len(starts))
    cells = ["" if np.isnan(number) else f"{number:.15g}" for number in numbers]
    return Coloring(name, [*legend, ("(none)", MISSING_COLOR)], codes.tolist(), cells)


def make_table_colorings(table: "Table") -> list[Coloring]:
    """A cell that would stop a training run only changes how its column is shown."""
    colorings = []
    for column in (column for column in table.columns if column != table.key_column):
        try:
            if table.is_numeric(column):
                colorings.append(make_number_coloring(column, table.get_numbers(column)))
            else:
                colorings.append(make_category_coloring(column, table.get_texts(column)))
        except InputError as error:
            logger.warning(f"{error}; the page shows that column as lowercase text")
            colorings.append(make_category_coloring(column, table.get_texts(column, ignore_case=True)))
    return colorings


def render_page(title: str, names: Sequence[str], library: Library, colorings: Sequence[Coloring]) -> str:
    """Users' text is only in the JSON block, from which the script inserts it as text nodes."""
    from bokeh.resources import Resources

    data = library._asdict() | {
        "title": title,
        "names": names,
        "thumbnails": [base64.b64encode(thumbnail).decode() for thumbnail in library.thumbnails],
        "coordinates": library.coordinates.astype(float).round(4).tolist(),
        "neighbors": library.neighbors.tolist(),
        "distances": library.distances.astype(float).round(4).tolist(),
        "colorings": [coloring._asdict() for coloring in colorings],
        "plot": _make_plot(),
    }
    files = importlib.resources.files(__package__)
    return string.Template((files / "explorer.html").read_text("utf-8")).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        bokeh="\n".join(Resources(mode="inline", components=["bokeh"]).js_raw),
        script=(files / "explorer.js").read_text("utf-8"),
    )


def _make_plot() -> Any:
    """Returns an empty scatter plot that pans and zooms, as JSON. The script fills it."""
    from bokeh import embed, models

    plot = models.Plot(name="map", sizing_mode="stretch_both", toolbar_location=None, min_border=0)
    plot.update(x_range=models.Range1d(), y_range=models.Range1d(), outline_line_color=None)
    source = models.ColumnDataSource({"x": [], "y": [], "color": []}, name="points")
    plot.add_glyph(source, models.Scatter(x="x", y="y", fill_color="color", line_color=None, size=6))
    zoom = models.WheelZoomTool()
    plot.add_tools(models.PanTool(), zoom)
    plot.toolbar.active_scroll = zoom
    return embed.json_item(plot)
