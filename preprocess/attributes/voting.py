"""Converts labels between vertices or edges and polygons, and measures how contiguous a labelling is."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.geometry.mesh import MeshFile

type Labels = Int[np.ndarray, " _elements"]
type Pairs = Int[np.ndarray, "_pairs 2"]


def vote_vertex_labels(vertex_labels: Labels, mesh_file: MeshFile) -> Labels:
    """Returns the most frequent label among all corners of each polygon. A tie goes to the earliest corner."""
    return _vote_labels(vertex_labels, mesh_file.mesh.faces, mesh_file)


def vote_edge_labels(edge_labels: Labels, edge_indices: Int[np.ndarray, "faces 3"], mesh_file: MeshFile) -> Labels:
    """Returns the most frequent label among the edges of each polygon. `edge_indices` are from `index_edges`."""
    return _vote_labels(edge_labels, edge_indices, mesh_file)


def _vote_labels(labels: Labels, face_elements: Int[np.ndarray, "faces 3"], mesh_file: MeshFile) -> Labels:
    """Takes the majority over the distinct elements, vertices or edges, of each polygon's triangles."""
    if mesh_file.num_polygons == len(face_elements):
        first, second, third = labels[face_elements].T
        return np.where(second == third, second, first)

    # The triangles of a polygon share elements, and each element has one vote.
    polygons = np.repeat(mesh_file.polygon_of_face.astype(np.int64), 3)
    elements = face_elements.ravel()
    voters = np.sort(np.unique(polygons * len(labels) + elements, return_index=True)[1])
    polygons, votes = polygons[voters], labels[elements[voters]]

    vote_ids = np.unique(votes, return_inverse=True)[1]
    _, first_voters, counts = np.unique(polygons * len(votes) + vote_ids, return_index=True, return_counts=True)
    ranked_voters = first_voters[np.lexsort((first_voters, -counts, polygons[first_voters]))]
    is_winner = np.diff(polygons[ranked_voters], prepend=-1) > 0
    return votes[ranked_voters[is_winner]]


def vote_face_labels(polygon_labels: Labels, mesh_file: MeshFile) -> Labels:
    """Returns the most frequent label among the triangles at each vertex. A vertex without any gets the first label."""
    vertices, faces = mesh_file.mesh
    defaults = np.full(len(vertices), polygon_labels.min())
    return vote_by_group(defaults, faces.ravel(), polygon_labels[mesh_file.polygon_of_face].repeat(3))


def vote_by_group(
    default_labels: Labels, groups: Int[np.ndarray, " votes"], votes: Int[np.ndarray, " votes"]
) -> Labels:
    """Returns the most frequent of the `votes` in each group. Its default label wins a tie, and without votes."""
    values, vote_indices = np.unique(votes, return_inverse=True)
    keys, counts = np.unique(groups.astype(np.int64) * len(values) + vote_indices, return_counts=True)
    groups, labels = keys // len(values), values[keys % len(values)]
    order = np.lexsort((labels == default_labels[groups], counts, groups))
    winners = order[np.diff(groups[order], append=-1) != 0]
    group_labels = default_labels.copy()
    group_labels[groups[winners]] = labels[winners]
    return group_labels


def average_on_vertices(
    chunks: Iterable[Float[np.ndarray, "_polygons channels"]], mesh_file: MeshFile
) -> Float[np.ndarray, "vertices channels"]:
    """Returns the mean over the triangles at each vertex, or 0, of values that come for consecutive polygons."""
    (vertices, faces), polygon_of_face = mesh_file.mesh, mesh_file.polygon_of_face
    totals, start = None, 0
    for chunk in chunks:
        totals = np.zeros((len(vertices), chunk.shape[1]), np.float32) if totals is None else totals
        triangles = slice(*np.searchsorted(polygon_of_face, [start, start + len(chunk)]))
        np.add.at(totals, faces[triangles], chunk[polygon_of_face[triangles] - start, None])
        start += len(chunk)
    assert totals is not None
    totals /= np.maximum(np.bincount(faces.ravel(), minlength=len(vertices)), 1)[:, None]
    return totals


def encode_edges(first_vertices: np.ndarray, second_vertices: np.ndarray) -> np.ndarray:
    """Returns one int64 for each pair of vertices, which does not depend on their order."""
    lower = np.minimum(first_vertices, second_vertices).astype(np.int64)
    return lower << 32 | np.maximum(first_vertices, second_vertices)


def index_edges(faces: Int[np.ndarray, "faces 3"]) -> tuple[Int[np.ndarray, " edges"], Int[np.ndarray, "faces 3"]]:
    """Numbers the edges by first appearance, taking (a, b), (b, c) and (c, a) of each face, as MeshCNN does.

    Returns:
        The `encode_edges` code of each edge, and the indices of the three edges of each face.
    """
    halfedge_codes = encode_edges(faces, np.roll(faces, -1, axis=1)).ravel()
    codes, first_halfedges, code_indices = np.unique(halfedge_codes, return_index=True, return_inverse=True)
    appearance_order = np.argsort(first_halfedges)
    return codes[appearance_order], np.argsort(appearance_order)[code_indices].reshape(-1, 3)


def find_adjacent_pairs(mesh_file: MeshFile) -> tuple[Pairs, Pairs]:
    """Returns the two polygons, and the two vertices, of each edge that separates polygons."""
    edge_codes, edge_indices = index_edges(mesh_file.mesh.faces)
    halfedges = np.argsort(edge_indices.ravel(), kind="stable")
    edges, polygons = edge_indices.ravel()[halfedges], mesh_file.polygon_of_face[halfedges // 3]
    is_shared = (edges[:-1] == edges[1:]) & (polygons[:-1] != polygons[1:])
    polygon_pairs = np.stack([polygons[:-1][is_shared], polygons[1:][is_shared]], axis=1)
    return polygon_pairs, np.stack(np.divmod(edge_codes[edges[1:][is_shared]], 2**32), axis=1)


def compute_boundary_ratio(labels: Labels, pairs: Pairs) -> float:
    """Returns the fraction of `pairs` with different labels, relative to that of a random permutation of `labels`.

    Contiguous parts give a value near 0, and labels that were assigned to the wrong elements a value near 1.
    """
    frequencies = np.unique(labels, return_counts=True)[1] / len(labels)
    random_fraction = 1 - np.sum(frequencies**2)
    if not len(pairs) or not random_fraction:
        return 1.0
    return float(np.mean(labels[pairs[:, 0]] != labels[pairs[:, 1]]) / random_fraction)
