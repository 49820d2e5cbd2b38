"""Kernel ridge regression that scores the 24 axis orientations of a shape.

The training set is every shape in every orientation, with the target 1 as given and 0 otherwise. That is a linear
system of 24 N equations for N shapes. The kernel does not change when both shapes rotate together, so the Fourier
transform over the rotation group splits the system into one of d N equations for each irreducible representation of
dimension d, and d is at most 3.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from meshmae_jax.data.pose_descriptors import AXIS_ROTATIONS

KERNEL_DECAY = 2.0  # The kernel is exp(-KERNEL_DECAY * squared distance).
RIDGE_PENALTY = 0.1


def _make_representations() -> list[Float[np.ndarray, "24 _ _"]]:
    """Returns the irreducible representations, except the trivial one, which adds a constant to all 24 scores."""
    axis_permutations = np.abs(AXIS_ROTATIONS)
    parities = np.linalg.det(axis_permutations)[:, None, None]
    plane_basis = np.array([[1, -1, 0], [1, 1, -2]]) / np.sqrt([[2], [6]])  # of x + y + z = 0, which they preserve
    planar = plane_basis @ axis_permutations @ plane_basis.T
    return [matrices.astype(np.float32) for matrices in (parities, planar, AXIS_ROTATIONS, parities * AXIS_ROTATIONS)]


REPRESENTATIONS = _make_representations()
# AXIS_ROTATIONS[RELATIVE_INDICES[q, g]] is AXIS_ROTATIONS[q].T @ AXIS_ROTATIONS[g].
RELATIVE_INDICES = np.einsum("qba,gbc,hac->qgh", AXIS_ROTATIONS, AXIS_ROTATIONS, AXIS_ROTATIONS).argmax(axis=-1)


class Regression(NamedTuple):
    """The weight of each training shape in each orientation, and its scores when it is left out of the fit."""

    weights: Float[np.ndarray, "shapes 24"]
    leave_one_out_scores: Float[np.ndarray, "shapes 24"]


def fit_regression(squared_distances: Float[np.ndarray, "shapes 24 shapes"]) -> Regression:
    """Fits the scores to the training shapes, given `compute_squared_distances` of their descriptors."""
    kernel = np.exp(-KERNEL_DECAY * squared_distances)
    shape_count, rotation_count, _ = kernel.shape
    weights, leave_one_out_scores = np.zeros((2, shape_count, rotation_count), np.float32)
    for representation in REPRESENTATIONS:
        dimension = representation.shape[1]
        blocks = np.einsum("igj,gab->iajb", kernel, representation, optimize=True)
        system = blocks.reshape(shape_count * dimension, -1)
        system[np.diag_indices_from(system)] += RIDGE_PENALTY
        inverse = scipy.linalg.inv(system, overwrite_a=True).reshape(blocks.shape)

        # Each shape's target transforms to the identity matrix, so the solution is a sum of the inverse's blocks.
        coefficients = inverse.sum(axis=2)
        # A shape's leave-one-out residual is its coefficients divided by its diagonal block of the inverse.
        residuals = np.linalg.solve(np.einsum("iaib->iab", inverse), coefficients)
        inverse_transform = dimension / rotation_count * representation
        weights += np.einsum("iab,gab->ig", coefficients, inverse_transform)
        leave_one_out_scores += np.einsum("iab,gab->ig", np.eye(dimension) - residuals, inverse_transform)
    return Regression(weights, leave_one_out_scores)


def compute_scores(
    weights: Float[np.ndarray, "shapes 24"], squared_distances: Float[np.ndarray, "24 shapes"]
) -> Float[np.ndarray, " 24"]:
    """Returns a score for each orientation of one mesh, near 1 if it is the training orientation and else near 0."""
    # Entry (q, h) is what training shapes in orientation h add to the mesh's orientation q followed by h.
    contributions = np.exp(-KERNEL_DECAY * squared_distances) @ weights
    return np.take_along_axis(contributions, RELATIVE_INDICES, axis=1).sum(axis=0)
