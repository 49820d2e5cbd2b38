"""Chooses the pose and the shape model's code from which an atlas is deformed onto a scan."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshmae_preprocess.geometry.mesh import Mesh, Points
from meshmae_preprocess.geometry.procrustes import fit_similarity
from meshmae_preprocess.registration.atlas import Atlas
from meshmae_preprocess.registration.deformation import deform_mesh
from meshmae_preprocess.registration.landmark_model import LandmarkModel
from meshmae_preprocess.registration.linear_fit import LandmarkTerm, LinearFit, refine_fit
from meshmae_preprocess.registration.pose_search import (
    MIN_POSE_DISTANCE,
    QUICK_SEARCH,
    THOROUGH_SEARCH,
    build_sample_grid,
    find_poses,
)
from meshmae_preprocess.registration.quality import measure_overlap, measure_quality
from meshmae_preprocess.registration.surface import Scan

# The template's size over the scan's. It is above 1 for a partial scan, and below 1 for a scan with extra parts.
QUICK_SCALES = (1.0, 1.3, 0.77)
THOROUGH_SCALES = (0.55, 0.7, 0.87, 1.1, 1.4, 1.75, 2.2, 2.75)
MAX_SCALE = 10.0  # of a pose from landmarks
POSES_PER_SCALE = 3
MIN_POSE_LANDMARKS = 4
MAX_LANDMARK_RESIDUAL = 0.45  # the median after superimposition, relative to the template's root mean square radius
COARSE_TOLERANCES = (0.3, 0.23, 0.18, 0.14, 0.1, 0.08)
FINE_TOLERANCES = (0.15, 0.1, 0.07, 0.05)
MIN_FINALIST_SCORE, MAX_FINALISTS = 0.7, 5  # relative to the best coarse fit's
TRIAL_STAGE_COUNT = 3
MIRRORING_PENALTY = 0.02  # so that a symmetric shape is not mirrored by chance
# A shape model also searches its codes, and then converges further.
CODE_START_COUNT = 6
MODEL_TOLERANCES = (0.04, 0.03, 0.03, 0.02, 0.02, 0.02)


class Candidate(NamedTuple):
    """A fit to a scan or to its mirror image."""

    scan: Scan
    fit: LinearFit
    landmarks: LandmarkTerm | None = None
    is_mirrored: bool = False


def make_landmark_term(atlas: Atlas, model: LandmarkModel, positions: Points) -> LandmarkTerm:
    """Pairs the atlas's landmarks with those `positions` that are not missing."""
    is_given = model.select_given(positions)
    interpolation = model.interpolation[is_given]
    components = interpolation @ atlas.components.reshape(len(atlas.components), -1)
    return LandmarkTerm(
        interpolation @ atlas.mean.vertices + model.offsets[is_given],
        components.reshape(is_given.sum(), *atlas.components.shape[1:]),
        positions[is_given],
    )


def fixes_pose(landmarks: LandmarkTerm | None) -> bool:
    return landmarks is not None and len(landmarks.targets) >= MIN_POSE_LANDMARKS


def find_linear_fits(atlas: Atlas, scan: Scan, landmarks: LandmarkTerm | None = None) -> list[LinearFit]:
    """Returns coarse fits to a mostly complete scan: from many starts, or from the pose that enough `landmarks` give.

    It returns none if those are in no way arranged like the atlas's.
    """
    if landmarks is not None and fixes_pose(landmarks):
        with np.errstate(all="ignore"):  # the landmarks may coincide
            pose = fit_similarity(landmarks.mean, landmarks.targets)
            residual = np.median(np.linalg.norm(pose.apply(landmarks.mean) - landmarks.targets, axis=1))
        is_plausible = 1 / MAX_SCALE < pose.scale < MAX_SCALE and residual < MAX_LANDMARK_RESIDUAL * pose.scale
        poses = [pose] if is_plausible else []
    else:
        poses = [
            pose
            for scale in QUICK_SCALES
            for pose in find_poses(atlas.sample_grid, scan.samples, scale, QUICK_SEARCH, POSES_PER_SCALE)
        ]
    starts = (LinearFit(pose, np.zeros(atlas.components.shape[2])) for pose in poses)
    return [refine_fit(start, atlas.coarse_model, scan, COARSE_TOLERANCES, landmarks) for start in starts]


def find_partial_fits(atlas: Atlas, scan: Scan, landmarks: LandmarkTerm | None = None) -> list[LinearFit]:
    """Returns fits to a scan that may be a fragment, or of which the object may be only a part. This is slow."""
    poses, scan_grid = [], build_sample_grid(scan.samples)
    for scale in THOROUGH_SCALES:  # the smaller surface moves, since all of it can find a match
        if scale >= 1:
            poses += find_poses(atlas.sample_grid, scan.samples, scale, THOROUGH_SEARCH, POSES_PER_SCALE)
        else:
            inverse_poses = find_poses(scan_grid, atlas.samples, 1 / scale, THOROUGH_SEARCH, POSES_PER_SCALE)
            poses += [pose.invert() for pose in inverse_poses]
    fits = []
    for pose in poses:
        start = LinearFit(pose, np.zeros(atlas.components.shape[2]))
        tolerances = [tolerance * pose.scale**0.5 for tolerance in FINE_TOLERANCES]
        fit = refine_fit(start, atlas.fine_model, scan, tolerances, landmarks)
        # The sparse samples of `refine_fit` would underrate a fragment.
        fits.append(fit._replace(score=measure_overlap(pose_mesh(atlas, fit), fit.pose.scale, atlas.samples, scan)))
    return fits


def choose_fit(atlas: Atlas, candidates: Sequence[Candidate]) -> Candidate:
    """Refines the candidates that are about as good as the best, and returns the one that then fits best."""
    ranked = sorted(candidates, key=lambda candidate: -candidate.fit.score)
    finalists = ranked[:1]
    for candidate in ranked[1:]:
        is_close = candidate.fit.score > MIN_FINALIST_SCORE * ranked[0].fit.score
        if is_close and all(_are_distinct(atlas, candidate, finalist) for finalist in finalists):
            finalists.append(candidate)
    finalists = [_refine_candidate(atlas, candidate) for candidate in finalists[:MAX_FINALISTS]]
    if len(finalists) == 1:
        return finalists[0]

    def compute_score(candidate: Candidate) -> float:
        """Without a shape model, only a deformation tells a bent shape's front from its back."""
        scan, fit, _, is_mirrored = candidate
        score = fit.score
        if not len(fit.code):
            undeformed = pose_mesh(atlas, fit)
            mesh = deform_mesh(undeformed, fit.pose.scale, atlas.bases[:TRIAL_STAGE_COUNT], scan, None)
            score = measure_quality(mesh, undeformed, fit.pose.scale, atlas.samples, scan).score
        return score - MIRRORING_PENALTY * is_mirrored

    return max(finalists, key=compute_score)


def pose_mesh(atlas: Atlas, fit: LinearFit) -> Mesh:
    """Returns the fitted shape in the scan's normalized frame."""
    return Mesh(fit.pose.apply(atlas.mean.vertices + atlas.components @ fit.code), atlas.mean.faces)


def _refine_candidate(atlas: Atlas, candidate: Candidate) -> Candidate:
    scan, fit, landmarks, _ = candidate
    tolerances: tuple[float, ...] = FINE_TOLERANCES
    if len(fit.code):
        codes = np.random.default_rng(0).standard_normal((CODE_START_COUNT // 2, len(fit.code)))
        starts = (fit._replace(code=code) for code in (fit.code, *codes, *-codes))
        fits = (refine_fit(start, atlas.coarse_model, scan, COARSE_TOLERANCES, landmarks) for start in starts)
        fit, tolerances = max(fits, key=lambda fit: fit.score), FINE_TOLERANCES + MODEL_TOLERANCES
    return candidate._replace(fit=refine_fit(fit, atlas.fine_model, scan, tolerances, landmarks))


def _are_distinct(atlas: Atlas, first: Candidate, second: Candidate) -> bool:
    points = atlas.coarse_model.samples.points
    distances = np.linalg.norm(first.fit.pose.apply(points) - second.fit.pose.apply(points), axis=1)
    return first.is_mirrored != second.is_mirrored or bool(distances.mean() > MIN_POSE_DISTANCE)
