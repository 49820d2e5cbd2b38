"""Finds candidates for the pose of one surface on another, by rigid ICP from hundreds of starts at once."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from meshmae_preprocess.geometry.mesh import Points
from meshmae_preprocess.geometry.procrustes import Transform, fit_rotations
from meshmae_preprocess.registration.surface import Samples

GRID_SIZE = 56
GRID_MARGIN = 0.3  # around the fixed surface, whose root mean square radius is 1
MIN_POSE_DISTANCE = 0.35  # the root mean square displacement between two distinct poses
MIN_NORMAL_WEIGHT = 0.1


class Round(NamedTuple):
    point_count: int
    iteration_count: int
    tolerance: float
    kept_count: int  # of the starts, for the next round


class Search(NamedTuple):
    """How many starts to try, and how to narrow them down."""

    random_start_count: int  # besides the 24 that align the principal axes
    max_offset: float  # of the moving centroid, as a fraction of the way from the fixed one to a surface point
    rounds: tuple[Round, ...]


QUICK_SEARCH = Search(120, 0.4, (Round(96, 6, 0.3, 32), Round(256, 12, 0.12, 32)))
THOROUGH_SEARCH = Search(2400, 1.0, (Round(64, 6, 0.15, 400), Round(128, 10, 0.08, 48), Round(384, 16, 0.04, 48)))


class NearestSampleGrid(NamedTuple):
    """Gives the approximately nearest sample of a surface of any point with one lookup."""

    samples: Samples
    origin: Float[np.ndarray, "3"]
    cell_size: float
    sample_of_cell: Int[np.ndarray, "x y z"]

    def find_nearest(self, points: Float[np.ndarray, "*batch 3"]) -> Int[np.ndarray, "*batch"]:
        cells = np.moveaxis(((points - self.origin) / self.cell_size).astype(np.intp), -1, 0)
        return self.sample_of_cell.take(np.ravel_multi_index(tuple(cells), self.sample_of_cell.shape, mode="clip"))


def build_sample_grid(samples: Samples) -> NearestSampleGrid:
    origin = samples.points.min(axis=0) - GRID_MARGIN
    extent = samples.points.max(axis=0) + GRID_MARGIN - origin
    cell_size = float(np.cbrt(extent.prod()) / GRID_SIZE)
    sample_of_cell = np.full(np.ceil(extent / cell_size).astype(int), -1, np.int32)
    sample_of_cell[*((samples.points - origin) / cell_size).astype(int).T] = np.arange(len(samples.points))
    nearest_cells = ndimage.distance_transform_edt(sample_of_cell < 0, return_distances=False, return_indices=True)
    return NearestSampleGrid(samples, origin, cell_size, sample_of_cell[*nearest_cells])


def find_poses(grid: NearestSampleGrid, moving: Samples, scale: float, search: Search, count: int) -> list[Transform]:
    """Returns up to `count` distinct transforms from the grid's surface to `moving` with that `scale`, best first."""
    rotations, translations = _make_starts(grid.samples.points, moving.points, search)
    for point_count, iteration_count, tolerance, kept_count in search.rounds:
        points, normals = moving.points[:point_count] / scale, moving.normals[:point_count]
        for _ in range(iteration_count):
            moved = points @ rotations + translations[:, None]
            nearest = grid.find_nearest(moved)
            targets = grid.samples.points.take(nearest, axis=0)
            # The sign of a normal is ignored, since both sides of a thin wall share a cell.
            cosines = np.einsum("spd,spd->sp", normals @ rotations, grid.samples.normals.take(nearest, axis=0))
            offsets = moved - targets
            weights = (MIN_NORMAL_WEIGHT + cosines**2) / (1 + np.einsum("spd,spd->sp", offsets, offsets) / tolerance**2)
            rotations, translations = _fit_rigid_motions(points, targets, weights)
        best = np.argsort(-weights.sum(axis=1), kind="stable")[:kept_count]
        rotations, translations = rotations[best], translations[best]

    moved, distinct = points @ rotations + translations[:, None], [0]
    for index in range(1, len(moved)):
        if np.square(moved[distinct] - moved[index]).sum(axis=2).mean(axis=1).min() > (MIN_POSE_DISTANCE / scale) ** 2:
            distinct.append(index)
    return [Transform(rotations[index], 1 / scale, translations[index]).invert() for index in distinct[:count]]


def _make_starts(
    fixed_points: Points, moving_points: Points, search: Search
) -> tuple[Float[np.ndarray, "starts 3 3"], Float[np.ndarray, "starts 3"]]:
    """Returns rigid motions from the moving to the fixed surface. They are relative to the principal axes of both."""
    fixed_axes, moving_axes = (_compute_principal_axes(points) for points in (fixed_points, moving_points))
    signed_permutations = np.array(
        [
            np.diag(signs)[list(order)]
            for order in itertools.permutations(range(3))
            for signs in itertools.product((1.0, -1.0), repeat=3)
        ]
    )
    rng = np.random.default_rng(0)
    axis_rotations = signed_permutations[np.linalg.det(signed_permutations) > 0]
    rotations = np.concatenate([axis_rotations, fit_rotations(rng.standard_normal((search.random_start_count, 3, 3)))])
    offsets = rng.uniform(0, search.max_offset, (len(rotations), 1)) * fixed_points[: len(rotations)]
    offsets[: len(axis_rotations)] = 0
    return moving_axes @ rotations @ fixed_axes.T, offsets


def _compute_principal_axes(points: Points) -> Float[np.ndarray, "3 3"]:
    """Returns the axes as the columns of a rotation, with signs that do not depend on the pose."""
    axes = np.linalg.eigh(np.cov(points.T)).eigenvectors
    axes *= np.where(((points @ axes) ** 3).sum(axis=0) < 0, -1, 1)
    axes[:, 0] *= np.sign(np.linalg.det(axes))
    return axes


def _fit_rigid_motions(
    points: Points, targets: Float[np.ndarray, "starts points 3"], weights: Float[np.ndarray, "starts points"]
) -> tuple[Float[np.ndarray, "starts 3 3"], Float[np.ndarray, "starts 3"]]:
    weights = weights / weights.sum(axis=1, keepdims=True)
    centres, target_centres = weights @ points, (weights[:, None] @ targets)[:, 0]
    covariances = (points.T * weights[:, None]) @ targets - centres[:, :, None] * target_centres[:, None]
    rotations = fit_rotations(covariances)
    return rotations, target_centres - (centres[:, None] @ rotations)[:, 0]
