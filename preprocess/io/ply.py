"""Parses Stanford PLY. trimesh reorders polygons, and cannot read binary files with mixed polygon sizes."""

import re
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.kernels import kernel
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io.attributes import cast_parsed_numbers, make_colors, make_numbers
from meshmae_preprocess.io.limits import check_mesh_size
from meshmae_preprocess.io.parsed_mesh import NamedAttribute, ParsedMesh, expand_ranges, triangulate_strips
from meshmae_preprocess.io.text import Statements, parse_statements
from meshmae_preprocess.io.tokenizer import Bytes

HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*ply\s.*?[\r\n][ \t]*end_header[ \t]*(?:\r\n|\n|\r)", re.DOTALL | re.IGNORECASE
)
BYTE_ORDERS: dict[str, Literal["<", ">", "="]] = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
DTYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
COLOR_PROPERTIES = (("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b"))
CORNER_PROPERTIES = ("vertex_indices", "vertex_index")
ASCII_VALUE_BYTES = 8  # An ASCII body is parsed to float64 values, and then read like a binary one.


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    count_dtype: np.dtype | None  # None for a scalar property


class Element(NamedTuple):
    name: str
    row_count: int
    properties: list[Property]


class Column(NamedTuple):
    """The concatenated values of one property over all rows."""

    property: Property
    values: Shaped[np.ndarray, " values"]
    sizes: Int[np.ndarray, " rows"] | None  # None for a scalar property


type Table = list[Column]


def parse(data: bytes) -> ParsedMesh:
    """Reads the `vertex`, `face` and `tristrips` elements, with their scalar properties."""
    header = HEADER.match(data)
    if not header:
        raise InputError("not a PLY mesh: it has no header from 'ply' to 'end_header'")
    encoding, elements = _parse_header(header.group())
    row_counts = {element.name: element.row_count for element in elements}
    check_mesh_size(row_counts.get("vertex", 0), row_counts.get("face", 0))
    if encoding == "ascii":
        tables = _read_ascii_tables(parse_statements(data, header.end()), elements)
    else:
        tables, _ = _read_tables(np.frombuffer(data, np.uint8)[header.end() :], elements, encoding)

    vertex_table, face_table = tables.get("vertex", []), tables.get("face", [])
    vertices = _pop_scalars(vertex_table, ("x", "y", "z"))
    if vertices is None:
        raise InputError("the 'vertex' element has no x, y and z properties")
    attributes = _make_attributes(Level.VERTEX, vertex_table)
    if row_counts.get("face"):
        corners, sizes = _get_corner_lists(face_table, "face")
        attributes += _make_attributes(Level.FACE, face_table)
    elif row_counts.get("tristrips"):
        corners = _triangulate_tristrips(*_get_corner_lists(tables["tristrips"], "tristrips"))
        sizes = np.full(len(corners) // 3, 3)
    else:
        corners = sizes = np.empty(0, np.int64)
    return ParsedMesh(np.stack([column.values for column in vertices], axis=1), corners, sizes, attributes)


def _pop_scalars(table: Table, names: tuple[str, ...]) -> Table | None:
    """Removes and returns the scalar columns with these lowercase names, if all of them exist."""
    columns = {column.property.name.lower(): column for column in table if column.sizes is None}
    if not all(name in columns for name in names):
        return None
    table[:] = [column for column in table if column.property.name.lower() not in names]
    return [columns[name] for name in names]


def _cast_column(column: Column) -> Shaped[np.ndarray, " rows"]:
    """Returns the values in their declared dtype, which those of an ASCII file do not have yet."""
    dtype = column.property.dtype
    return column.values if column.values.dtype == dtype else cast_parsed_numbers(column.values, dtype)


def _make_attributes(level: Level, table: Table) -> list[NamedAttribute]:
    attributes = []
    for names in COLOR_PROPERTIES:
        if channels := _pop_scalars(table, names):
            attributes.append(("colors", make_colors(level, np.stack(list(map(_cast_column, channels)), axis=1))))
            break
    scalars = [column for column in table if column.sizes is None]
    return attributes + [(column.property.name, make_numbers(level, _cast_column(column))) for column in scalars]


def _get_corner_lists(
    table: Table, element_name: str
) -> tuple[Shaped[np.ndarray, " corners"], Int[np.ndarray, " rows"]]:
    for column in table:
        if column.sizes is not None:
            return column.values, column.sizes
    raise InputError(f"the '{element_name}' element has no list named vertex_indices")


def _triangulate_tristrips(
    indices: Shaped[np.ndarray, " indices"], row_sizes: Int[np.ndarray, " rows"]
) -> Shaped[np.ndarray, " corners"]:
    """Splits each row into strips at the index -1, and returns the corners of their triangles."""
    indices = np.insert(indices.astype(np.float64), np.cumsum(row_sizes), -1)
    ends = np.flatnonzero(indices == -1)
    starts = np.concatenate([[0], ends[:-1] + 1])
    return indices[triangulate_strips(starts, ends - starts)].ravel()


def _parse_header(header: bytes) -> tuple[str, list[Element]]:
    """Returns the encoding and the elements that have properties."""
    encoding, elements = "", []

    for line in header.splitlines():
        text = line.decode(errors="backslashreplace")
        tokens = text.split()
        try:
            match text.lower().split():
                case ["format", name, *_]:
                    encoding = name
                case ["element", name, row_count, *_] if int(row_count) >= 0:
                    elements.append(Element(name, int(row_count), []))
                case ["property", "list", count_type, value_type, _, *_]:
                    elements[-1].properties.append(
                        Property(tokens[4], _parse_dtype(value_type, encoding), _parse_dtype(count_type, encoding))
                    )
                case ["property", value_type, _, *_]:
                    elements[-1].properties.append(
                        Property(" ".join(tokens[2:]), _parse_dtype(value_type, encoding), None)
                    )
                case ["element" | "property", *_]:
                    raise ValueError(text)
        except (ValueError, TypeError, LookupError, SyntaxError) as error:
            raise InputError(f"invalid PLY header line {text[:80]!r}") from error
    return encoding, [element for element in elements if element.properties]


def _parse_dtype(name: str, encoding: str) -> np.dtype:
    dtype = np.dtype(DTYPES.get(name, name))
    if dtype.kind not in "iuf":
        raise TypeError(name)
    return dtype.newbyteorder(BYTE_ORDERS[encoding])


def _read_ascii_tables(statements: Statements, elements: list[Element]) -> dict[str, Table]:
    """Reads one row from each line and ignores extra columns, or else reads rows that ignore line breaks."""
    body = statements.values.view(np.uint8)
    row_count = sum(element.row_count for element in elements)
    line_offsets = np.append(statements.value_starts, len(statements.values)) * ASCII_VALUE_BYTES
    try:
        tables, _ = _read_tables(body, elements, "ascii", line_offsets)
        has_extra_rows = statements.is_numeric(row_count)
    except InputError:
        tables, end = _read_tables(body, elements, "ascii")
        has_extra_rows = end < len(body)
        row_count = len(statements.keywords)

    keyword_lines = np.flatnonzero(statements.keywords[:row_count])
    if len(keyword_lines):
        raise statements.make_error(int(keyword_lines[0]), "not a number")
    if has_extra_rows:
        counts = " and ".join(f"{element.row_count:,} {element.name!r}" for element in elements)
        raise InputError(f"wrong counts: the values do not match the header's {counts} rows")
    if not statements.is_number.all():
        _check_coordinates(statements, elements)
    return tables


def _check_coordinates(statements: Statements, elements: list[Element]) -> None:
    """Rejects a coordinate that is not a number. In any other property, such a token is a missing value."""
    if elements and elements[0].name == "vertex":
        lines = np.arange(min(elements[0].row_count, len(statements.keywords)))
        for index, declared in enumerate(elements[0].properties):
            if declared.name.lower() in ("x", "y", "z"):
                statements.get_numbers(lines, np.ones_like(lines), skip=index)


def _read_tables(
    body: Bytes, elements: list[Element], encoding: str, line_offsets: Int[np.ndarray, " lines"] | None = None
) -> tuple[dict[str, Table], int]:
    """Returns each element's table and the end offset. With `line_offsets`, each row starts at its own line."""
    tables, offset = {}, 0
    for element in elements:
        tables[element.name], offset = _read_table(body, offset, element, encoding, line_offsets)
        if line_offsets is not None:
            line_offsets = line_offsets[element.row_count :]
    return tables, offset


def _read_table(
    body: Bytes, offset: int, element: Element, encoding: str, line_offsets: Int[np.ndarray, " lines"] | None
) -> tuple[Table, int]:
    """Returns the scalar columns and the vertex index lists of one element, and its end offset."""
    is_ascii, row_count = encoding == "ascii", element.row_count
    truncation_error = InputError(f"truncated file: it ends before the last of {row_count:,} {element.name!r} rows")
    widths = np.array(
        [(dtype.itemsize, count_dtype.itemsize if count_dtype else 0) for _, dtype, count_dtype in element.properties]
    )
    if is_ascii:
        widths[widths > 0] = ASCII_VALUE_BYTES
    value_widths, count_widths = widths.T
    min_row_bytes = int(np.sum(np.where(count_widths > 0, count_widths, value_widths)))
    if offset + row_count * min_row_bytes > len(body) or (line_offsets is not None and len(line_offsets) <= row_count):
        raise truncation_error

    has_fixed_stride = not count_widths.any() and (
        line_offsets is None
        or np.array_equal(line_offsets[: row_count + 1], offset + min_row_bytes * np.arange(row_count + 1))
    )
    if has_fixed_stride:
        starts = offset + np.cumsum(value_widths) - value_widths
        table = [
            Column(declared, _view_values(body, declared, is_ascii)[start::min_row_bytes][:row_count], None)
            for declared, start in zip(element.properties, starts, strict=True)
        ]
        return table, offset + row_count * min_row_bytes

    body.flags.writeable = False  # Numba then compiles one version for both encodings.
    row_bounds = np.empty(0, np.int64) if line_offsets is None else line_offsets
    offsets, sizes, end = _locate_values(body, offset, row_count, widths, row_bounds, is_ascii, "big" in encoding)
    if end < 0:
        raise truncation_error
    table = []
    for index, declared in enumerate(element.properties):
        if declared.count_dtype is None:
            table.append(Column(declared, _view_values(body, declared, is_ascii)[offsets[index]], None))
        elif declared.name.lower() in CORNER_PROPERTIES:
            offsets_in_list = expand_ranges(np.zeros_like(sizes[index]), sizes[index]) * value_widths[index]
            values = _view_values(body, declared, is_ascii)[np.repeat(offsets[index], sizes[index]) + offsets_in_list]
            table.append(Column(declared, values, sizes[index]))
    return table, end


def _view_values(body: Bytes, declared: Property, is_ascii: bool) -> Shaped[np.ndarray, " offsets"]:
    """Returns an array whose entry i is the value that starts at byte i of the body."""
    dtype = np.dtype(np.float64) if is_ascii else declared.dtype
    return np.ndarray((max(0, len(body) - dtype.itemsize + 1),), dtype, body, strides=(1,))


@kernel
def _locate_values(
    body: Bytes,
    offset: int,
    row_count: int,
    widths: Int[np.ndarray, "properties 2"],
    row_bounds: Int[np.ndarray, " bounds"],
    is_ascii: bool,
    is_big_endian: bool,
) -> tuple[Int[np.ndarray, "properties rows"], Int[np.ndarray, "properties rows"], int]:
    """Returns the byte offset and value count of each property in each row, and the end offset or -1 on overrun.

    `widths` has the bytes of a value and of a list's count. Unless `row_bounds` is empty, row i must lie between its
    entries i and i + 1.
    """
    offsets = np.empty((len(widths), row_count), np.int64)
    sizes = np.empty_like(offsets)
    ascii_values = body[: len(body) // ASCII_VALUE_BYTES * ASCII_VALUE_BYTES].view(np.float64)
    limit = len(body)
    for row in range(row_count):
        if len(row_bounds):
            offset, limit = row_bounds[row], row_bounds[row + 1]
        for index in range(len(widths)):
            value_bytes, count_bytes, size = widths[index, 0], widths[index, 1], 1.0
            if offset + count_bytes > limit:
                return offsets, sizes, -1
            if count_bytes and is_ascii:
                size = ascii_values[offset // ASCII_VALUE_BYTES]
            elif count_bytes:
                size = 0.0
                for byte in range(count_bytes):
                    size = 256 * size + body[offset + (byte if is_big_endian else count_bytes - 1 - byte)]
            offset += count_bytes
            if not 0 <= size * value_bytes <= limit - offset or size != int(size):
                return offsets, sizes, -1
            offsets[index, row], sizes[index, row] = offset, int(size)
            offset += int(size) * value_bytes
    return offsets, sizes, offset
