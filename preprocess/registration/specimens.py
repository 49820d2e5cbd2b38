"""Registers one scan with its landmarks. These functions run in worker processes."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from meshmae_preprocess.attributes.landmarks import RAS_TO_LPS, Landmarks
from meshmae_preprocess.errors import InputError, logger
from meshmae_preprocess.geometry.closest_point import compute_surface_distances, project_points
from meshmae_preprocess.geometry.mesh import Mask, Mesh, MeshFile, Points, Values, Vertices
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.registration.atlas import Atlas
from meshmae_preprocess.registration.deformation import LandmarkTargets, deform_mesh
from meshmae_preprocess.registration.fitting import (
    Candidate,
    choose_fit,
    find_linear_fits,
    find_partial_fits,
    fixes_pose,
    make_landmark_term,
    pose_mesh,
)
from meshmae_preprocess.registration.landmark_model import LandmarkModel
from meshmae_preprocess.registration.linear_fit import LinearFit
from meshmae_preprocess.registration.quality import Quality, Status, measure_quality
from meshmae_preprocess.registration.surface import MIRROR, Scan, mirror_scan, prepare_scan

# These are relative to a root mean square radius.
MAX_LANDMARK_DISTANCE = 0.25  # the median from the surface; a landmark may mark the centre of a joint
MAX_SURFACE_LANDMARK_DISTANCE = 0.02
MAX_PROJECTION_DISTANCE = 0.2

_atlas_cache: dict[str, Atlas] = {}


class LandmarkSource(enum.StrEnum):
    GIVEN = enum.auto()  # by the scan's own file
    ESTIMATED = enum.auto()
    EXTRAPOLATED = enum.auto()  # into a part that the scan lacks
    MISSING = enum.auto()  # on every template


class Specimen(NamedTuple):
    path: str
    landmarks: Landmarks | None = None  # in the template's order


class Registrar(NamedTuple):
    """An atlas with its landmarks, if it has any, and whether a scan may be its mirror image."""

    atlas: Atlas
    landmark_model: LandmarkModel | None = None
    allows_mirroring: bool = False


class Registration(NamedTuple):
    """The result for one scan, in its file's coordinates.

    Attributes:
        vertices: The template's vertices on the scan or, if `is_mirrored`, on its mirror image.
        distances: The distance of each vertex from that surface. It is large where the scan has a hole.
        landmarks: The landmarks on the scan itself, or None if the template has none.
        mirrored_landmarks: The same, but on the mirror image if `is_mirrored`.
        landmark_sources: Where each landmark comes from.
    """

    vertices: Vertices
    distances: Values
    space: str
    is_mirrored: bool
    quality: Quality
    landmarks: Points | None = None
    mirrored_landmarks: Points | None = None
    landmark_sources: tuple[str, ...] = ()


class _Deformation(NamedTuple):
    """A registered mesh and the scan's own landmarks, both in the normalized frame of the candidate's scan."""

    candidate: Candidate
    mesh: Mesh
    given_landmarks: Points | None
    quality: Quality


def register_specimen(registrar: Registrar, specimen: Specimen) -> Registration:
    """Deforms the atlas onto a scan. The scan's own landmarks constrain that, and are returned unchanged."""
    file, model = read_mesh_file(specimen.path), registrar.landmark_model
    candidate, mesh, given, quality = _register_file(registrar, file, specimen.landmarks, model)
    scan, fit, _, is_mirrored = candidate
    distances = scan.to_file.scale * compute_surface_distances(scan.tree, mesh.vertices)
    registration = Registration(scan.to_file.apply(mesh.vertices), distances, file.space, is_mirrored, quality)
    if model is None:
        return registration

    pose = _get_cached_atlas(registrar.atlas).estimate_pose(mesh.vertices)
    landmarks = pose.apply(model.predict(pose.apply_inverse(mesh.vertices)))
    landmarks, is_extrapolated = _project_landmarks(landmarks, model.is_on_surface, scan, fit.pose.scale)
    sources = np.where(is_extrapolated, LandmarkSource.EXTRAPOLATED, LandmarkSource.ESTIMATED)
    sources[np.isnan(landmarks[:, 0])] = LandmarkSource.MISSING
    if given is not None:
        is_given = np.isfinite(given[:, 0])
        landmarks[is_given], sources[is_given] = given[is_given], LandmarkSource.GIVEN
    return registration._replace(
        landmarks=scan.to_file.apply(landmarks * MIRROR if is_mirrored else landmarks),
        mirrored_landmarks=scan.to_file.apply(landmarks),
        landmark_sources=tuple(sources.tolist()),
    )


def register_example(registrar: Registrar, specimen: Specimen) -> tuple[Vertices, Points]:
    """Returns the registered vertices and the given landmarks of a landmarked scan, both in the atlas's frame.

    Its landmarks fix only the pose, so that it is deformed as a scan without them would be.
    """
    _, mesh, given, quality = _register_file(registrar, read_mesh_file(specimen.path), specimen.landmarks, None)
    status, cause = quality.classify()
    if status == Status.FAILED:
        raise InputError(cause)
    assert given is not None
    pose = _get_cached_atlas(registrar.atlas).estimate_pose(mesh.vertices)
    return pose.apply_inverse(mesh.vertices), pose.apply_inverse(given)


def locate_landmarks(landmarks: Landmarks, file: MeshFile, scan: Scan) -> Points:
    """Returns the positions of a mesh file's landmarks in its scan's normalized frame.

    Raises:
        InputError: If they are far from the mesh.
    """
    positions = landmarks.convert_to(file.space).positions
    stated, rotated = (scan.to_file.apply_inverse(points) for points in (positions, positions * RAS_TO_LPS))
    is_given = np.isfinite(positions[:, 0])
    distance, rotated_distance = (
        np.median(compute_surface_distances(scan.tree, points[is_given])) for points in (stated, rotated)
    )
    # Slicer wrote meshes in RAS without stating it until version 4.11, and other programs drop the statement.
    if rotated_distance < min(MAX_SURFACE_LANDMARK_DISTANCE, distance / 4) and distance > MAX_SURFACE_LANDMARK_DISTANCE:
        logger.warning(
            "some landmarks lie on their mesh only after converting between RAS and LPS, so they were converted"
        )
        return rotated
    if distance > MAX_LANDMARK_DISTANCE:
        raise InputError(
            f"its landmarks are {distance * scan.to_file.scale:.3g} from its surface; check their unit and specimen"
        )
    return stated


def _get_cached_atlas(atlas: Atlas) -> Atlas:
    """Each task brings its own copy of the atlas. This returns the one whose search structures are built."""
    if atlas.digest not in _atlas_cache:
        _atlas_cache.clear()
    return _atlas_cache.setdefault(atlas.digest, atlas)


def _register_file(
    registrar: Registrar, file: MeshFile, landmarks: Landmarks | None, constraining_model: LandmarkModel | None
) -> _Deformation:
    """Tries the quick search for the pose first, and the thorough one only if that fit is doubtful."""
    atlas, model, scan = _get_cached_atlas(registrar.atlas), registrar.landmark_model, prepare_scan(file.mesh)
    given = None if landmarks is None else locate_landmarks(landmarks, file, scan)
    sides = [(scan, given)]
    if registrar.allows_mirroring:
        sides.append((mirror_scan(scan), None if given is None else given * MIRROR))

    def search_and_deform(find_fits: Callable[..., list[LinearFit]]) -> _Deformation:
        candidates = []
        for index, (side, positions) in enumerate(sides):
            term = None if model is None or positions is None else make_landmark_term(atlas, model, positions)
            candidates += [Candidate(side, fit, term, index == 1) for fit in find_fits(atlas, side, term)]
        if not candidates:
            raise InputError("its landmarks are not arranged like the template's; check their order, or pass --mirror")
        best = choose_fit(atlas, candidates)
        return _deform_candidate(atlas, best, constraining_model, sides[best.is_mirrored][1])

    with threadpool_limits(1):  # the matrices are small, and each core has a worker
        results = [search_and_deform(find_linear_fits)]
        if results[0].quality.classify()[0] != Status.OK and not fixes_pose(results[0].candidate.landmarks):
            results.append(search_and_deform(find_partial_fits))
    return max(results, key=lambda result: result.quality.score)


def _deform_candidate(
    atlas: Atlas, candidate: Candidate, model: LandmarkModel | None, given: Points | None
) -> _Deformation:
    undeformed, pose, targets = pose_mesh(atlas, candidate.fit), candidate.fit.pose, None
    if model is not None and given is not None:
        is_given = model.select_given(given)
        offsets = model.offsets @ (pose.scale * pose.rotation)
        targets = LandmarkTargets(model.interpolation[is_given], (given - offsets)[is_given])
    mesh = deform_mesh(undeformed, pose.scale, atlas.bases, candidate.scan, targets)
    return _Deformation(
        candidate, mesh, given, measure_quality(mesh, undeformed, pose.scale, atlas.samples, candidate.scan)
    )


def _project_landmarks(landmarks: Points, is_on_surface: Mask, scan: Scan, scale: float) -> tuple[Points, Mask]:
    """Moves the surface landmarks onto the scan, except those in a part that it lacks, which the mask marks."""
    closest_points, closest_faces = project_points(scan.tree, np.nan_to_num(landmarks))
    max_distances = np.where(
        scan.is_boundary_face[closest_faces], MAX_SURFACE_LANDMARK_DISTANCE, MAX_PROJECTION_DISTANCE
    )
    is_near = np.linalg.norm(closest_points - landmarks, axis=1) < scale * max_distances
    return np.where((is_on_surface & is_near)[:, None], closest_points, landmarks), is_on_surface & ~is_near
