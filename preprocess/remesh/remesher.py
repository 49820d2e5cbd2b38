"""Remeshes any mesh to subdivision connectivity: chooses its repair and its patch count, and makes its variants."""

import dataclasses
import math
from collections.abc import Iterator

from meshmae_preprocess.errors import InputError, escape_filename, format_count, logger
from meshmae_preprocess.geometry.closest_point import build_aabb_tree
from meshmae_preprocess.geometry.mesh import Mesh, Points
from meshmae_preprocess.geometry.topology import compute_face_areas
from meshmae_preprocess.patches import FACES_PER_PATCH, Patches, detect_subdivision_patches
from meshmae_preprocess.remesh.coverage import (
    COVERAGE_TOLERANCE,
    MIN_COVERAGE,
    WARNING_COVERAGE,
    choose_tolerance,
    compute_covered_fraction,
    make_coverage_message,
)
from meshmae_preprocess.remesh.normalization import NormalizationTransform, classify_faces, normalize_faces
from meshmae_preprocess.remesh.variant import RemeshContext, make_context, make_variant
from meshmae_preprocess.repair.open_surface import make_open_surface
from meshmae_preprocess.repair.watertight import (
    RepairedSurface,
    generate_watertight_surfaces,
    sample_outer_surface,
)
from meshmae_preprocess.settings import (
    CLOSED_REMESHER_VERSION,
    DEFAULT_MAX_PATCHES,
    MAX_PATCHES,
    RETRY_MAX_PATCHES,
    Settings,
)

MAX_ATTEMPTS = 8  # for each variant to reach `max_patches`, before it repeats the first variant
# The patch count grows until the patches cover this fraction of every seventh sample.
TARGET_COVERAGE, COVERAGE_SAMPLE_STRIDE = 0.995, 7
TARGET_AREA_RATIO, MAX_PATCHES_FOR_AREA = 0.975, 500  # and until they have this fraction of an open surface's area
PATCH_COUNT_GROWTH, LIMIT_GROWTH, PATCH_COUNT_MULTIPLE = 1.2, 1.25, 32


def generate_variants(mesh: Mesh, settings: Settings, name: str | None = "") -> Iterator[Patches]:
    """Remeshes a mesh to patches of 64 faces. The result depends only on the mesh's shape and `settings`.

    Args:
        mesh: Any set of triangles, with float64 vertices and int32 faces.
        settings: The number of variants, the range of patch counts, and the seed.
        name: The mesh's file name, for the warnings about stray faces and incomplete coverage; None gives none.

    Yields:
        `settings.variants` remeshings in the mesh's own coordinates, or only the mesh itself if it already has
        subdivision connectivity.

    Raises:
        InputError: If the patches would cover less than MIN_COVERAGE of the mesh's outer surface, unless
            `settings.max_patches` is already at its limit.
    """
    existing_patches = detect_subdivision_patches(mesh)
    if existing_patches is not None:
        yield existing_patches
        return
    unit_mesh, transform = normalize_mesh(mesh)
    context, first_variant = make_first_variant(unit_mesh, settings)
    coverage = measure_coverage(context, first_variant, settings)
    if coverage < MIN_COVERAGE and settings.max_patches == DEFAULT_MAX_PATCHES:  # such as a lattice with many holes
        settings = dataclasses.replace(settings, max_patches=RETRY_MAX_PATCHES)
        context, first_variant = make_first_variant(unit_mesh, settings)
        coverage = measure_coverage(context, first_variant, settings)
    patch_count = len(first_variant.vertex_ids)
    if coverage < MIN_COVERAGE and settings.max_patches < MAX_PATCHES:
        raise InputError(make_coverage_message(coverage, patch_count))
    prefix = f"{escape_filename(name)}: " if name else ""
    if coverage < WARNING_COVERAGE and name is not None:
        logger.warning(prefix + make_coverage_message(coverage, patch_count))
    if (stray_count := len(mesh.faces) - len(unit_mesh.faces)) and name is not None:
        logger.warning(f"{prefix}skipped {format_count(stray_count, 'stray face')} far from the rest of the mesh")

    for variant in range(settings.variants):
        attempts = (make_variant(context, patch_count, variant, attempt) for attempt in range(MAX_ATTEMPTS))
        patches = next(filter(None, attempts), first_variant) if variant else first_variant
        yield Patches(transform.denormalize(patches.vertices), patches.vertex_ids)


def normalize_mesh(mesh: Mesh) -> tuple[Mesh, NormalizationTransform]:
    """Removes stray faces and unreferenced vertices, centres the mesh, and scales it to a diagonal of 1."""
    has_area, is_stray = classify_faces(mesh)
    if is_stray.any():
        mesh, has_area = Mesh(mesh.vertices, mesh.faces[~is_stray]), has_area[~is_stray]
    return normalize_faces(mesh, has_area)


def make_first_variant(unit_mesh: Mesh, settings: Settings) -> tuple[RemeshContext, Patches]:
    """Finds the most faithful repair that fits `settings.max_patches`, and the fewest patches that cover it."""
    if not compute_face_areas(*unit_mesh).any():
        raise InputError("its faces are under a millionth of its size; save distant parts as separate files")
    for surface, outer_points, limits in _generate_repairs(unit_mesh, settings):
        while result := _find_covering_variant(make_context(surface, outer_points, limits)):
            context, patches, is_covered = result
            if is_covered or limits.max_patches >= settings.max_patches:
                return context, patches
            patch_count = _grow_patch_count(limits.max_patches, LIMIT_GROWTH, settings.max_patches)
            limits = dataclasses.replace(limits, min_patches=patch_count, max_patches=patch_count)
    raise InputError(f"no surface of at most {settings.max_patches} patches could be made; raise --base-faces")


def _generate_repairs(unit_mesh: Mesh, settings: Settings) -> Iterator[tuple[RepairedSurface, Points, Settings]]:
    """Yields repairs from the most faithful to the coarsest, each with samples of what it must cover.

    The settings beside each have the patch counts to try first, since the work grows with `max_patches`.
    """
    limits = settings
    if settings.whole_surface:
        max_patches = min(settings.max_patches, max(settings.min_patches, DEFAULT_MAX_PATCHES))
        limits = dataclasses.replace(settings, max_patches=max_patches)
    is_current = settings.remesher_version > CLOSED_REMESHER_VERSION and not settings.proxy_faces
    surface = make_open_surface(unit_mesh, requires_sheet=not settings.whole_surface) if is_current else None
    if surface and surface.max_patches <= settings.max_patches:
        manifold, capped_hole_count, rim_points, min_patches, max_patches = surface
        repaired = RepairedSurface(manifold, build_aabb_tree(*manifold), 0.0, capped_hole_count, rim_points)
        min_patches, max_patches = max(min_patches, limits.min_patches), max(max_patches, limits.max_patches)
        yield (
            repaired,
            sample_outer_surface(manifold),
            dataclasses.replace(limits, min_patches=min_patches, max_patches=max_patches),
        )
    for repaired, outer_points in generate_watertight_surfaces(unit_mesh, limits.max_patches):
        yield repaired, outer_points, limits


def _find_covering_variant(context: RemeshContext) -> tuple[RemeshContext, Patches, bool] | None:
    """Returns the variant with the fewest patches that cover the surface, or else the largest, and which it is."""
    target_count, max_patches = context.settings.min_patches, context.settings.max_patches
    while patches := make_variant(context, target_count, variant=0, attempt=0):
        patch_count, is_covered = len(patches.vertex_ids), _covers_surface(patches.mesh, context)
        if is_covered or max(patch_count, target_count) >= max_patches:
            return context, patches, is_covered
        target_count = _grow_patch_count(max(patch_count, target_count), PATCH_COUNT_GROWTH, max_patches)
    return None


def _covers_surface(remeshed: Mesh, context: RemeshContext) -> bool:
    surface, points = context.surface, context.projected_samples[::COVERAGE_SAMPLE_STRIDE]
    # A closed surface with a few slits does not count as open, and the area of wrinkles would need too many patches.
    is_open = len(surface.rim_points) ** 2 > len(surface.manifold.faces)
    if is_open and len(remeshed.faces) < FACES_PER_PATCH * MAX_PATCHES_FOR_AREA:
        area_ratio = compute_face_areas(*remeshed).sum() / compute_face_areas(*surface.manifold).sum()
        if area_ratio < TARGET_AREA_RATIO:
            return False
    tolerance = choose_tolerance(remeshed, context.settings) if context.settings.whole_surface else COVERAGE_TOLERANCE
    return compute_covered_fraction(remeshed, points, tolerance) >= TARGET_COVERAGE


def _grow_patch_count(patch_count: int, factor: float, limit: int) -> int:
    return min(limit, PATCH_COUNT_MULTIPLE * math.ceil(factor * patch_count / PATCH_COUNT_MULTIPLE))


def measure_coverage(context: RemeshContext, patches: Patches, settings: Settings) -> float:
    """Returns the fraction of the input's outer surface, by area, that a result of `make_first_variant` covers."""
    remeshed = patches.mesh
    return compute_covered_fraction(remeshed, context.outer_points, choose_tolerance(remeshed, settings))
