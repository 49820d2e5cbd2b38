"""Selects the parser for a mesh file, and reports its errors and notices."""

import contextlib
import os
import re
from collections.abc import Iterator

import numpy as np
from etils import epath

from meshmae_preprocess.errors import InputError, escape_filename, format_count, format_error, logger
from meshmae_preprocess.geometry.mesh import Mesh, MeshFile
from meshmae_preprocess.io import gltf, obj, off, ply, stl, three_mf, vtk_legacy, vtk_xml
from meshmae_preprocess.io.gltf_data import GltfData
from meshmae_preprocess.io.limits import MAX_FILE_BYTES, SizeLimitError
from meshmae_preprocess.io.parsed_mesh import ParsedMesh
from meshmae_preprocess.io.validation import build_mesh_file

PARSERS = {
    ".obj": obj.parse,
    ".off": off.parse,
    ".ply": ply.parse,
    ".stl": stl.parse,
    ".vtk": vtk_legacy.parse,
    ".vtp": vtk_xml.parse,
    ".vtu": vtk_xml.parse,
    ".3mf": three_mf.parse,
}
GLTF_SUFFIXES = (".glb", ".gltf")  # These files can refer to others, so their parser also takes the path.
MESH_SUFFIXES = (*PARSERS, *GLTF_SUFFIXES)
# Mesh, scene and CAD formats without a parser.
UNSUPPORTED_SUFFIXES = frozenset(
    {".3ds", ".abc", ".amf", ".blend", ".dae", ".drc", ".fbx", ".gii", ".lwo", ".max", ".mesh", ".msh", ".skp", ".u3d"}
    | {".usd", ".usda", ".usdc", ".usdz", ".vrml", ".wrl", ".x3d"}
    | {".3dm", ".brep", ".catpart", ".dwg", ".dxf", ".f3d", ".fcstd", ".iges", ".igs", ".ipt", ".jt", ".prt", ".sat"}
    | {".sldasm", ".sldprt", ".step", ".stp", ".x_t"}
)
HEADER_BYTES = 2**14
SPACE_MARK = re.compile(rb"\bSPACE=(RAS|LPS)")


def read_mesh(path: str | os.PathLike[str]) -> Mesh:
    """Reads a mesh file, whose suffix selects the format.

    Args:
      path: A local path or a bucket URL.

    Returns:
      The float64 (vertices, 3) positions in the file's units, and the int32 (faces, 3) triangles in file order.

    Raises:
      ValueError: If the file is invalid or exceeds a size limit. The message names the file and the cause.
    """
    try:
        return read_mesh_file(path).mesh
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from error


def read_mesh_file(path: str | os.PathLike[str]) -> MeshFile:
    """Reads a mesh with its polygon numbering and attributes. Unlike in `read_mesh`, errors omit the path."""
    file = epath.Path(path)
    suffix = file.suffix.lower()
    if suffix not in MESH_SUFFIXES:
        raise InputError(f"unknown mesh format; the suffix must be one of {', '.join(MESH_SUFFIXES)}")
    check_file_size(file)
    data = file.read_bytes()
    _reject_placeholder_file(data)
    with _wrap_parser_errors(suffix):
        parsed = gltf.parse(data, file) if suffix in GLTF_SUFFIXES else PARSERS[suffix](data)
    if mark := SPACE_MARK.search(data, 0, HEADER_BYTES):
        parsed = parsed._replace(space=mark[1].decode())
    mesh_file = build_mesh_file(parsed)
    _log_unused_faces(mesh_file, escape_filename(os.fspath(path)))
    return mesh_file


def validate_mesh(mesh: Mesh) -> MeshFile:
    """Applies the checks of `read_mesh_file` to a mesh that the caller built from arrays."""
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    if vertices.shape[1:] != (3,) or faces.shape[1:] != (3,):
        raise InputError(f"vertices and faces must have the shape (n, 3), not {vertices.shape} and {faces.shape}")
    mesh_file = build_mesh_file(ParsedMesh(vertices, faces.ravel(), np.full(len(faces), 3)))
    _log_unused_faces(mesh_file, "mesh")
    return mesh_file


def list_dependencies(path: str | os.PathLike[str]) -> list[epath.Path]:
    """Returns the other files that `read_mesh_file(path)` reads: the external buffers of a glTF file."""
    file = epath.Path(path)
    if file.suffix.lower() not in GLTF_SUFFIXES:
        return []
    check_file_size(file)
    data = file.read_bytes()
    _reject_placeholder_file(data)
    with _wrap_parser_errors(file.suffix.lower()):
        return GltfData(data, file).list_buffer_paths()


def check_file_size(file: epath.Path) -> None:
    """Raises a SizeLimitError if the file's length or its header exceeds a limit. Reads only the header."""
    size, suffix = file.stat().length, file.suffix.lower()
    if size > MAX_FILE_BYTES:
        raise SizeLimitError(f"the {size:,} bytes of {file.name} exceed the limit of {MAX_FILE_BYTES // 2**30} GiB")
    if size > 64 * HEADER_BYTES and suffix in PARSERS:
        with file.open("rb") as stream:
            header = stream.read(HEADER_BYTES)
        try:
            with _wrap_parser_errors(suffix):
                PARSERS[suffix](header)
        except SizeLimitError:
            raise
        except InputError:
            pass  # The header alone is a truncated file.


@contextlib.contextmanager
def _wrap_parser_errors(suffix: str) -> Iterator[None]:
    """Reports a missing field, or one of the wrong type or shape, as an InputError."""
    try:
        with np.errstate(all="ignore"):  # Non-finite values are checked after parsing.
            yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"invalid {suffix} file: {format_error(error)[:200]}") from error


def _reject_placeholder_file(data: bytes) -> None:
    """Rejects what a failed download or checkout leaves in place of a mesh."""
    prefix = data[:256].lstrip().lower()
    if not data or data.isspace():
        raise InputError("empty file")
    if prefix.startswith(b"version https://git-lfs"):
        raise InputError("Git LFS pointer, not a mesh; run `git lfs pull`")
    if prefix.startswith((b"<!doctype html", b"<html")):
        raise InputError("HTML page, not a mesh")


def _log_unused_faces(mesh_file: MeshFile, name: str) -> None:
    for count, cause in (
        (mesh_file.skipped_polygons, "a NaN or infinite vertex"),
        (len(mesh_file.omitted_polygons), "fewer than 3 corners"),
    ):
        if count:
            logger.warning(f"{name}: skipped {format_count(count, 'face')} with {cause}; face numbering is unchanged")
