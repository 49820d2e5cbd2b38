"""The unvalidated result of a parser, and the index arithmetic that the parsers share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from meshmae_preprocess.geometry.mesh import Attribute, Vertices

type NamedAttribute = tuple[str, Attribute]


class ParsedMesh(NamedTuple):
    """Polygons as stored: polygon i has the next `sizes[i]` entries of `corners`, which are 0-based vertex indices."""

    vertices: Shaped[np.ndarray, "vertices 3"]
    corners: Shaped[np.ndarray, " corners"]
    sizes: Int[np.ndarray, " polygons"]
    attributes: Sequence[NamedAttribute] = ()
    space: str = ""
    edge_labels: Float[np.ndarray, "edges 3"] | None = None


def make_triangle_soup(positions: Vertices, attributes: Sequence[NamedAttribute] = ()) -> ParsedMesh:
    """Makes one triangle of every three consecutive positions."""
    return ParsedMesh(positions, np.arange(len(positions)), np.full(len(positions) // 3, 3), attributes)


def expand_ranges(starts: Int[np.ndarray, " ranges"], sizes: Int[np.ndarray, " ranges"]) -> Int[np.ndarray, " indices"]:
    """Concatenates `arange(start, start + size)` over all ranges."""
    output_starts = np.cumsum(sizes) - sizes
    return np.repeat(starts - output_starts, sizes) + np.arange(sizes.sum())


def triangulate_strips(
    starts: Int[np.ndarray, " strips"], sizes: Int[np.ndarray, " strips"]
) -> Int[np.ndarray, "triangles 3"]:
    """Returns the corner offsets of the triangles of each strip, all with the winding of the strip's first."""
    triangle_counts = np.maximum(sizes - 2, 0)
    first_corners = expand_ranges(starts, triangle_counts)
    is_odd = (first_corners - np.repeat(starts, triangle_counts)) % 2
    return np.stack([first_corners, first_corners + 1 + is_odd, first_corners + 2 - is_odd], axis=1)
