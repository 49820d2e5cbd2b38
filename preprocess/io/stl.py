"""Parses binary and ASCII STL. trimesh accepts truncated files, and its import takes longer than this parser."""

import re

import numpy as np
from jaxtyping import Int

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io.attributes import make_categories, make_numbers
from meshmae_preprocess.io.limits import check_mesh_size
from meshmae_preprocess.io.parsed_mesh import ParsedMesh, make_triangle_soup
from meshmae_preprocess.io.text import Statements, parse_statements

HEADER_BYTES = 84
FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
UNKNOWN_COUNTS = (0, 2**32 - 1)  # Streaming writers leave these in the header.
# A name ends with its line, or with the next statement in a file without line breaks.
SOLID_NAME = re.compile(rb"solid([^\r\n]*?)(?=\sfacet\s+normal\s|[\r\n]|\Z)", re.IGNORECASE)
END_SOLID_NAME = re.compile(rb"end[ \t]*solid([^\r\n]*?)(?=\ssolid\s|[\r\n]|\Z)", re.IGNORECASE)


def parse(data: bytes) -> ParsedMesh:
    """Reads three separate vertices for each facet."""
    # A binary header can also start with "solid", but a facet count below 2^24 contains a zero byte.
    declared_count = int.from_bytes(data[HEADER_BYTES - 4 : HEADER_BYTES], "little")
    is_binary = b"\0" in data[:4096] or len(data) == HEADER_BYTES + FACET.itemsize * declared_count
    return _parse_binary(data, declared_count) if is_binary else _parse_ascii(data)


def _parse_binary(data: bytes, declared_count: int) -> ParsedMesh:
    if len(data) < HEADER_BYTES:
        raise InputError(f"truncated file: a binary STL header has {HEADER_BYTES} bytes, and the file has {len(data)}")
    stored_count, trailing_bytes = divmod(len(data) - HEADER_BYTES, FACET.itemsize)
    count = stored_count + bool(trailing_bytes) if declared_count in UNKNOWN_COUNTS else declared_count
    check_mesh_size(0, count)
    if stored_count < count:
        raise InputError(f"truncated file: expected {count:,} faces, and found {stored_count:,}")
    if stored_count > count and not trailing_bytes:
        raise InputError(f"wrong counts: the header declares {count:,} faces, and {stored_count:,} follow")
    facets = np.frombuffer(data, FACET, count, HEADER_BYTES)
    attributes = [("attribute", make_numbers(Level.FACE, facets["attribute"]))] if facets["attribute"].any() else []
    return make_triangle_soup(facets["corners"].reshape(-1, 3), attributes)


def _parse_ascii(data: bytes) -> ParsedMesh:
    statements = parse_statements(data, is_free_format=True)
    solids, solid_names, last_solid_end = _find_solids(statements)
    vertices, ends = statements.find(b"vertex"), statements.find(b"end")
    if not len(solids) and not len(vertices):
        raise InputError("not an STL mesh: no line starts with 'solid'")
    if len(solids) and last_solid_end < vertices.max(initial=0):
        raise InputError("truncated file: 'endsolid' is missing")

    facets = statements.find(b"facet")
    facets = facets[~np.isin(facets, ends + 1)]  # Some writers put a space in "end facet".
    vertex_counts = np.diff(np.searchsorted(vertices, facets), append=len(vertices))
    if (vertex_counts != 3).any():
        raise statements.make_error(int(facets[np.argmax(vertex_counts != 3)]), "a facet does not have three vertices")
    if len(vertices) != 3 * len(facets):
        raise statements.make_error(int(vertices[0]), "a vertex is outside any facet")
    has_extra_values = statements.value_counts[vertices] > 3
    if has_extra_values.any():
        raise statements.make_error(int(vertices[has_extra_values.argmax()]), "a vertex has more than three numbers")
    groups = make_categories(Level.FACE, solid_names, np.searchsorted(solids, facets) - 1)
    return make_triangle_soup(statements.get_columns(vertices, 3), [("groups", groups)])


def _find_solids(statements: Statements) -> tuple[Int[np.ndarray, " solids"], list[str], int]:
    """Returns the `solid` statements, their names, and the last `endsolid` statement or -1.

    Also clears the keywords inside the names, so that a name such as "facet 1" is not read as a statement.
    """
    solid_keywords = statements.find(b"solid")
    split_ends = np.intersect1d(statements.find(b"end"), solid_keywords - 1)
    solids: list[int] = []
    names, last_end = [], -1
    for index in np.sort(np.concatenate([solid_keywords, split_ends, statements.find(b"endsolid")])).tolist():
        if not statements.keywords[index]:
            continue
        if match := END_SOLID_NAME.match(statements.text, statements.offsets[index]):
            last_end = index
        elif match := SOLID_NAME.match(statements.text, statements.offsets[index]):
            names.append(match[1].decode(errors="backslashreplace").strip() or f"solid_{len(solids)}")
            solids.append(index)
        if match:
            statements.keywords[index + 1 : np.searchsorted(statements.offsets, match.end())] = 0
    return np.array(solids, np.int64), names, last_end
