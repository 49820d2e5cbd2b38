"""The solid that a surface encloses, on a voxel grid, and that solid's boundary as a closed manifold.

Kernels index a flattened grid. Its elements take one byte each, so its strides are also offsets between cells.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from meshmae_preprocess.geometry.kernels import (
    as_unsigned,
    compute_area_normal,
    compute_squared_distance,
    dot,
    find_closest_on_triangle,
    get_triangle,
    in_place_kernel,
    inline_kernel,
    kernel,
    norm,
)
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mask, Mesh, Points, Vertices
from meshmae_preprocess.geometry.topology import UNASSIGNED, find_connected_components

type Grid = Bool[np.ndarray, "x y z"]
type AxisValues = tuple[int, ...]  # one for each axis of a grid

# In voxels. It exceeds half a voxel's diagonal, so the boundary's vertices never cross the surface.
SURFACE_RADIUS = 0.9
MARGIN = 3  # empty voxels around the dilated mesh
# One of each opposite pair among a voxel's 26 neighbours.
RAY_DIRECTIONS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])


def _find_non_manifold_configurations() -> Bool[np.ndarray, "256"]:
    """Marks the 2 x 2 x 2 blocks in which solid or empty voxels meet only along an edge or at a vertex.

    Bit 4x + 2y + z of a configuration is set if the voxel (x, y, z) is solid.
    """
    is_non_manifold = np.zeros(256, bool)
    for configuration, corner in itertools.product(range(256), range(8)):
        for bits in (configuration, ~configuration & 255):
            opposite_corner = corner ^ 7
            is_non_manifold[configuration] |= bits == (1 << corner) | (1 << opposite_corner)
            for u, v in itertools.combinations((1, 2, 4), 2):
                square = [bits >> (corner ^ offset) & 1 for offset in (0, u, u ^ v, v)]
                is_non_manifold[configuration] |= square == [1, 0, 1, 0]
    return is_non_manifold


IS_NON_MANIFOLD = _find_non_manifold_configurations()


class Voxelization(NamedTuple):
    """A mesh on a grid, in which the voxel (i, j, k) is centred at `origin + voxel_size * (i, j, k)`."""

    is_occluded: Grid  # the voxels on the surface, and those that it hides from every direction
    origin: Float[np.ndarray, "3"]
    voxel_size: float
    closing_radius: int  # in voxels

    def is_visible(self, points: Points) -> Mask:
        """Tests whether each of `points`, which must be within MARGIN voxels of the mesh, is in a visible voxel."""
        cells = np.rint((points - self.origin) / self.voxel_size).astype(int)
        return ~self.is_occluded[tuple(cells.T)]


def voxelize_mesh(mesh: Mesh, voxel_size: float, closing_radius: int) -> Voxelization:
    """Voxelizes any set of triangles, on a grid with a margin for a morphological closing by `closing_radius`."""
    margin = closing_radius + MARGIN
    origin = mesh.vertices.min(axis=0) - margin * voxel_size
    vertices = (mesh.vertices - origin) / voxel_size
    is_surface = np.zeros(np.ceil(vertices.max(axis=0)).astype(int) + margin + 1, bool)
    _rasterize_faces(is_surface.reshape(-1), is_surface.strides, vertices, mesh.faces)
    return Voxelization(_find_occluded_voxels(is_surface), origin, voxel_size, closing_radius)


def extract_shell(voxelization: Voxelization) -> Mesh:
    """Returns a closed manifold around the mesh, without inner parts or gaps under 2 * closing_radius + 2 voxels."""
    is_occluded, origin, voxel_size, closing_radius = voxelization
    is_exterior = _flood_fill_exterior(_dilate_grid(is_occluded, closing_radius))
    is_solid = ~_dilate_grid(is_exterior, closing_radius)
    _fill_non_manifold_blocks(is_solid.reshape(-1), is_solid.strides, _find_mixed_blocks(is_solid))
    is_solid = ~_flood_fill_exterior(is_solid)  # filling can enclose a cavity
    mixed_cells = np.flatnonzero(_find_mixed_blocks(is_solid))
    vertices, faces = _extract_boundary(is_solid.reshape(-1), is_solid.strides, is_solid.shape, mixed_cells)
    return Mesh(origin + voxel_size * vertices, faces)


def _dilate_grid(grid: Grid, radius: int) -> Grid:
    """Dilates by a cube, one step along one axis at a time. The margin is uniform, so a step may wrap around."""
    cells = grid.reshape(-1)
    for stride in radius * grid.strides:
        before, cells = cells, cells.copy()
        cells[stride:] |= before[:-stride]
        cells[:-stride] |= before[stride:]
    return cells.reshape(grid.shape)


@in_place_kernel
def _rasterize_faces(is_surface: Mask, strides: AxisValues, vertices: Vertices, faces: Faces) -> None:
    """Marks the voxels within SURFACE_RADIUS of a face, in columns along the dominant axis of its normal."""
    for face in range(len(faces)):
        a, b, c = get_triangle(vertices, faces, face)
        normal = compute_area_normal(a, b, c)
        if norm(normal) == 0.0:
            continue
        # Permute the axes to (u, v, w), where w is the dominant one.
        w = 0 if abs(normal[0]) > abs(normal[1]) else 1
        w = w if abs(normal[w]) > abs(normal[2]) else 2
        u, v = (w + 1) % 3, (w + 2) % 3
        a, b, c = (a[u], a[v], a[w]), (b[u], b[v], b[w]), (c[u], c[v], c[w])
        normal = (normal[u] / normal[w], normal[v] / normal[w], 1.0)
        slab_half_height = SURFACE_RADIUS * norm(normal)
        x_min, x_max = min(a[0], b[0], c[0]) - SURFACE_RADIUS, max(a[0], b[0], c[0]) + SURFACE_RADIUS
        y_min, y_max = min(a[1], b[1], c[1]) - SURFACE_RADIUS, max(a[1], b[1], c[1]) + SURFACE_RADIUS
        z_min, z_max = min(a[2], b[2], c[2]) - SURFACE_RADIUS, max(a[2], b[2], c[2]) + SURFACE_RADIUS
        for x in range(math.ceil(x_min), int(x_max) + 1):
            for y in range(math.ceil(y_min), int(y_max) + 1):
                plane_z = dot(normal, (a[0] - x, a[1] - y, a[2]))
                low, high = max(plane_z - slab_half_height, z_min), min(plane_z + slab_half_height, z_max)
                for z in range(math.ceil(low), math.floor(high) + 1):
                    cell = x * strides[u] + y * strides[v] + z * strides[w]
                    if not is_surface[cell]:
                        centre = float(x), float(y), float(z)
                        closest = find_closest_on_triangle(centre, a, b, c)
                        is_surface[cell] = compute_squared_distance(centre, closest) <= SURFACE_RADIUS**2


def _find_occluded_voxels(is_surface: Grid) -> Grid:
    """Marks the voxels that no ray from the border reaches, such as the interior of a solid with a crack."""
    is_border = np.ones_like(is_surface)
    is_border[1:-1, 1:-1, 1:-1] = False
    is_visible = np.zeros(is_surface.size, bool)
    for offset in (RAY_DIRECTIONS @ is_surface.strides).tolist():
        forward, backward = is_border.flatten(), is_border.flatten()
        _propagate_visibility(is_surface.reshape(-1), offset, forward, backward)
        is_visible |= forward
        is_visible |= backward
    return ~is_visible.reshape(is_surface.shape)


@inline_kernel
def _advance_rays(source: Mask, target: Mask, is_target_surface: Mask) -> None:
    """Makes a cell of `target` visible if the same cell of `source` is visible and it is not on the surface."""
    for cell in range(len(target)):
        target[cell] |= source[cell] > is_target_surface[cell]


@in_place_kernel
def _propagate_visibility(is_surface: Mask, offset: int, forward: Mask, backward: Mask) -> None:
    """Extends the visible cells of `forward` in steps of `offset`, and those of `backward` in steps of `-offset`.

    No cell depends on another in the same run of `offset` cells, so each run is one vectorized loop.
    """
    if offset == 1:  # runs of one cell would spend their time on slicing
        last = len(is_surface) - 1
        is_forward_visible, is_backward_visible = forward[0], backward[last]
        for cell in range(1, last + 1):
            is_forward_visible = forward[cell] = forward[cell] | (is_forward_visible > is_surface[cell])
            mirrored = as_unsigned(last - cell)
            is_backward_visible = backward[mirrored] = backward[mirrored] | (is_backward_visible > is_surface[mirrored])
        return
    for start in range(offset, len(is_surface), offset):
        _advance_rays(forward[start - offset :], forward[start : start + offset], is_surface[start:])
        end = len(is_surface) - start
        begin = max(0, end - offset)
        _advance_rays(backward[begin + offset :], backward[begin:end], is_surface[begin:])


def _flood_fill_exterior(is_solid: Grid) -> Grid:
    """Marks the empty voxels that are connected to the grid's border, by linking runs of consecutive empty cells.

    The border is empty, so the even runs are the empty ones, and a run that wraps around to the next row is harmless.
    """
    cells = is_solid.reshape(-1)
    run_starts = np.append(0, np.flatnonzero(cells[1:] != cells[:-1]) + 1)
    runs = np.arange(len(run_starts))
    links = [np.column_stack([runs, runs])]
    for stride in is_solid.strides[:2]:
        is_blocked = cells[:-stride] | cells[stride:]
        overlap_starts = np.append(0, np.flatnonzero(is_blocked[:-1] > is_blocked[1:]) + 1)
        links.append(np.searchsorted(run_starts, [overlap_starts, overlap_starts + stride], "right").T - 1)
    components = find_connected_components(len(runs), np.concatenate(links).astype(np.int32, order="C"))
    return np.repeat(components[: len(runs)] == 0, np.diff(run_starts, append=len(cells))).reshape(is_solid.shape)


def _find_mixed_blocks(is_solid: Grid) -> Mask:
    """Marks each cell whose 2 x 2 x 2 block has both solid and empty voxels."""
    is_any_solid = is_all_solid = is_solid.reshape(-1)
    for stride in is_solid.strides:
        is_any_solid = is_any_solid[:-stride] | is_any_solid[stride:]
        is_all_solid = is_all_solid[:-stride] & is_all_solid[stride:]
    return is_any_solid > is_all_solid


@in_place_kernel
def _fill_non_manifold_blocks(is_solid: Mask, strides: AxisValues, is_unchecked: Mask) -> None:
    """Adds voxels until no block has a non-manifold configuration, so that the solid's boundary is a manifold."""
    x, y, z = strides
    corner_offsets = (0, z, y, y + z, x, x + z, x + y, x + y + z)
    has_changed = True
    while has_changed:
        has_changed = False
        for cell in range(len(is_unchecked)):
            if not is_unchecked[cell]:
                continue
            is_unchecked[cell], configuration = False, 0
            for corner in range(8):
                configuration |= is_solid[as_unsigned(cell + corner_offsets[corner])] << corner
            if IS_NON_MANIFOLD[configuration]:
                # Fill a voxel that makes the block manifold. If none does, fill the first; the next pass continues.
                selected = UNASSIGNED
                for corner in range(8):
                    is_empty = not configuration >> corner & 1
                    if is_empty and (selected == UNASSIGNED or not IS_NON_MANIFOLD[configuration | 1 << corner]):
                        selected = corner
                voxel = cell + corner_offsets[selected]
                is_solid[voxel] = has_changed = True
                for corner in range(8):
                    is_unchecked[voxel - corner_offsets[corner]] = True


@kernel
def _extract_boundary(is_solid: Mask, strides: AxisValues, shape: AxisValues, cells: Indices) -> tuple[Vertices, Faces]:
    """Returns two outward triangles for each square between a solid and an empty voxel, in grid coordinates.

    The corner n lies half a voxel beyond the cell n along every axis. It is on the boundary if n is in `cells`.
    """
    faces, vertices = np.empty((6 * len(cells), 3), np.int32), np.empty((len(cells), 3))
    vertex_of_corner = np.full(len(is_solid), UNASSIGNED, np.int32)
    face_count = vertex_count = 0
    for cell in cells:
        for axis in range(3):
            if is_solid[cell] == is_solid[as_unsigned(cell + strides[axis])]:
                continue
            u, v = strides[(axis + 1) % 3], strides[(axis + 2) % 3]
            u, v = (u, v) if is_solid[cell] else (v, u)
            corners = cell - u - v, cell - v, cell, cell - u
            for corner in corners:
                if vertex_of_corner[corner] == UNASSIGNED:
                    vertex_of_corner[corner] = vertex_count
                    for column in range(3):
                        vertices[vertex_count, column] = corner // strides[column] % shape[column] + 0.5
                    vertex_count += 1
            for second in (1, 2):
                faces[face_count, 0] = vertex_of_corner[corners[0]]
                faces[face_count, 1] = vertex_of_corner[corners[second]]
                faces[face_count, 2] = vertex_of_corner[corners[second + 1]]
                face_count += 1
    return vertices, faces[:face_count]
