"""Maps points on a simplified mesh back to the mesh that it was simplified from.

This is successive self-parameterization (Liu et al. 2020). The faces around a collapsed edge are flattened to the
same planar polygon before and after the collapse, so a point passes from one mesh to the other through that chart.
Planar coordinates are complex numbers, with the merged vertex at 0. The columns are those of `CollapseHistory`.
The chart of a boundary vertex is a half-disk, with the boundary on the real axis before and after the collapse.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex

from meshmae_preprocess.geometry.kernels import (
    TINY,
    Vec,
    as_unsigned,
    cross,
    dot,
    get_row,
    in_place_kernel,
    inline_kernel,
    norm,
    sub,
)
from meshmae_preprocess.geometry.mesh import Indices, Points, Values
from meshmae_preprocess.geometry.sampling import BarycentricWeights
from meshmae_preprocess.geometry.simplify import COLUMN_A, COLUMN_B, FAN_COLUMNS, NO_CAP, CollapseHistory

type PlanarPoints = Complex[np.ndarray, " _points"]

END_OF_LIST = -1
NEAR_EDGE = -1  # in place of a triangle, for a point that is not well inside any
MIN_ANGLE, MAX_ANGLE = 0.02, 3.0  # of a face at the merged vertex, in radians, so that it flattens to a triangle
MIN_RELATIVE_AREA = 1e-9  # of a boundary chart's triangle, over its squared sides
INSIDE_TOLERANCE = 1e-9  # on a barycentric weight
INTERIOR_WEIGHT = 1e-4  # a point whose weights all exceed this is in no other triangle


class _SurfacePoints(NamedTuple):
    """Points on the mesh. Those in one face form a linked list."""

    faces: Indices
    weights: BarycentricWeights
    first_in_face: Indices
    next_in_face: Indices


class _Chart(NamedTuple):
    """The flattened faces around one edge before its collapse, in the order of `_get_face_columns`."""

    vertices: PlanarPoints  # by column
    triangles: Complex[np.ndarray, "faces 3"]
    inverse_areas: Values  # of each triangle, the inverse of twice its area; 0 if no point may lie in it


class _ChartPoints(NamedTuple):
    """The points in one chart."""

    indices: Indices  # into `_SurfacePoints`
    x: Values
    y: Values
    triangles: Indices  # of the chart, or NEAR_EDGE


def undo_collapses(history: CollapseHistory, face_count: int, faces: Indices, weights: BarycentricWeights) -> None:
    """Maps points from the mesh after all the collapses in `history` to the mesh before them.

    Args:
        face_count: The number of faces before the collapses.
        faces: The face of each point, as int32. It is updated in place.
        weights: The barycentric weights of each point in its face. They are updated in place.
    """
    points = _SurfacePoints(faces, weights, np.full(face_count, END_OF_LIST, np.int32), np.empty_like(faces))
    chart = _Chart(np.empty(FAN_COLUMNS, complex), np.empty((FAN_COLUMNS, 3), complex), np.empty(FAN_COLUMNS))
    x, y = np.empty((2, len(faces)))
    planar = _ChartPoints(np.empty_like(faces), x, y, np.empty(len(faces), np.int64))
    _replay_history(history, points, chart, planar)


@inline_kernel
def _compute_double_area(a: complex, b: complex, c: complex) -> float:
    """Returns twice the signed area of a planar triangle, which is positive if it is anticlockwise."""
    u, v = b - a, c - a
    return u.real * v.imag - u.imag * v.real


@inline_kernel
def _scale_point(point: complex, factor: float) -> complex:
    """Numba does not inline the product of complex numbers, which would take a third of the kernel's time."""
    return complex(point.real * factor, point.imag * factor)


@inline_kernel
def _get_next_column(column: int, size: int) -> int:
    """Returns `(column + 1) % size` for a column of at most `size - 1`, without the slow division."""
    return as_unsigned(column + 1 if column + 1 < size else 0)


@inline_kernel
def _get_face_columns(index: int, size_a: int, size: int) -> tuple[int, int, int]:
    """Returns the columns of the corners of a face before the collapse, starting from its half-edge's source.

    The first `size` faces are those of the fan, and the last two are those that the collapse removed.
    """
    if index < size:
        return COLUMN_A if index < size_a else COLUMN_B, index, _get_next_column(index, size)
    return (COLUMN_A, COLUMN_B, 0) if index == size else (COLUMN_B, COLUMN_A, size_a)


@inline_kernel
def _flatten_ring(offsets: Points, size: int, cap_column: int, chart_vertices: PlanarPoints, is_convex: bool) -> None:
    """Flattens the one-ring of the merged vertex, with its angles scaled to sum to 2 pi, or on the boundary to pi.

    The neighbours keep their distances from the merged vertex or, if `is_convex`, lie on a circle.
    """
    face_count, full_angle = (size, 2 * math.pi) if cap_column == NO_CAP else (size - 2, math.pi)
    neighbour_count = size if cap_column == NO_CAP else size - 1
    total_angle = mean_radius = 0.0
    index = cap_column
    for step in range(neighbour_count):
        index = _get_next_column(index, size)
        u, v = get_row(offsets, index), get_row(offsets, _get_next_column(index, size))
        angle = min(max(math.atan2(norm(cross(u, v)), dot(u, v)), MIN_ANGLE), MAX_ANGLE)
        chart_vertices[index] = angle  # stored here until the next loop replaces it
        total_angle += angle if step < face_count else 0.0
        mean_radius += norm(u) / neighbour_count
    polar_angle, index = 0.0, cap_column
    for _ in range(neighbour_count):
        index = _get_next_column(index, size)
        angle_fraction = chart_vertices[index].real / total_angle
        if is_convex:
            radius, angle_fraction = mean_radius, 0.95 * angle_fraction + 0.05 / face_count
        else:
            radius = norm(get_row(offsets, index)) + 1e-3 * mean_radius
        chart_vertices[index] = _scale_point(complex(math.cos(polar_angle), math.sin(polar_angle)), radius + 1e-30)
        polar_angle += full_angle * angle_fraction
    if cap_column != NO_CAP:
        chart_vertices[cap_column] = -1j * mean_radius


@inline_kernel
def _compute_mean_value_weights(u: Vec, v: Vec) -> tuple[float, float]:
    """Returns tan(angle / 2) / length for the edges `u` and `v` of one corner (Floater 2003).

    The small constants keep both weights positive and finite in a degenerate face.
    """
    length_u, length_v = norm(u), norm(v)
    product = length_u * length_v
    half_tangent = (norm(cross(u, v)) + 0.01 * product) / (1.01 * product + dot(u, v) + TINY) + 1e-6
    return half_tangent / (length_u + 1e-9), half_tangent / (length_v + 1e-9)


@inline_kernel
def _parameterize_endpoints(
    offsets: Points, size_a: int, size: int, cap_column: int, chart_vertices: PlanarPoints
) -> None:
    """Puts each of a and b at the mean-value average of its neighbours, by solving

    total_a * a - weight_ab * b = ring_sum_a
    total_b * b - weight_ba * a = ring_sum_b

    A boundary vertex is put at 0 instead.
    """
    ring_sum_a = ring_sum_b = 0j
    total_a = total_b = weight_ab = weight_ba = 0.0
    for index in range(size + 2):
        endpoint, second, third = _get_face_columns(index, size_a, size)
        endpoint_count = 1 if index < size else 2  # a removed face has a corner at both a and b
        for _ in range(endpoint_count):
            origin = get_row(offsets, endpoint)
            weights = _compute_mean_value_weights(
                sub(get_row(offsets, second), origin), sub(get_row(offsets, third), origin)
            )
            for neighbour, weight in ((second, weights[0]), (third, weights[1])):
                if endpoint == COLUMN_A:
                    total_a += weight
                    weight_ab += weight if neighbour == COLUMN_B else 0.0
                    ring_sum_a += 0j if neighbour == COLUMN_B else _scale_point(chart_vertices[neighbour], weight)
                else:
                    total_b += weight
                    weight_ba += weight if neighbour == COLUMN_A else 0.0
                    ring_sum_b += 0j if neighbour == COLUMN_A else _scale_point(chart_vertices[neighbour], weight)
            endpoint, second, third = second, third, endpoint
    if 0 < cap_column < size_a:
        total_a, weight_ab, ring_sum_a = 1.0, 0.0, 0j
    elif cap_column > size_a:
        total_b, weight_ba, ring_sum_b = 1.0, 0.0, 0j
    inverse_determinant = 1.0 / (total_a * total_b - weight_ab * weight_ba)
    chart_vertices[COLUMN_A] = (total_b * ring_sum_a + weight_ab * ring_sum_b) * inverse_determinant
    chart_vertices[COLUMN_B] = (total_a * ring_sum_b + weight_ba * ring_sum_a) * inverse_determinant


@inline_kernel
def _parameterize_boundary_edge(offsets: Points, size: int, cap_column: int, chart_vertices: PlanarPoints) -> None:
    """Puts a and b between their two neighbours on the boundary, by arc length."""
    start, end = (cap_column + 1) % size, (cap_column + size - 1) % size
    first, second = (COLUMN_A, COLUMN_B) if cap_column == 0 else (COLUMN_B, COLUMN_A)
    first_length = norm(sub(get_row(offsets, first), get_row(offsets, start)))
    second_length = first_length + norm(sub(get_row(offsets, second), get_row(offsets, first)))
    total_length = second_length + norm(sub(get_row(offsets, end), get_row(offsets, second))) + TINY
    direction = chart_vertices[end] - chart_vertices[start]
    chart_vertices[first] = chart_vertices[start] + direction * (first_length / total_length)
    chart_vertices[second] = chart_vertices[start] + direction * (second_length / total_length)


@inline_kernel
def _fill_triangles(chart: _Chart, size_a: int, size: int, cap_column: int) -> bool:
    """Computes the chart's triangles from its vertices, and returns whether none of them is flipped."""
    is_injective = True
    for index in range(size + 2):
        first, second, third = _get_face_columns(index, size_a, size)
        a, b, c = chart.vertices[first], chart.vertices[second], chart.vertices[third]
        chart.triangles[index, 0], chart.triangles[index, 1], chart.triangles[index, 2] = a, b, c
        double_area = _compute_double_area(a, b, c)
        chart.inverse_areas[index] = 1.0 / (abs(double_area) + TINY)
        if cap_column != NO_CAP:  # a face with two boundary edges has become a line
            is_degenerate = abs(double_area) < MIN_RELATIVE_AREA * (abs(b - a) + abs(c - a)) ** 2
            if is_degenerate or second == cap_column or third == cap_column:
                chart.inverse_areas[index] = 0.0
                continue
        is_injective &= double_area > 0.0
    return is_injective


@inline_kernel
def _compute_weights(chart: _Chart, index: int, point: complex) -> Vec:
    """Returns the barycentric weights of `point` in the triangle `index`."""
    index = as_unsigned(index)
    a, b, c = chart.triangles[index, 0], chart.triangles[index, 1], chart.triangles[index, 2]
    u = _compute_double_area(point, b, c) * chart.inverse_areas[index]
    v = _compute_double_area(point, c, a) * chart.inverse_areas[index]
    return u, v, 1.0 - u - v


@inline_kernel
def _find_containing_triangles(chart: _Chart, triangle_count: int, planar: _ChartPoints, point_count: int) -> None:
    """Sets the triangle of each point that is well inside one. A vectorized test of all is faster than a search."""
    for triangle in range(triangle_count):
        for index in range(point_count):
            u, v, w = _compute_weights(chart, triangle, complex(planar.x[index], planar.y[index]))
            is_inside = (u > INTERIOR_WEIGHT) & (v > INTERIOR_WEIGHT) & (w > INTERIOR_WEIGHT)
            planar.triangles[index] += is_inside * (triangle - planar.triangles[index])


@inline_kernel
def _locate_point(chart: _Chart, triangle_count: int, point: complex, start: int) -> tuple[int, Vec]:
    """Returns the triangle that contains `point`, or misses it by least, and the point's barycentric weights."""
    best_index, best_weights, best_min_weight = start, (1.0, 0.0, 0.0), -math.inf
    index = start
    for _ in range(triangle_count):
        u, v, w = _compute_weights(chart, index, point)
        min_weight = min(u, v, w)
        if min_weight > best_min_weight and chart.inverse_areas[index]:
            best_index, best_weights, best_min_weight = index, (u, v, w), min_weight
            if min_weight > -INSIDE_TOLERANCE:
                break
        index = _get_next_column(index, triangle_count)
    u, v, w = max(best_weights[0], 0.0), max(best_weights[1], 0.0), max(best_weights[2], 0.0)
    total = u + v + w
    return best_index, (u / total, v / total, w / total)


@inline_kernel
def _insert_point(points: _SurfacePoints, point: int, face: int) -> None:
    point, face = as_unsigned(point), as_unsigned(face)
    points.faces[point] = face
    points.next_in_face[point], points.first_in_face[face] = points.first_in_face[face], point


@inline_kernel
def _extract_fan_points(points: _SurfacePoints, fan: Indices, size: int, chart: _Chart, planar: _ChartPoints) -> int:
    """Moves the points in the fan's faces to `planar`, and returns their number."""
    point_count = 0
    for index in range(size):
        face, corner = divmod(as_unsigned(fan[index]), 3)  # that corner is the merged vertex, which is at 0
        b, c = chart.vertices[index], chart.vertices[_get_next_column(index, size)]
        point, points.first_in_face[face] = points.first_in_face[face], END_OF_LIST
        while point != END_OF_LIST:
            point, row = as_unsigned(point), as_unsigned(point_count)
            planar.indices[row], planar.triangles[row] = point, NEAR_EDGE
            u, v = points.weights[point, (corner + 1) % 3], points.weights[point, (corner + 2) % 3]
            planar.x[row], planar.y[row] = u * b.real + v * c.real, u * b.imag + v * c.imag
            point_count += 1
            point = points.next_in_face[point]
    return point_count


@in_place_kernel
def _replay_history(history: CollapseHistory, points: _SurfacePoints, chart: _Chart, planar: _ChartPoints) -> None:
    """Undoes the collapses, last first. After each one, every point is in a face of the mesh before that collapse."""
    for point in range(len(points.faces)):
        _insert_point(points, point, points.faces[point])
    for collapse in range(len(history.fans) - 1, -1, -1):
        fan, offsets = history.fans[collapse], history.offsets[collapse]
        size_a, size = history.fan_sizes[collapse, 0], history.fan_sizes[collapse, 1]
        cap_column = history.fan_sizes[collapse, 2]
        for is_convex in (False, True):  # by Tutte's theorem, no face flips inside a convex boundary
            _flatten_ring(offsets, size, cap_column, chart.vertices, is_convex)
            if cap_column == 0 or cap_column == size_a:
                _parameterize_boundary_edge(offsets, size, cap_column, chart.vertices)
            else:
                _parameterize_endpoints(offsets, size_a, size, cap_column, chart.vertices)
            is_injective = _fill_triangles(chart, size_a, size, cap_column)
            if is_injective:
                break

        point_count = _extract_fan_points(points, fan, size, chart, planar)
        _find_containing_triangles(chart, size + 2, planar, point_count)
        triangle = (cap_column + 1) % size  # a real face
        for index in range(point_count):
            point = as_unsigned(planar.indices[index])
            # A point near an edge takes the first match after the previous point's triangle.
            if is_injective and planar.triangles[index] != NEAR_EDGE:
                triangle = planar.triangles[index]
            triangle, weights = _locate_point(chart, size + 2, complex(planar.x[index], planar.y[index]), triangle)
            halfedge = as_unsigned(fan[as_unsigned(triangle if triangle < size else COLUMN_A + triangle - size)])
            for corner in range(3):
                points.weights[point, as_unsigned(halfedge + corner) % 3] = weights[corner]
            _insert_point(points, point, halfedge // 3)
