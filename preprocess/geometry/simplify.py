"""Simplification of a manifold by edge collapses, cheapest first, which preserve its topology.

A collapse merges the vertex b into the vertex a, and removes the two faces of the edge ab. Its fan is the
half-edges that then leave the merged vertex, anticlockwise, with those of a first. An array that contains a fan
has two more columns, COLUMN_A for the half-edge from a to b, and COLUMN_B for the one from b to a.

A boundary loop is closed by a cap: a fan of virtual faces around a virtual vertex, which never collapses. The link
condition then preserves the boundary's topology too.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.geometry.kernels import (
    Vec,
    as_unsigned,
    compute_area_normal,
    compute_squared_distance,
    dot,
    get_row,
    in_place_kernel,
    inline_kernel,
    norm,
    set_row,
    sub,
)
from meshmae_preprocess.geometry.mesh import Indices, Mesh, Values, Vertices
from meshmae_preprocess.geometry.quadrics import (
    COEFFICIENT_COUNT,
    Quadrics,
    add_boundary_planes,
    compute_vertex_quadrics,
    evaluate_merged_quadric,
    minimize_merged_quadric,
)
from meshmae_preprocess.geometry.topology import (
    BOUNDARY,
    cap_boundary_loops,
    find_twins,
    get_next_halfedge,
    get_previous_halfedge,
    remove_unreferenced_vertices,
)

MAX_FAN = 24  # faces around a merged vertex
COLUMN_A, COLUMN_B, FAN_COLUMNS = MAX_FAN, MAX_FAN + 1, MAX_FAN + 2
REMOVED = -1  # the source vertex of a removed half-edge
NO_CAP = -1  # the cap's column in the fan of an interior vertex
MIN_BOUNDARY_FAN = 4  # two cap faces and two real ones, as one triangle cannot be flattened to a half-disk
STALE = -1.0  # the cost of an edge that must be evaluated again
COST_SAMPLES = 256  # for estimating a quantile of the costs
QUADRIC_REGULARIZATION = 0.015  # more gives better triangles; less preserves thin parts for longer
SLIVER_QUALITY = 0.01  # the normal of a face of lower quality is noise
QUALITY_DECAY = 0.7  # a fan that is already below `min_quality` may fall to this fraction of its quality


class HalfedgeMesh(NamedTuple):
    """A closed manifold that collapses modify in place. Vertices, faces and half-edges keep their indices."""

    vertices: Vertices
    source_vertices: Indices  # of each half-edge, which makes these the flattened faces
    twins: Indices
    quadrics: Quadrics
    first_cap_vertex: int
    real_face_count: int  # the later faces are virtual: they do not count, and their shape is not tested

    def copy(self) -> "HalfedgeMesh":
        vertices, source_vertices, twins, quadrics = (array.copy() for array in self[:4])  # type: ignore[attr-defined]
        return self._replace(vertices=vertices, source_vertices=source_vertices, twins=twins, quadrics=quadrics)

    @property
    def mesh(self) -> Mesh:
        """The vertices and faces, as views. A removed face is (REMOVED, REMOVED, REMOVED)."""
        return Mesh(self.vertices, self.source_vertices.reshape(-1, 3))

    def find_remaining_faces(self) -> Indices:
        """Returns the real faces that no collapse has removed."""
        return np.flatnonzero(self.source_vertices[: 3 * self.real_face_count : 3] != REMOVED).astype(np.int32)

    def count_collapses(self) -> int:
        return int(np.count_nonzero(self.source_vertices[::3] == REMOVED)) // 2


class CollapseHistory(NamedTuple):
    """One row for each collapse, with what `undo_collapses` needs."""

    fans: Int[np.ndarray, "collapses columns"]
    # Relative to the merged vertex: the target vertex of each half-edge of the fan, then a and b.
    offsets: Float[np.ndarray, "collapses columns 3"]
    fan_sizes: Int[np.ndarray, "collapses 3"]  # the number of half-edges that were a's, the total, and the cap's column


class CollapseConstraints(NamedTuple):
    """The limits on what a collapse may do to its fan."""

    min_cosine: float  # between a face's normals before and after
    min_quality: float  # see `_compute_quality`
    max_fan: int
    keeps_endpoint: bool = False  # whether the merged vertex has the position of a or b


STRICT = CollapseConstraints(min_cosine=0.1, min_quality=0.15, max_fan=12)
LENIENT = CollapseConstraints(min_cosine=0.0, min_quality=0.1, max_fan=16)
TOPOLOGY_ONLY = CollapseConstraints(min_cosine=-2.0, min_quality=0.0, max_fan=MAX_FAN)


def make_halfedge_mesh(manifold: Mesh) -> HalfedgeMesh:
    """Copies an oriented manifold, and caps its boundary loops."""
    closed, twins = manifold, find_twins(manifold.faces)
    boundary_halfedges = np.flatnonzero(twins == BOUNDARY)
    if len(boundary_halfedges):
        closed, _ = cap_boundary_loops(manifold, boundary_halfedges)
        twins = find_twins(closed.faces)
    quadrics = compute_vertex_quadrics(closed.vertices, manifold.faces, QUADRIC_REGULARIZATION)
    if len(boundary_halfedges):
        add_boundary_planes(quadrics, *manifold, boundary_halfedges)
    counts = len(manifold.vertices), len(manifold.faces)
    return HalfedgeMesh(closed.vertices.copy(), closed.faces.flatten(), twins, quadrics, *counts)


def allocate_history(capacity: int) -> CollapseHistory:
    return CollapseHistory(
        fans=np.empty((capacity, FAN_COLUMNS), np.int32),
        offsets=np.empty((capacity, FAN_COLUMNS, 3)),
        fan_sizes=np.empty((capacity, 3), np.int32),
    )


def simplify_mesh(manifold: Mesh, target_face_count: int) -> Mesh:
    """Returns a manifold of about `target_face_count` faces, or more if its topology needs them."""
    surface = make_halfedge_mesh(manifold)
    collapse_edges(surface, target_face_count, LENIENT, collapse_fraction=0.5)
    collapse_edges(surface, 2 * target_face_count, TOPOLOGY_ONLY, collapse_fraction=0.5)
    return remove_unreferenced_vertices(Mesh(surface.vertices, surface.mesh.faces[surface.find_remaining_faces()]))


def collapse_edges(
    surface: HalfedgeMesh,
    target_face_count: int,
    constraints: CollapseConstraints,
    collapse_fraction: float,
    cost_factors: Values | None = None,
    history: CollapseHistory | None = None,
) -> int:
    """Collapses edges in place until `target_face_count` faces remain, or `constraints` reject every edge.

    Each sweep collapses the cheapest edges in memory order, which is several times as fast as a priority queue.

    Args:
        collapse_fraction: The number of edges that a sweep tries, as a fraction of the remaining faces.
        cost_factors: A multiplier for the cost of each half-edge.
        history: If given, the surface's nth collapse, counted over all calls, is recorded in its row n.

    Returns:
        The number of real faces that remain. That of a closed surface is even, so it may exceed an odd target by 1.
    """
    halfedge_count, face_count = len(surface.source_vertices), len(surface.find_remaining_faces())
    if face_count <= target_face_count:
        return face_count
    state = _SweepState(
        halfedges=np.arange(halfedge_count, dtype=np.int32),
        candidates=np.empty(halfedge_count, np.int32),
        costs=np.full(halfedge_count, STALE),
        cost_factors=np.ones(1) if cost_factors is None else cost_factors,
        cost_sample=np.empty(COST_SAMPLES),
        fan=np.empty(FAN_COLUMNS, np.int32),
    )
    history = history or allocate_history(0)
    return _run_sweeps(surface, state, face_count, target_face_count, constraints, collapse_fraction, history)


class _SweepState(NamedTuple):
    halfedges: Indices  # those that remain come first, in ascending order
    candidates: Indices  # the same, for the half-edges that the current sweep may collapse
    costs: Values  # by half-edge; infinite for a rejected edge
    cost_factors: Values  # one for each half-edge, or one for all
    cost_sample: Values  # this and `fan` are scratch space
    fan: Indices


@inline_kernel
def _append_to_fan(twins: Indices, halfedge: int, fan: Indices, size: int, max_size: int) -> int:
    """Appends the half-edges that leave the source of `halfedge`, except those in the two faces of its edge.

    Returns the fan's new size, or `max_size + 1` if they do not fit.
    """
    current, end = twins[get_previous_halfedge(halfedge)], get_next_halfedge(twins[halfedge])
    while current != end:
        if size >= max_size:
            return max_size + 1
        fan[size] = current
        size += 1
        current = twins[get_previous_halfedge(current)]
    return size


@inline_kernel
def _preserves_topology(source_vertices: Indices, fan: Indices, size: int, first_cap_vertex: int) -> bool:
    """Tests the link condition, that the merged vertex has three or more distinct neighbours.

    At most one of them may be a cap's centre, or else two holes would touch.
    """
    cap_count = bloom_filter = 0
    for index in range(size):
        neighbour = source_vertices[get_next_halfedge(fan[index])]
        cap_count += neighbour >= first_cap_vertex
        bit = 1 << (neighbour & 63)
        for earlier_index in range(index if bloom_filter & bit else 0):
            if neighbour == source_vertices[get_next_halfedge(fan[earlier_index])]:
                return False
        bloom_filter |= bit
    return size >= 3 and cap_count < 2


@inline_kernel
def _find_cap_column(surface: HalfedgeMesh, fan: Indices, size: int) -> int:
    """Returns the column of the fan's half-edge that lies between two virtual faces, or NO_CAP."""
    for index in range(size):
        if fan[index] // 3 >= surface.real_face_count and surface.twins[fan[index]] // 3 >= surface.real_face_count:
            return index
    return NO_CAP


@inline_kernel
def _compute_quality(a: Vec, b: Vec, c: Vec, double_area: float) -> float:
    """Returns the triangle's mean ratio: 1 if it is equilateral, and 0 if it is degenerate."""
    squared_lengths = compute_squared_distance(a, b) + compute_squared_distance(b, c) + compute_squared_distance(c, a)
    return 2 * math.sqrt(3.0) * double_area / squared_lengths


@inline_kernel
def _preserves_shape(
    surface: HalfedgeMesh, fan: Indices, size: int, merged: Vec, constraints: CollapseConstraints
) -> bool:
    """Tests that moving the fan's centre to `merged` flips no face and makes no sliver."""
    min_quality_before = min_quality_after = 1.0
    for index in range(size):
        halfedge = as_unsigned(fan[index])
        if halfedge // 3 >= surface.real_face_count:
            continue
        centre = get_row(surface.vertices, surface.source_vertices[halfedge])
        b = get_row(surface.vertices, surface.source_vertices[get_next_halfedge(halfedge)])
        c = get_row(surface.vertices, surface.source_vertices[get_previous_halfedge(halfedge)])
        normal_before, normal_after = compute_area_normal(centre, b, c), compute_area_normal(merged, b, c)
        double_area_before, double_area_after = norm(normal_before), norm(normal_after)
        quality_before = _compute_quality(centre, b, c, double_area_before)
        min_quality_before = min(min_quality_before, quality_before)
        min_quality_after = min(min_quality_after, _compute_quality(merged, b, c, double_area_after))
        min_dot_product = constraints.min_cosine * double_area_before * double_area_after
        if quality_before > SLIVER_QUALITY and dot(normal_before, normal_after) < min_dot_product:
            return False
    return min_quality_after >= min(constraints.min_quality, QUALITY_DECAY * min_quality_before)


@inline_kernel
def _record_collapse(
    history: CollapseHistory, row: int, surface: HalfedgeMesh, fan: Indices, size_a: int, size: int, merged: Vec
) -> None:
    """Fills a row of `history`. The collapse must not have been applied yet."""
    history.fan_sizes[row, 0], history.fan_sizes[row, 1] = size_a, size
    history.fan_sizes[row, 2] = _find_cap_column(surface, fan, size)
    for index in range(size + 2):
        column = index if index < size else COLUMN_A + index - size
        halfedge = history.fans[row, column] = fan[column]
        vertex = surface.source_vertices[get_next_halfedge(halfedge) if index < size else halfedge]
        set_row(history.offsets[row], column, sub(get_row(surface.vertices, vertex), merged))


@inline_kernel
def _apply_collapse(surface: HalfedgeMesh, costs: Values, fan: Indices, size: int, merged: Vec) -> None:
    """Merges b into a at the position `merged`, and marks the costs of the fan's edges as stale."""
    vertices, source_vertices, twins, quadrics, _, _ = surface
    a, b = source_vertices[fan[COLUMN_A]], source_vertices[fan[COLUMN_B]]
    set_row(vertices, a, merged)
    for column in range(COEFFICIENT_COUNT):
        quadrics[a, column] += quadrics[b, column]
    for halfedge in (fan[COLUMN_A], fan[COLUMN_B]):
        next_halfedge, previous_halfedge = get_next_halfedge(halfedge), get_previous_halfedge(halfedge)
        # The two other edges of a removed face become one.
        left, right = twins[next_halfedge], twins[previous_halfedge]
        twins[left], twins[right] = right, left
        source_vertices[halfedge] = source_vertices[next_halfedge] = source_vertices[previous_halfedge] = REMOVED
    for index in range(size):
        source_vertices[fan[index]] = a
        costs[fan[index]] = costs[twins[fan[index]]] = STALE


@inline_kernel
def _evaluate_collapse(surface: HalfedgeMesh, halfedge: int, keeps_endpoint: bool) -> tuple[Vec, float, bool]:
    """Returns the best position for the merged vertex, its cost, and whether it is that of the half-edge's target."""
    halfedge = as_unsigned(halfedge)
    source, target = surface.source_vertices[halfedge], surface.source_vertices[get_next_halfedge(halfedge)]
    if max(source, target) >= surface.first_cap_vertex:
        return get_row(surface.vertices, source), math.inf, False
    if not keeps_endpoint:
        position, cost = minimize_merged_quadric(surface.quadrics, source, target)
        return position, cost, False
    source_cost = evaluate_merged_quadric(surface.quadrics, source, target, get_row(surface.vertices, source))
    target_cost = evaluate_merged_quadric(surface.quadrics, source, target, get_row(surface.vertices, target))
    cost = min(source_cost, target_cost)
    keeps_target = target_cost < source_cost
    return get_row(surface.vertices, target if keeps_target else source), cost, keeps_target


@inline_kernel
def _list_candidates(surface: HalfedgeMesh, state: _SweepState, halfedge_count: int) -> tuple[int, int]:
    """Drops the removed half-edges from `state.halfedges`, and lists one half of each edge that has not been rejected.

    Returns the new lengths of both lists. Each is filled without branches, which would be unpredictable.
    """
    remaining_count = candidate_count = 0
    for index in range(halfedge_count):
        halfedge = as_unsigned(state.halfedges[index])
        state.halfedges[as_unsigned(remaining_count)] = state.candidates[as_unsigned(candidate_count)] = halfedge
        remains = surface.source_vertices[halfedge] != REMOVED
        remaining_count += remains
        candidate_count += remains & (halfedge < surface.twins[halfedge]) & (state.costs[halfedge] < math.inf)
    return remaining_count, candidate_count


@inline_kernel
def _update_edge_costs(surface: HalfedgeMesh, state: _SweepState, candidate_count: int, keeps_endpoint: bool) -> int:
    """Evaluates the stale costs, drops the candidates whose cost is infinite, and returns the number that remain."""
    finite_count = 0
    for index in range(candidate_count):
        halfedge = state.candidates[as_unsigned(finite_count)] = as_unsigned(state.candidates[index])
        if state.costs[halfedge] == STALE:
            _, cost, _ = _evaluate_collapse(surface, halfedge, keeps_endpoint)
            state.costs[halfedge] = cost * state.cost_factors[min(halfedge, len(state.cost_factors) - 1)]
        finite_count += state.costs[halfedge] < math.inf
    return finite_count


@inline_kernel
def _select_by_rank(values: Values, rank: int) -> float:
    """Returns `np.sort(values)[rank]`, by counting: Numba's sort would triple the compile time."""
    selected = math.inf
    for candidate in values:
        if candidate < selected:
            count = 0
            for index in range(len(values)):
                count += values[index] <= candidate
            if count > rank:
                selected = candidate
    return selected


@inline_kernel
def _select_cheapest(state: _SweepState, candidate_count: int, edge_count: float) -> int:
    """Keeps about the `edge_count` cheapest candidates, by a sample of their costs, and returns their number."""
    sample, sample_size = state.cost_sample, 0
    for index in range(0, candidate_count, candidate_count // COST_SAMPLES + 1):
        sample[sample_size] = state.costs[state.candidates[index]]
        sample_size += 1
    rank = min(int(sample_size * edge_count / candidate_count), sample_size - 1)
    max_cost, selected_count = _select_by_rank(sample[:sample_size], rank), 0
    for index in range(candidate_count):
        halfedge = state.candidates[as_unsigned(selected_count)] = as_unsigned(state.candidates[index])
        selected_count += state.costs[halfedge] <= max_cost
    return selected_count


@in_place_kernel
def _run_sweeps(
    surface: HalfedgeMesh,
    state: _SweepState,
    face_count: int,
    target_face_count: int,
    constraints: CollapseConstraints,
    collapse_fraction: float,
    history: CollapseHistory,
) -> int:
    """Implements `collapse_edges`. The surface is a closed manifold of the same topology after each collapse."""
    source_vertices, twins, costs, fan = surface.source_vertices, surface.twins, state.costs, state.fan
    max_fan, keeps_endpoint = constraints.max_fan, constraints.keeps_endpoint
    has_boundary = 3 * surface.real_face_count < len(twins)
    final_face_count = target_face_count if has_boundary else target_face_count + 1
    halfedge_count, has_progressed = len(state.halfedges), False
    while face_count > final_face_count:
        halfedge_count, candidate_count = _list_candidates(surface, state, halfedge_count)
        candidate_count = _update_edge_costs(surface, state, candidate_count, keeps_endpoint)
        if not candidate_count:
            if not has_progressed:
                break
            # A rejected collapse may be valid now that its neighbourhood has changed.
            for index in range(halfedge_count):
                costs[state.halfedges[index]] = STALE
            has_progressed = False
            continue

        collapse_count = (len(twins) - halfedge_count) // 6
        sweep_size = min(collapse_fraction * face_count, 1.0 + face_count - target_face_count)
        for index in range(_select_cheapest(state, candidate_count, sweep_size)):
            halfedge = as_unsigned(state.candidates[index])
            if costs[halfedge] == STALE or source_vertices[halfedge] == REMOVED:
                continue
            costs[halfedge] = math.inf
            merged, _, keeps_target = _evaluate_collapse(surface, halfedge, keeps_endpoint)
            fan[COLUMN_A] = twins[halfedge] if keeps_target else halfedge
            fan[COLUMN_B] = twins[fan[COLUMN_A]]
            size_a = _append_to_fan(twins, fan[COLUMN_A], fan, 0, max_fan)
            size = _append_to_fan(twins, fan[COLUMN_B], fan, size_a, max_fan)
            if size > max_fan or not _preserves_topology(source_vertices, fan, size, surface.first_cap_vertex):
                continue
            if size < MIN_BOUNDARY_FAN and _find_cap_column(surface, fan, size) != NO_CAP:
                continue
            if not _preserves_shape(surface, fan, size, merged, constraints):
                continue
            if len(history.fans):
                _record_collapse(history, collapse_count, surface, fan, size_a, size, merged)
            _apply_collapse(surface, costs, fan, size, merged)
            face_count -= 2 if max(fan[COLUMN_A], fan[COLUMN_B]) // 3 < surface.real_face_count else 1
            collapse_count, has_progressed = collapse_count + 1, True
            if face_count <= final_face_count:
                break
    return face_count
