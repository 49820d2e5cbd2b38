"""Parses VTK's XML formats for polygonal data (`.vtp`) and for unstructured grids of surface cells (`.vtu`)."""

import base64
import lzma
import re
import zlib
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from jaxtyping import Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import vtk_cells
from meshmae_preprocess.io.limits import check_decoded_size, check_mesh_size, reject_doctype
from meshmae_preprocess.io.parsed_mesh import ParsedMesh
from meshmae_preprocess.io.scene import concatenate_meshes
from meshmae_preprocess.io.vtk_cells import Cells, DataArray

APPENDED_DATA = re.compile(rb"<AppendedData\b([^<>]*)>\s*_")
POLYDATA_SECTIONS = dict(zip(("Verts", "Lines", "Polys", "Strips"), vtk_cells.POLYDATA_CELL_TYPES, strict=True))
NUMERIC_TYPE = re.compile(r"U?Int(8|16|32|64)|Float(32|64)")


class _TreeBuilder(ElementTree.TreeBuilder):
    doctype = staticmethod(reject_doctype)


class _ByteStream:
    """Sequential reads of raw or base64 data."""

    def __init__(self, data: memoryview, is_base64: bool) -> None:
        self._data, self._is_base64, self._decoded = data, is_base64, b""

    def read(self, count: int) -> bytes:
        """Decodes whole base64 groups, so a header can be padded separately from its data or encoded with it."""
        missing_count = max(count - len(self._decoded), 0)
        stored_count = 4 * ((missing_count + 2) // 3) if self._is_base64 else missing_count
        chunk, self._data = self._data[:stored_count], self._data[stored_count:]
        available = self._decoded + (base64.b64decode(chunk) if self._is_base64 else bytes(chunk))
        if len(available) < count:
            raise InputError(f"truncated file: an array needs {count:,} bytes, and has {len(available):,}")
        self._decoded = available[count:]
        return available[:count]


class _ArrayDecoder:
    """Decodes the ASCII, inline and appended arrays of one file."""

    def __init__(self, root: Element, appended_data: memoryview, is_appended_base64: bool, file_bytes: int) -> None:
        self._byte_order: Literal["<", ">"] = ">" if root.get("byte_order") == "BigEndian" else "<"
        self._header_dtype = np.dtype(self._byte_order + ("u8" if root.get("header_type") == "UInt64" else "u4"))
        self._compressor = root.get("compressor")
        self._appended_data, self._is_appended_base64 = appended_data, is_appended_base64
        self._file_bytes, self._decoded_bytes = file_bytes, 0

    def decode(self, array: Element, tuple_count: int) -> Shaped[np.ndarray, "tuples components"]:
        """Returns the array's values. Strings have the dtype `object`."""
        width, type_name = int(array.get("NumberOfComponents") or 1), array.attrib["type"]
        count, is_ascii = tuple_count * width, array.get("format", "ascii") == "ascii"
        if tuple_count < 0 or width < 1:
            raise InputError(f"the array {array.get('Name')!r:.40} has the invalid shape ({tuple_count}, {width})")
        if type_name == "String":
            data = bytes(int(code) % 256 for code in _get_text(array).split()) if is_ascii else self._read_binary(array)
            values = np.array(data.decode(errors="backslashreplace").split("\0", count)[:count], object)
        elif type_name != "Bit" and not NUMERIC_TYPE.fullmatch(type_name):
            raise InputError(f"the VTK data type {type_name[:40]!r} is not supported")
        elif is_ascii:
            dtype = np.dtype("uint8" if type_name == "Bit" else type_name.lower())
            values, _ = vtk_cells.parse_ascii_array(_get_text(array), 0, count, dtype)
        elif type_name == "Bit":
            values = np.unpackbits(np.frombuffer(self._read_binary(array), np.uint8))[:count]
        else:
            dtype = np.dtype(type_name.lower()).newbyteorder(self._byte_order)
            values = np.frombuffer(self._read_binary(array) if count else b"", dtype)
        if len(values) != count:
            raise InputError(
                f"wrong counts: the array {array.get('Name')!r:.40} has {len(values):,} values, expected {count:,}"
            )
        return values.reshape(tuple_count, width)

    def _read_binary(self, array: Element) -> bytes:
        if array.get("format") == "appended":
            offset = int(array.attrib["offset"])
            stream = _ByteStream(self._appended_data[offset:], self._is_appended_base64)
        else:
            stream = _ByteStream(memoryview(b"".join(_get_text(array).split())), is_base64=True)
        if not self._compressor:
            (size,) = self._read_header(stream, 1)
            self._reserve(size)
            return stream.read(size)

        block_count, block_size, last_block_size = self._read_header(stream, 3)
        compressed_sizes = self._read_header(stream, block_count)
        sizes = [block_size] * (block_count - 1) + [last_block_size or block_size] if block_count else []
        self._reserve(sum(sizes) + sum(compressed_sizes))
        blocks = zip(compressed_sizes, sizes, strict=True)
        return b"".join(_decompress(self._compressor, stream.read(stored), size) for stored, size in blocks)

    def _read_header(self, stream: _ByteStream, count: int) -> list[int]:
        return np.frombuffer(stream.read(count * self._header_dtype.itemsize), self._header_dtype).tolist()

    def _reserve(self, byte_count: int) -> None:
        self._decoded_bytes += byte_count
        check_decoded_size(self._decoded_bytes, self._file_bytes)


def parse(data: bytes) -> ParsedMesh:
    """Reads all pieces in order, with their point and cell data."""
    # Appended raw data is not valid XML, so the parser receives only the text before it.
    appended = APPENDED_DATA.search(data)
    try:
        xml = data[: appended.start()] + b"</VTKFile>" if appended else data
        root = ElementTree.fromstring(xml.lstrip(), ElementTree.XMLParser(target=_TreeBuilder()))
    except ElementTree.ParseError as error:
        raise InputError(f"truncated file or invalid XML: {error}") from error
    dataset_type = root.get("type")
    if root.tag != "VTKFile" or dataset_type not in ("PolyData", "UnstructuredGrid"):
        raise InputError(f"not a VTK surface mesh: type={dataset_type!r:.40}, expected PolyData or UnstructuredGrid")
    appended_data = memoryview(data)[appended.end() if appended else len(data) :]
    decoder = _ArrayDecoder(root, appended_data, appended is not None and b"base64" in appended[1], len(data))

    mesh = concatenate_meshes([_read_piece(decoder, piece) for piece in root.iterfind(f"{dataset_type}/Piece")])
    space_arrays = root.iterfind(f"{dataset_type}/FieldData/*[@Name='SPACE'][@type='String']")
    return mesh._replace(space=vtk_cells.find_space([("SPACE", decoder.decode(array, 1)) for array in space_arrays]))


def _read_piece(decoder: _ArrayDecoder, piece: Element) -> ParsedMesh:
    point_count = int(piece.get("NumberOfPoints", 0))
    cell_counts = {name: int(piece.get(f"NumberOf{name}", 0)) for name in (*POLYDATA_SECTIONS, "Cells")}
    check_mesh_size(point_count, sum(cell_counts.values()))
    points = decoder.decode(_find_array(piece, "Points/DataArray"), point_count) if point_count else np.empty((0, 3))
    if points.shape[1] != 3 or points.dtype == object:
        raise InputError("the Points array must have three numeric components")

    if cell_counts["Cells"]:
        types = decoder.decode(_find_array(piece, "Cells/DataArray[@Name='types']"), cell_counts["Cells"])[:, 0]
        cells = _read_cells(decoder, piece, "Cells", vtk_cells.POLYGON)._replace(types=types)
    else:
        sections = {
            cell_type: _read_cells(decoder, piece, name, cell_type)
            for name, cell_type in POLYDATA_SECTIONS.items()
            if cell_counts[name]
        }
        cells = vtk_cells.join_polydata_cells(sections)
    point_arrays = _read_data_arrays(decoder, piece, "PointData", point_count)
    cell_arrays = _read_data_arrays(decoder, piece, "CellData", len(cells.sizes))
    return vtk_cells.convert_cells(points, cells, point_arrays, cell_arrays)


def _read_cells(decoder: _ArrayDecoder, piece: Element, section: str, cell_type: int) -> Cells:
    count = int(piece.attrib[f"NumberOf{section}"])
    ends = decoder.decode(_find_array(piece, f"{section}/DataArray[@Name='offsets']"), count)[:, 0]
    sizes = vtk_cells.compute_cell_sizes(np.insert(ends, 0, 0))
    connectivity = decoder.decode(_find_array(piece, f"{section}/DataArray[@Name='connectivity']"), int(sizes.sum()))
    return Cells(np.full(count, cell_type), sizes, connectivity[:, 0])


def _read_data_arrays(decoder: _ArrayDecoder, piece: Element, section: str, tuple_count: int) -> list[DataArray]:
    arrays = [array for array in piece.iterfind(f"{section}/*") if array.tag in ("DataArray", "Array")]
    return [
        (array.get("Name") or f"array_{index}", decoder.decode(array, tuple_count))
        for index, array in enumerate(arrays)
    ]


def _find_array(piece: Element, path: str) -> Element:
    array = piece.find(path)
    if array is None:
        raise InputError(f"a Piece has no {path}")
    return array


def _get_text(array: Element) -> bytes:
    """Returns an inline array's data, which can precede or follow its InformationKey children."""
    return " ".join([array.text or "", *(child.tail or "" for child in array)]).encode()


def _decompress(compressor: str, block: bytes, size: int) -> bytes:
    """Decompresses one block, and never produces much more than the declared `size`."""
    try:
        if compressor == "vtkZLibDataCompressor":
            data = zlib.decompressobj().decompress(block, size + 1)
        elif compressor == "vtkLZMADataCompressor":
            data = lzma.LZMADecompressor(memlimit=2**28).decompress(block, size + 1)
        elif compressor == "vtkLZ4DataCompressor":
            data = _decompress_lz4(block, size)
        else:
            raise InputError(f"the compressor {compressor[:40]!r} is not supported")
    except (zlib.error, lzma.LZMAError) as error:
        raise InputError(f"corrupt compressed data: {error}") from error
    if len(data) != size:
        raise InputError(f"corrupt compressed data: a block does not have its declared {size:,} bytes")
    return data


def _decompress_lz4(block: bytes, size: int) -> bytes:
    import lz4.block  # Few files need it.

    try:
        return lz4.block.decompress(block, uncompressed_size=size)
    except lz4.block.LZ4BlockError as error:
        raise InputError(f"corrupt compressed data: {error}") from error
