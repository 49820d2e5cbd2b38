import contextlib

import numpy as np
import pytest
from etils import epath

from helpers import DATA
from meshmae_preprocess.attributes.embedded import list_attributes, list_parsed_attributes
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh_file

SAMPLES = {
    "labels_csv/pebble.obj": {},
    "labels_obj_edge_lines/pebble.obj": {"edges": "face"},
    "labels_obj_materials/pebble.obj": {"materials": "face"},
    "labels_off_face_colours/pebble.off": {"colors": "face"},
    "layout_split_lists/off/pebble.off": {},
    "labels_ply_other_property/pebble.ply": {"scalar_Classification": "vertex"},
    "labels_vertex_colours/pebble.ply": {"colors": "vertex"},
    "unread_format_in_mixed_folder/pebble.vtp": {"Label": "face"},
    "glb_skinned/pebble.glb": {"groups": "face"},
}


def get_sample_path(name):
    return epath.Path(DATA / "reported_files" / name)


@pytest.mark.parametrize(("name", "expected"), SAMPLES.items(), ids=SAMPLES)
def test_list_attributes_agrees_with_parser(name, expected):
    path = get_sample_path(name)
    listing, parsed_listing = list_attributes(path), list_parsed_attributes(read_mesh_file(path))
    assert listing.levels == expected
    assert expected.items() <= parsed_listing.levels.items()
    assert listing.counts in (None, parsed_listing.counts)


@pytest.mark.parametrize("name", SAMPLES)
def test_list_attributes_tolerates_corrupt_files(tmp_path, name):
    sample, rng = get_sample_path(name), np.random.default_rng(0)
    path, data = epath.Path(tmp_path / sample.name), sample.read_bytes()
    for _ in range(100):
        start, source = rng.integers(min(len(data), 600), size=2)
        path.write_bytes(data[:start] + data[source : source + rng.integers(9)] + data[start + rng.integers(9) :])
        with contextlib.suppress(InputError):
            assert set(list_attributes(path).levels.values()) <= {"face", "vertex"}
