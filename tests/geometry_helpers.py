"""Meshes and measurements that the geometry tests share."""

import numpy as np
import trimesh
from scipy.sparse.csgraph import shortest_path

from meshmae_preprocess import Mesh
from meshmae_preprocess.features import compute_face_features
from meshmae_preprocess.geometry.closest_point import build_aabb_tree, compute_surface_distances
from meshmae_preprocess.geometry.topology import compute_topology
from meshmae_preprocess.procedural import concatenate_meshes, make_box


def make_sphere(subdivisions, radius=1.0, centre=(0, 0, 0)):
    sphere = trimesh.creation.icosphere(subdivisions, radius)
    return Mesh(np.array(sphere.vertices + centre), np.array(sphere.faces, np.int32))


def make_soup(triangles):
    vertices = np.array(triangles, float).reshape(-1, 3)
    return Mesh(vertices, np.arange(len(vertices), dtype=np.int32).reshape(-1, 3))


def make_scattered_boxes(count, size):
    return concatenate_meshes([make_box(centre, (size,) * 3) for centre in np.random.default_rng(0).random((count, 3))])


def make_face_with_eyeballs():
    """Makes an open mask with two holes, and a sphere just behind each."""
    head, eye_centres = make_sphere(4), np.array([(0.35, 0.3, 0.88), (-0.35, 0.3, 0.88)])
    centroids = head.vertices[head.faces].mean(axis=1)
    eye_distances = np.linalg.norm(centroids[:, None] - eye_centres, axis=2).min(axis=1)
    referenced, faces = np.unique(head.faces[(centroids[:, 2] > -0.2) & (eye_distances > 0.12)], return_inverse=True)
    mask = Mesh(head.vertices[referenced], faces.reshape(-1, 3).astype(np.int32))
    return concatenate_meshes([mask, *(make_sphere(2, 0.17, 0.84 * centre) for centre in eye_centres)])


def to_trimesh(mesh):
    return trimesh.Trimesh(*mesh, process=False)


def sample_surface(mesh):
    return trimesh.sample.sample_surface(to_trimesh(mesh), 2000, seed=0)[0]


def compute_distances(points, mesh):
    return compute_surface_distances(build_aabb_tree(*mesh), np.array(points))


def compute_diagonal(mesh):
    return np.linalg.norm(np.ptp(mesh.vertices[mesh.faces.ravel()], axis=0))


def compute_graph_distances(mesh):
    is_adjacent = np.zeros((len(mesh.vertices),) * 2, bool)
    is_adjacent[mesh.faces, np.roll(mesh.faces, 1, axis=1)] = True
    return shortest_path(is_adjacent, directed=False, unweighted=True)


def assert_valid_patches(patches, max_patches=256, may_be_open=False):
    surface = to_trimesh(patches.mesh)
    assert surface.is_winding_consistent and not compute_topology(patches.mesh).non_manifold_edge_count
    assert surface.is_watertight or may_be_open
    assert len(patches.vertex_ids) <= max_patches
    assert np.isfinite(compute_face_features(patches.vertices[patches.vertex_ids], patches.vertex_ids)).all()
