"""The area and volume of a file's own mesh, which remeshing only approximates."""

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.mesh import Mesh, Points, compute_bounds
from meshmae_preprocess.geometry.topology import make_closed_manifold

CLOSURE_TOLERANCE = 1e-3  # relative to the volume
FACES_PER_CHUNK = 2**16


def measure_mesh(mesh: Mesh) -> list[float]:
    """Returns the area and the enclosed volume, in the file's units. The volume is 0 unless the surface is closed."""
    area, volume = _integrate_surface(mesh)
    if not volume and (closed := make_closed_manifold(mesh)):  # some faces are reversed or repeated
        return list(_integrate_surface(closed))
    return [area, volume]


def compute_face_vectors(corners: Float[np.ndarray, "faces 3 3"]) -> tuple[Points, Points]:
    """Returns each triangle's centroid, and its normal with the length of its area."""
    a, b, c = corners.transpose(1, 0, 2)
    return (a + b + c) / 3, np.cross(b - a, c - a) / 2


def _integrate_surface(mesh: Mesh) -> tuple[float, float]:
    """By the divergence theorem, the normals n of a closed surface integrate to 0, and n x' to its volume times I."""
    low, high = compute_bounds(mesh.vertices[mesh.faces[:, 0]])
    area, normal_sum, moments = 0.0, np.zeros(3), np.zeros((3, 3))
    for start in range(0, len(mesh.faces), FACES_PER_CHUNK):
        corners = mesh.vertices.take(mesh.faces[start : start + FACES_PER_CHUNK], axis=0) - (low + high) / 2
        centroids, normals = compute_face_vectors(corners)
        area += np.linalg.norm(normals, axis=1).sum()
        normal_sum += normals.sum(axis=0)
        moments += np.einsum("fi,fj->ij", normals, centroids)
    volume = moments.trace() / 3
    error = np.abs(moments - volume * np.eye(3)).max() + np.abs(normal_sum).max() * (high - low).max()
    return float(area), float(abs(volume)) if error < CLOSURE_TOLERANCE * abs(volume) else 0.0
