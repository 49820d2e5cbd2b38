"""Gives a dataset's shapes the classes, targets, groups, splits and inputs that a config names. Nothing is remeshed."""

import copy
import dataclasses
from typing import NamedTuple

import numpy as np

from meshmae_jax.data.mesh_inputs import SIZE_INPUT
from meshmae_jax.data.source import DataSource, ShapeIndex
from meshmae_jax.data.splits import SPLIT_NAMES, merge_groups
from meshmae_jax.types import NO_LABEL
from meshmae_preprocess.attributes.table import Table, read_table
from meshmae_preprocess.dataset.discovery.directory_names import SPLIT_WORDS
from meshmae_preprocess.dataset.metadata import hash_json
from meshmae_preprocess.errors import InputError, format_count
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level

MAX_INTEGER_CLASSES = 20  # with more distinct whole numbers, a column is a quantity unless the task takes classes


class ColumnRequest(NamedTuple):
    """The config's `data.*` fields of these names."""

    table: str = ""
    target: str = ""
    group: str = ""
    split: str = ""
    inputs: str | None = None


class JoinedSource(NamedTuple):
    source: DataSource
    attribute_inputs: str | None  # the stored attributes among `data.inputs`
    uses_size: bool
    fingerprint: str  # of the cells that the run uses
    messages: list[str]


def join_columns(source: DataSource, request: ColumnRequest, target_kind: Kind | None) -> JoinedSource:
    """Returns a copy of `source` with the requested columns. Without a `target_kind`, the cells decide it."""
    source, stored_names = copy.copy(source), source.attribute_names
    table = read_table(request.table, source.shapes.files) if request.table else None
    messages = table.describe() if table else []
    for name in ("group", "split"):
        if getattr(request, name) and not table:
            raise InputError(f"data.{name}={getattr(request, name)} names a column, and data.table is not set")
    if table and request.split:
        messages += _set_splits(source, table, request.split)
    if table and request.group:
        _set_groups(source, table, request.group)

    target_names = parse_names(request.target)
    if target_names and set(target_names) <= set(stored_names) and target_kind != Kind.CATEGORY:
        source.targets = Attribute(Level.VERTEX, Kind.NUMBER, np.empty(0), names=tuple(target_names))
    elif table and target_names:
        messages += _set_targets(source, table, table.find_columns(request.target), target_kind)
    elif target_names:
        raise InputError(
            f"data.target={request.target} is no stored attribute; set data.table for a column or, for a value on "
            "each vertex, pass --attributes when you preprocess"
        )

    input_names = parse_names(request.inputs or "")
    is_column = {name: bool(table) and name not in (*stored_names, SIZE_INPUT) for name in input_names}
    if table:
        columns = table.find_columns(",".join(name for name in input_names if is_column[name]))
        source.input_columns = {name: read_cells(table, name, table.is_numeric(name)) for name in columns}
    attributes = [name for name in input_names if not is_column[name] and name != SIZE_INPUT]
    targets = table.find_columns(request.target) if table and not set(target_names) <= set(stored_names) else ()
    for name in {*source.input_columns, *attributes} & {*(targets or target_names)}:
        raise InputError(f"{name!r} is in both data.target and data.inputs, so the model would receive its target")
    return JoinedSource(
        source,
        None if request.inputs is None else ",".join(attributes),
        SIZE_INPUT in input_names,
        _compute_fingerprint(source) if table else "",
        messages,
    )


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def read_cells(table: Table, column: str, is_numeric: bool) -> list[float] | list[str]:
    return table.get_numbers(column).tolist() if is_numeric else table.get_texts(column)


def _set_splits(source: DataSource, table: Table, column: str) -> list[str]:
    texts = table.get_texts(column, ignore_case=True)
    for row, text in zip(table.row_numbers, texts, strict=True):
        if text and text not in SPLIT_WORDS:
            raise InputError(
                f"{table.path}: row {row} of column {column!r} has {text!r}, not train, validation or test"
            )
    splits = np.array([SPLIT_WORDS.get(text, "") for text in texts], "U10")
    if "train" not in splits:  # the column marks only the held-out meshes
        splits[(splits == "") & (table.row_numbers > 0)] = "train"
    source.shapes = dataclasses.replace(source.shapes, splits=splits)
    counts = [f"{name} ({count:,})" for name in SPLIT_NAMES if (count := np.count_nonzero(splits == name))]
    skipped_count = int(np.count_nonzero(splits == ""))
    skipped = f"; skipped {format_count(skipped_count, 'mesh', 'meshes')} without one" if skipped_count else ""
    return [f"splits from column {column!r}: {', '.join(counts)}{skipped}"]


def _set_groups(source: DataSource, table: Table, column: str) -> None:
    """A shape with an empty cell is a group of its own."""
    shapes, texts, first_shapes = source.shapes, table.get_texts(column), dict[str, int]()
    group_ids = np.arange(len(texts))
    for shape, text in enumerate(texts):
        if text and shapes.splits[shape]:
            group_ids[shape] = first = first_shapes.setdefault(text, shape)
            if shapes.splits[first] != shapes.splits[shape]:
                rows = (f"row {table.row_numbers[index]} is in {shapes.splits[index]}" for index in (first, shape))
                raise InputError(
                    f"{table.path}: the group {text!r} of column {column!r} spans two splits: {' and '.join(rows)}; "
                    "put all its meshes into one"
                )
    source.shapes = dataclasses.replace(shapes, group_ids=merge_groups(shapes.group_ids, group_ids))


def _set_targets(source: DataSource, table: Table, columns: tuple[str, ...], kind: Kind | None) -> list[str]:
    is_quantity = len(columns) > 1 or _is_quantity(table, columns[0])
    if kind == Kind.NUMBER or (kind is None and is_quantity):
        values = np.column_stack([table.get_numbers(column) for column in columns])
        source.targets = Attribute(Level.MESH, Kind.NUMBER, values, np.isfinite(values).any(axis=1), columns)
        counts = np.isfinite(values).sum(axis=0)
        return ["numbers: " + ", ".join(f"{name} ({count:,})" for name, count in zip(columns, counts, strict=True))]
    if len(columns) > 1:
        raise InputError(f"data.target has {len(columns)} columns, and classes come from one; for numbers use regress")
    texts = table.get_texts(columns[0])
    source.class_names = tuple(sorted(set(texts) - {""}))
    if is_quantity and 2 * len(source.class_names) > np.count_nonzero(texts):
        raise InputError(f"the column {columns[0]!r} has {len(source.class_names):,} distinct numbers; use regress")
    indices = {name: index for index, name in enumerate(source.class_names)}
    labels = np.array([indices.get(text, NO_LABEL) for text in texts])
    source.shapes = dataclasses.replace(source.shapes, labels=labels)
    counts = np.bincount(labels[labels != NO_LABEL])
    return ["classes: " + ", ".join(f"{name} ({count:,})" for name, count in zip(indices, counts, strict=True))]


def _is_quantity(table: Table, column: str) -> bool:
    if not table.is_numeric(column):
        return False
    distinct = {text for text in table.get_texts(column, ignore_case=True) if text}
    is_fractional = any(character in text for text in distinct for character in ".,")
    return is_fractional or len(distinct) > MAX_INTEGER_CLASSES


def _compute_fingerprint(source: DataSource) -> str:
    shapes: ShapeIndex = source.shapes
    arrays = shapes.splits, shapes.labels, shapes.group_ids, source.targets.values if source.targets else np.empty(0)
    return hash_json([[array.tolist() for array in arrays], source.class_names, source.input_columns])
