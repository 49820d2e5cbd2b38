"""Writes OBJ, binary PLY and VTP files, with vertices and faces in the order given."""

import base64
import os
import re
from collections.abc import Mapping
from xml.etree import ElementTree

import numpy as np
from etils import epath
from jaxtyping import UInt8

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.filesystem import write_atomically
from meshmae_preprocess.geometry.mesh import Mesh

type Arrays = Mapping[str, np.ndarray]

PLY_COLOR_PROPERTIES = "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))


def write_mesh(
    path: str | os.PathLike[str],
    mesh: Mesh,
    face_colors: UInt8[np.ndarray, "faces 3"] | None = None,
    vertex_colors: UInt8[np.ndarray, "vertices 3"] | None = None,
    space: str = "",
) -> None:
    """Writes a mesh atomically, without loss of precision.

    Args:
      path: The output file. Its suffix, `.obj` or `.ply`, selects the format.
      mesh: The vertices and triangles. Without faces, it is written as a point cloud.
      face_colors: uint8 (faces, 3) colors, which only PLY stores.
      vertex_colors: uint8 (vertices, 3) colors, which only PLY stores.
      space: 3D Slicer's coordinate system, "RAS" or "LPS", to declare in a comment.
    """
    file = epath.Path(path)
    write_atomically(file, encode_mesh(mesh, file.suffix, face_colors, vertex_colors, space))


def encode_mesh(
    mesh: Mesh,
    suffix: str,
    face_colors: UInt8[np.ndarray, "faces 3"] | None = None,
    vertex_colors: UInt8[np.ndarray, "vertices 3"] | None = None,
    space: str = "",
    face_arrays: Arrays | None = None,
    vertex_arrays: Arrays | None = None,
) -> bytes:
    """Returns the bytes that `write_mesh` writes to a file with this suffix. PLY stores the arrays as properties."""
    if suffix.lower() == ".obj":
        text = f"# SPACE={space}\n" if space else ""
        text += "v %r %r %r\n" * len(mesh.vertices) % tuple(mesh.vertices.ravel().tolist())
        text += "f %d %d %d\n" * len(mesh.faces) % tuple((mesh.faces + 1).ravel().tolist())
        return text.encode()
    if suffix.lower() != ".ply":
        raise InputError(f"cannot write a mesh with the suffix {suffix!r}; use .obj or .ply")
    comment = f"comment SPACE={space}\n" if space else ""
    vertex_lines, vertex_columns = _convert_properties(vertex_arrays)
    face_lines, face_columns = _convert_properties(face_arrays)
    header = (
        f"ply\nformat binary_little_endian 1.0\n{comment}element vertex {len(mesh.vertices)}\n"
        "property double x\nproperty double y\nproperty double z\n"
        f"{'' if vertex_colors is None else PLY_COLOR_PROPERTIES}{vertex_lines}"
        f"element face {len(mesh.faces)}\nproperty list uchar int vertex_indices\n"
        f"{'' if face_colors is None else PLY_COLOR_PROPERTIES}{face_lines}end_header\n"
    )
    vertices = _pack_rows(mesh.vertices.astype("<f8"), vertex_colors, *vertex_columns)
    faces = _pack_rows(np.full((len(mesh.faces), 1), 3, np.uint8), mesh.faces.astype("<i4"), face_colors, *face_columns)
    return header.encode() + vertices + faces


def _convert_properties(arrays: Arrays | None) -> tuple[str, list[np.ndarray]]:
    """Returns the header lines and the columns of PLY properties. The format has no 64-bit integers."""
    lines, columns = "", []
    for name, values in (arrays or {}).items():
        is_int32 = values.dtype.kind in "iub" and np.array_equal(values, values.astype(np.int32))
        type_name, dtype = (
            ("int", "<i4") if is_int32 else ("float", "<f4") if values.dtype == np.float32 else ("double", "<f8")
        )
        lines += f"property {type_name} {re.sub(r'[^!-~]', '_', name)}\n"
        columns.append(values.astype(dtype)[:, None])
    return lines, columns


def encode_vtp(mesh: Mesh, face_arrays: Arrays, vertex_arrays: Arrays, space: str = "") -> bytes:
    """Returns a VTK XML PolyData file. An array has one value, or one row, for each triangle or vertex."""
    root = ElementTree.Element(
        "VTKFile", type="PolyData", version="1.0", byte_order="LittleEndian", header_type="UInt64"
    )
    poly_data = ElementTree.SubElement(root, "PolyData")
    if space:
        attributes = {"type": "String", "Name": "SPACE", "NumberOfTuples": "1", "format": "ascii"}
        array = ElementTree.SubElement(ElementTree.SubElement(poly_data, "FieldData"), "Array", attributes)
        array.text = " ".join(map(str, [*space.encode(), 0]))
    counts = {"NumberOfPoints": str(len(mesh.vertices)), "NumberOfPolys": str(len(mesh.faces))}
    piece = ElementTree.SubElement(poly_data, "Piece", counts)
    polygons = {"connectivity": mesh.faces.ravel(), "offsets": 3 * np.arange(1, len(mesh.faces) + 1, dtype=np.int32)}
    sections = {
        "PointData": vertex_arrays,
        "CellData": face_arrays,
        "Points": {"Points": mesh.vertices},
        "Polys": polygons,
    }
    for tag, arrays in sections.items():
        section = ElementTree.SubElement(piece, tag)
        for name, values in arrays.items():
            type_name = {"f": "Float", "i": "Int"}.get(values.dtype.kind, "UInt") + str(8 * values.itemsize)
            attributes = {
                "type": type_name,
                "Name": name,
                "NumberOfComponents": str(values[0].size),
                "format": "binary",
            }
            data = values.astype(values.dtype.newbyteorder("<")).tobytes()
            encoded = base64.b64encode(len(data).to_bytes(8, "little") + data)
            ElementTree.SubElement(section, "DataArray", attributes).text = encoded.decode()
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _pack_rows(*arrays: np.ndarray | None) -> bytes:
    """Interleaves the bytes of the arrays' rows, skipping the arrays that are None."""
    return np.hstack([np.ascontiguousarray(array).view(np.uint8) for array in arrays if array is not None]).tobytes()
