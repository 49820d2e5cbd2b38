"""Learns the orientation of the training meshes without labels, and rotates new meshes into it."""

import functools
import math
import threading
from collections.abc import Iterable, Sequence

import numpy as np
import scipy
from jaxtyping import Float, UInt8
from threadpoolctl import ThreadpoolController

from meshmae_jax.data import pose_descriptors, pose_regression
from meshmae_jax.data.pose_descriptors import AXIS_ROTATIONS, Surface, compute_squared_distances
from meshmae_preprocess.dataset.examples import Example

MAX_POSE_EXAMPLES = 1024  # The fit takes cubic time in the number of shapes.
# The odds that a file has the training orientation, against any one of the other 23.
IDENTITY_PRIOR_ODDS = 200.0
MAX_TILT = np.radians(20)  # A smaller rotation counts as the file's orientation.
# Below 1, less probable orientations get variants too. Their wrong predictions disagree, and so lose the vote.
POSTERIOR_EXPONENT = 0.5
SCORE_SCALE = 0.15  # Logits are linear in smaller scores, and logarithmic in larger ones.
INVERSE_TEMPERATURES = np.linspace(0, 12, 81)
INVERSE_TEMPERATURE_PRIOR_MEAN, INVERSE_TEMPERATURE_PRIOR_STD = 3.5, 1.3

# A mesh's own axes replace the file's if they shrink the distance to the closest training shape by a calibrated ratio.
MAX_DISTANCE_RATIO = 0.7
DISTANCE_RATIO_QUANTILE = 0.05
DISTANCE_RATIO_SAMPLE_SIZE = 128

PoseModel = dict[str, np.ndarray]
_get_thread_pools = functools.cache(ThreadpoolController)  # It scans the loaded libraries, so not at import.
_thread_pools_lock = threading.Lock()


def fit_pose_model(examples: Iterable[Example]) -> PoseModel:
    """Learns which orientations the training meshes have.

    Args:
        examples: One variant each of 1 to `MAX_POSE_EXAMPLES` training shapes, with `vertices` (patches, 45, 3).

    Returns:
        The arrays that `estimate_rotations` needs, 2.7 kB for each shape.
    """
    surfaces = [pose_descriptors.make_surface(example["vertices"]) for example in examples]
    descriptors = np.array([pose_descriptors.compute_descriptor(surface) for surface in surfaces])
    regression = pose_regression.fit_regression(compute_squared_distances(descriptors, descriptors))
    return {
        "descriptors": descriptors,
        "weights": regression.weights / SCORE_SCALE,
        "inverse_temperature": np.array(_calibrate_inverse_temperature(regression.leave_one_out_scores), np.float32),
        "distance_ratio": np.array(_calibrate_distance_ratio(surfaces, descriptors), np.float32),
    }


def estimate_rotations(pose_model: PoseModel, variants: Sequence[Example]) -> Float[np.ndarray, "variants 3 3"]:
    """Estimates how to rotate one mesh into the orientation of the training meshes.

    Args:
        pose_model: The result of `fit_pose_model`.
        variants: The mesh's variants, each with `vertices` (patches, 45, 3), all in the same orientation.

    Returns:
        A rotation for each variant, to apply as `vertices @ rotation`. If several rotations are probable, each gets
        its fraction of the variants, and the first variant gets the most probable one.
    """
    # BLAS threads spin after each product, on the cores that the model needs. Their limit is process-wide.
    with _thread_pools_lock, _get_thread_pools().limit(limits=1, user_api="blas"):
        surface = pose_descriptors.make_surface(variants[0]["vertices"])
        candidate_axes, squared_distances = _compare_candidate_axes(surface, pose_model["descriptors"])
    closest_distances = squared_distances.min(axis=(1, 2))
    closest_distances[0] *= pose_model["distance_ratio"]
    axes_index = closest_distances.argmin()

    rotations = candidate_axes[axes_index] @ AXIS_ROTATIONS
    scaled_scores = pose_regression.compute_scores(pose_model["weights"], squared_distances[axes_index])
    # A symmetric shape's equivalent orientations share a score of 1, and each must still beat the prior.
    logits = pose_model["inverse_temperature"] * np.arcsinh(scaled_scores)
    cosines = (np.trace(rotations, axis1=1, axis2=2) - 1) / 2
    logits[cosines > np.cos(MAX_TILT)] += np.log(IDENTITY_PRIOR_ODDS)
    rotation_indices = _allocate_variants(np.exp(POSTERIOR_EXPONENT * (logits - logits.max())), len(variants))
    return rotations[rotation_indices]


def rotate_example(example: Example, rotation: Float[np.ndarray, "3 3"]) -> Example:
    """Rotates one variant and normalizes it to the unit box again.

    Args:
        example: A variant with `vertices` (patches, 45, 3), and optionally `origin` (3,) and `scale` (1,).
        rotation: Applied as `vertices @ rotation`.

    Returns:
        A variant with the same keys, in which `vertices * scale + origin` is the file's coordinates times `rotation`.
        For the identity it is `example` itself.
    """
    if np.array_equal(rotation, np.eye(3)):
        return example
    vertices = example["vertices"] @ rotation
    lower_corner = vertices.min(axis=(0, 1))
    extent = (vertices.max(axis=(0, 1)) - lower_corner).max()
    rotated = {**example, "vertices": ((vertices - lower_corner) / extent).astype(example["vertices"].dtype)}
    if "origin" in example:
        rotated["origin"] = example["origin"] @ rotation + lower_corner * example["scale"]
        rotated["scale"] = example["scale"] * extent
    return rotated


def _compare_candidate_axes(
    surface: Surface, descriptors: UInt8[np.ndarray, "shapes descriptor"]
) -> tuple[Float[np.ndarray, "3 3 3"], Float[np.ndarray, "3 24 shapes"]]:
    """Returns the file's, principal and normal axes, and the surface's squared distances to `descriptors` in each."""
    principal_axes = pose_descriptors.compute_principal_axes(surface)
    normal_axes = pose_descriptors.compute_normal_axes(surface, principal_axes)
    candidate_axes = np.stack([np.eye(3, dtype=np.float32), principal_axes, normal_axes])
    rotated_surfaces = (pose_descriptors.rotate_surface(surface, axes) for axes in candidate_axes)
    queries = np.array([pose_descriptors.compute_descriptor(rotated) for rotated in rotated_surfaces])
    return candidate_axes, compute_squared_distances(queries, descriptors)


def _calibrate_inverse_temperature(leave_one_out_scores: Float[np.ndarray, "shapes 24"]) -> float:
    """Returns the factor that turns scores into logits. It is near 0 if the scores predict nothing."""
    logits = INVERSE_TEMPERATURES[:, None, None] * np.arcsinh(leave_one_out_scores / SCORE_SCALE)
    log_likelihoods = scipy.special.log_softmax(logits, axis=-1)[..., 0].sum(axis=1)
    # The prior decides on a training set of a few shapes, which says little about the factor.
    log_priors = -0.5 * ((INVERSE_TEMPERATURES - INVERSE_TEMPERATURE_PRIOR_MEAN) / INVERSE_TEMPERATURE_PRIOR_STD) ** 2
    return float(INVERSE_TEMPERATURES[np.argmax(log_likelihoods + log_priors)])


def _calibrate_distance_ratio(
    surfaces: Sequence[Surface], descriptors: UInt8[np.ndarray, "shapes descriptor"]
) -> float:
    """Returns a ratio at which nearly all training shapes, each left out in turn, keep their file's axes."""
    if len(surfaces) == 1:
        return 0.0
    ratios = []
    for index in range(0, len(surfaces), math.ceil(len(surfaces) / DISTANCE_RATIO_SAMPLE_SIZE)):
        _, squared_distances = _compare_candidate_axes(surfaces[index], np.delete(descriptors, index, axis=0))
        file_distance, *own_distances = squared_distances.min(axis=(1, 2))
        ratios.append(min(own_distances) / file_distance if file_distance else 1.0)
    return min(MAX_DISTANCE_RATIO, float(np.quantile(ratios, DISTANCE_RATIO_QUANTILE)))


def _allocate_variants(probabilities: Float[np.ndarray, " 24"], variant_count: int) -> np.ndarray:
    """Returns `variant_count` indices in proportion to `probabilities`, by the D'Hondt method, most probable first."""
    quotients = probabilities[:, None] / np.arange(1, variant_count + 1)
    return np.argsort(-quotients.ravel(), kind="stable")[:variant_count] // variant_count
