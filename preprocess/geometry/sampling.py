"""Points on a mesh, given as a face index and barycentric weights."""

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.mesh import Indices, Mask, Mesh, Points, Values

type BarycentricWeights = Float[np.ndarray, "_points 3"]

R2_SEQUENCE_STEPS = np.array([0.7548776662, 0.5698402910])  # Roberts' low-discrepancy sequence in the unit square


def sample_faces(face_weights: Values | Mask, count: int) -> tuple[Indices, BarycentricWeights]:
    """Returns `count` deterministic, stratified samples, distributed over the faces in proportion to their weights."""
    cumulative_weights = np.cumsum(face_weights)
    quantiles = (np.arange(count) + 0.5) / count
    face_indices = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    sequence = R2_SEQUENCE_STEPS[:, None] * np.arange(count)
    in_square = sequence - np.floor(sequence)
    u, v = np.where(in_square.sum(axis=0) > 1, 1 - in_square, in_square)
    return face_indices, np.column_stack([u, v, 1 - (u + v)])


def interpolate_positions(mesh: Mesh, face_indices: Indices, weights: BarycentricWeights) -> Points:
    """Returns the positions that `weights` give within the faces `face_indices`."""
    corners = mesh.vertices.take(mesh.faces.take(face_indices, axis=0), axis=0)
    return np.einsum("pk,pkd->pd", weights, corners)


def compute_face_normals(mesh: Mesh, face_indices: Indices) -> Points:
    """Returns the unit normals of the faces `face_indices`. A degenerate face has the zero vector."""
    a, b, c = (mesh.vertices.take(corner, axis=0) for corner in mesh.faces.take(face_indices, axis=0).T)
    normals = np.cross(b - a, c - a)
    return normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-300)


def compute_face_centroids(mesh: Mesh) -> Points:
    a, b, c = (mesh.vertices.take(corner, axis=0) for corner in mesh.faces.T)
    return (a + b + c) / 3
