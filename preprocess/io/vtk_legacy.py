"""Parses legacy `.vtk` files with POLYDATA or an UNSTRUCTURED_GRID of surface cells, in versions up to 5.1."""

import re
import urllib.parse

import numpy as np
from jaxtyping import Int, Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.kernels import kernel
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io import vtk_cells
from meshmae_preprocess.io.attributes import make_colors
from meshmae_preprocess.io.limits import check_mesh_size
from meshmae_preprocess.io.parsed_mesh import ParsedMesh
from meshmae_preprocess.io.vtk_cells import Cells, DataArray

HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*# *vtk[^\r\n]*+(?:\r\n?|\n)[^\r\n]*+"
    rb"\s+(?P<encoding>ascii|binary)\s+dataset\s+(?P<dataset>\w+)",
    re.IGNORECASE,
)
LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n)?")
METADATA = re.compile(rb"\s*+metadata[ \t]*[\r\n]", re.IGNORECASE)
WHITESPACE = re.compile(rb"\s*")
DTYPES = {
    **{"char": "i1", "signed_char": "i1", "short": "i2", "int": "i4", "long": "i8", "vtktypeint64": "i8"},
    **{"unsigned_char": "u1", "unsigned_short": "u2", "unsigned_int": "u4", "unsigned_long": "u8"},
    **{"vtktypeuint64": "u8", "vtktypeint32": "i4", "vtkidtype": "i4", "float": "f4", "double": "f8", "bit": "u1"},
}
POLYDATA_SECTIONS = dict(
    zip(("vertices", "lines", "polygons", "triangle_strips"), vtk_cells.POLYDATA_CELL_TYPES, strict=True)
)
COMPONENT_COUNTS = {
    **{"vectors": 3, "normals": 3, "tensors": 9, "tensors6": 6},
    **{"global_ids": 1, "pedigree_ids": 1, "edge_flags": 1},
}


class _Cursor:
    """Reads keyword lines and the ASCII or big-endian arrays between them."""

    def __init__(self, data: bytes, offset: int, is_binary: bool) -> None:
        self.data, self.offset, self.is_binary = data, offset, is_binary

    def read_line(self) -> str:
        line = LINE.match(self.data, self.offset)
        assert line is not None
        self.offset = line.end()
        return line[1].decode(errors="backslashreplace")

    def read_tokens(self) -> list[str]:
        """Returns the tokens of the next non-empty line, or an empty list at the end of the file."""
        self.offset = self._find_next_token()
        return self.read_line().split()

    def is_at(self, keyword: bytes) -> bool:
        """Whether the next token starts with the lowercase `keyword`."""
        start = self._find_next_token()
        return self.data[start : start + len(keyword)].lower() == keyword

    def read_array(self, type_name: str, rows: int, columns: int = 1) -> Shaped[np.ndarray, "rows columns"]:
        type_name, count = type_name.lower(), rows * columns
        if rows < 0 or columns < 1 or count > 8 * (len(self.data) - self.offset):
            raise InputError(f"truncated file: it cannot contain an array of {rows:,} x {columns:,} values")
        if type_name in ("string", "utf8_string"):
            values = np.array([self._read_string() for _ in range(count)], object)
        elif type_name not in DTYPES:
            raise InputError(f"the VTK data type {type_name[:40]!r} is not supported")
        elif not self.is_binary:
            dtype = np.dtype(DTYPES[type_name])
            values, self.offset = vtk_cells.parse_ascii_array(self.data, self.offset, count, dtype)
        elif type_name == "bit":
            values = np.unpackbits(np.frombuffer(self._read_bytes((count + 7) // 8), np.uint8), count=count)
        else:
            dtype = np.dtype(">" + DTYPES[type_name])
            values = np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype)
        self._skip_metadata(columns)
        return values.reshape(rows, columns)

    def _find_next_token(self) -> int:
        whitespace = WHITESPACE.match(self.data, self.offset)
        assert whitespace is not None
        return whitespace.end()

    def _read_bytes(self, count: int) -> memoryview:
        if count > len(self.data) - self.offset:
            raise InputError(f"truncated file: an array needs {count:,} bytes at offset {self.offset:,}")
        self.offset += count
        return memoryview(self.data)[self.offset - count : self.offset]

    def _read_string(self) -> str:
        if self.offset >= len(self.data):
            raise InputError("truncated file: it ends inside a string array")
        if not self.is_binary:
            return urllib.parse.unquote(self.read_line().strip())
        # The top two bits give the size of the length field, and the remaining bits give the length.
        field_bytes = (8, 4, 2, 1)[self.data[self.offset] >> 6]
        length = int.from_bytes(self._read_bytes(field_bytes)) % 2 ** (8 * field_bytes - 2)
        return bytes(self._read_bytes(length)).decode(errors="backslashreplace")

    def _skip_metadata(self, component_count: int) -> None:
        """Skips the METADATA block after an array, which ends with an empty line."""
        if METADATA.match(self.data, self.offset):
            self.read_tokens()
            while line := self.read_line().strip():
                if line.lower() == "component_names":  # A component without a name has an empty line.
                    for _ in range(min(component_count, len(self.data) - self.offset)):
                        self.read_line()


def parse(data: bytes) -> ParsedMesh:
    """Reads the points, the cells, and all point and cell data."""
    header = HEADER.match(data)
    if not header:
        raise InputError("not a legacy VTK mesh: it has no header from '# vtk DataFile' to 'DATASET'")
    dataset = header["dataset"].decode().upper()
    if dataset not in ("POLYDATA", "UNSTRUCTURED_GRID"):
        raise InputError(f"DATASET {dataset[:40]} is not a surface mesh; expected POLYDATA or UNSTRUCTURED_GRID")
    cursor = _Cursor(data, header.end(), header["encoding"].lower() == b"binary")

    points, cell_types = np.empty((0, 3)), np.empty(0, np.int64)
    sections: dict[int, Cells] = {}
    arrays: dict[str, list[DataArray]] = {"field_data": [], "point_data": [], "cell_data": []}
    association, tuple_count = "field_data", 0
    while tokens := cursor.read_tokens():
        match [tokens[0].lower(), *tokens[1:]]:
            case ["points", count, type_name]:
                check_mesh_size(int(count), 0)
                # Decimal text has more precision than the float32 that most files declare.
                points = cursor.read_array(type_name if cursor.is_binary else "double", int(count), 3)
            case [keyword, count, size] if keyword in POLYDATA_SECTIONS or keyword == "cells":
                cell_type = POLYDATA_SECTIONS.get(keyword, vtk_cells.POLYGON)
                sections[cell_type] = _read_cells(cursor, cell_type, int(count), int(size))
            case ["cell_types", count]:
                cell_types = cursor.read_array("int", int(count))[:, 0]
            case [("point_data" | "cell_data") as association, count]:
                tuple_count = int(count)
            case _:
                arrays[association] += _read_data_arrays(cursor, tokens, tuple_count)

    cells = vtk_cells.join_polydata_cells(sections)
    if dataset == "UNSTRUCTURED_GRID":
        cells = cells._replace(types=cell_types)
    mesh = vtk_cells.convert_cells(points, cells, arrays["point_data"], arrays["cell_data"])
    return mesh._replace(space=vtk_cells.find_space(arrays["field_data"]))


def _read_cells(cursor: _Cursor, cell_type: int, count: int, size: int) -> Cells:
    """Reads the OFFSETS and CONNECTIVITY of version 5, or the length-prefixed cells of earlier versions."""
    check_mesh_size(0, count - 1)
    if cursor.is_at(b"offsets"):
        sizes = vtk_cells.compute_cell_sizes(cursor.read_array(cursor.read_tokens()[-1], count)[:, 0])
        if not cursor.is_at(b"connectivity"):
            raise InputError("truncated file: no CONNECTIVITY follows the OFFSETS")
        connectivity = cursor.read_array(cursor.read_tokens()[-1], size)[:, 0]
    else:
        values = cursor.read_array("int", size)[:, 0]
        size_offsets, end = _locate_cell_sizes(values.astype(np.int64))
        if end != size or len(size_offsets) != count:
            raise InputError(f"wrong counts: {size:,} values do not form the {count:,} declared cells")
        sizes, connectivity = values[size_offsets].astype(np.int64), np.delete(values, size_offsets)
    return Cells(np.full(len(sizes), cell_type), sizes, connectivity)


def _read_data_arrays(cursor: _Cursor, tokens: list[str], tuple_count: int) -> list[DataArray]:
    """Reads the arrays of one section of point, cell or field data, whose first line is `tokens`."""
    color_type = "unsigned_char" if cursor.is_binary else "float"
    match [tokens[0].lower(), *tokens[1:]]:
        case ["field", _, array_count]:
            return _read_field(cursor, int(array_count))
        case ["lookup_table", _, size]:
            cursor.read_array(color_type, int(size), 4)
            return []
        case ["scalars", name, type_name, *width]:
            if cursor.is_at(b"lookup_table"):
                cursor.read_tokens()
            values = cursor.read_array(type_name, tuple_count, int(width[0]) if width else 1)
        case ["color_scalars", name, component_count]:
            # VTK writes every uint8 scalar array in this form, labels included, and in ASCII divides it by 255.
            values = make_colors(Level.FACE, cursor.read_array(color_type, tuple_count, int(component_count))).values
        case ["texture_coordinates", name, component_count, type_name]:
            values = cursor.read_array(type_name, tuple_count, int(component_count))
        case [keyword, name, type_name] if keyword in COMPONENT_COUNTS:
            values = cursor.read_array(type_name, tuple_count, COMPONENT_COUNTS[keyword])
        case _:
            raise InputError(f"expected a VTK section, and found the line {' '.join(tokens)[:80]!r}")
    return [(urllib.parse.unquote(name), values)]


def _read_field(cursor: _Cursor, array_count: int) -> list[DataArray]:
    arrays = []
    for _ in range(array_count):
        match tokens := cursor.read_tokens():
            case [name, component_count, tuple_count, type_name]:
                values = cursor.read_array(type_name, int(tuple_count), int(component_count))
                arrays.append((urllib.parse.unquote(name), values))
            case ["NULL_ARRAY"]:
                pass
            case _:
                raise InputError(f"expected a FIELD array, and found the line {' '.join(tokens)[:80]!r}")
    return arrays


@kernel
def _locate_cell_sizes(values: Int[np.ndarray, " values"]) -> tuple[Int[np.ndarray, " cells"], int]:
    """Returns the offsets of the length prefixes, and the offset after the last valid cell."""
    offsets = np.empty(len(values), np.int64)
    offset = count = 0
    while offset < len(values) and 0 <= values[offset] < len(values) - offset:
        offsets[count] = offset
        count += 1
        offset += values[offset] + 1
    return offsets[:count], offset
