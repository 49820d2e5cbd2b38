"""Prepares a mesh for matching: normalized, oriented, of bounded size, and with uniform samples."""

from typing import NamedTuple

import numpy as np

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.closest_point import AabbTree, build_aabb_tree
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mask, Mesh, Points
from meshmae_preprocess.geometry.procrustes import Transform
from meshmae_preprocess.geometry.sampling import (
    BarycentricWeights,
    compute_face_normals,
    interpolate_positions,
    sample_faces,
)
from meshmae_preprocess.geometry.topology import (
    BOUNDARY,
    compute_component_volumes,
    compute_face_areas,
    find_connected_components,
    find_first_equal_rows,
    find_twins,
    orient_outwards,
    remove_duplicate_faces,
    remove_unreferenced_vertices,
    weld_vertices,
)
from meshmae_preprocess.repair.outliers import find_stray_faces

SAMPLE_COUNT = 16_384
MIRROR = np.array([-1.0, 1.0, 1.0])
MAX_SCAN_FACES = 250_000  # a larger scan is reduced to about this many
MAX_INCONSISTENT_EDGE_FRACTION = 0.002  # above it, the file's winding is not trusted
MIN_RELATIVE_VOLUME = 1e-4  # over area ** 1.5; a flatter surface has no outside, and keeps its winding


class Samples(NamedTuple):
    """Points that are uniform by area. They are shuffled, so that every prefix is uniform too."""

    face_indices: Indices
    weights: BarycentricWeights
    points: Points
    normals: Points
    is_on_boundary: Mask

    def take(self, count: int) -> "Samples":
        """Returns the first `count` samples in the order of their faces, which makes queries coherent."""
        order = np.argsort(self.face_indices[:count])
        return Samples(*(values[order] for values in self))


class Scan(NamedTuple):
    """A surface with its centroid at the origin and a root mean square radius of 1."""

    to_file: Transform
    tree: AabbTree
    face_normals: Points
    is_boundary_face: Mask
    samples: Samples


def prepare_scan(mesh: Mesh) -> Scan:
    """Omits stray and degenerate faces, and reduces a scan of more than MAX_SCAN_FACES."""
    areas = compute_face_areas(*mesh)
    if not areas.any():
        raise InputError("all of its faces have zero area")
    mesh = remove_unreferenced_vertices(Mesh(mesh.vertices, mesh.faces[(areas > 0) & ~find_stray_faces(mesh, areas)]))
    to_file = compute_normalization(mesh)
    mesh = weld_vertices(Mesh(to_file.apply_inverse(mesh.vertices), mesh.faces))
    mesh = Mesh(mesh.vertices, orient_surface(mesh))
    if len(mesh.faces) > MAX_SCAN_FACES:
        mesh = cluster_vertices(mesh, MAX_SCAN_FACES)
    return _make_scan(mesh, to_file)


def mirror_scan(scan: Scan) -> Scan:
    """Negates x in the normalized frame. `to_file` then gives the mirror image, at the scan's own position."""
    return _make_scan(Mesh(scan.tree.vertices * MIRROR, np.ascontiguousarray(scan.tree.faces[:, ::-1])), scan.to_file)


def _make_scan(mesh: Mesh, to_file: Transform) -> Scan:
    is_boundary_face = find_boundary_faces(mesh.faces)
    normals = compute_face_normals(mesh, np.arange(len(mesh.faces)))
    return Scan(to_file, build_aabb_tree(*mesh), normals, is_boundary_face, sample_surface(mesh, is_boundary_face))


def compute_normalization(mesh: Mesh) -> Transform:
    """Returns the transform to `mesh` from the frame where it is centred and has a root mean square radius of 1."""
    points = interpolate_positions(mesh, *sample_faces(compute_face_areas(*mesh), SAMPLE_COUNT))
    return Transform(np.eye(3), float(np.sqrt(points.var(axis=0).sum())), points.mean(axis=0))


def orient_surface(mesh: Mesh) -> Faces:
    """Returns the faces with outward normals.

    A consistent winding is kept, or reversed as a whole. Orienting each component by itself would invert cavities,
    and the inner wall of a broken shell.
    """
    twins, source_vertices = find_twins(mesh.faces), mesh.faces.ravel()
    if np.mean((twins >= 0) & (source_vertices == source_vertices[twins])) > MAX_INCONSISTENT_EDGE_FRACTION:
        return orient_outwards(mesh).faces
    areas = compute_face_areas(*mesh)
    volume = compute_component_volumes(mesh, np.zeros(len(areas), np.int32))[0]
    return (
        np.ascontiguousarray(mesh.faces[:, ::-1]) if volume < -MIN_RELATIVE_VOLUME * areas.sum() ** 1.5 else mesh.faces
    )


def cluster_vertices(mesh: Mesh, target_face_count: int) -> Mesh:
    """Merges the vertices that are connected within one grid cell, so the two sides of a thin wall stay apart."""
    cell_size = np.sqrt(3 * compute_face_areas(*mesh).sum() / target_face_count)
    cell_of_vertex = find_first_equal_rows(np.floor(mesh.vertices / cell_size).astype(np.int32))
    edges = np.column_stack([mesh.faces.ravel(), np.roll(mesh.faces, 1, axis=1).ravel()])
    inner_edges = edges[cell_of_vertex[edges[:, 0]] == cell_of_vertex[edges[:, 1]]]
    vertex_count = len(mesh.vertices)
    self_loops = np.arange(vertex_count, dtype=np.int32).repeat(2).reshape(-1, 2)
    clusters = find_connected_components(vertex_count, np.concatenate([self_loops, inner_edges]))[:vertex_count]
    sums = np.column_stack([np.bincount(clusters, coordinates) for coordinates in mesh.vertices.T])
    return Mesh(sums / np.bincount(clusters)[:, None], remove_duplicate_faces(clusters[mesh.faces]))


def find_boundary_faces(faces: Faces) -> Mask:
    """Marks the faces that have a vertex on a boundary edge."""
    is_boundary_vertex = np.zeros(faces.max() + 1, bool)
    is_boundary_vertex[faces.ravel()[find_twins(faces) == BOUNDARY]] = True
    return is_boundary_vertex[faces].any(axis=1)


def sample_surface(mesh: Mesh, is_boundary_face: Mask) -> Samples:
    face_indices, weights = sample_faces(compute_face_areas(*mesh), SAMPLE_COUNT)
    order = np.random.default_rng(0).permutation(SAMPLE_COUNT)
    face_indices, weights = face_indices[order], weights[order]
    points, normals = interpolate_positions(mesh, face_indices, weights), compute_face_normals(mesh, face_indices)
    return Samples(face_indices, weights, points, normals, is_boundary_face[face_indices])
