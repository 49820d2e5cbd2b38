"""Matches template samples to a scan in both directions, and turns the matches into a quadratic energy."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.spatial import KDTree

from meshmae_preprocess.geometry.closest_point import find_closest_points
from meshmae_preprocess.geometry.mesh import Mask, Points, Values
from meshmae_preprocess.registration.surface import Samples, Scan

POINT_WEIGHT = 0.05  # of the distance to a matched point, relative to the distance to its plane
BOUNDARY_MARGIN = 0.2  # in tolerances; a match on a boundary counts only within it
RECIPROCITY_MARGIN = 0.15  # in tolerances
SEARCH_SLACK = 0.5  # the nearest sample may be this much farther than the true one
NORMAL_WEIGHT = 1.0  # in the search for a sample, a unit difference of normals counts as this many tolerances


class Matches(NamedTuple):
    """The energy of displacing each sample by u is `u @ hessians @ u - 2 * forces @ u`, summed over the samples."""

    hessians: Float[np.ndarray, "samples 3 3"]
    forces: Float[np.ndarray, "samples 3"]
    overlap: float  # the mean weight of the matches, from 0 to 1


def match_surfaces(
    points: Points, normals: Points, is_on_boundary: Mask, scan: Scan, scan_samples: Samples, tolerance: float
) -> Matches:
    """Matches the template's `points` to the scan's surface, and `scan_samples` to those points.

    A match loses its weight beyond the distance `tolerance`, as its normals diverge, and where it ends on a boundary.
    So holes, extra parts and inner surfaces on either side hardly pull.
    """
    closest_points, closest_faces = find_closest_points(scan.tree, points, normals)
    forward_offsets, closest_normals = closest_points - points, scan.face_normals[closest_faces]
    forward_distances = np.linalg.norm(forward_offsets, axis=1)
    forward_weights = _compute_weights(forward_distances / tolerance, normals, closest_normals)
    forward_weights *= ~scan.is_boundary_face[closest_faces] | (forward_distances < BOUNDARY_MARGIN * tolerance)

    normal_scale = NORMAL_WEIGHT * tolerance
    tree = KDTree(np.hstack([points, normal_scale * normals]), balanced_tree=False, compact_nodes=False)
    nearest = tree.query(np.hstack([scan_samples.points, normal_scale * scan_samples.normals]), eps=SEARCH_SLACK)[1]
    backward_offsets = scan_samples.points - points[nearest]
    backward_distances = np.linalg.norm(backward_offsets, axis=1)
    backward_weights = _compute_weights(backward_distances / tolerance, normals[nearest], scan_samples.normals)
    backward_weights *= ~is_on_boundary[nearest] | (backward_distances < BOUNDARY_MARGIN * tolerance)

    # A match that ends where a much closer one does comes from a part that the other surface lacks.
    reverse_nearest = tree.query(np.hstack([closest_points, normal_scale * closest_normals]), eps=SEARCH_SLACK)[1]
    reverse_distances = np.linalg.norm(closest_points - points[reverse_nearest], axis=1)
    forward_weights *= _compute_reciprocity(forward_distances, reverse_distances, tolerance)
    backward_weights *= _compute_reciprocity(backward_distances, forward_distances[nearest], tolerance)

    plane_normals = np.concatenate([closest_normals + normals, scan_samples.normals + normals[nearest]]) / 2
    hessians = plane_normals[:, :, None] * plane_normals[:, None] + POINT_WEIGHT * np.eye(3)
    forces = np.einsum("mij,mj->mi", hessians, np.concatenate([forward_offsets, backward_offsets]))
    weights = np.concatenate([forward_weights / len(points), backward_weights / len(nearest)])
    sample_indices = np.concatenate([np.arange(len(points)), nearest])
    summation = sparse.csc_array((weights, sample_indices, np.arange(len(weights) + 1)), (len(points), len(weights)))
    return Matches(
        (summation @ hessians.reshape(-1, 9)).reshape(-1, 3, 3),
        summation @ forces,
        float(weights.sum() / 2),
    )


def _compute_reciprocity(distances: Values, reverse_distances: Values, tolerance: float) -> Values:
    margin = RECIPROCITY_MARGIN * tolerance
    return np.minimum((reverse_distances + margin) / (distances + margin), 1) ** 2


def _compute_weights(relative_distances: Values, normals: Points, matched_normals: Points) -> Values:
    """Returns the Geman-McClure weight of each distance, times the cosine between the normals if that is positive."""
    return np.maximum(np.einsum("md,md->m", normals, matched_normals), 0) / (1 + relative_distances**2) ** 2
