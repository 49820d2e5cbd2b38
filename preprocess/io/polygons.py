"""Triangulates polygons by ear clipping, which preserves the outline of concave ones."""

import numpy as np
from jaxtyping import Int

from meshmae_preprocess.geometry.kernels import Vec, add, compute_area_normal, dot, get_row, inline_kernel, kernel
from meshmae_preprocess.geometry.mesh import Faces, Indices, Vertices


@inline_kernel
def _is_ear(vertices: Vertices, ring: Indices, size: int, tip: int, normal: Vec) -> bool:
    """Whether corner `tip` of `ring[:size]` is convex, and no other corner is inside or on its triangle."""
    a, b, c = get_row(vertices, ring[tip - 1]), get_row(vertices, ring[tip]), get_row(vertices, ring[(tip + 1) % size])
    if dot(compute_area_normal(a, b, c), normal) <= 0.0:
        return False
    for corner in range(size):
        point = get_row(vertices, ring[corner])
        if (
            point != a
            and point != b
            and point != c
            and dot(compute_area_normal(c, a, point), normal) >= 0.0
            and dot(compute_area_normal(a, b, point), normal) >= 0.0
            and dot(compute_area_normal(b, c, point), normal) >= 0.0
        ):
            return False
    return True


@inline_kernel
def _compute_polygon_normal(vertices: Vertices, ring: Indices) -> Vec:
    """Sums the area normals of a triangle fan."""
    normal, apex = (0.0, 0.0, 0.0), get_row(vertices, ring[0])
    for corner in range(1, len(ring) - 1):
        b, c = get_row(vertices, ring[corner]), get_row(vertices, ring[corner + 1])
        normal = add(normal, compute_area_normal(apex, b, c))
    return normal


@kernel
def triangulate(vertices: Vertices, corners: Int[np.ndarray, " corners"], sizes: Int[np.ndarray, " polygons"]) -> Faces:
    """Returns `size - 2` triangles for each polygon, in order. Every size must be at least 3."""
    faces = np.empty((len(corners) - 2 * len(sizes), 3), np.int32)
    start = face = 0
    for size in sizes:
        ring = corners[start : start + size].copy()
        start += size
        normal = _compute_polygon_normal(vertices, ring)
        tip, has_ears = 1, True
        for remaining in range(size, 2, -1):
            # A self-intersecting polygon can have no ear; its remaining corners then become a fan.
            attempts = 0
            while has_ears and remaining > 3 and not _is_ear(vertices, ring, remaining, tip, normal):
                tip = tip % (remaining - 1) + 1
                attempts += 1
                has_ears = attempts < remaining
            faces[face, 0], faces[face, 1], faces[face, 2] = ring[tip - 1], ring[tip], ring[(tip + 1) % remaining]
            face += 1
            for corner in range(tip, remaining - 1):
                ring[corner] = ring[corner + 1]
            tip = tip if tip < remaining - 1 and remaining > 4 else 1
    return faces
