"""Distances over a surface, as the Princeton protocol for correspondence defines them (Kim et al. 2011)."""

import numpy as np

from meshmae_preprocess.geometry.mesh import Indices, Mesh, Values
from meshmae_preprocess.geometry.topology import compute_face_areas, get_halfedge_vertices

DISTANCES_PER_CHUNK = 2**23


def compute_geodesic_distances(mesh: Mesh, starts: Indices, ends: Indices, limit: float) -> Values:
    """Returns the shortest edge path between each pair of vertices, over the square root of the surface's area.

    The distance is infinite beyond `limit`, and between connected components.
    """
    from scipy.sparse import csr_array  # slow to import, and every command imports the task modules
    from scipy.sparse.csgraph import dijkstra

    vertex_count = len(mesh.vertices)
    edges = np.unique(get_halfedge_vertices(mesh.faces, np.arange(mesh.faces.size)), axis=0)
    edge_vectors = mesh.vertices[edges[:, 1]] - mesh.vertices[edges[:, 0]]
    edge_lengths = np.linalg.norm(edge_vectors, axis=1) / np.sqrt(compute_face_areas(*mesh).sum())
    graph = csr_array((edge_lengths, tuple(edges.T)), (vertex_count, vertex_count))

    # Pairs are sorted by their start, so that one search from each distinct start serves all of its pairs.
    pairs = np.flatnonzero(starts != ends)
    pairs = pairs[np.argsort(starts[pairs])]
    sources, source_of_pair = np.unique(starts[pairs], return_inverse=True)
    distances, chunk_size = np.zeros(len(starts)), DISTANCES_PER_CHUNK // vertex_count
    for first_source in range(0, len(sources), chunk_size):
        chunk = slice(*np.searchsorted(source_of_pair, [first_source, first_source + chunk_size]))
        table = dijkstra(graph, directed=False, indices=sources[first_source : first_source + chunk_size], limit=limit)
        distances[pairs[chunk]] = table[source_of_pair[chunk] - first_source, ends[pairs[chunk]]]
    return distances
