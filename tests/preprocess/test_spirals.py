import numpy as np

from geometry_helpers import compute_graph_distances, make_face_with_eyeballs, make_sphere
from meshmae_preprocess import Mesh
from meshmae_preprocess.procedural import concatenate_meshes, make_starfish
from meshmae_preprocess.spirals import make_spirals


def test_make_spirals_lists_rings_anticlockwise():
    mesh = make_sphere(3)
    spirals, graph_distances = make_spirals(mesh, 40), compute_graph_distances(mesh)
    rings = np.take_along_axis(graph_distances, spirals, axis=1)
    np.testing.assert_array_equal(rings, np.sort(graph_distances, axis=1)[:, :40])
    is_same_ring = rings[:, 1:] == rings[:, :-1]
    assert (graph_distances[spirals[:, :-1], spirals[:, 1:]][is_same_ring] == 1).all()
    offsets = mesh.vertices[spirals] - mesh.vertices[:, None]
    signed_areas = np.einsum("vkx,vx->vk", np.cross(offsets[:, :-1], offsets[:, 1:]), mesh.vertices)
    assert (signed_areas[is_same_ring] > 0).all()


def test_make_spirals_ignores_inconsistent_orientation():
    mesh = make_starfish(np.random.default_rng(0), rings=8)
    is_flipped = np.random.default_rng(0).random(len(mesh.faces)) < 0.5
    is_flipped[0] = False
    mixed = Mesh(mesh.vertices, np.where(is_flipped[:, None], mesh.faces[:, ::-1], mesh.faces))
    np.testing.assert_array_equal(make_spirals(mixed, 30), make_spirals(mesh, 30))


def test_make_spirals_stays_within_component_and_skips_holes():
    mesh = make_face_with_eyeballs()
    graph_distances = compute_graph_distances(mesh)
    rings = np.take_along_axis(graph_distances, make_spirals(mesh, 96), axis=1)
    np.testing.assert_array_equal(rings, np.sort(graph_distances, axis=1)[:, :96])


def test_make_spirals_visits_every_component_of_small_mesh_then_repeats_centre():
    spirals = make_spirals(concatenate_meshes([make_sphere(0), make_sphere(0, centre=(3, 0, 0))]), 26)
    np.testing.assert_array_equal(np.sort(spirals[:, :24]), np.tile(np.arange(24), (24, 1)))
    np.testing.assert_array_equal(spirals[:, 24:], spirals[:, [0, 0]])


def test_make_spirals_connects_non_manifold_fin():
    sphere = make_sphere(2)
    edge, tip = sphere.faces[0, :2], len(sphere.vertices)
    mesh = Mesh(np.vstack([sphere.vertices, [2, 0, 0]]), np.vstack([sphere.faces, [*edge, tip]]))
    assert set(make_spirals(mesh, 3)[tip, 1:]) == set(edge)
