"""Error quadrics (Garland and Heckbert 1997), regularized by the squared distance to the vertices that they replace.

A quadric is the function x'Ax - 2b'x + c. Its row contains the upper triangle of A, then b, then c.
"""

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.kernels import (
    TINY,
    Vec,
    as_unsigned,
    compute_area_normal,
    cross,
    dot,
    get_row,
    get_triangle,
    inline_kernel,
    kernel,
    norm,
    normalize,
    scale,
    sub,
)
from meshmae_preprocess.geometry.mesh import Faces, Indices, Vertices

type Quadrics = Float[np.ndarray, "_vertices 10"]
COEFFICIENT_COUNT = 10
DIAGONAL_COEFFICIENTS = [0, 3, 5]  # the columns of A's diagonal
BOUNDARY_WIDTH = 0.02  # a boundary edge weighs as much as a strip of this width, in a mesh of unit size


@inline_kernel
def add_plane(quadrics: Quadrics, index: int, point: Vec, normal: Vec, regularization: float, weight: float) -> None:
    """Adds the squared distance to the plane through `point`, plus `regularization` times that to `point` itself."""
    index, (x, y, z) = as_unsigned(index), normal
    plane_offset = dot(normal, point)
    coefficients = (
        x * x + regularization,
        x * y,
        x * z,
        y * y + regularization,
        y * z,
        z * z + regularization,
        plane_offset * x + regularization * point[0],
        plane_offset * y + regularization * point[1],
        plane_offset * z + regularization * point[2],
        plane_offset * plane_offset + regularization * dot(point, point),
    )
    for column in range(COEFFICIENT_COUNT):
        quadrics[index, column] += weight * coefficients[column]


@kernel
def compute_vertex_quadrics(vertices: Vertices, faces: Faces, regularization: float) -> Quadrics:
    """Sums the planes of each vertex's faces, weighted by area.

    The regularization keeps A invertible, and the triangles of a flat region well shaped.
    """
    quadrics = np.zeros((len(vertices), COEFFICIENT_COUNT))
    for face in range(len(faces)):
        a, b, c = get_triangle(vertices, faces, face)
        area_normal = compute_area_normal(a, b, c)
        corner_area = norm(area_normal) / 6 + 1e-18
        for corner in range(3):
            vertex = faces[face, corner]
            add_plane(quadrics, vertex, get_row(vertices, vertex), normalize(area_normal), regularization, corner_area)
    return quadrics


@kernel
def add_boundary_planes(quadrics: Quadrics, vertices: Vertices, faces: Faces, halfedges: Indices) -> None:
    """Penalizes moving the boundary `halfedges` within their faces' planes, which would shrink an open surface."""
    for halfedge in halfedges:
        face, corner = divmod(halfedge, 3)
        source, target = faces[face, corner], faces[face, corner - 2]
        a, b, c = get_triangle(vertices, faces, face)
        edge = sub(get_row(vertices, target), get_row(vertices, source))
        normal = normalize(cross(edge, compute_area_normal(a, b, c)))
        for vertex in (source, target):
            add_plane(quadrics, vertex, get_row(vertices, vertex), normal, 0.0, BOUNDARY_WIDTH * norm(edge))


@inline_kernel
def evaluate_merged_quadric(quadrics: Quadrics, i: int, j: int, point: Vec) -> float:
    """Returns the value at `point` of the sum of the quadrics `i` and `j`."""
    x, y, z = point
    monomials = x * x, 2 * x * y, 2 * x * z, y * y, 2 * y * z, z * z, -2 * x, -2 * y, -2 * z, 1.0
    value = 0.0
    for column in range(COEFFICIENT_COUNT):
        value += (quadrics[i, column] + quadrics[j, column]) * monomials[column]
    return max(value, 0.0)


@inline_kernel
def minimize_merged_quadric(quadrics: Quadrics, i: int, j: int) -> tuple[Vec, float]:
    """Returns the minimizer of the sum of the quadrics `i` and `j`, which solves Ax = b, and the minimum."""
    q, i, j = quadrics, as_unsigned(i), as_unsigned(j)
    xx, xy, xz = q[i, 0] + q[j, 0], q[i, 1] + q[j, 1], q[i, 2] + q[j, 2]
    yy, yz, zz = q[i, 3] + q[j, 3], q[i, 4] + q[j, 4], q[i, 5] + q[j, 5]
    b = q[i, 6] + q[j, 6], q[i, 7] + q[j, 7], q[i, 8] + q[j, 8]
    c = q[i, 9] + q[j, 9]
    adjugate_x = yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy
    adjugate_y = adjugate_x[1], xx * zz - xz * xz, xy * xz - xx * yz
    adjugate_z = adjugate_x[2], adjugate_y[2], xx * yy - xy * xy
    determinant = dot(adjugate_x, (xx, xy, xz))
    minimizer = scale((dot(adjugate_x, b), dot(adjugate_y, b), dot(adjugate_z, b)), 1.0 / (determinant + TINY))
    return minimizer, max(c - dot(minimizer, b), 0.0)
