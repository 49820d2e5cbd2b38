import numpy as np
import pytest

from helpers import SAVED_FILES
from meshmae_jax.visualization.colors import apply_colormap, make_class_colors, make_palette
from meshmae_jax.visualization.figures import CAPTION_HEIGHT, Panel, make_plain_scene, render_grid
from meshmae_jax.visualization.rasterizer import Scene, compute_view_rotation, render_scene
from meshmae_preprocess import Mesh, read_mesh

RED, BLUE = (255, 0, 0), (0, 0, 255)
SCREEN_TRIANGLE = np.array([(-1, 1, 0), (1, 1, 0), (0, -1, 0)], float)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_render_scene_shows_the_nearest_face(order):
    vertices = np.concatenate([SCREEN_TRIANGLE, SCREEN_TRIANGLE + np.array([0, 0, 1])]) @ compute_view_rotation("z")
    scene = Scene(Mesh(vertices, np.arange(6).reshape(2, 3)[order]), np.array([RED, BLUE], np.uint8)[order])
    image = render_scene(scene, vertices, 40, "z")
    red, _, blue = image.getpixel((20, 20))
    assert red == 0 and blue > 200 and image.getpixel((3, 3)) == (255, 255, 255)


@pytest.mark.parametrize("up_axis", "xyz")
def test_compute_view_rotation_points_the_up_axis_upwards(up_axis):
    right, down, _ = compute_view_rotation(up_axis)[:, "xyz".index(up_axis)]
    assert right == 0 and down < -0.9


def test_render_grid_ignores_stray_faces_and_unused_vertices_when_framing():
    mesh = read_mesh(SAVED_FILES / "geo_torus.obj")
    extra_vertices = [(np.nan, 0, 0), (0, 1e6, 0), *(0.01 * SCREEN_TRIANGLE + 1e3)]
    extra_faces = len(mesh.vertices) + np.array([[1, 1, 1], [2, 3, 4]])
    damaged = Mesh(np.concatenate([mesh.vertices, extra_vertices]), np.concatenate([mesh.faces, extra_faces]))
    expected, actual = (np.array(render_grid([Panel("a", make_plain_scene(m))], "z")) for m in (mesh, damaged))
    assert (expected[CAPTION_HEIGHT:] < 255).mean() > 0.1
    np.testing.assert_array_equal(actual, expected)


def test_make_class_colors_restores_labels_that_were_colors():
    assert make_class_colors((0x0000FF, 0xFF8000)).tolist() == [[0, 0, 255], [255, 128, 0]]
    np.testing.assert_array_equal(make_class_colors((11, 48)), make_palette(2))
    assert len(np.unique(make_palette(500), axis=0)) == 500


def test_apply_colormap_saturates_at_one():
    assert apply_colormap(np.array([0.0, 1.0, 9.0])).tolist() == [[205, 210, 220], [120, 10, 50], [120, 10, 50]]
