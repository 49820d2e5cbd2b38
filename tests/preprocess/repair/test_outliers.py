import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geometry_helpers import make_scattered_boxes, make_soup, make_sphere
from meshmae_preprocess import Mesh
from meshmae_preprocess.geometry.topology import compute_face_areas
from meshmae_preprocess.procedural import concatenate_meshes, make_box, revolve_profile
from meshmae_preprocess.repair.outliers import find_stray_faces

SPHERE = make_sphere(3)
BOX = make_box((0, 0, 0), (2, 1, 1))


def find_stray_indices(mesh):
    return np.flatnonzero(find_stray_faces(mesh, compute_face_areas(*mesh))).tolist()


@pytest.mark.parametrize(
    ("body", "strays"),
    [
        pytest.param(SPHERE, [make_soup(1 + 0.01 * np.eye(3))], id="small triangle nearby"),
        pytest.param(SPHERE, [make_soup(1e3 * np.eye(3))], id="huge triangle"),
        pytest.param(BOX, [make_soup(50 + np.eye(3))], id="triangle beside few faces"),
        pytest.param(BOX, [make_sphere(3, 0.05, (0, 40, 0))], id="fragment with most of the faces"),
        pytest.param(
            SPHERE,
            [make_sphere(1, 0.02, (4, 0, 0)), make_sphere(1, 0.1, (0, -300, 0)), make_soup(1e7 + 50 * np.eye(3))],
            id="several distances",
        ),
    ],
)
def test_find_stray_faces_marks_detached_fragments(body, strays):
    mesh = concatenate_meshes([body, *strays])
    assert find_stray_indices(mesh) == list(range(len(body.faces), len(mesh.faces)))


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([SPHERE, make_sphere(2, 0.2, (6, 0, 0))], id="small part"),
        pytest.param([SPHERE, make_sphere(1, 0.5, (100, 0, 0))], id="distant part"),
        pytest.param([SPHERE, make_soup([(-30, -30, -1), (30, -30, -1), (0, 40, -1)])], id="floor"),
        pytest.param([SPHERE, make_box((0, 0, 10), (0.01, 0.01, 19))], id="pole"),
        pytest.param([make_sphere(3, 0.02, (3, 0, 0)), make_box((0, 0, 0), (5.9, 3, 3))], id="dense knob"),
        pytest.param([revolve_profile(np.array([(0, 0), (1, 0), (0, 40)]), 64)], id="cone"),
        pytest.param([SPHERE, make_soup([(0, -0.3, 0.5), (0, 0.3, 0.5), (0, 0, 20)])], id="blade"),
        pytest.param([make_scattered_boxes(100, 0.001)], id="fragments only"),
    ],
)
def test_find_stray_faces_keeps_real_parts(parts):
    assert find_stray_indices(concatenate_meshes(parts)) == []


@given(st.integers(0, 10**6), st.integers(1, 3), st.booleans())
def test_find_stray_faces_marks_slivers_of_outlier_vertices(seed, outlier_count, is_soup):
    rng = np.random.default_rng(seed)
    outliers = rng.choice(12, outlier_count, replace=False)  # the icosahedron's vertices, which share no face
    directions = rng.normal(size=(outlier_count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    vertices = SPHERE.vertices.copy()
    vertices[outliers] = directions * 10 ** rng.uniform(1, 9, (outlier_count, 1))
    vertices = (vertices + 100 * rng.normal(size=3)) * 10 ** rng.uniform(-3, 3)
    mesh = make_soup(vertices[SPHERE.faces]) if is_soup else Mesh(vertices, SPHERE.faces)
    assert find_stray_indices(mesh) == np.flatnonzero(np.isin(SPHERE.faces, outliers).any(axis=1)).tolist()


@pytest.mark.filterwarnings("error")
def test_find_stray_faces_ignores_unreferenced_non_finite_vertices():
    mesh = concatenate_meshes([make_soup(50 + np.eye(3)), SPHERE])
    vertices = np.vstack([mesh.vertices, [np.nan, 0, 0], [np.inf, -np.inf, 0], [1e308, 0, 0]])
    assert find_stray_indices(Mesh(vertices, mesh.faces)) == [0]
