"""Fits a pose, a size and the code of a linear shape model to a scan. A mesh is a model with no components."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from meshmae_preprocess.geometry.mesh import Mesh, Points, Values
from meshmae_preprocess.geometry.procrustes import Transform
from meshmae_preprocess.registration.deformation import append_landmarks
from meshmae_preprocess.registration.matching import match_surfaces
from meshmae_preprocess.registration.surface import Samples, Scan

# A code with independent standard normal entries gives the shape `mean + components @ code`.
type Components = Float[np.ndarray, "_vertices 3 _components"]

POSE_PARAMETERS = 7  # a rotation vector, a translation, and the logarithm of the scale
PRIOR_WEIGHT = 0.002  # of the squared code, in squared tolerances
DAMPING = 1e-6


class LinearFit(NamedTuple):
    pose: Transform  # from the model to the scan
    code: Values
    score: float = 0.0  # the last `Matches.overlap`


class SampledModel(NamedTuple):
    """A linear model at the samples of its surface."""

    samples: Samples
    corners: Float[np.ndarray, "samples 3 3"]  # of each sample's triangle, in the mean shape
    corner_components: Float[np.ndarray, "rows components"]
    point_components: Components

    def decode_samples(self, code: Values) -> tuple[Points, Points]:
        """Returns the samples' positions and unit normals."""
        corners = self.corners + (self.corner_components @ code).reshape(-1, 3, 3)
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-300
        return np.einsum("sk,skd->sd", self.samples.weights, corners), normals


class LandmarkTerm(NamedTuple):
    """Asks for the pose to map `mean + components @ code` to `targets`."""

    mean: Points
    components: Components
    targets: Points


def sample_model(mean: Mesh, components: Components, samples: Samples) -> SampledModel:
    corner_indices = mean.faces[samples.face_indices]
    corner_components = components[corner_indices]
    point_components = np.einsum("sk,skdc->sdc", samples.weights, corner_components)
    rows = corner_components.reshape(9 * len(corner_indices), components.shape[2])
    return SampledModel(samples, mean.vertices[corner_indices], rows, point_components)


def refine_fit(
    fit: LinearFit,
    model: SampledModel,
    scan: Scan,
    tolerances: Iterable[float],
    landmarks: LandmarkTerm | None = None,
) -> LinearFit:
    """Takes one Gauss-Newton step for each of `tolerances`; see `match_surfaces`."""
    (rotation, scale, translation), code = fit.pose, fit.code
    scan_samples = scan.samples.take(len(model.corners))
    components = (
        model.point_components if landmarks is None else np.concatenate([model.point_components, landmarks.components])
    )
    for tolerance in tolerances:
        points, normals = model.decode_samples(code)
        points = points @ (scale * rotation)
        matches = match_surfaces(
            points + translation, normals @ rotation, model.samples.is_on_boundary, scan, scan_samples, tolerance
        )
        if landmarks is not None:
            landmark_points = (landmarks.mean + landmarks.components @ code) @ (scale * rotation)
            points = np.concatenate([points, landmark_points])
            matches = append_landmarks(matches, landmarks.targets - landmark_points - translation)

        jacobians = np.empty((len(points), 3, POSE_PARAMETERS + len(code)))
        jacobians[..., :3] = np.cross(points[:, None], np.eye(3))
        jacobians[..., 3:6], jacobians[..., 6] = np.eye(3), points
        jacobians[..., POSE_PARAMETERS:] = (scale * rotation.T) @ components
        rows = jacobians.reshape(3 * len(points), -1)
        penalties = np.repeat([DAMPING, PRIOR_WEIGHT * tolerance**2], [POSE_PARAMETERS, len(code)])
        hessian = rows.T @ (matches.hessians @ jacobians).reshape(rows.shape) + np.diag(penalties)
        gradient = rows.T @ matches.forces.ravel() - penalties * np.concatenate([np.zeros(POSE_PARAMETERS), code])
        step = np.linalg.solve(hessian, gradient)
        rotation = rotation @ Rotation.from_rotvec(step[:3]).as_matrix().T
        translation, scale = translation + step[3:6], scale * float(np.exp(np.clip(step[6], -0.2, 0.2)))
        code = code + step[POSE_PARAMETERS:]
    return LinearFit(Transform(rotation, scale, translation), code, matches.overlap)
