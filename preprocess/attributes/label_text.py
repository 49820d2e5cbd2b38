"""Parses text label files: one value for each line, delimited tables, and lists of faces under part names."""

import contextlib
import csv
import itertools
import re

import numpy as np
from jaxtyping import Int

from meshmae_preprocess.attributes.label_columns import (
    LabelColumn,
    LabelFile,
    NotLabelsError,
    convert_tokens,
    infer_level,
    is_missing,
    is_number,
    rank_label_name,
    select_label_name,
)
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level

MAX_HEADER_ROWS = 10
MAX_COLUMNS = 64
MIN_DISTINCT_INDEX_FRACTION = 0.9  # a face list repeats few numbers, whereas a column of labels repeats most

_COMMENT = re.compile(r"(?:^|(?<=\s))#(?!N/A|[0-9a-fA-F]{6}\s*$).*|(?<=\d)#.*", re.MULTILINE)
_INDEX_LINE = re.compile(r"[0-9][0-9\s,;]*+")
_INDEX_HEADER = re.compile(r"(?:face|cell|triangle|polygon|vertex|point)?[\W_]*(?:id|index|idx|no|number)?")
_NAME_HEADER = re.compile(r"(?:(?:part|region|label)[\W_]*name|part|region|name)s?")


def parse_label_text(data: bytes) -> LabelFile:
    """Parses a `.seg`, `.eseg`, `.txt`, `.csv` or `.tsv` file.

    Raises:
        NotLabelsError: If the file contains other data.
        InputError: If it contains malformed labels.
    """
    if b"\0" in data:
        raise InputError("the file is not UTF-8 text; save it as UTF-8")
    text = "\n".join(data.decode("utf-8-sig", "backslashreplace").splitlines())
    if "#" in text:
        text = _COMMENT.sub("", text)
    lines = [line for line in text.split("\n") if line.strip(" \t,;\xa0")]
    if not lines:
        raise NotLabelsError("the file is empty")
    if face_lists := _parse_face_lists(lines):
        return LabelFile({"": face_lists}, "")
    try:
        header, columns = _split_columns(lines)
    except csv.Error as error:
        raise NotLabelsError(str(error)) from error
    if len(columns) == 1:
        column = convert_tokens(columns[0])
        return LabelFile({header[0]: column._replace(level=infer_level(header[0]))}, header[0])
    return _parse_table(header, columns)


def _parse_face_lists(lines: list[str]) -> LabelColumn | None:
    """Parses the Princeton format, in which a part's name precedes its faces. Returns None for other formats."""
    if _INDEX_LINE.fullmatch(lines[0].strip()) or is_number(lines[0].strip()):
        return None
    name_ids: dict[str, int] = {}
    face_tokens: list[str] = []
    values: list[int] = []
    name_count = name_id = 0
    for line in map(str.strip, lines):
        if _INDEX_LINE.fullmatch(line):
            tokens = re.findall(r"[0-9]+", line)
            face_tokens += tokens
            values += [name_id] * len(tokens)
        else:
            name_id = name_ids.setdefault(line.strip('",;: \t'), len(name_ids))
            name_count += 1
    is_list = (
        len(face_tokens) > name_count
        and (name_count > 1 or len(face_tokens) >= len(lines))  # else a column of indices under a header
        and len(set(face_tokens)) >= MIN_DISTINCT_INDEX_FRACTION * len(face_tokens)
        and max(map(len, face_tokens)) < 10
        and not any(map(_is_table_row, name_ids))
    )
    if not is_list:
        return None
    valid = np.array([not is_missing(name) for name in name_ids])[values]
    indices = np.array(face_tokens, np.int64)
    return LabelColumn(np.array(values), valid, tuple(name_ids), Level.FACE, indices, first_index=1)


def _is_table_row(line: str) -> bool:
    """Returns whether a line that is no list of indices has numbers or a header's names, which a part's name lacks."""
    cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", line)]
    return all(map(is_number, line.split())) or any(
        is_number(cell) or rank_label_name(cell) is not None for cell in cells
    )


def _split_columns(lines: list[str]) -> tuple[list[str], list[list[str]]]:
    """Returns the header, which is all "" if the file has none, and the cells of each column that is not empty."""
    typical_line = lines[len(lines) // 2].strip()
    delimiter = next((character for character in "\t;,|" if character in typical_line), None)
    if delimiter is None and " " in typical_line and is_number(typical_line.split()[0]):
        rows = [line.split() for line in lines]
    elif delimiter is None:  # one column, which is the common case and needs no list for each row
        return _split_single_column([line.strip(' \t",;\xa0') for line in lines])
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader]

    header_count = _count_header_rows(rows)
    header, rows = rows[header_count - 1] if header_count else [], rows[header_count:]
    if len(rows) == 1:  # all labels on one line
        return [""], [rows[0] if rows[0][-1] else rows[0][:-1]]
    if max(map(len, rows)) > MAX_COLUMNS:
        raise NotLabelsError(f"the table has more than {MAX_COLUMNS} columns")
    columns = [list(column) for column in itertools.zip_longest(*rows, fillvalue="")]
    header = (header + [""] * len(columns))[: len(columns)]
    used = [index for index, column in enumerate(columns) if any(column)] or [0]
    return [header[index] for index in used], [columns[index] for index in used]


def _split_single_column(cells: list[str]) -> tuple[list[str], list[list[str]]]:
    header_count = _count_header_rows([[cell] for cell in cells[: 4 * MAX_HEADER_ROWS]])
    return [cells[header_count - 1] if header_count else ""], [cells[header_count:]]


def _count_header_rows(rows: list[list[str]]) -> int:
    """Counts the leading titles and the header: the rows with text where a typical row has numbers."""
    typical_row = rows[len(rows) // 2]
    numeric_columns = [index for index, cell in enumerate(typical_row) if is_number(cell)]
    if not numeric_columns:  # a column of part names, whose header is recognizable only by its text
        for index, row in enumerate(rows[: min(MAX_HEADER_ROWS, len(rows) - 1)]):
            if any(rank_label_name(cell) is not None or _NAME_HEADER.fullmatch(cell.lower()) for cell in row):
                return index + 1
        return 0
    header_count = 0
    for index, row in enumerate(rows[:MAX_HEADER_ROWS]):
        cells = [row[column] for column in numeric_columns if column < len(row)]
        is_pandas_header = index == 0 and len(row) > 1 and row == ["", *map(str, range(len(row) - 1))]
        if any(map(is_number, cells)) and not is_pandas_header:
            break
        if not all(map(is_missing, cells)) or not cells:
            header_count = index + 1
    return min(header_count, len(rows) - 1)


def _parse_table(header: list[str], cells: list[list[str]]) -> LabelFile:
    """Parses a table that has label columns, and optionally a column of face or vertex indices."""
    names = [name or f"column{index + 1}" for index, name in enumerate(header)]
    value_cells = dict(zip(names, cells, strict=True))
    index_name, indices = _find_index_column(header, names, cells)
    value_cells.pop(index_name, None)

    label_name = select_label_name(list(value_cells))
    if indices is not None:
        label_name = label_name or next((name for name in value_cells if _NAME_HEADER.fullmatch(name.lower())), None)
        label_name = next(iter(value_cells)) if len(value_cells) == 1 else label_name
    columns = {}
    for name, tokens in value_cells.items():
        # Errors matter only in the label column. The others may be coordinates or comments.
        with contextlib.nullcontext() if name == label_name else contextlib.suppress(InputError):
            level = infer_level(index_name) or infer_level(name)
            columns[name] = convert_tokens(tokens)._replace(level=level, indices=indices)
    if not columns:
        raise NotLabelsError(f"none of the {len(cells)} columns contains integers or names")
    if not any(header) and len(columns) == 1 and len(value_cells) == 4:  # x, y, z and a label
        [label_name] = columns
    return LabelFile(columns, label_name)


def _find_index_column(
    header: list[str], names: list[str], cells: list[list[str]]
) -> tuple[str, Int[np.ndarray, " rows"] | None]:
    """Returns the name and the values of the column that identifies faces or vertices, or ("", None)."""
    positions = [index for index, name in enumerate(header) if _INDEX_HEADER.fullmatch(name.lower())]
    for position in sorted(positions, key=lambda index: infer_level(header[index]) is None):
        states_level = infer_level(header[position]) is not None
        if not header[position] and position > 0:
            continue
        try:
            indices = _convert_indices(cells[position])
        except InputError as error:
            has_label_header = select_label_name(header) or len(cells) == 2
            if states_level and has_label_header and not isinstance(error, NotLabelsError):
                raise InputError(f"the column {header[position]}: {error}") from error
            continue
        is_unique = len(np.unique(indices)) == len(indices)
        is_complete = is_unique and indices.min() <= 1 and np.ptp(indices) == len(indices) - 1
        if states_level or is_complete or (is_unique and len(cells) == 2):
            return names[position], indices
    return "", None


def _convert_indices(tokens: list[str]) -> Int[np.ndarray, " rows"]:
    column = convert_tokens(tokens)
    if column.names:
        raise NotLabelsError("indices must be integers")
    is_index = column.valid & (column.values >= 0)
    if not is_index.all():
        raise InputError(f"value {is_index.argmin() + 1:,} is {tokens[is_index.argmin()]!r}, which is not an index")
    return column.values
