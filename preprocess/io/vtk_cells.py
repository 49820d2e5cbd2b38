"""Converts VTK's cells and data arrays to polygons and attributes, for the legacy and the XML formats."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io.attributes import cast_parsed_numbers, make_categories, make_colors, make_numbers
from meshmae_preprocess.io.limits import check_attribute_size
from meshmae_preprocess.io.parsed_mesh import NamedAttribute, ParsedMesh, expand_ranges, triangulate_strips
from meshmae_preprocess.io.tokenizer import tokenize_numbers

POLY_VERTEX, POLY_LINE, TRIANGLE_STRIP, POLYGON, PIXEL, QUAD = 2, 4, 6, 7, 8, 9
POLYDATA_CELL_TYPES = (POLY_VERTEX, POLY_LINE, POLYGON, TRIANGLE_STRIP)  # Cell data follows this order.
POINT_AND_CURVE_TYPES = (0, 1, POLY_VERTEX, 3, POLY_LINE, 21, 35, 68, 75)
LINEAR_SURFACE_TYPES = (5, TRIANGLE_STRIP, POLYGON, PIXEL, QUAD)
# Quadratic, Lagrange and Bezier triangles and quadrilaterals list their corner nodes first.
HIGHER_ORDER_CORNER_COUNTS = {22: 3, 34: 3, 69: 3, 76: 3, 23: 4, 28: 4, 30: 4, 70: 4, 77: 4}
MAX_COMPONENTS = 9  # A tensor has nine. Longer tuples are not split into attributes.

type DataArray = tuple[str, Shaped[np.ndarray, "_tuples _components"]]  # Strings have the dtype `object`.


class Cells(NamedTuple):
    """Cell i has the type `types[i]`, and the next `sizes[i]` point indices of `connectivity`."""

    types: Shaped[np.ndarray, " cells"]
    sizes: Int[np.ndarray, " cells"]
    connectivity: Shaped[np.ndarray, " corners"]


def parse_ascii_array(
    text: bytes, offset: int, count: int, dtype: np.dtype
) -> tuple[Shaped[np.ndarray, " values"], int]:
    """Returns `count` numbers from `text[offset:]`, and the offset after them."""
    values, end = tokenize_numbers(np.frombuffer(text, np.uint8), offset, count)
    if len(values) < count:
        tokens = text[end : end + 40].split()
        cause = f"not a number: {tokens[0].decode(errors='replace')!r}" if tokens else "truncated file"
        raise InputError(f"{cause}; an array has {len(values):,} of its {count:,} values")
    return cast_parsed_numbers(values, dtype), end


def compute_cell_sizes(offsets: Shaped[np.ndarray, " offsets"]) -> Int[np.ndarray, " cells"]:
    """Converts the offsets of consecutive cells, from 0 to the end of the last one, to sizes."""
    sizes = np.diff(offsets.astype(np.int64))
    if offsets[:1].any() or (offsets < 0).any() or (sizes < 0).any():
        raise InputError("the cell offsets must start at 0 and must not decrease")
    return sizes


def join_polydata_cells(sections: Mapping[int, Cells]) -> Cells:
    """Concatenates the vertices, lines, polygons and strips, which are given by cell type."""
    ordered = [sections[cell_type] for cell_type in POLYDATA_CELL_TYPES if cell_type in sections]
    no_cells = Cells(*np.empty((3, 0), np.int64))
    return Cells(*(np.concatenate(arrays) for arrays in zip(no_cells, *ordered, strict=True)))


def convert_cells(
    points: Shaped[np.ndarray, "points 3"],
    cells: Cells,
    point_arrays: Sequence[DataArray],
    cell_arrays: Sequence[DataArray],
) -> ParsedMesh:
    """Makes one polygon of each cell, or of each triangle of a strip. Points and curves get no corners."""
    types, sizes, connectivity = cells
    if len(types) != len(sizes) or sizes.sum() != len(connectivity):
        raise InputError(f"wrong counts: the cell types or the connectivity do not match the {len(sizes):,} cells")
    is_supported = np.isin(types, [*POINT_AND_CURVE_TYPES, *LINEAR_SURFACE_TYPES, *HIGHER_ORDER_CORNER_COUNTS])
    if not is_supported.all():
        raise InputError(
            f"VTK cell type {types[is_supported.argmin()]} is not a surface cell; "
            "save the surface of a volume mesh, for example with ParaView's Extract Surface filter"
        )
    corners, polygon_sizes, cell_of_polygon = _extract_polygons(cells)
    check_attribute_size(len(cell_of_polygon) * sum(values.shape[1] for _, values in cell_arrays))
    attributes = _make_attributes(Level.VERTEX, [array for array in point_arrays if len(array[1]) == len(points)])
    attributes += _make_attributes(
        Level.FACE, [(name, values[cell_of_polygon]) for name, values in cell_arrays if len(values) == len(sizes)]
    )
    return ParsedMesh(points, corners, polygon_sizes, attributes)


def find_space(field_arrays: Sequence[DataArray]) -> str:
    """Returns the coordinate system in the field array that 3D Slicer writes, or an empty string."""
    spaces = [str(value) for name, values in field_arrays if name == "SPACE" for value in values.flat[:1]]
    return next((space for space in spaces if space in ("RAS", "LPS")), "")


def _extract_polygons(
    cells: Cells,
) -> tuple[Shaped[np.ndarray, " corners"], Int[np.ndarray, " polygons"], Int[np.ndarray, " polygons"]]:
    """Returns the corners and sizes of the polygons, and the cell of each."""
    types, sizes, connectivity = cells
    corner_counts = np.where(np.isin(types, POINT_AND_CURVE_TYPES), 0, sizes)
    for cell_type, corner_count in HIGHER_ORDER_CORNER_COUNTS.items():
        corner_counts[(types == cell_type) & (sizes > corner_count)] = corner_count
    is_strip = (types == TRIANGLE_STRIP) & (sizes >= 3)
    corner_counts[is_strip] = 3

    cell_of_polygon = np.repeat(np.arange(len(sizes)), np.where(is_strip, sizes - 2, 1))
    polygon_sizes, cell_starts = corner_counts[cell_of_polygon], np.cumsum(sizes) - sizes
    corner_offsets = expand_ranges(cell_starts[cell_of_polygon], polygon_sizes)
    if is_strip.any():
        is_strip_corner = np.repeat(is_strip[cell_of_polygon], polygon_sizes)
        corner_offsets[is_strip_corner] = triangulate_strips(cell_starts[is_strip], sizes[is_strip]).ravel()
    is_pixel = (types == PIXEL) & (sizes == 4)
    if is_pixel.any():  # A pixel lists its corners row by row.
        is_pixel_corner = np.repeat(is_pixel[cell_of_polygon], polygon_sizes)
        corner_offsets[is_pixel_corner] = (cell_starts[is_pixel, None] + [0, 1, 3, 2]).ravel()
    return connectivity[corner_offsets], polygon_sizes, cell_of_polygon


def _make_attributes(level: Level, arrays: Sequence[DataArray]) -> list[NamedAttribute]:
    """Three or four bytes are a color. Other tuples give one attribute for each component: `name_0`, `name_1`."""
    attributes: list[NamedAttribute] = []
    for name, values in arrays:
        width = values.shape[1]
        if values.dtype == np.uint8 and width in (3, 4):
            is_first = all(other_name != "colors" for other_name, _ in attributes)
            attributes.append(("colors" if is_first else name, make_colors(level, values[:, :3])))
        elif values.dtype == object:
            attributes.append((name, make_categories(level, values[:, 0].tolist(), np.arange(len(values)))))
        elif width == 1:
            attributes.append((name, make_numbers(level, values[:, 0])))
        elif width <= MAX_COMPONENTS:
            attributes += [(f"{name}_{index}", make_numbers(level, values[:, index])) for index in range(width)]
    return attributes
