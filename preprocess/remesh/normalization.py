"""Scales a mesh to the unit size that the remesher's constants assume."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Mask, Mesh, Points, compute_bounds
from meshmae_preprocess.geometry.topology import compute_face_areas, remove_unreferenced_vertices
from meshmae_preprocess.repair.outliers import find_stray_faces

# Collapses amplify the last bit of a coordinate. On this grid, a mesh gives the same variants in any units and at
# any position. The factor of pi keeps round coordinates away from the midpoints between grid lines.
QUANTIZATION_STEP = 1e-6 / math.pi


class NormalizationTransform(NamedTuple):
    """The centre and the diagonal of a mesh's bounding box, in the file's coordinates."""

    origin: Float[np.ndarray, "3"]
    size: float

    def normalize(self, points: Points) -> Points:
        return (points - self.origin) / self.size

    def denormalize(self, points: Points) -> Points:
        return points * self.size + self.origin


def classify_faces(mesh: Mesh) -> tuple[Mask, Mask]:
    """Returns whether each face has a nonzero area, and whether it is a stray."""
    areas = compute_face_areas(*mesh)
    if not (areas > 0).any():
        raise InputError("every face has zero area")
    return areas > 0, find_stray_faces(mesh, areas)


def normalize_faces(mesh: Mesh, is_in_bounds: Mask) -> tuple[Mesh, NormalizationTransform]:
    """Centres the bounding box of the faces that are `is_in_bounds`, and scales it to a diagonal of 1.

    All faces keep their order, and the others are clamped to that box. Unreferenced vertices are removed.
    """
    vertices, faces = remove_unreferenced_vertices(mesh)
    bounded = Mesh(vertices, faces)
    if not is_in_bounds.all():
        bounded = remove_unreferenced_vertices(Mesh(vertices, faces[is_in_bounds]))
    low, high = compute_bounds(bounded.vertices)
    transform = NormalizationTransform((low + high) / 2, float(np.linalg.norm(high - low)))
    # In place, since `vertices` is a copy and may be large.
    vertices.clip(low, high, out=vertices)
    vertices -= transform.origin
    vertices /= transform.size
    vertices /= QUANTIZATION_STEP
    np.rint(vertices, out=vertices)
    vertices *= QUANTIZATION_STEP
    return Mesh(vertices, faces), transform
