"""Groups meshes that have the same shape in any pose, size and triangulation.

A descriptor proposes a few candidates for each mesh, and an alignment of the two surfaces decides. A mesh is compared
with the finest mesh of a group, so that a series of small differences does not chain into one group.
"""

import collections
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.geometry.mesh import Indices, Mesh
from meshmae_preprocess.geometry.shape_distance import SAMPLE_COUNT, NormalizedSurface, compute_shape_distance

# Distances are root-mean-square, in units of the shape's root-mean-square radius: about a third of its diagonal.
DEFAULT_TOLERANCE = 0.006
RESCAN_TOLERANCE = 0.0125  # covers noise of 0.3% of the diagonal, with 4% of the surface cropped
CANDIDATE_COUNT = 6
DESCRIPTOR_NOISE, DESCRIPTOR_GAIN = 0.015, 2.0  # a descriptor moves by at most NOISE + GAIN * distance

# A mesh with at most this fraction of another's faces may be its decimation, which moves the surface by up to
# DECIMATION_ERROR / faces, and the vertices by half of that.
MAX_DECIMATION_RATIO, DECIMATION_ERROR, MAX_DECIMATION_ERROR = 0.6, 10.0, 0.05
MAX_DECIMATED_DESCRIPTOR_DISTANCE = 0.2
# Decimators collapse thin or open parts much further, and still leave most vertices on the original surface. That is
# no evidence for a mesh of few faces, whose vertices may lie on any box.
MAX_COLLAPSE_ERROR, MIN_COLLAPSED_FACES = 0.12, 100
VERTEX_QUANTILE, MAX_VERTEX_DISTANCE = 0.8, 0.005
MAX_CACHED_FACES = 4_000_000  # about 600 MB with their trees


class Signature(NamedTuple):
    face_count: int
    descriptor: Float[np.ndarray, " channels"]


def compute_signature(mesh: Mesh) -> Signature:
    """`mesh` must have a face with a nonzero area."""
    return Signature(len(mesh.faces), NormalizedSurface(mesh).compute_descriptor())


def group_duplicates(
    read_mesh: Callable[[int], Mesh],
    count: int,
    tolerance: float = DEFAULT_TOLERANCE,
    signatures: Iterable[Signature] | None = None,
    neighbors: Int[np.ndarray, "count k"] | None = None,
) -> Indices:
    """Finds copies that were rotated, moved, scaled, decimated or exported again. A mirror image is no copy.

    Args:
        read_mesh: Returns the mesh with an index below `count`. It may be called more than once for each.
        count: The number of meshes.
        tolerance: The largest distance between two copies, apart from the error of a decimation.
        signatures: The result of `compute_signature` for each mesh, if the caller has it.
        neighbors: Further candidates for each mesh's original, such as its nearest embeddings.

    Returns:
        For each mesh, the index of the mesh in its group that has the most faces.
    """
    if count < 2:
        return np.arange(count)
    surfaces = _SurfaceCache(read_mesh)
    if signatures is None:
        signatures = (Signature(len(s.mesh.faces), s.compute_descriptor()) for s in map(surfaces.get, range(count)))
    face_counts, descriptors = map(np.array, zip(*signatures, strict=True))
    groups = _Groups(face_counts)

    compared = set()
    for pair in _find_candidates(descriptors, DESCRIPTOR_NOISE + DESCRIPTOR_GAIN * tolerance).tolist():
        finer, coarser = groups.sort_by_rank(map(groups.find_leader, pair))
        if finer != coarser and (finer, coarser) not in compared:
            compared.add((finer, coarser))
            if _is_copy(surfaces.get(coarser), surfaces.get(finer), tolerance):
                groups.leaders[coarser] = finer

    # Exact copies no longer crowd out other candidates. A decimation joins only the original that fits it best.
    leaders = np.unique([groups.find_leader(index) for index in range(count)])
    pairs = leaders[_find_candidates(descriptors[leaders], MAX_DECIMATED_DESCRIPTOR_DISTANCE)].tolist()
    if neighbors is not None:
        pairs += [(groups.find_leader(index), other) for index, row in enumerate(neighbors.tolist()) for other in row]
    candidates = collections.defaultdict(set)
    for first, second in pairs:
        candidates[first].add(second)
    for coarser in groups.sort_by_rank(candidates):
        errors = {
            finer: _measure_decimation(surfaces.get(coarser), surfaces.get(finer), tolerance)
            for finer in sorted(set(map(groups.find_leader, candidates[coarser])))
            if face_counts[coarser] <= MAX_DECIMATION_RATIO * face_counts[finer]
        }
        if errors and min(errors.values()) < math.inf:
            groups.leaders[coarser] = min(errors, key=errors.__getitem__)
    return np.array([groups.find_leader(index) for index in range(count)])


def _find_candidates(descriptors: Float[np.ndarray, "count channels"], radius: float) -> Int[np.ndarray, "pairs 2"]:
    """Returns each index with each of its nearest others, the closest pairs first."""
    from scipy.spatial import KDTree

    distances, neighbors = KDTree(descriptors).query(descriptors, CANDIDATE_COUNT + 1, distance_upper_bound=radius)
    rows, columns = np.nonzero(np.isfinite(distances) & (neighbors != np.arange(len(descriptors))[:, None]))
    return np.column_stack([rows, neighbors[rows, columns]])[np.argsort(distances[rows, columns], kind="stable")]


def _is_copy(coarser: NormalizedSurface, finer: NormalizedSurface, tolerance: float) -> bool:
    distance = compute_shape_distance(coarser, finer, coarser.points, tolerance)
    return distance is not None and distance.surface <= tolerance


def _measure_decimation(coarser: NormalizedSurface, finer: NormalizedSurface, tolerance: float) -> float:
    """Returns the distance between the surfaces if decimation explains it, and infinity otherwise."""
    face_count = len(coarser.mesh.faces)
    max_error = tolerance + min(DECIMATION_ERROR / face_count, MAX_DECIMATION_ERROR)
    distance = compute_shape_distance(coarser, finer, coarser.distinct_vertices, max(tolerance, MAX_DECIMATION_ERROR))
    if distance is None:
        return math.inf
    is_close = distance.surface <= max_error and math.sqrt(np.square(distance.points).mean()) <= max_error / 2
    is_collapsed = (
        face_count >= MIN_COLLAPSED_FACES
        and distance.surface <= MAX_COLLAPSE_ERROR
        and np.quantile(distance.points, VERTEX_QUANTILE) <= MAX_VERTEX_DISTANCE
    )
    return distance.surface if is_close or is_collapsed else math.inf


class _Groups:
    """A union-find forest whose roots are the meshes with the most faces."""

    def __init__(self, face_counts: Indices) -> None:
        self.leaders, self._face_counts = list(range(len(face_counts))), face_counts.tolist()

    def find_leader(self, index: int) -> int:
        while self.leaders[index] != index:
            self.leaders[index] = self.leaders[self.leaders[index]]
            index = self.leaders[index]
        return index

    def sort_by_rank(self, indices: Iterable[int]) -> list[int]:
        return sorted(indices, key=lambda index: (-self._face_counts[index], index))


class _SurfaceCache:
    """Keeps the most recently used surfaces, up to a total size."""

    def __init__(self, read_mesh: Callable[[int], Mesh]) -> None:
        self._read_mesh, self._size = read_mesh, 0
        self._surfaces: collections.OrderedDict[int, NormalizedSurface] = collections.OrderedDict()

    def get(self, index: int) -> NormalizedSurface:
        if index not in self._surfaces:
            while self._size > MAX_CACHED_FACES:
                self._size -= len(self._surfaces.popitem(last=False)[1].mesh.faces) + SAMPLE_COUNT
            self._surfaces[index] = NormalizedSurface(self._read_mesh(index))
            self._size += len(self._surfaces[index].mesh.faces) + SAMPLE_COUNT
        self._surfaces.move_to_end(index)
        return self._surfaces[index]
