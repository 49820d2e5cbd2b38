"""Turns any surface into a closed manifold whose topology fits a base mesh.

Lengths are fractions of the bounding box's diagonal, unless they are in voxels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshmae_preprocess.geometry.closest_point import AabbTree, build_aabb_tree, project_points
from meshmae_preprocess.geometry.mesh import Mesh, Points, compute_bounds
from meshmae_preprocess.geometry.sampling import compute_face_normals, interpolate_positions, sample_faces
from meshmae_preprocess.geometry.topology import (
    compute_component_volumes,
    compute_face_areas,
    count_components_and_genus,
    find_connected_components,
    make_closed_manifold,
    remove_unreferenced_vertices,
    weld_vertices,
)
from meshmae_preprocess.repair.holes import cap_small_holes
from meshmae_preprocess.repair.open_surface import PATCHES_PER_HANDLE
from meshmae_preprocess.repair.voxels import Voxelization, extract_shell, voxelize_mesh

MIN_VOXEL_SIZE, MAX_VOXEL_SIZE, VOXEL_GROWTH = 1 / 150, 2, 1.3
MIN_THICKNESS = 0.002  # a thinner solid is remeshed as a sheet, from a shell around it
PATCHES_PER_COMPONENT = 8
SMALL_COMPONENT_FACES = 400  # a shell's component with fewer faces may be removed
MAX_REMOVED_FRACTION = 0.002  # of the area, for all those components together
SHELL_OFFSET = 0.6  # in voxels: the shell's distance from the input surface
MAX_SHELL_DISPLACEMENT = 1.8  # in voxels: how far a point of the shell moves towards the input surface
OUTER_SAMPLE_COUNT = 1024
VISIBILITY_OFFSET = 2  # in voxels along the normal, which is beyond the voxels that the face itself marks


class RepairedSurface(NamedTuple):
    """A manifold to simplify, and the surface that it approximates."""

    manifold: Mesh
    input_surface: AabbTree  # the final vertices lie on this
    voxel_size: float  # of the grid if `manifold` is a shell, or 0 if it is the input surface itself
    capped_hole_count: int
    rim_points: Points = np.empty((0, 3))  # the vertices on the boundary of `manifold`


def generate_watertight_surfaces(mesh: Mesh, max_patches: int) -> Iterator[tuple[RepairedSurface, Points]]:
    """Yields repairs of a mesh with a diagonal of 1, from the most faithful to the coarsest.

    Each comes with uniform samples of the mesh's outer surface, which do not depend on how coarse the repair is.
    """
    closed, capped_hole_count = make_closed_manifold(mesh), 0
    if closed is None or not _can_skip_shell(closed, max_patches):
        mesh, capped_hole_count = cap_small_holes(weld_vertices(mesh))
        closed = make_closed_manifold(mesh)
    if closed is not None and _can_skip_shell(closed, max_patches):
        yield RepairedSurface(closed, build_aabb_tree(*closed), 0.0, capped_hole_count), sample_outer_surface(closed)

    input_surface = build_aabb_tree(*mesh)
    voxelization = voxelize_mesh(mesh, MIN_VOXEL_SIZE, closing_radius=1)
    outer_points = sample_outer_surface(mesh, voxelization)
    while (voxel_size := voxelization.voxel_size) < MAX_VOXEL_SIZE:
        shell = extract_shell(voxelization)
        if not _fits_base_mesh(shell, max_patches):
            shell = _remove_small_components(shell, input_surface)
        if _fits_base_mesh(shell, max_patches):
            closest_points, _ = project_points(input_surface, shell.vertices)
            vertices, _ = offset_from_surface(shell.vertices, closest_points, voxel_size, SHELL_OFFSET)
            yield (
                RepairedSurface(Mesh(vertices, shell.faces), input_surface, voxel_size, capped_hole_count),
                outer_points,
            )
        # A wider closing, and then each coarser grid, fills the smallest handles and joins the nearest components.
        growth = 1 if voxelization.closing_radius == 1 else VOXEL_GROWTH
        voxelization = voxelize_mesh(mesh, growth * voxel_size, closing_radius=2)


def offset_from_surface(
    points: Points, closest_points: Points, voxel_size: float, offset: float
) -> tuple[Points, Points]:
    """Moves points of a shell to `offset` voxels from their `closest_points`, and also returns the unit directions.

    The offset gives a sheet two separate sides. The limit on the displacement keeps the shell over a closed gap.
    """
    distances = np.linalg.norm(points - closest_points, axis=1, keepdims=True) + 1e-30
    directions = (points - closest_points) / distances
    new_distances = np.maximum(offset * voxel_size, distances - MAX_SHELL_DISPLACEMENT * voxel_size)
    return closest_points + directions * new_distances, directions


def sample_outer_surface(mesh: Mesh, voxelization: Voxelization | None = None) -> Points:
    """Samples the mesh by area, and removes the samples that `voxelization` hides from both sides."""
    face_indices, weights = sample_faces(compute_face_areas(*mesh), OUTER_SAMPLE_COUNT)
    points = interpolate_positions(mesh, face_indices, weights)
    if voxelization is None:
        return points
    offsets = VISIBILITY_OFFSET * voxelization.voxel_size * compute_face_normals(mesh, face_indices)
    is_outer = voxelization.is_visible(points + offsets) | voxelization.is_visible(points - offsets)
    return points[is_outer] if is_outer.any() else points


def _fits_base_mesh(closed: Mesh, max_patches: int) -> bool:
    component_count, genus = count_components_and_genus(closed)
    return PATCHES_PER_COMPONENT * component_count + PATCHES_PER_HANDLE * genus <= max_patches


def _can_skip_shell(closed: Mesh, max_patches: int) -> bool:
    """Tests that the topology fits, and that the components are thick solids with disjoint bounding boxes."""
    if not _fits_base_mesh(closed, max_patches):
        return False
    components = find_connected_components(len(closed.vertices), closed.faces)
    volumes = compute_component_volumes(closed, components)
    areas = np.bincount(components, compute_face_areas(*closed))
    is_thin = 2 * volumes <= MIN_THICKNESS * areas  # a plate's volume is its thickness times half its area
    if is_thin.any():
        return False
    if len(areas) == 1:
        return True
    corners = (closed.vertices[closed.faces[components == component].ravel()] for component in range(len(areas)))
    lows, highs = np.stack([compute_bounds(points) for points in corners], axis=1)
    overlaps = ((lows[:, None] <= highs) & (lows <= highs[:, None])).all(axis=2)
    return bool(overlaps.sum() == len(areas))  # each box overlaps itself


def _remove_small_components(shell: Mesh, input_surface: AabbTree) -> Mesh:
    """Removes the shells around scanner noise, which would force a coarse grid on the whole mesh."""
    components = find_connected_components(len(shell.vertices), shell.faces)
    if not components.any():
        return shell
    closest_points, _ = project_points(input_surface, shell.vertices)
    areas = np.bincount(components, compute_face_areas(closest_points, shell.faces))
    is_small = np.bincount(components) < SMALL_COMPONENT_FACES  # a wire has almost no area, but a large shell
    by_area = np.argsort(areas)
    small_components = by_area[is_small[by_area]]
    removed = small_components[np.cumsum(areas[small_components]) < MAX_REMOVED_FRACTION * areas.sum()]
    return remove_unreferenced_vertices(Mesh(shell.vertices, shell.faces[~np.isin(components, removed)]))
