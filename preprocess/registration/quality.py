"""Measures a registration against its scan, and decides whether it can be trusted."""

import enum
from typing import NamedTuple

import numpy as np

from meshmae_preprocess.geometry.closest_point import (
    AabbTree,
    build_aabb_tree,
    compute_surface_distances,
    find_closest_points,
)
from meshmae_preprocess.geometry.mesh import Mesh, Points
from meshmae_preprocess.geometry.sampling import compute_face_normals, interpolate_positions
from meshmae_preprocess.registration.surface import Samples, Scan

SAMPLE_COUNT, OVERLAP_SAMPLE_COUNT = 4000, 1000
COVERAGE_DISTANCE, OVERLAP_DISTANCE = 0.02, 0.03  # relative to the template's root mean square radius
MIN_COVERAGE_COSINE = 0.5
LESSER_COVERAGE_WEIGHT, STRAIN_WEIGHT = 0.4, 2.0  # in a score; the first is low, so that a fragment can win


class Status(enum.StrEnum):
    OK = enum.auto()
    CHECK = enum.auto()
    FAILED = enum.auto()


class Thresholds(NamedTuple):
    min_coverage: float  # of the better covered surface, since either may lack parts of the other
    min_lesser_coverage: float
    max_strain: float
    max_folded_fraction: float


FAILURE_THRESHOLDS = Thresholds(0.6, 0.15, 0.22, 0.025)
CHECK_THRESHOLDS = Thresholds(0.8, 0.6, 0.15, 0.01)


class Quality(NamedTuple):
    """The columns of errors.csv. Distances are in the scan's units, and fractions are of the area."""

    error_mean: float  # from the registered surface to the scan
    error_max: float
    scan_error_mean: float  # from the scan to the registered surface
    template_coverage: float  # the fraction of the registered surface that lies on the scan
    scan_coverage: float
    strain: float  # the mean absolute logarithm of the factor by which the free deformation changes an edge's length
    folded_fraction: float  # of the faces: those whose normal the free deformation reverses

    @property
    def score(self) -> float:
        """Ranks the fits to one scan. A wrong pose can cover it as well as the right one, but needs more strain."""
        lesser, greater = sorted((self.template_coverage, self.scan_coverage))
        return greater + LESSER_COVERAGE_WEIGHT * lesser - STRAIN_WEIGHT * self.strain

    def classify(self) -> tuple[Status, str]:
        """Returns the status of the fit, and its cause."""
        if defect := self._find_defect(FAILURE_THRESHOLDS):
            return Status.FAILED, f"the fit failed: {defect}"
        defect = self._find_defect(CHECK_THRESHOLDS)
        return Status.CHECK if defect else Status.OK, defect

    def _find_defect(self, thresholds: Thresholds) -> str:
        """Returns the first measure that is beyond `thresholds`, or an empty string."""
        lesser, greater = sorted((self.template_coverage, self.scan_coverage))
        if not (greater >= thresholds.min_coverage and lesser >= thresholds.min_lesser_coverage):
            return f"{self.template_coverage:.0%} of the template matches {self.scan_coverage:.0%} of the scan"
        if self.strain > thresholds.max_strain:
            return f"the template's edges change their length by {self.strain:.0%} on average"
        if self.folded_fraction > thresholds.max_folded_fraction:
            return f"{self.folded_fraction:.1%} of the template's faces are folded"
        return ""


def measure_quality(registered: Mesh, undeformed: Mesh, scale: float, samples: Samples, scan: Scan) -> Quality:
    """Both meshes are in the scan's normalized frame, at `scale`. `samples` are the atlas's."""
    samples, scan_samples = samples.take(SAMPLE_COUNT), scan.samples.take(SAMPLE_COUNT)
    face_indices, tree = np.arange(len(registered.faces)), build_aabb_tree(*registered)
    normals, undeformed_normals = (compute_face_normals(mesh, face_indices) for mesh in (registered, undeformed))
    distances = compute_surface_distances(
        scan.tree, interpolate_positions(registered, samples.face_indices, samples.weights)
    )
    lengths, undeformed_lengths = (
        np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=2) + 1e-12
        for corners in (mesh.vertices[mesh.faces[samples.face_indices]] for mesh in (registered, undeformed))
    )
    log_ratios = np.log(lengths / undeformed_lengths)
    coverages = _measure_coverages(registered, tree, samples, scan, scan_samples, COVERAGE_DISTANCE * scale)
    return Quality(
        error_mean=float(scan.to_file.scale * distances.mean()),
        error_max=float(scan.to_file.scale * distances.max()),
        scan_error_mean=float(scan.to_file.scale * compute_surface_distances(tree, scan_samples.points).mean()),
        template_coverage=coverages[0],
        scan_coverage=coverages[1],
        strain=float(np.abs(log_ratios - log_ratios.mean()).mean()),
        folded_fraction=float(np.mean(np.einsum("fd,fd->f", normals, undeformed_normals) < 0)),
    )


def measure_overlap(mesh: Mesh, scale: float, samples: Samples, scan: Scan) -> float:
    """Returns the geometric mean of both coverages, with the wider margin that an undeformed `mesh` needs."""
    samples, scan_samples = samples.take(OVERLAP_SAMPLE_COUNT), scan.samples.take(OVERLAP_SAMPLE_COUNT)
    coverages = _measure_coverages(mesh, build_aabb_tree(*mesh), samples, scan, scan_samples, OVERLAP_DISTANCE * scale)
    return float(np.sqrt(np.prod(coverages)))


def _measure_coverages(
    mesh: Mesh, tree: AabbTree, samples: Samples, scan: Scan, scan_samples: Samples, max_distance: float
) -> tuple[float, float]:
    """Returns the fraction of `mesh` that is near the scan and faces the same way, and that of the scan."""

    def compute_coverage(points: Points, normals: Points, closest_points: Points, closest_normals: Points) -> float:
        is_near = np.linalg.norm(closest_points - points, axis=1) < max_distance
        return float(np.mean(is_near & (np.einsum("pd,pd->p", normals, closest_normals) > MIN_COVERAGE_COSINE)))

    points, normals = (
        interpolate_positions(mesh, samples.face_indices, samples.weights),
        compute_face_normals(mesh, samples.face_indices),
    )
    scan_points, scan_faces = find_closest_points(scan.tree, points, normals)
    mesh_points, mesh_faces = find_closest_points(tree, scan_samples.points, scan_samples.normals)
    return (
        compute_coverage(points, normals, scan_points, scan.face_normals[scan_faces]),
        compute_coverage(
            scan_samples.points, scan_samples.normals, mesh_points, compute_face_normals(mesh, mesh_faces)
        ),
    )
