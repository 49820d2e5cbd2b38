"""Parses Wavefront OBJ. trimesh regroups faces by material and misreads relative indices."""

import re

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io.attributes import make_categories, make_colors
from meshmae_preprocess.io.limits import check_mesh_size
from meshmae_preprocess.io.parsed_mesh import NamedAttribute, ParsedMesh
from meshmae_preprocess.io.text import Statements, parse_statements

# A `v` or `f` beside a no-break space or a byte order mark. Ignoring such a line would shift all later indices.
MALFORMED_KEYWORD = re.compile(rb"[\x80-\xff]+[ \t]*[vf][ \t\x80-\xff]|[vf][\x80-\xff]")


def parse(data: bytes) -> ParsedMesh:
    """Reads the `v` and `f` statements, with vertex colors, materials, groups and edge labels."""
    check_mesh_size(0, data.count(b"\nf "))  # This lower bound is much faster than tokenizing.
    statements = parse_statements(data)
    _reject_malformed_keywords(statements)
    vertex_lines, face_lines = statements.find(b"v"), statements.find(b"f")
    if not len(vertex_lines):
        raise InputError("not an OBJ mesh: no line starts with 'v'")
    vertices = statements.get_columns(vertex_lines, 3)

    sizes = statements.value_counts[face_lines]
    last_line = len(statements.keywords) - 1
    if len(sizes) and face_lines[-1] == last_line and sizes[-1] < 3 and not data.endswith((b"\n", b"\r")):
        raise statements.make_error(last_line, "truncated file")
    corners = statements.get_numbers(face_lines, sizes)
    if (corners == 0).any():
        line = np.repeat(face_lines, sizes)[np.argmax(corners == 0)]
        raise statements.make_error(int(line), "vertex index 0, but OBJ counts from 1")
    if (corners < 0).any():
        preceding_vertex_counts = np.repeat(np.searchsorted(vertex_lines, face_lines), sizes)
        corners = np.where(corners < 0, corners + preceding_vertex_counts + 1, corners)

    attributes = _read_categories(statements, face_lines)
    if statements.value_counts[vertex_lines].max() >= 6:
        channels = statements.get_optional_columns(vertex_lines, 3, skip=3)
        attributes.append(("colors", make_colors(Level.VERTEX, channels)))
    return ParsedMesh(vertices, corners - 1, sizes, attributes, edge_labels=_read_edge_labels(statements))


def _reject_malformed_keywords(statements: Statements) -> None:
    if not statements.text.isascii():
        text = np.frombuffer(statements.text, np.uint8)
        is_non_ascii = (text[statements.offsets] | text.take(statements.offsets + 1, mode="clip")) >= 0x80
        for line in np.flatnonzero(is_non_ascii).tolist():
            if MALFORMED_KEYWORD.match(statements.text, statements.offsets[line]):
                raise statements.make_error(line, "a non-ASCII character beside the keyword")


def _read_categories(statements: Statements, face_lines: Int[np.ndarray, " polygons"]) -> list[NamedAttribute]:
    """Assigns to each face the names in the last `usemtl`, `g` and `o` statements before it."""
    object_attribute_name = "objects" if len(statements.find(b"g")) else "groups"
    attributes = []
    for keyword, attribute_name in ((b"usemtl", "materials"), (b"g", "groups"), (b"o", object_attribute_name)):
        lines = statements.find(keyword)
        if len(lines):
            names = [statements.get_argument(line).partition(" #")[0].rstrip() or "default" for line in lines.tolist()]
            indices = np.searchsorted(lines, face_lines) - 1
            attributes.append((attribute_name, make_categories(Level.FACE, names, indices)))
    return attributes


def _read_edge_labels(statements: Statements) -> Float[np.ndarray, "edges 3"] | None:
    """Reads MeshCNN's `e vertex vertex label` statements, and converts the vertex indices to 0-based."""
    rows = statements.get_optional_columns(statements.find(b"e"), 3, skip=0)
    rows = rows[np.isfinite(rows).all(axis=1)]
    return rows - [1, 1, 0] if len(rows) else None
