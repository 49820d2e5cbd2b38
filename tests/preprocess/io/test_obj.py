import numpy as np
import pytest

from helpers import SAVED_FILES
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh_file

VERTICES = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\n"


def test_obj_numbers_polygons_in_file_order():
    file = read_mesh_file(SAVED_FILES / "obj_quads.obj")
    assert file.polygon_of_face.tolist() == np.arange(88).repeat(2).tolist()


def test_obj_assigns_materials_and_groups_to_polygons(read_data):
    text = "o jaw\nf 1 2 3\nusemtl unused\nusemtl left gum\ng a\nf 1 2 3 4\nusemtl é # note\nf 1 2 3\nusemtl left gum\n"
    attributes = read_data(".obj", VERTICES + text + "g b\nf 1 3 4\n").attributes
    materials = attributes["materials"]
    assert materials.names == ("left gum", "é")
    assert materials.valid.tolist() == [False, True, True, True] and materials.values[1:].tolist() == [0, 1, 0]
    assert attributes["groups"].names == ("a", "b") and attributes["groups"].values[1:].tolist() == [0, 0, 1]
    assert attributes["objects"].names == ("jaw",)


def test_obj_uses_objects_as_groups_without_g(read_data):
    assert read_data(".obj", VERTICES + "o a\nf 1 2 3\no b\nf 1 3 4\n").attributes["groups"].names == ("a", "b")


def test_obj_reads_vertex_colors(read_data):
    colors = read_data(".obj", "v 0 0 0 1 0 0.2\nv 1 0 0 0 1 nan\nv 0 1 0\nf 1 2 3\n").attributes["colors"]
    assert colors.values[0].tolist() == [255, 0, 51] and colors.valid.tolist() == [True, False, False]


def test_obj_maps_face_numbers_around_omitted_faces(read_data):
    file = read_data(".obj", VERTICES + "f 1 2\nf 1 2 3\nl 1 2\nusemtl wire\nf 3 4\nusemtl skin\nf 1 2 3 4\n")
    assert (file.num_polygons, file.num_file_polygons, file.omitted_polygons) == (2, 4, (0, 2))
    assert file.remove_omitted(np.array([5, 6, 7, 8])).tolist() == [6, 8]
    assert file.insert_omitted(np.array([6, 8])).tolist() == [6, 6, 6, 8]
    assert file.attributes["materials"].names == ("skin",)


def test_obj_reads_edge_labels(read_data):
    assert read_data(".obj", VERTICES + "f 1 2 3\ne 1 2 7\ne 2 3\n").edge_labels.tolist() == [[0, 1, 7]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("v 1.#QNAN 0 0\nf 1 2 5\n", "NaN"),
        ("v 1 abc 0\nf 1 2 3\n", r"not a number \(line 5"),
        ("\ufeffv 2 2 2\nf 1 2 3\n", "non-ASCII"),
        ("v\xa02 2 2\nf 1 2 3\n", "non-ASCII"),
        ("f 1 2 -5\n", "out of range"),
        ("f 1 2 3\nf 1 2", "truncated"),
    ],
)
def test_obj_rejects_invalid_statement(read_data, text, cause):
    with pytest.raises(InputError, match=cause):
        read_data(".obj", VERTICES + text)
