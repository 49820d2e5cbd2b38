"""Reads and writes mesh files. Faces stay in file order, and vertices are neither merged nor removed."""

from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.io.read import (
    MESH_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    check_file_size,
    list_dependencies,
    read_mesh,
    read_mesh_file,
    validate_mesh,
)
from meshmae_preprocess.io.write import write_mesh

__all__ = [
    "MESH_SUFFIXES",
    "UNSUPPORTED_SUFFIXES",
    "Mesh",
    "check_file_size",
    "list_dependencies",
    "read_mesh",
    "read_mesh_file",
    "validate_mesh",
    "write_mesh",
]
