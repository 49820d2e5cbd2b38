"""Reads landmarks from a table with a row for each landmark or for each specimen, and formats the latter."""

import collections
import math
import re
from collections.abc import Sequence

import numpy as np
from etils import epath

from meshmae_preprocess.attributes.landmark_formats import Specimens, make_landmarks
from meshmae_preprocess.attributes.landmarks import Landmarks
from meshmae_preprocess.attributes.table_numbers import is_missing_number, parse_number
from meshmae_preprocess.attributes.table_sheets import Cell, format_cell, read_sheets
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Points

type Rows = dict[int, list[Cell]]  # by row number

SPACE_OF_AXES = {"xyz": "", "lps": "LPS", "ras": "RAS"}
NAME_HEADERS = ("label", "name", "landmark", "lm", "point")
SPECIMEN_HEADERS = ("specimen", "file", "filename", "individual", "sample", "subject")
MAX_TITLE_ROWS = 10
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_UNIT_CELL = re.compile(r"[(\[]?(-|[mcuμµ]?m|units?)?[)\]]?")
_SUMMARY_LABEL = re.compile(r"(totals?|sum|mean|average):?", re.I)
_AXIS_PATTERNS = (
    re.compile(r"(?P<name>.+?)[._ -]?(?P<axis>[xyz])", re.I),
    re.compile(r"(?P<axis>[xyz])[._ -]?(?P<name>.+)", re.I),
)


def read_landmark_table(path: epath.Path) -> Specimens:
    """Reads columns x, y, z with optional names and specimens; or a specimen and then x, y, z of every landmark."""
    [sheet, *_] = read_sheets(path)
    rows = {number: row for number, row in enumerate(sheet.rows, start=1) if any(cell != "" for cell in row)}
    while rows and any(_SUMMARY_LABEL.fullmatch(format_cell(cell)) for cell in rows[max(rows)]):
        rows.popitem()  # a spreadsheet's summary is no landmark
    for number, row in list(rows.items())[:MAX_TITLE_ROWS]:
        header = [_UNIT.sub("", format_cell(cell)) for cell in row]
        folded_header, body = [text.casefold() for text in header], {key: rows[key] for key in rows if key > number}
        if all(_UNIT_CELL.fullmatch(format_cell(cell)) for cell in body.get(number + 1, [0.0])):
            del body[number + 1]
        for axes, space in SPACE_OF_AXES.items():
            if set(axes) <= set(folded_header):
                return _parse_landmark_rows(body, folded_header, [folded_header.index(axis) for axis in axes], space)
        if columns := _find_coordinate_columns(header):
            return _parse_specimen_rows(body, folded_header, columns)
    widths = {max(index + 1 for index, cell in enumerate(row) if cell != "") for row in rows.values()}
    if max(widths, default=0) not in (3, 4):
        raise InputError("it has neither the columns x, y and z, nor those of each landmark, such as 1.x, 1.y and 1.z")
    header = ["name", "x", "y", "z"][-max(widths) :]
    return _parse_landmark_rows(rows, header, [header.index(axis) for axis in "xyz"], "")


def format_landmark_header(landmarks: Landmarks) -> list[str]:
    return [f"{name}.{axis}" for name in landmarks.get_column_names() for axis in "xyz"]


def format_coordinates(positions: Points) -> list[str]:
    """A missing coordinate is NA, as R reads it."""
    return ["NA" if math.isnan(value) else f"{value:.9g}" for value in positions.ravel().tolist()]


def _find_coordinate_columns(header: Sequence[str]) -> dict[str, list[int]]:
    """Returns the x, y and z column of each landmark in a header such as `1.x, 1.y, 1.z` or `x1, y1, z1`."""
    for pattern in _AXIS_PATTERNS:
        axes_by_name: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for index, text in enumerate(header):
            if match := pattern.fullmatch(text):
                axes_by_name[match["name"]][match["axis"].lower()] = index
        if columns := {name: [axes[axis] for axis in "xyz"] for name, axes in axes_by_name.items() if len(axes) == 3}:
            return columns
    return {}


def _parse_landmark_rows(rows: Rows, header: list[str], columns: list[int], space: str) -> Specimens:
    def read_texts(headers: Sequence[str]) -> list[str]:
        column = next((header.index(name) for name in headers if name in header), None)
        return [format_cell(_get_cell(row, column)) for row in rows.values()]

    points = _parse_coordinates(rows, columns)
    points[[text == "0" for text in read_texts(["defined"])]] = np.nan
    names, indices_by_specimen = read_texts(NAME_HEADERS), collections.defaultdict(list)
    for index, specimen in enumerate(read_texts(SPECIMEN_HEADERS)):
        indices_by_specimen[specimen].append(index)
    return {
        specimen: make_landmarks(points[indices].tolist(), (names[index] for index in indices), space)
        for specimen, indices in (indices_by_specimen or {"": []}).items()
    }


def _parse_specimen_rows(rows: Rows, header: list[str], columns: dict[str, list[int]]) -> Specimens:
    specimens, coordinate_columns = {}, [index for indices in columns.values() for index in indices]
    other_columns = sorted(set(range(len(header))) - set(coordinate_columns))
    if not other_columns:
        raise InputError("it has no column that names the specimens")
    name_column = next((index for index in other_columns if header[index] in SPECIMEN_HEADERS), other_columns[0])
    coordinates = _parse_coordinates(rows, coordinate_columns)
    for (number, row), values in zip(rows.items(), coordinates, strict=True):
        if (name := format_cell(_get_cell(row, name_column))) in specimens:
            raise InputError(f"row {number} repeats the specimen {name!r}")
        specimens[name] = make_landmarks(values.reshape(-1, 3).tolist(), columns)
    return specimens


def _get_cell(row: list[Cell], column: int | None) -> Cell:
    return row[column] if column is not None and column < len(row) else ""


def _parse_coordinates(rows: Rows, columns: Sequence[int]) -> np.ndarray:
    """Returns the numbers (rows, columns). Coordinates never group digits, so either separator is the decimal one."""

    def parse_cell(cell: Cell, row_number: int) -> float:
        if is_missing_number(cell):
            return math.nan
        values = parse_number(cell)
        separator = "," if isinstance(cell, str) and cell.rfind(",") > cell.rfind(".") else "."
        if separator not in values:
            raise InputError(f"row {row_number} has the coordinate {format_cell(cell)[:40]!r}, which is not a number")
        return values[separator]

    values = [parse_cell(_get_cell(row, column), number) for number, row in rows.items() for column in columns]
    return np.array(values).reshape(len(rows), len(columns))
