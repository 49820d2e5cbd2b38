"""Describes a whole mesh with a few numbers: its absolute size, and where its material is."""

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.geometry.measurement import compute_face_vectors
from meshmae_preprocess.geometry.mesh import Points, compute_bounds
from meshmae_preprocess.patches import PATCH_FACES

# Checkpoints depend on all of these.
MEASUREMENT_COUNT = 8
MIN_THICKNESS = 1e-3  # of the diagonal; it keeps the logarithms of a flat mesh finite
GRID_POINTS = (np.indices((8, 8, 8)).reshape(3, -1).T + 0.5) / 8 - 0.5  # in a centred unit cube
SMOOTHING_LENGTH = 0.06  # of the diagonal


def compute_measurements(example: Example, frame: str) -> Float[np.ndarray, " measurements"]:
    """Returns the logarithms of the area, the volume, and the extent and standard deviation along each axis.

    They are in the file's units, so a power law of them is linear. The axes are those of `model.frame`.
    """
    points, normals, extents = _orient_surface(example, frame)
    areas, scale = np.linalg.norm(normals, axis=1), float(example["scale"][0])
    offsets = points - areas @ points / areas.sum()
    min_length = MIN_THICKNESS * np.linalg.norm(extents)
    lengths = np.maximum([*extents, *np.sqrt(areas @ np.square(offsets) / areas.sum())], min_length) * scale
    # An open file has no volume of its own, and a dataset before format 5 stores neither value.
    area, volume = example.get("area_and_volume", (0, 0))
    area = area or areas.sum() * scale**2
    volume = volume or max(abs(np.vdot(offsets, normals)) / 3, min_length * areas.sum() / 2) * scale**3
    return np.log([area, volume, *lengths])


def compute_occupancy(example: Example, frame: str) -> Float[np.ndarray, " cells"]:
    """Returns the fraction of material around each point of a grid over the mesh's bounding box.

    That is a winding number with a softened kernel: a sum over the faces, which also describes an open surface.
    """
    points, normals, extents = _orient_surface(example, frame)
    grid, points, normals = (array.astype(np.float32) for array in (GRID_POINTS * extents, points, normals))
    squares = np.square(points).sum(axis=1)[:, None] + np.square(grid).sum(axis=1) - 2 * points @ grid.T
    squares += np.float32(SMOOTHING_LENGTH**2 * (extents @ extents))
    fluxes = (normals * points).sum(axis=1)[:, None] - normals @ grid.T
    return (fluxes / (squares * np.sqrt(squares))).sum(axis=0) / np.float32(4 * np.pi)


def _orient_surface(example: Example, frame: str) -> tuple[Points, Points, Float[np.ndarray, "3"]]:
    """Returns the centroid and area vector of each four sibling faces, about the box's centre, and the box's size."""
    vertices = example["vertices"].astype(float)
    face_vectors = compute_face_vectors(vertices.take(PATCH_FACES, axis=1).reshape(-1, 3, 3))
    point_sums, normals = (vectors.reshape(len(vertices), 4, -1).sum(axis=1).reshape(-1, 3) for vectors in face_vectors)
    points, vertices = point_sums / 4, vertices.reshape(-1, 3)
    if frame == "principal":
        areas = np.linalg.norm(normals, axis=1)
        offsets = points - areas @ points / areas.sum()
        _, axes = np.linalg.eigh((offsets.T * areas) @ offsets)
        axes *= np.where(areas @ (offsets @ axes) ** 3 < 0, -1, 1)
        points, normals, vertices = points @ axes, normals @ axes, vertices @ axes
    low, high = compute_bounds(vertices)
    return points - (low + high) / 2, normals, high - low
