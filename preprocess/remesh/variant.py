"""Remeshes a repaired surface to a given number of patches.

Once for each surface: simplify it to a proxy, and sample the input surface.
Once for each variant: simplify the proxy to a random base mesh, subdivide that, map the new vertices back through
the collapses, fit them to the samples, and project them onto the input surface.

Lengths are fractions of the bounding box's diagonal.
"""

import math
from typing import NamedTuple

import numpy as np

from meshmae_preprocess.geometry.closest_point import build_aabb_tree, find_closest_points, project_points
from meshmae_preprocess.geometry.mesh import Indices, Mesh, Points
from meshmae_preprocess.geometry.refine import split_long_edges
from meshmae_preprocess.geometry.sampling import compute_face_normals, interpolate_positions, sample_faces
from meshmae_preprocess.geometry.simplify import (
    STRICT,
    TOPOLOGY_ONLY,
    CollapseHistory,
    HalfedgeMesh,
    allocate_history,
    collapse_edges,
    make_halfedge_mesh,
    simplify_mesh,
)
from meshmae_preprocess.geometry.topology import compute_face_areas, find_twins
from meshmae_preprocess.patches import Patches, subdivide_base_mesh
from meshmae_preprocess.remesh.fitting import (
    build_adjacency,
    extend_boundary,
    find_nearby_vertices,
    fit_to_samples,
    smooth_foldovers,
)
from meshmae_preprocess.remesh.parameterization import undo_collapses
from meshmae_preprocess.repair.watertight import (
    RepairedSurface,
    offset_from_surface,
)
from meshmae_preprocess.settings import Settings

PROXY_FACES_PER_PATCH = 8
MAX_SPLITS = 100_000  # of the input's long edges
SAMPLES_PER_PATCH = 112
SAMPLE_WEIGHT_PER_FACE = 0.3  # of the mean area; it makes the samples denser where small faces indicate detail
SAMPLE_OFFSET = 0.3  # in voxels: the distance of a shell's samples from the input surface
SHEET_OFFSET = 2e-4  # separates the two sides of a sheet
COST_NOISE_STD = 0.4  # of the logarithm of each edge's cost, which makes the variants differ
COLLAPSE_FRACTION = 0.15


class RemeshContext(NamedTuple):
    """What the variants of one mesh share."""

    surface: RepairedSurface
    settings: Settings  # with this mesh's range of patch counts
    proxy: HalfedgeMesh
    sample_faces: Indices  # of the proxy
    sample_points: Points
    sample_normals: Points
    projected_samples: Points  # on the input surface
    outer_points: Points  # samples of the input's outer surface, including any that the repair lost


def make_context(surface: RepairedSurface, outer_points: Points, settings: Settings) -> RemeshContext:
    if settings.proxy_faces:
        simplified = simplify_mesh(surface.manifold, settings.proxy_faces)
        surface = surface._replace(manifold=simplified, input_surface=build_aabb_tree(*simplified), voxel_size=0.0)
    proxy = _make_proxy(surface, settings.max_patches)
    areas = compute_face_areas(*proxy)
    sample_count = SAMPLES_PER_PATCH * settings.min_patches
    faces, weights = sample_faces(areas + SAMPLE_WEIGHT_PER_FACE * areas.mean(), sample_count)
    points = interpolate_positions(proxy, faces, weights)
    if surface.voxel_size:
        projected, _ = project_points(surface.input_surface, points)
        points, normals = offset_from_surface(points, projected, surface.voxel_size, SAMPLE_OFFSET)
    else:
        projected, input_faces = find_closest_points(surface.input_surface, points, compute_face_normals(proxy, faces))
        points, normals = projected, compute_face_normals(surface.manifold, input_faces)
    return RemeshContext(surface, settings, make_halfedge_mesh(proxy), faces, points, normals, projected, outer_points)


def _make_proxy(surface: RepairedSurface, max_patches: int) -> Mesh:
    """Returns the intermediate mesh that every variant's simplification starts from."""
    manifold, proxy_face_count = surface.manifold, PROXY_FACES_PER_PATCH * max_patches
    if not surface.voxel_size:
        # Split long edges first: the sliver triangles of CAD meshes make `collapse_edges` reject adjacent collapses.
        manifold = split_long_edges(manifold, _compute_max_edge_length(manifold, max_patches), MAX_SPLITS)
    simplified = simplify_mesh(manifold, proxy_face_count)
    return split_long_edges(simplified, _compute_max_edge_length(simplified, max_patches), proxy_face_count)


def _compute_max_edge_length(manifold: Mesh, max_patches: int) -> float:
    """Returns an edge length that guarantees more faces than `max_patches`: that of an equilateral tiling."""
    total_area, face_count = compute_face_areas(*manifold).sum(), 1.25 * max_patches
    return math.sqrt(4 / math.sqrt(3) * total_area / face_count)


def make_variant(context: RemeshContext, target_count: int, variant: int, attempt: int) -> Patches | None:
    """Returns about `target_count` patches, or None if this attempt's collapses cannot reach the context's limit."""
    proxy, rng = context.proxy.mesh, np.random.default_rng([context.settings.seed, variant, attempt])
    max_patches = context.settings.max_patches // 2 * 2  # a closed surface has an even number of faces
    base, history = context.proxy.copy(), allocate_history(len(proxy.faces) // 2)
    cost_factors = np.exp(COST_NOISE_STD * rng.standard_normal(proxy.faces.size))
    collapse_edges(base, target_count, STRICT, COLLAPSE_FRACTION, cost_factors, history)
    patch_count = collapse_edges(base, max_patches, TOPOLOGY_ONLY, COLLAPSE_FRACTION, cost_factors, history)
    if patch_count > max_patches:
        return None

    remaining = base.find_remaining_faces()
    base_faces = base.mesh.faces[remaining]
    vertex_ids, patch_of_vertex, weights = subdivide_base_mesh(base_faces, find_twins(base_faces))
    face_of_vertex = remaining[patch_of_vertex]
    collapse_count = base.count_collapses()
    history = CollapseHistory(*(array[:collapse_count] for array in history))
    undo_collapses(history, len(proxy.faces), face_of_vertex, weights)
    patches = Patches(interpolate_positions(proxy, face_of_vertex, weights), vertex_ids)
    vertex_of_face = find_nearby_vertices(context.proxy.twins, face_of_vertex)
    _project_to_surface(patches, vertex_of_face[context.sample_faces], context)
    return patches


def _project_to_surface(patches: Patches, assigned_vertices: Indices, context: RemeshContext) -> None:
    """Moves the vertices in place from the proxy to the input surface. Each sample has a nearby assigned vertex."""
    vertices, adjacency = patches.vertices, build_adjacency(patches.mesh)
    if len(context.surface.rim_points):
        extend_boundary(patches.mesh, adjacency.is_boundary, context.surface.rim_points)
    normals = fit_to_samples(vertices, adjacency, context.sample_points, context.sample_normals, assigned_vertices)
    input_surface = context.surface.input_surface
    if context.surface.voxel_size:  # a mesh that needed a shell may have any orientation
        vertices[:] = project_points(input_surface, vertices)[0] + SHEET_OFFSET * normals
    else:
        vertices[:] = find_closest_points(input_surface, vertices, normals)[0]
    smooth_foldovers(vertices, adjacency)
