import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import SAVED_FILES
from meshmae_preprocess import read_mesh
from meshmae_preprocess.geometry.topology import BOUNDARY, NON_MANIFOLD, compute_topology, find_twins, weld_vertices
from meshmae_preprocess.remesh.remesher import normalize_mesh


@pytest.mark.parametrize(
    ("name", "component_count", "genus"),
    [("geo_genus5", 1, 5), ("geo_two_parts", 2, 0), ("geo_soup", 1, 0), ("geo_holes", 1, None)],
)
def test_compute_topology_counts_components_and_genus(name, component_count, genus):
    unit_mesh, _ = normalize_mesh(read_mesh(SAVED_FILES / f"{name}.obj"))
    topology = compute_topology(weld_vertices(unit_mesh))
    assert (topology.component_count, topology.genus) == (component_count, genus)


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 3), max_size=12))
def test_twins_are_the_pairs_of_halfedges_with_the_same_endpoints(faces):
    halfedges_by_edge = collections.defaultdict(list)
    for index, face in enumerate(faces):
        for corner in range(3):
            halfedges_by_edge[frozenset((face[corner], face[corner - 2]))].append(3 * index + corner)
    expected = np.full(3 * len(faces), NON_MANIFOLD)
    for edge, halfedges in halfedges_by_edge.items():
        if len(edge) == 2 and len(halfedges) <= 2:
            expected[halfedges] = halfedges[::-1] if len(halfedges) == 2 else BOUNDARY
    np.testing.assert_array_equal(find_twins(np.array(faces, np.int32).reshape(-1, 3)), expected)
