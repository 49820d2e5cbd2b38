import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshmae_preprocess import Mesh
from meshmae_preprocess.dataset.copies import compute_mesh_descriptor, group_copies
from meshmae_preprocess.procedural import make_starfish


@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-3, 1.0, 250.0]), offset=st.sampled_from([0.0, 3.0]))
def test_group_copies_joins_exports_and_separates_edits(seed, scale, offset):
    rng = np.random.default_rng(seed)
    vertices, faces = make_starfish(rng, rings=8)
    vertices = (vertices / np.abs(vertices).max() + offset) * scale
    triangle_soup = vertices[np.roll(rng.permutation(faces), 1, axis=1)].reshape(-1, 3).astype(np.float32).astype(float)
    meshes = [
        Mesh(vertices, faces),
        Mesh(triangle_soup, np.arange(faces.size).reshape(-1, 3)),
        Mesh(np.char.mod("%.7g", vertices).astype(float), faces),
        Mesh(vertices * [1, 1.002, 1], faces),
        Mesh(vertices, faces[1:]),
    ]
    descriptors = np.array([compute_mesh_descriptor(mesh) for mesh in meshes])
    assert group_copies(descriptors, np.arange(5), 6).tolist() == [0, 0, 0, 1, 2, 3]
