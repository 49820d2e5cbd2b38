"""Finds meshes with the same geometry, also where one is an export of the other in another format."""

import collections
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.dataset.metadata import IndexEntry
from meshmae_preprocess.errors import format_count
from meshmae_preprocess.geometry.mesh import Mesh

# Arbitrary spatial frequencies, in radians per radius of the mesh. Stored descriptors depend on them.
FREQUENCIES = np.array([[3.1, -1.7, 0.9], [-0.8, 2.9, 2.3], [1.9, 1.3, -3.7], [4.3, 3.3, 2.1]])
DESCRIPTOR_SIZE = 5 + 2 * len(FREQUENCIES)
# Six significant digits in a text file change a descriptor by about a tenth of this.
TOLERANCE = 1e-5
SPLITS = ("train", "validation", "test")  # a copy is reported in the later one


def compute_mesh_descriptor(mesh: Mesh) -> list[float]:
    """Describes the faces' centroids, so that neither the order of faces nor the welding of vertices matters."""
    first, second, third = (mesh.vertices.take(corners, axis=0) for corners in mesh.faces.T)
    return compute_point_descriptor((first + second + third) / 3)


def compute_point_descriptor(points: Float[np.ndarray, "points 3"]) -> list[float]:
    """Returns the count, size and position of `points`, and samples of their Fourier transform.

    A hash would change with the rounding of any coordinate. These values are means, which rounding hardly moves.
    """
    centre = points.mean(axis=0)
    offsets = points - centre
    radius = float(np.sqrt(np.square(offsets).sum() / len(points))) or 1.0
    phases = (FREQUENCIES / radius @ offsets.T).astype(np.float32)
    spectrum = [function(phases).mean(axis=1, dtype=np.float64) for function in (np.cos, np.sin)]
    descriptor = np.concatenate([[len(points), np.log(radius)], np.arcsinh(centre / radius), *spectrum])
    return descriptor.round(7).tolist()


def group_copies(
    descriptors: Float[np.ndarray, "files values"], shape_indices: Int[np.ndarray, " files"], shape_count: int
) -> Int[np.ndarray, " shapes"]:
    """Returns an id for each of `shape_count` shapes, which is equal for shapes whose files have equal descriptors."""
    if not len(descriptors):
        return np.arange(shape_count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    # Exact copies are merged first, since n of them would give n² pairs.
    distinct, first_files, distinct_indices = np.unique(descriptors, axis=0, return_index=True, return_inverse=True)
    exact_pairs = np.column_stack([np.arange(len(descriptors)), first_files[distinct_indices.ravel()]])
    close_pairs = first_files[KDTree(distinct).query_pairs(TOLERANCE, p=np.inf, output_type="ndarray")]
    edges = shape_indices[np.concatenate([exact_pairs, close_pairs])]
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(shape_count, shape_count))
    return connected_components(graph, directed=False)[1]


def describe_cross_split_copies(entries: Sequence[IndexEntry]) -> list[str]:
    """Returns a line for each split that contains copies of meshes in an earlier one, with an example."""
    described = sorted((entry for entry in entries if entry.descriptor), key=lambda entry: SPLITS.index(entry.split))
    if len({entry.split for entry in described}) < 2:
        return []
    descriptors = np.array([entry.descriptor for entry in described])
    content_ids = group_copies(descriptors, np.arange(len(described)), len(described))
    originals: dict[int, IndexEntry] = {}
    copies = collections.defaultdict(list)
    for content_id, entry in zip(content_ids, described, strict=True):
        original = originals.setdefault(content_id, entry)
        if original.split != entry.split:
            copies[entry.split, original.split].append(f"{entry.file} is a copy of {original.file}")
    return [
        f"{format_count(len(examples), f'{split} mesh is', f'{split} meshes are')} also in {original_split}: "
        f"{examples[0]}{', ...' if len(examples) > 1 else ''}"
        for (split, original_split), examples in copies.items()
    ]
