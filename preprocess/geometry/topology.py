"""Connectivity of triangle meshes.

The half-edge 3 * face + corner runs from that corner of the face, its source, to the next corner, its target.
Its twin is the other half-edge of the same edge, or BOUNDARY, or NON_MANIFOLD where more than two faces meet.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from meshmae_preprocess.geometry.kernels import (
    TINY,
    as_unsigned,
    compute_area_normal,
    dot,
    get_triangle,
    inline_kernel,
    kernel,
    norm,
)
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mesh, Values, Vertices

BOUNDARY, NON_MANIFOLD = -1, -2
UNASSIGNED = -1
WELD_TOLERANCE = 1e-7  # as a fraction of the bounding box's diagonal
MIN_RELATIVE_VOLUME = 0.002  # over the area to the power 1.5; a hemisphere has 0.033, and a sphere 0.094
FIBONACCI_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class Topology(NamedTuple):
    component_count: int
    boundary_edge_count: int
    non_manifold_edge_count: int
    genus: int | None  # None unless the surface is closed and orientable


@inline_kernel
def get_next_halfedge(halfedge: int) -> int:
    return as_unsigned(halfedge + 1 - 3 * (as_unsigned(halfedge) % 3 == 2))


@inline_kernel
def get_previous_halfedge(halfedge: int) -> int:
    return as_unsigned(halfedge - 1 + 3 * (as_unsigned(halfedge) % 3 == 0))


def get_halfedge_vertices(faces: Faces, halfedges: Indices) -> Int[np.ndarray, "halfedges 2"]:
    """Returns the source and target vertex of each of `halfedges`."""
    face_indices, corners = np.divmod(halfedges, 3)
    return np.stack([faces[face_indices, corners], faces[face_indices, (corners + 1) % 3]], axis=1)


@kernel
def compute_face_areas(vertices: Vertices, faces: Faces) -> Values:
    areas = np.empty(len(faces))
    for face in range(len(faces)):
        a, b, c = get_triangle(vertices, faces, face)
        areas[face] = 0.5 * norm(compute_area_normal(a, b, c))
    return areas


@kernel
def find_first_equal_rows(rows: Int[np.ndarray, "rows columns"]) -> Indices:
    """Returns, for each row, the index of the first row that equals it, using a hash table with linear probing."""
    table = np.full(2 * len(rows) + 1, UNASSIGNED, np.int32)
    first_indices = np.empty(len(rows), np.int32)
    for index in range(len(rows)):
        hash_value = np.uint64(0)
        for column in range(rows.shape[1]):
            hash_value = (hash_value + np.uint64(rows[index, column])) * np.uint64(FIBONACCI_HASH_MULTIPLIER)
            hash_value ^= hash_value >> np.uint64(29)
        slot = int(np.int64((hash_value >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32)))  # no division
        while table[slot] != UNASSIGNED:
            is_equal = True
            for column in range(rows.shape[1]):
                is_equal &= rows[table[slot], column] == rows[index, column]
            if is_equal:
                break
            slot = slot + 1 if slot + 1 < len(table) else 0
        if table[slot] == UNASSIGNED:
            table[slot] = index
        first_indices[index] = table[slot]
    return first_indices


def remove_unreferenced_vertices(mesh: Mesh) -> Mesh:
    """Returns a copy without the vertices that no face uses. The others keep their order."""
    is_referenced = np.zeros(len(mesh.vertices), bool)
    is_referenced[mesh.faces] = True
    new_indices = np.cumsum(is_referenced, dtype=np.int32) - 1
    return Mesh(mesh.vertices.compress(is_referenced, axis=0), new_indices[mesh.faces])


def find_coincident_vertices(vertices: Vertices) -> Indices:
    """Returns, for each vertex of a mesh of unit size, the first vertex at its position."""
    return find_first_equal_rows(np.rint(vertices / WELD_TOLERANCE).astype(np.int32))


def weld_vertices(mesh: Mesh) -> Mesh:
    """Merges the coincident vertices of a mesh of unit size, and removes collapsed and duplicate faces."""
    faces = remove_duplicate_faces(find_coincident_vertices(mesh.vertices)[mesh.faces])
    return remove_unreferenced_vertices(Mesh(mesh.vertices, faces))


def remove_duplicate_faces(faces: Faces) -> Faces:
    """Removes each face that repeats a vertex, or has the same vertices as an earlier face."""
    sorted_faces = np.sort(faces, axis=1)
    has_distinct_vertices = (sorted_faces[:, 0] != sorted_faces[:, 1]) & (sorted_faces[:, 1] != sorted_faces[:, 2])
    is_first = find_first_equal_rows(sorted_faces) == np.arange(len(faces))
    return faces[has_distinct_vertices & is_first]


@inline_kernel
def _get_sorted_endpoints(source_vertices: Indices, halfedge: int) -> tuple[int, int]:
    source, target = source_vertices[as_unsigned(halfedge)], source_vertices[get_next_halfedge(halfedge)]
    return as_unsigned(min(source, target)), as_unsigned(max(source, target))


@kernel
def find_twins(faces: Faces) -> Indices:
    """Returns the twin of each half-edge, whether or not the two faces are consistently oriented.

    It lists the half-edges by their lower vertex, since a hash table of the edges would miss the cache on each one.
    """
    source_vertices, vertex_count = faces.ravel(), 0
    for vertex in source_vertices:
        vertex_count = max(vertex_count, vertex + 1)
    list_heads, next_in_list = np.full(vertex_count, UNASSIGNED, np.int32), np.empty(faces.size, np.int32)
    for halfedge in range(faces.size - 1, -1, -1):
        lower, _ = _get_sorted_endpoints(source_vertices, halfedge)
        next_in_list[halfedge], list_heads[lower] = list_heads[lower], halfedge

    twins = np.full(faces.size, BOUNDARY, np.int32)
    # By upper vertex: the last list that reached it, and that list's first half-edge to it.
    last_lists, first_halfedges = np.full(vertex_count, UNASSIGNED, np.int32), np.empty(vertex_count, np.int32)
    for vertex in range(vertex_count):
        halfedge = list_heads[vertex]
        while halfedge != UNASSIGNED:
            lower, upper = _get_sorted_endpoints(source_vertices, halfedge)
            if last_lists[upper] != lower:
                last_lists[upper], first_halfedges[upper] = lower, halfedge
            first = first_halfedges[upper]
            if first != halfedge and twins[first] == BOUNDARY:
                twins[halfedge], twins[first] = first, halfedge
            elif first != halfedge or lower == upper:
                if twins[first] >= 0:
                    twins[twins[first]] = NON_MANIFOLD
                twins[halfedge] = twins[first] = NON_MANIFOLD
            halfedge = next_in_list[halfedge]
    return twins


@inline_kernel
def _find_root(parents: Indices, vertex: int) -> int:
    """Returns the vertex's representative in a union-find forest, with path halving."""
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex


@kernel
def find_connected_components(vertex_count: int, cells: Int[np.ndarray, "cells corners"]) -> Indices:
    """Returns the component of each of `cells`, edges or faces, numbered in order of first appearance.

    Two cells are connected if they share a vertex.
    """
    parents = np.empty(vertex_count, np.int32)
    for vertex in range(vertex_count):
        parents[vertex] = vertex
    for cell in range(len(cells)):
        for corner in range(1, cells.shape[1]):
            root, other_root = _find_root(parents, cells[cell, 0]), _find_root(parents, cells[cell, corner])
            parents[max(root, other_root)] = min(root, other_root)
    component_of_root, component_count = np.full(vertex_count, UNASSIGNED, np.int32), 0
    components = np.empty(len(cells), np.int32)
    for cell in range(len(cells)):
        root = _find_root(parents, cells[cell, 0])
        if component_of_root[root] == UNASSIGNED:
            component_of_root[root] = component_count
            component_count += 1
        components[cell] = component_of_root[root]
    return components


@kernel
def _propagate_orientation(faces: Faces, twins: Indices) -> tuple[Indices, bool]:
    """Returns -1 for each face to flip and 1 for the others, and whether the surface is orientable."""
    source_vertices, is_orientable = faces.ravel(), True
    signs, stack = np.zeros(len(faces), np.int8), np.empty(len(faces), np.int32)
    for seed_face in range(len(faces)):
        if signs[seed_face]:
            continue
        signs[seed_face], stack[0], stack_size = 1, seed_face, 1
        while stack_size:
            stack_size -= 1
            face = stack[stack_size]
            for halfedge in range(3 * face, 3 * face + 3):
                twin = twins[halfedge]
                if twin < 0:
                    continue
                # The half-edges of consistently oriented faces run in opposite directions.
                is_consistent = source_vertices[halfedge] != source_vertices[twin]
                neighbour, required_sign = twin // 3, signs[face] if is_consistent else -signs[face]
                is_orientable &= signs[neighbour] != -required_sign
                if not signs[neighbour]:
                    signs[neighbour], stack[stack_size] = required_sign, neighbour
                    stack_size += 1
    return signs, is_orientable


@kernel
def _split_non_manifold_vertices(source_vertices: Indices, twins: Indices) -> tuple[Indices, Indices]:
    """Gives each fan of a closed, oriented surface its own vertex.

    Returns the original index of each new vertex, and the new source vertex of each half-edge.
    """
    new_source_vertices = np.full(len(twins), UNASSIGNED, np.int32)
    original_indices, vertex_count = np.empty(len(twins), np.int32), 0
    for start in range(len(twins)):
        if new_source_vertices[start] == UNASSIGNED:
            halfedge = start
            while new_source_vertices[halfedge] == UNASSIGNED:
                new_source_vertices[halfedge] = vertex_count
                halfedge = twins[get_previous_halfedge(halfedge)]
            original_indices[vertex_count] = source_vertices[start]
            vertex_count += 1
    return original_indices[:vertex_count], new_source_vertices


@kernel
def _compute_signed_volumes(vertices: Vertices, faces: Faces) -> Values:
    """Returns the signed volume of the tetrahedron between the origin and each face."""
    volumes = np.empty(len(faces))
    for face in range(len(faces)):
        a, b, c = get_triangle(vertices, faces, face)
        volumes[face] = dot(a, compute_area_normal(a, b, c)) / 6
    return volumes


def compute_component_volumes(closed: Mesh, components: Indices) -> Values:
    """Returns the signed volume of each component, which is positive if its normals point outwards."""
    return np.bincount(components, _compute_signed_volumes(*closed))


def _flip_faces(faces: Faces, signs: Values | Indices) -> Faces:
    """Reverses the faces whose sign is negative. If there are none, it returns `faces` itself."""
    return np.where(signs[:, None] < 0, faces[:, ::-1], faces) if (signs < 0).any() else faces


def orient_faces(faces: Faces) -> Faces:
    """Orients each component like its first face, as far as the component is orientable."""
    signs, _ = _propagate_orientation(faces, find_twins(faces))
    return np.ascontiguousarray(_flip_faces(faces, signs))


def make_closed_manifold(mesh: Mesh) -> Mesh | None:
    """Returns the same faces in the same order, oriented outwards, or None unless they are closed and orientable."""
    twins = find_twins(mesh.faces)
    if not len(twins) or twins.min() < 0:
        return None
    signs, is_orientable = _propagate_orientation(mesh.faces, twins)
    if not is_orientable:
        return None
    faces = _flip_faces(mesh.faces, signs)
    if faces is not mesh.faces:
        twins = find_twins(faces)
    original_indices, source_vertices = _split_non_manifold_vertices(faces.ravel(), twins)
    closed = Mesh(mesh.vertices[original_indices], source_vertices.reshape(-1, 3))
    components = find_connected_components(len(closed.vertices), closed.faces)
    volumes = compute_component_volumes(closed, components)
    return Mesh(closed.vertices, _flip_faces(closed.faces, volumes[components]))


def cap_boundary_loops(mesh: Mesh, halfedges: Indices) -> tuple[Mesh, Indices]:
    """Appends a centre vertex for each loop of the boundary `halfedges`, and a face for each of them.

    Also returns the loop of each half-edge.
    """
    edges = get_halfedge_vertices(mesh.faces, halfedges)
    loop_of_edge = find_connected_components(len(mesh.vertices), edges)
    midpoints = mesh.vertices[edges].mean(axis=1)
    midpoint_sums = np.stack([np.bincount(loop_of_edge, coordinates) for coordinates in midpoints.T], axis=1)
    vertices = np.concatenate([mesh.vertices, midpoint_sums / np.bincount(loop_of_edge)[:, None]])
    cap_faces = np.column_stack([edges[:, ::-1], len(mesh.vertices) + loop_of_edge])
    return Mesh(vertices, np.concatenate([mesh.faces, cap_faces], dtype=np.int32)), loop_of_edge


def orient_outwards(mesh: Mesh) -> Mesh:
    """Returns the same faces in the same order, with each component's normals on its convex side.

    The volume about a component's own centroid tells that side, whether or not the component is closed. A nearly flat
    sheet has none, and keeps the winding of most of its area.
    """
    signs, _ = _propagate_orientation(mesh.faces, find_twins(mesh.faces))
    components, areas = find_connected_components(len(mesh.vertices), mesh.faces), compute_face_areas(*mesh)
    component_areas = np.bincount(components, areas) + TINY
    face_coordinates = (coordinates[mesh.faces].mean(axis=1) for coordinates in mesh.vertices.T)
    centroids = np.stack([np.bincount(components, areas * row) / component_areas for row in face_coordinates], axis=1)
    component_of_vertex = np.zeros(len(mesh.vertices), np.int32)
    component_of_vertex[mesh.faces] = components[:, None]
    centred_vertices = mesh.vertices - centroids[component_of_vertex]
    volumes = np.bincount(components, signs * _compute_signed_volumes(centred_vertices, mesh.faces))
    is_flat = np.abs(volumes) < MIN_RELATIVE_VOLUME * component_areas**1.5
    component_signs = np.where(is_flat, np.bincount(components, signs * areas), volumes)
    return Mesh(mesh.vertices, np.ascontiguousarray(_flip_faces(mesh.faces, signs * component_signs[components])))


def _count_components(mesh: Mesh) -> int:
    return int(find_connected_components(len(mesh.vertices), mesh.faces).max()) + 1


def count_components_and_genus(closed: Mesh) -> tuple[int, int]:
    """Returns the component count and total genus of a closed manifold that has no unreferenced vertices."""
    component_count = _count_components(closed)
    euler_characteristic = len(closed.vertices) - len(closed.faces) // 2  # V - E + F, where E = 3F / 2
    return component_count, component_count - euler_characteristic // 2


def compute_topology(mesh: Mesh) -> Topology:
    twins = find_twins(mesh.faces)
    non_manifold_edges = np.sort(get_halfedge_vertices(mesh.faces, np.flatnonzero(twins == NON_MANIFOLD)), axis=1)
    closed = make_closed_manifold(mesh)
    return Topology(
        component_count=_count_components(mesh),
        boundary_edge_count=int((twins == BOUNDARY).sum()),
        non_manifold_edge_count=len(np.unique(non_manifold_edges, axis=0)),
        genus=None if closed is None else count_components_and_genus(closed)[1],
    )
