"""Measures how much of a mesh's outer surface its patches cover, and reports a mesh that they do not represent.

Lengths are fractions of the bounding box's diagonal.
"""

import math

import numpy as np

from meshmae_preprocess.geometry.closest_point import build_aabb_tree, compute_surface_distances
from meshmae_preprocess.geometry.mesh import Mesh, Points, compute_bounds
from meshmae_preprocess.geometry.topology import find_connected_components
from meshmae_preprocess.settings import DEFAULT_MAX_PATCHES, MAX_PATCHES, Settings

COVERAGE_TOLERANCE = 0.01  # a point within this distance of the patches is covered
MAX_COMPONENT_TOLERANCE = 0.025  # limits the tolerance, as a fraction of the largest component's diagonal
FULL_RESOLUTION_PROXY_FACES = 2048
MIN_COVERAGE, WARNING_COVERAGE = 0.7, 0.9


def compute_covered_fraction(mesh: Mesh, points: Points, tolerance: float = COVERAGE_TOLERANCE) -> float:
    """Returns the fraction of `points` that are within `tolerance` of `mesh`."""
    return float(np.mean(compute_surface_distances(build_aabb_tree(*mesh), points, tolerance) <= tolerance))


def choose_tolerance(remeshed: Mesh, settings: Settings) -> float:
    """Returns the distance within which `remeshed` counts as covering a point.

    It grows with the edge length when `settings` ask for a coarse result. It shrinks when the components are far
    apart, where a fraction of the whole diagonal could exceed their size.
    """
    proxy_faces = settings.proxy_faces or FULL_RESOLUTION_PROXY_FACES
    face_area_ratio = max(1, DEFAULT_MAX_PATCHES / settings.max_patches, FULL_RESOLUTION_PROXY_FACES / proxy_faces)
    tolerance = min(COVERAGE_TOLERANCE, MAX_COMPONENT_TOLERANCE * _compute_largest_diagonal(remeshed))
    return tolerance * math.sqrt(face_area_ratio)


def _compute_largest_diagonal(mesh: Mesh) -> float:
    """Returns the largest bounding-box diagonal among the connected components."""
    components = find_connected_components(len(mesh.vertices), mesh.faces)
    corners = mesh.vertices.take(mesh.faces[:, 0], axis=0)
    bounds = (compute_bounds(corners[components == component]) for component in range(components.max() + 1))
    return max(math.dist(low, high) for low, high in bounds)


def make_coverage_message(coverage: float, patch_count: int) -> str:
    return (
        f"its {patch_count:,} patches cover only {math.floor(100 * coverage)}% of its outer surface; for many "
        f"holes or narrow gaps, preprocess with --base-faces MIN:MAX, up to {MAX_PATCHES}; save scattered or distant "
        "parts as separate files"
    )
