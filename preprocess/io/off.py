"""Parses the Object File Format, including COFF, NOFF and ModelNet's header without a line break."""

import re

import numpy as np

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io.attributes import make_colors, make_numbers
from meshmae_preprocess.io.limits import check_mesh_size
from meshmae_preprocess.io.parsed_mesh import ParsedMesh
from meshmae_preprocess.io.text import Statements, parse_statements

HEADER = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\r\n]*+)*+(?:ST)?(?P<colors>C)?(?P<normals>N)?OFF", re.IGNORECASE)


def parse(data: bytes) -> ParsedMesh:
    """Reads one vertex or face from each line, with their colors. Text after the last face is ignored."""
    header = HEADER.match(data)
    if not header:
        raise InputError("not an OFF mesh: it does not start with 'OFF'")
    statements = parse_statements(data, header.end())
    num_vertices, num_faces = _read_counts(statements)
    vertex_lines, face_lines = 1 + np.arange(num_vertices), 1 + num_vertices + np.arange(num_faces)
    vertices = statements.get_columns(vertex_lines, 3)
    declared_sizes = statements.get_columns(face_lines, 1)[:, 0]
    sizes = declared_sizes.astype(np.int32).astype(np.int64)
    is_invalid = (sizes != declared_sizes) | (sizes < 0)
    if is_invalid.any():
        raise statements.make_error(int(face_lines[is_invalid.argmax()]), "invalid corner count")
    corners = statements.get_numbers(face_lines, sizes, skip=1)

    attributes = []
    if header["colors"]:
        channels = statements.get_optional_columns(vertex_lines, 3, skip=6 if header["normals"] else 3)
        attributes.append(("colors", make_colors(Level.VERTEX, channels)))
    extra_value_count = (statements.value_counts[face_lines] - sizes - 1).max(initial=0)
    if extra_value_count >= 3:
        channels = statements.get_optional_columns(face_lines, 3, skip=sizes + 1)
        attributes.append(("colors", make_colors(Level.FACE, channels)))
    elif extra_value_count == 1:
        color_indices = statements.get_optional_columns(face_lines, 1, skip=sizes + 1)[:, 0]
        attributes.append(("color_index", make_numbers(Level.FACE, color_indices)))
    return ParsedMesh(vertices, corners, sizes, attributes)


def _read_counts(statements: Statements) -> tuple[int, int]:
    """Returns the declared vertex and face counts, after checking them against the lines that follow."""
    if not len(statements.keywords):
        raise InputError("truncated file: nothing follows 'OFF'")
    counts = statements.get_columns(np.arange(1), 2)[0]
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise statements.make_error(0, "invalid vertex or face count")
    num_vertices, num_faces = int(counts[0]), int(counts[1])
    check_mesh_size(num_vertices, num_faces)

    end = 1 + num_vertices + num_faces
    is_truncated = len(statements.keywords) < end
    # A line of two numbers after the faces is an edge, and a longer one is an undeclared face.
    if is_truncated or (statements.is_numeric(end) and statements.value_counts[end] > 2):
        raise InputError(
            f"{'truncated file' if is_truncated else 'wrong counts'}: the header declares {num_vertices:,} vertices "
            f"and {num_faces:,} faces, and {len(statements.keywords) - 1:,} lines follow"
        )
    keyword_lines = np.flatnonzero(statements.keywords[:end])
    if len(keyword_lines):
        raise statements.make_error(int(keyword_lines[0]), "not a number")
    return num_vertices, num_faces
