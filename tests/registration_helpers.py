"""A family of asymmetric shapes whose correspondences are known."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from meshmae_preprocess import Mesh, write_mesh
from meshmae_preprocess.attributes.landmark_formats import encode_markups
from meshmae_preprocess.attributes.landmarks import Landmarks
from meshmae_preprocess.geometry.topology import orient_outwards, remove_unreferenced_vertices

LANDMARK_NAMES = tuple("abcdefghi")


def make_directions(count):
    """Returns a Fibonacci lattice on the unit sphere."""
    heights, angles = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    return np.column_stack(
        [np.sqrt(1 - heights**2) * np.cos(angles), np.sqrt(1 - heights**2) * np.sin(angles), heights]
    )


BUMP_DIRECTIONS = make_directions(9)
BUMP_HEIGHTS = np.array([0.9, 0.2, 0.5, 0.15, 0.7, 0.3, 0.8, 0.1, 0.4])


def compute_positions(directions, seed):
    """Returns the points of one specimen. It has about unit radius, and a bent, bumpy surface."""
    rng = np.random.default_rng(seed)
    bumps = np.exp(14 * (directions @ BUMP_DIRECTIONS.T - 1)) @ BUMP_HEIGHTS
    points = directions * (1 + rng.uniform(0.8, 1.2) * bumps[:, None]) * [1.3, 0.8, 0.6] * rng.uniform(0.92, 1.08, 3)
    points[:, 2] += rng.uniform(-0.12, 0.12) * points[:, 0] ** 2
    return points


def make_specimen(seed, vertex_count=600):
    directions = make_directions(vertex_count)
    faces = orient_outwards(Mesh(directions, ConvexHull(directions).simplices.astype(np.int32))).faces
    return Mesh(compute_positions(directions, seed), faces)


def make_pose(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    rotation, translation = Rotation.random(rng=rng).as_matrix(), 10 * rng.normal(size=3)
    return lambda points: scale * (points @ rotation + translation)


def keep_faces(mesh, is_kept_vertex):
    return remove_unreferenced_vertices(Mesh(mesh.vertices, mesh.faces[is_kept_vertex[mesh.faces].all(axis=1)]))


def compute_mean_distance(first, second):
    return np.linalg.norm(first - second, axis=-1).mean()


def write_specimen(path, seed, vertex_count=600, names=()):
    """Writes a specimen in a pose of its own, with landmarks if they have `names`."""
    mesh, pose = make_specimen(seed, vertex_count), make_pose(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_mesh(path, Mesh(pose(mesh.vertices), mesh.faces))
    if names:
        landmarks = Landmarks(pose(compute_positions(BUMP_DIRECTIONS[: len(names)], seed)), tuple(names), "LPS")
        path.with_suffix(".mrk.json").write_bytes(encode_markups(landmarks, [""] * len(names)))
