"""Subdivision connectivity: each base face, split into four faces three times, is a patch of 64 faces.

Attributes:
    PATCH_GRID: The barycentric coordinates of a patch's vertices in its base face, in eighths, as int32 (45, 3).
    PATCH_FACES: The faces of a patch as indices into its 45 vertices, as int32 (64, 3), in SubdivNet's order.
        For a record's `vertices` (patches, 45, 3), `vertices[:, PATCH_FACES]` is the triangles (patches, 64, 3, 3).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.geometry.mesh import Faces, Indices, Mesh, Vertices

SEGMENTS_PER_EDGE = 8  # of a base face
FACES_PER_PATCH, VERTICES_PER_PATCH = 64, 45
MIN_STORED_PATCHES, MAX_STORED_PATCHES = 4, 256  # in a file that is recognized as already remeshed


def _make_patch_layout() -> tuple[Int[np.ndarray, "45 3"], Int[np.ndarray, "64 3"]]:
    """Subdivides one triangle, and returns PATCH_GRID and PATCH_FACES."""
    triangles = SEGMENTS_PER_EDGE * np.eye(3, dtype=np.int32)[None]
    while len(triangles) < FACES_PER_PATCH:
        a, b, c = triangles.transpose(1, 0, 2)
        ab, bc, ca = (a + b) // 2, (b + c) // 2, (c + a) // 2
        children = [(a, ab, ca), (b, bc, ab), (c, ca, bc), (bc, ca, ab)]
        triangles = np.concatenate([np.stack(child, axis=1) for child in children])
    grid, faces = np.unique(triangles.reshape(-1, 3), axis=0, return_inverse=True)
    return grid, faces.reshape(-1, 3).astype(np.int32)


PATCH_GRID, PATCH_FACES = _make_patch_layout()


def _find_mirrored_rows(barycentric: Int[np.ndarray, "points 3"]) -> Indices:
    return (barycentric[:, None, [1, 0, 2]] == barycentric).all(axis=2).argmax(axis=1)


# The order of a patch's vertices and faces if two corners of its base face are swapped, which reverses its winding.
MIRRORED_VERTICES = _find_mirrored_rows(PATCH_GRID)
MIRRORED_FACES = _find_mirrored_rows(PATCH_GRID[PATCH_FACES].sum(axis=1))


class Patches(NamedTuple):
    """A mesh with subdivision connectivity. Adjacent patches share the vertices along their common edge."""

    vertices: Vertices
    vertex_ids: Int[np.ndarray, "patches 45"]  # indices into `vertices`, in the order of PATCH_GRID

    @property
    def mesh(self) -> Mesh:
        """The mesh in patch-major order, in which the face 64 * p + j is the face j of the patch p."""
        return Mesh(self.vertices, self.vertex_ids.take(PATCH_FACES.ravel(), axis=1).reshape(-1, 3))

    @property
    def stored_mesh(self) -> Mesh:
        """The mesh in SubdivNet's file order: with P patches, the face p + j * P is the face j of the patch p."""
        return Mesh(self.vertices, self.vertex_ids[:, PATCH_FACES].transpose(1, 0, 2).reshape(-1, 3))


def get_patch_face_indices(patch_count: int) -> Indices:
    """Returns, for each face of `Patches.stored_mesh`, its index in `Patches.mesh`, as int32."""
    return np.arange(patch_count * FACES_PER_PATCH, dtype=np.int32).reshape(patch_count, -1).T.ravel()


def detect_subdivision_patches(mesh: Mesh) -> Patches | None:
    """Returns the patches of a mesh that has subdivision connectivity in SubdivNet's face order, or else None."""
    patch_count, remainder = divmod(len(mesh.faces), FACES_PER_PATCH)
    if remainder or not MIN_STORED_PATCHES <= patch_count <= MAX_STORED_PATCHES:
        return None
    patch_faces = mesh.faces.reshape(FACES_PER_PATCH, patch_count, 3).transpose(1, 0, 2)
    # The faces survive this round trip only if they share their vertices as PATCH_FACES does.
    vertex_ids = np.empty((patch_count, VERTICES_PER_PATCH), np.int32)
    vertex_ids[:, PATCH_FACES] = patch_faces
    if not np.array_equal(vertex_ids[:, PATCH_FACES], patch_faces):
        return None
    referenced, new_ids = np.unique(vertex_ids, return_inverse=True)
    return Patches(mesh.vertices[referenced], new_ids.reshape(vertex_ids.shape).astype(np.int32))


def subdivide_base_mesh(
    base_faces: Faces, twins: Indices
) -> tuple[Int[np.ndarray, "patches 45"], Int[np.ndarray, " vertices"], Float[np.ndarray, "vertices 3"]]:
    """Subdivides a base mesh whose half-edges have the given `twins`.

    Returns:
        `Patches.vertex_ids`, a base face that contains each vertex, and the vertex's barycentric weights in it.
    """
    keys = _make_vertex_keys(base_faces, twins)
    # The last occurrence of a key represents its vertex. Numbering those in order keeps neighbours close in memory.
    occurrences = np.arange(keys.size)
    representative_of_key = np.empty(keys.max() + 1, np.int32)
    representative_of_key[keys.ravel()] = occurrences
    representatives = representative_of_key[keys]
    is_representative = representatives.ravel() == occurrences
    vertex_ids = (np.cumsum(is_representative, dtype=np.int32) - 1)[representatives]
    face_indices, grid_indices = np.divmod(np.flatnonzero(is_representative), VERTICES_PER_PATCH)
    return vertex_ids, face_indices, PATCH_GRID[grid_indices] / SEGMENTS_PER_EDGE


def _make_vertex_keys(base_faces: Faces, twins: Indices) -> Int[np.ndarray, "patches 45"]:
    """Returns a key for each vertex of each patch, which is equal where patches share the vertex.

    A key is 3 * index + kind, where the kind is 0 inside a base face, 1 on a base edge and 2 at a base vertex.
    """
    halfedges, twins = np.arange(base_faces.size).reshape(-1, 3), twins.reshape(-1, 3)
    keys = 3 * np.arange(len(base_faces) * VERTICES_PER_PATCH).reshape(-1, VERTICES_PER_PATCH)
    for corner in range(3):
        is_on_edge = PATCH_GRID[:, (corner + 2) % 3] == 0
        steps = PATCH_GRID[is_on_edge, corner]
        halfedge, twin = halfedges[:, corner, None], twins[:, corner, None]
        # Both patches count along the lower-numbered of the edge's two half-edges.
        own_indices, twin_indices = halfedge * SEGMENTS_PER_EDGE + steps, (twin + 1) * SEGMENTS_PER_EDGE - steps
        keys[:, is_on_edge] = 3 * np.where((halfedge < twin) | (twin < 0), own_indices, twin_indices) + 1
    keys[:, PATCH_GRID.argmax(axis=0)] = 3 * base_faces + 2
    return keys
