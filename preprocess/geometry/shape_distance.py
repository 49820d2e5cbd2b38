"""The distance between two surfaces after the best rotation, translation and uniform scaling."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.closest_point import (
    AabbTree,
    build_aabb_tree,
    compute_surface_distances,
    project_points,
)
from meshmae_preprocess.geometry.mesh import Mesh, Points, Values
from meshmae_preprocess.geometry.sampling import interpolate_positions, sample_faces
from meshmae_preprocess.geometry.topology import compute_face_areas, remove_unreferenced_vertices

type Transforms = Float[np.ndarray, "_transforms 4 3"]  # applied as `points @ transform[:3] + transform[3]`

SAMPLE_COUNT = 4096
RADIUS_QUANTILES = np.linspace(0.1, 0.9, 5)
SWEEP_STEP = math.radians(15)
MAX_SWEPT_HYPOTHESES = 8
DAMPING = 1e-3  # for the directions in which a surface slides along itself
MAX_SCALE_STEP = 0.02  # any shape would match if it shrank to a point


class _Stage(NamedTuple):
    point_count: int
    outlier_distances: tuple[float, ...]  # for each iteration, the distance at which a point has half its weight
    kept_count: int  # of the hypotheses
    rejection_factor: float  # times `max_distance`; early stages have not converged


ALIGNMENT_STAGES = (
    _Stage(32, (1, 0.2, 0.1), 4, 2.5),
    _Stage(96, (0.1, 0.05), 2, 1.5),
    _Stage(256, (0.02, 0.01, 0.005), 1, 1.25),
)


class ShapeDistance(NamedTuple):
    """In root-mean-square radii of the target."""

    surface: float  # root-mean-square, from one surface to the other, in the direction in which it is larger
    points: Values  # from some of the aligned points to the target


class NormalizedSurface:
    """A mesh on its principal axes, whose area has the centroid 0 and the root-mean-square radius 1.

    Attributes:
        mesh: The transformed mesh.
        points: Samples that are uniform by area.
        moments: The mean of (q x q)(q x q)' over the samples' homogeneous coordinates q: all moments up to order 4.
    """

    def __init__(self, mesh: Mesh) -> None:
        vertices, faces = remove_unreferenced_vertices(Mesh(mesh.vertices, np.ascontiguousarray(mesh.faces, np.int32)))
        vertices = np.ascontiguousarray(vertices - vertices[0], float)
        areas = compute_face_areas(vertices, faces)
        weights, corners = areas / areas.sum(), vertices[faces]
        centroid = weights @ corners.mean(axis=1)
        # The midpoints of a triangle's edges integrate a quadratic exactly, so the axes have no sampling noise.
        midpoints = ((corners + np.roll(corners, 1, axis=1)) / 2 - centroid).reshape(-1, 3)
        variances, axes = np.linalg.eigh(midpoints.T * (weights.repeat(3) / 3) @ midpoints)
        axes *= np.sign(np.linalg.det(axes))
        self.mesh = Mesh((vertices - centroid) @ (axes / np.sqrt(variances.sum())), faces)
        self.points = interpolate_positions(self.mesh, *sample_faces(areas, SAMPLE_COUNT))
        self._axis_lengths = np.sqrt(np.abs(variances) / variances.sum())

        # Distant points are pulled in, so that they do not dominate the higher moments.
        bounded = self.points / np.sqrt(1 + np.square(self.points).sum(axis=1, keepdims=True) / 4)
        homogeneous = np.column_stack([bounded, np.ones(SAMPLE_COUNT)])
        products = (homogeneous[:, :, None] * homogeneous[:, None]).reshape(SAMPLE_COUNT, 16)
        self.moments = products.T @ products / SAMPLE_COUNT

    @functools.cached_property
    def tree(self) -> AabbTree:
        return build_aabb_tree(*self.mesh)

    def compute_descriptor(self) -> Float[np.ndarray, " channels"]:
        """Returns values that depend on neither pose nor scale, and that change about as much as the surface moves."""
        spectrum = np.sqrt(np.abs(np.linalg.eigvalsh(self.moments)[-10:]))  # q x q has ten distinct entries
        radii = np.quantile(np.linalg.norm(self.points, axis=1), RADIUS_QUANTILES)
        return np.concatenate([self._axis_lengths, spectrum, radii / 2])

    @functools.cached_property
    def distinct_vertices(self) -> Points:
        """STL repeats a vertex for each of its faces. Sorting by x also spreads any regular subset over the shape."""
        return np.unique(self.mesh.vertices, axis=0)


class _Rotations(NamedTuple):
    matrices: Float[np.ndarray, "rotations 3 3"]  # the first four are the choices of the axes' signs
    moment_maps: Float[np.ndarray, "rotations 16 16"]


@functools.cache
def _make_rotations() -> _Rotations:
    """Returns the rotations between two principal frames. Axes of equal variance can have any angle in their plane."""
    signed_permutations = (
        np.eye(3)[list(order)] * signs
        for order in itertools.permutations(range(3))
        for signs in itertools.product((1, -1), repeat=3)
    )
    cube_rotations = np.array([matrix for matrix in signed_permutations if np.linalg.det(matrix) > 0])
    sweep = [angle * axis for angle in np.arange(SWEEP_STEP, np.pi / 2 - 1e-6, SWEEP_STEP) for axis in np.eye(3)]
    matrices = (_make_rotation_matrices(np.array([np.zeros(3), *sweep]))[:, None] @ cube_rotations).reshape(-1, 3, 3)
    homogeneous = np.tile(np.eye(4), (len(matrices), 1, 1))
    homogeneous[:, :3, :3] = matrices
    return _Rotations(matrices, np.array([np.kron(matrix, matrix) for matrix in homogeneous]))


def _make_rotation_matrices(vectors: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3 3"]:
    """Converts rotation vectors to matrices that multiply row vectors, by Rodrigues' formula."""
    angles = np.linalg.norm(vectors, axis=1)[:, None, None]
    cross = np.cross(vectors[:, None], np.eye(3))
    return np.eye(3) + np.sinc(angles / np.pi) * cross + np.sinc(angles / (2 * np.pi)) ** 2 / 2 * cross @ cross


def compute_shape_distance(
    source: NormalizedSurface, target: NormalizedSurface, points: Points, max_distance: float
) -> ShapeDistance | None:
    """Aligns `points`, which are samples or vertices of `source`, to `target` without reflection.

    Returns None as soon as it is clear that their root-mean-square distance to `target` exceeds `max_distance`.
    """
    rotations, maps = _make_rotations()
    moment_errors = np.square(maps.transpose(0, 2, 1) @ source.moments @ maps - target.moments).sum(axis=(1, 2))
    hypotheses = np.union1d(np.arange(4), np.argsort(moment_errors)[:MAX_SWEPT_HYPOTHESES])
    transforms = np.concatenate([rotations[hypotheses], np.zeros((len(hypotheses), 1, 3))], axis=1)
    for stage in ALIGNMENT_STAGES:
        subset = points[np.linspace(0, len(points) - 1, min(len(points), stage.point_count)).astype(int)]
        for outlier_distance in stage.outlier_distances:
            transforms = _refine_transforms(transforms, subset, target.tree, outlier_distance)
        distances = np.linalg.norm(_compute_residuals(transforms, subset, target.tree)[1], axis=2)
        if not np.square(distances).mean(axis=1).min() <= (stage.rejection_factor * max_distance) ** 2:
            return None
        best = np.argsort(distances.mean(axis=1))[: stage.kept_count]
        transforms, distances = transforms[best], distances[best]
    matrix, translation = transforms[0, :3], transforms[0, 3]
    forward = compute_surface_distances(target.tree, source.points[::4] @ matrix + translation)
    backward = compute_surface_distances(source.tree, (target.points[::4] - translation) @ np.linalg.inv(matrix))
    return ShapeDistance(math.sqrt(max(np.square(forward).mean(), np.square(backward).mean())), distances[0])


def _compute_residuals(transforms: Transforms, points: Points, tree: AabbTree) -> tuple[np.ndarray, np.ndarray]:
    """Returns the transformed points (transforms, points, 3), and the vector from each to the surface."""
    moved = points @ transforms[:, :3] + transforms[:, 3:]
    return moved, project_points(tree, moved.reshape(-1, 3))[0].reshape(moved.shape) - moved


def _refine_transforms(transforms: Transforms, points: Points, tree: AabbTree, outlier_distance: float) -> Transforms:
    """Takes a Gauss-Newton step on a Cauchy loss of the distances, in rotation, translation and log scale."""
    moved, residuals = _compute_residuals(transforms, points, tree)
    distances = np.linalg.norm(residuals, axis=2, keepdims=True)
    directions = residuals / (distances + 1e-12)
    radial = (moved * directions).sum(axis=2, keepdims=True)
    jacobians = np.concatenate([np.cross(moved, directions), directions, radial], axis=2)
    weights = 1 / (1 + np.square(distances / outlier_distance))
    weighted = (jacobians * weights / weights.sum(axis=1, keepdims=True)).mT
    steps = np.linalg.solve(weighted @ jacobians + DAMPING * np.eye(7), weighted @ distances)[..., 0]
    scales = np.exp(steps[:, 6].clip(-MAX_SCALE_STEP, MAX_SCALE_STEP))
    refined = transforms @ (scales[:, None, None] * _make_rotation_matrices(steps[:, :3]))
    refined[:, 3] += steps[:, 3:6]
    return refined
