"""Chooses a new model's frame and augmentation from the geometry and the face labels of its training meshes."""

from collections.abc import Sequence

import numpy as np

from meshmae_jax.data.mirroring import has_left_right_labels
from meshmae_jax.data.pose_descriptors import (
    compute_covariance,
    make_surface,
    sample_faces_by_area,
)
from meshmae_preprocess.dataset.examples import Example

# Of the squared anisotropy, the fraction off the diagonal. Arbitrary rotations give 0.6, and aligned sets near 0.
MAX_OFF_DIAGONAL_FRACTION = 0.3
# Of the squared anisotropy, the fraction that all meshes have in common. Arbitrary rotations give 1 / meshes.
MIN_COMMON_FRACTION = 0.5
MIN_LONG_AXIS_FRACTION = 0.9
AXIAL_COSINE, MIN_AXIAL_AREA_FRACTION = 0.999, 0.5
SAMPLE_COUNT = 256  # faces of each mesh
# The probability that two points of a mesh have the same normal. A cube gives 1 / 6, and an organic shape under 0.01.
MIN_PARALLEL_PROBABILITY, PARALLEL_COSINE = 0.05, 0.9999


def choose_frame(examples: Sequence[Example], keeps_pose: bool = False) -> str:
    """Returns the default of `model.frame`.

    Args:
        examples: One variant each of a sample of the training shapes, with `vertices` (patches, 45, 3) and optionally
            `face_labels` (patches, 64). Empty or negative labels mean unlabelled.
        keeps_pose: Whether the target may depend on directions, so that any shared orientation must be kept.

    Returns:
        "principal" if the meshes share no orientation, or if one long axis describes it and the labels do not tell
        left from right. Otherwise "centred".
    """
    surfaces = [make_surface(example["vertices"]) for example in examples]
    covariances = np.array([compute_covariance(surface) for surface in surfaces])
    anisotropies = covariances - np.eye(3) / 3
    mean_squares = np.square(anisotropies).mean(axis=0)
    follows_axes = mean_squares.sum() - mean_squares.trace() <= MAX_OFF_DIAGONAL_FRACTION * mean_squares.sum()
    # A block has no principal axes to speak of, but its planes show its orientation.
    axial_fractions = [surface.areas @ (np.abs(surface.normals).max(axis=1) > AXIAL_COSINE) for surface in surfaces]
    follows_axes |= np.mean(axial_fractions) >= MIN_AXIAL_AREA_FRACTION
    has_common_axes = np.square(anisotropies.mean(axis=0)).sum() > MIN_COMMON_FRACTION * mean_squares.sum()
    long_axis_counts = np.bincount(covariances.diagonal(axis1=1, axis2=2).argmax(axis=1))
    has_one_long_axis = long_axis_counts.max() >= MIN_LONG_AXIS_FRACTION * len(examples)

    if follows_axes and not has_one_long_axis:
        return "centred"
    # The principal frame's axes have unreliable signs, so a model in it confuses left and right.
    if (follows_axes or has_common_axes) and (keeps_pose or has_left_right_labels(examples)):
        return "centred"
    return "principal"


def have_planar_faces(examples: Sequence[Example]) -> bool:
    """Returns whether a few planes make up much of a typical mesh, as in a machined part, in any orientation."""
    probabilities = []
    for example in examples:
        surface = make_surface(example["vertices"])
        normals = surface.normals[sample_faces_by_area(surface, SAMPLE_COUNT)]
        probabilities.append(np.mean(normals @ normals.T > PARALLEL_COSINE))
    return bool(np.median(probabilities) >= MIN_PARALLEL_PROBABILITY)
