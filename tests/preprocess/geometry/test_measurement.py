import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from meshmae_preprocess.geometry.measurement import measure_mesh
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.procedural import concatenate_meshes


def make_box(centre, size):
    box = trimesh.creation.box(size)
    return Mesh(np.array(box.vertices) + centre, np.array(box.faces, np.int32))


@given(st.integers(0, 2**12 - 1), st.integers(0, 100))
def test_box_has_its_area_and_volume_in_any_pose_and_winding(reversed_bits, seed):
    vertices, faces = make_box((1e4, 0, 0), (1, 2, 3))
    faces = np.where((reversed_bits >> np.arange(12) & 1)[:, None], faces[:, ::-1], faces)
    assert measure_mesh(Mesh(Rotation.random(rng=seed).apply(vertices), faces)) == pytest.approx([22, 6])


def test_cavity_is_subtracted_and_open_surface_has_no_volume():
    outer, inner = make_box((0, 0, 0), (2, 2, 2)), make_box((0, 0, 0), (1, 1, 1))
    hollow = concatenate_meshes([outer, Mesh(inner.vertices, inner.faces[:, ::-1])])
    assert measure_mesh(hollow) == pytest.approx([30, 7])
    assert measure_mesh(Mesh(inner.vertices, inner.faces[1:])) == pytest.approx([5.5, 0])
