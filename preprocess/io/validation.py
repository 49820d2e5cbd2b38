"""Validates and triangulates the result of a parser."""

import numpy as np
from jaxtyping import Int, Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level, Mesh, MeshFile, Vertices
from meshmae_preprocess.geometry.topology import compute_face_areas
from meshmae_preprocess.io.attributes import assign_unique_names, filter_elements
from meshmae_preprocess.io.limits import MAX_POLYGON_CORNERS, SizeLimitError, check_mesh_size
from meshmae_preprocess.io.parsed_mesh import ParsedMesh
from meshmae_preprocess.io.polygons import triangulate

MAX_COORDINATE = 1e60  # Squared areas stay finite below this. A larger coordinate counts as infinite.
MAX_SKIPPED_FRACTION = 0.001


def build_mesh_file(parsed: ParsedMesh) -> MeshFile:
    """Raises an InputError unless `parsed` has valid indices and some surface area."""
    parsed, omitted_polygons = _remove_points_and_lines(parsed)
    sizes = parsed.sizes.astype(np.int64)
    if not len(sizes):
        raise InputError("no faces (points only)" if len(parsed.vertices) else "no faces")
    if sizes.max() > MAX_POLYGON_CORNERS:
        raise SizeLimitError(f"{sizes.max():,} corners in one face exceed the limit of {MAX_POLYGON_CORNERS:,}")
    check_mesh_size(len(parsed.vertices), int((sizes - 2).sum()))
    with np.errstate(invalid="ignore"):  # Casting a signaling NaN would warn.
        vertices = np.array(parsed.vertices, np.float64, order="C")
    corners = check_vertex_indices(parsed.corners, len(vertices))
    corners, skipped_count = _collapse_non_finite_polygons(vertices, corners, sizes)

    faces = corners.reshape(-1, 3) if sizes.max() == 3 else triangulate(vertices, corners, sizes)
    if not compute_face_areas(vertices, faces).any():
        raise InputError("all faces have zero area")
    return MeshFile(
        mesh=Mesh(vertices, faces),
        polygon_of_face=np.repeat(np.arange(len(sizes), dtype=np.int32), sizes - 2),
        attributes=assign_unique_names(parsed.attributes),
        space=parsed.space,
        skipped_polygons=skipped_count,
        omitted_polygons=omitted_polygons,
        edge_labels=parsed.edge_labels,
    )


def check_vertex_indices(corners: Shaped[np.ndarray, " corners"], num_vertices: int) -> Int[np.ndarray, " corners"]:
    """Returns `corners` as int32, or raises an InputError if one is not the index of a vertex."""
    valid = (corners >= 0) & (corners < num_vertices)
    if corners.dtype.kind == "f":
        valid &= corners == np.floor(corners)
    if not valid.all():
        raise InputError(
            f"vertex index out of range: a face has the 0-based index {corners[valid.argmin()]:.10g}, "
            f"and there are {num_vertices:,} vertices"
        )
    return corners.astype(np.int32)


def _remove_points_and_lines(parsed: ParsedMesh) -> tuple[ParsedMesh, tuple[int, ...]]:
    """Removes the faces with fewer than three corners, and also returns their indices."""
    is_polygon = parsed.sizes >= 3
    if is_polygon.all():
        return parsed, ()
    attributes = [
        (name, filter_elements(attribute, is_polygon) if attribute.level == Level.FACE else attribute)
        for name, attribute in parsed.attributes
    ]
    corners = parsed.corners[np.repeat(is_polygon, parsed.sizes)]
    polygons = parsed._replace(corners=corners, sizes=parsed.sizes[is_polygon], attributes=attributes)
    return polygons, tuple(np.flatnonzero(~is_polygon).tolist())


def _collapse_non_finite_polygons(
    vertices: Vertices, corners: Int[np.ndarray, " corners"], sizes: Int[np.ndarray, " polygons"]
) -> tuple[Int[np.ndarray, " corners"], int]:
    """Collapses each polygon with a non-finite vertex to one finite vertex, and also returns their count."""
    is_finite = np.abs(vertices) < MAX_COORDINATE
    if is_finite.all():
        return corners, 0
    is_finite_corner = is_finite.all(axis=1)[corners]
    starts = np.cumsum(sizes) - sizes
    is_skipped = ~np.logical_and.reduceat(is_finite_corner, starts)
    skipped_count = int(is_skipped.sum())
    if skipped_count >= MAX_SKIPPED_FRACTION * len(sizes):
        raise InputError(
            f"NaN or infinite coordinates in {skipped_count:,} of {len(sizes):,} faces; "
            f"such faces are skipped only if they are under {MAX_SKIPPED_FRACTION:.1%} of all faces"
        )

    # The replacement is the polygon's first finite corner, or else the next one in the file.
    finite_offsets = np.flatnonzero(is_finite_corner)
    replacements = corners[finite_offsets.take(np.searchsorted(finite_offsets, starts[is_skipped]), mode="clip")]
    collapsed = corners.copy()
    collapsed[np.repeat(is_skipped, sizes)] = np.repeat(replacements, sizes[is_skipped])
    return collapsed, skipped_count
