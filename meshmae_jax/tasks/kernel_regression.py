"""Kernel ridge regression on a few hundred meshes, with settings that leave-one-group-out errors choose.

The kernel is linear in the meshes' inputs, plus a Matérn one on the distance between their descriptors.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import scipy
from jaxtyping import Float

from meshmae_jax.spec import Arrays
from meshmae_preprocess.geometry.mesh import Indices

type Inputs = Float[np.ndarray, "_shapes inputs"]
type Descriptors = Float[np.ndarray, "_shapes descriptor"]
type Targets = Float[np.ndarray, "_shapes targets"]  # NaN where a value is missing
type Kernel = Float[np.ndarray, "_rows _columns"]

NOISE_VARIANCES = np.geomspace(1e-4, 1e4, 17)
BIAS_VARIANCE = 1e4
LINEAR_VARIANCES = (1.0, 1000.0)  # the second is for a target that the inputs determine
INPUT_FRACTIONS = (0.0, 0.3, 1.0)  # of the squared distance; the descriptors have the rest


def fit_linear_model(inputs: Inputs, targets: Targets, groups: Indices) -> tuple[np.ndarray, Targets]:
    """Returns the weights (inputs + 1, targets), with the bias last, and the held-out residuals."""
    means, kernel = np.nanmean(targets, axis=0), _compute_linear_kernel(inputs, inputs, 1.0)
    _, duals, residuals = _select_kernels(iter([kernel]), targets - means, groups)
    return np.vstack([inputs.T @ duals / inputs.shape[1], BIAS_VARIANCE * duals.sum(axis=0) + means]), residuals


def fit_kernel_model(
    inputs: Inputs, descriptors: Descriptors, targets: Targets, groups: Indices
) -> tuple[Arrays, Targets]:
    """Returns the model for `apply_kernel_model`, and its held-out residuals."""
    descriptor_std = np.array([descriptors.std(axis=0).mean() + 1e-6])
    model = {
        "inputs": inputs,
        "descriptors": descriptors,
        "descriptor_std": descriptor_std,
        "means": np.nanmean(targets, axis=0),
    }
    kernels = _generate_kernels(model, inputs, descriptors)
    kernel_indices, duals, residuals = _select_kernels(kernels, targets - model["means"], groups)
    return model | {"kernel_indices": kernel_indices, "duals": duals}, residuals


def apply_kernel_model(model: Arrays, inputs: Inputs, descriptors: Descriptors) -> Targets:
    kernels = np.array(list(_generate_kernels(model, inputs, descriptors)))[model["kernel_indices"]]
    return np.einsum("tqs,st->qt", kernels, model["duals"]) + model["means"]


def _generate_kernels(model: Arrays, inputs: Inputs, descriptors: Descriptors) -> Iterator[Kernel]:
    """Checkpoints store an index into this sequence."""
    input_distances, descriptor_distances = (
        scipy.spatial.distance.cdist(queries / std, model[name] / std, "sqeuclidean") / queries.shape[1]
        for name, queries, std in (("inputs", inputs, 1), ("descriptors", descriptors, model["descriptor_std"]))
    )
    for variance, fraction in itertools.product(LINEAR_VARIANCES, INPUT_FRACTIONS):
        distances = np.sqrt(fraction * input_distances + (1 - fraction) * descriptor_distances)
        linear_kernel = _compute_linear_kernel(inputs, model["inputs"], variance)
        yield linear_kernel + 3 * np.exp(-distances / 2)  # for a rough target
        yield linear_kernel + 3 * (1 + distances) * np.exp(-distances)  # for a smooth one


def _compute_linear_kernel(first: Inputs, second: Inputs, variance: float) -> Kernel:
    return variance * first @ second.T / first.shape[1] + BIAS_VARIANCE


def _select_kernels(kernels: Iterator[Kernel], targets: Targets, groups: Indices) -> tuple[Indices, Targets, Targets]:
    """Returns each target's best kernel, its dual weights, and its held-out residuals."""
    best_errors, kernel_indices = np.full(targets.shape[1], np.inf), np.zeros(targets.shape[1], int)
    best_duals, best_residuals = np.zeros(targets.shape), np.full(targets.shape, np.nan)
    patterns, pattern_indices = np.unique(np.isfinite(targets), axis=1, return_inverse=True)
    for kernel_index, kernel in enumerate(kernels):
        for pattern_index, rows in enumerate(patterns.T):
            columns = np.flatnonzero(pattern_indices == pattern_index)
            for duals, residuals in _solve(kernel[np.ix_(rows, rows)], targets[np.ix_(rows, columns)], groups[rows]):
                errors = np.abs(residuals).mean(axis=0)
                is_better = errors < best_errors[columns]
                best_errors[columns[is_better]], kernel_indices[columns[is_better]] = errors[is_better], kernel_index
                cells = np.ix_(rows, columns[is_better])
                best_duals[cells], best_residuals[cells] = duals[:, is_better], residuals[:, is_better]
    return kernel_indices, best_duals, best_residuals


def _solve(kernel: Kernel, targets: Targets, groups: Indices) -> Iterator[tuple[Targets, Targets]]:
    """Yields the dual weights a and the held-out residuals for each of NOISE_VARIANCES.

    With A = (K + noise I)^-1, the residuals of a group g that is left out of the fit are (A_gg)^-1 a_g.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    group_ids, counts = np.unique(groups, return_counts=True)
    shared_rows = [np.flatnonzero(groups == group) for group in group_ids[counts > 1]]
    for noise in NOISE_VARIANCES:
        scaled = eigenvectors / (eigenvalues + noise)
        duals = scaled @ (eigenvectors.T @ targets)
        residuals = duals / np.einsum("ij,ij->i", scaled, eigenvectors)[:, None]
        for rows in shared_rows:
            residuals[rows] = np.linalg.solve(scaled[rows] @ eigenvectors[rows].T, duals[rows])
        yield duals, residuals
