import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from meshmae_preprocess.attributes.landmark_files import LandmarkFinder, read_landmark_file
from meshmae_preprocess.attributes.landmark_formats import encode_markups, parse_markups
from meshmae_preprocess.attributes.landmarks import Landmarks, reorder_landmarks
from meshmae_preprocess.errors import InputError

LPS_POSITIONS = np.array([[1.5, -2, 3], [np.nan] * 3, [4, 5.125, -6]])
NAMES = ("nasion", "left, tip", "bregma")
MARKUPS = json.dumps(
    {
        "markups": [
            {
                "coordinateSystem": "RAS",
                "controlPoints": [
                    {"label": "nasion", "position": [-1.5, 2, 3]},
                    {"label": "left, tip", "position": "", "positionStatus": "missing"},
                ],
            },
            {"controlPoints": [{"label": "bregma", "position": [4, 5.125, -6], "positionStatus": "defined"}]},
        ]
    }
)
FCSV = """# Markups fiducial file version = 5.6
# CoordinateSystem = 0
# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID
1,-1.5,2,3,0,0,0,1,1,1,0,nasion,,,2,0
2,7,7,7,0,0,0,1,1,1,0,"left, tip",,,3,0
3,-4,-5.125,-6,0,0,0,1,1,1,0,bregma,,
"""
PICKED_POINTS = """<!DOCTYPE PickedPoints>
<PickedPoints><DocumentData/>
<point x="1.5" y="-2" z="3" active="1" name="nasion"/><point x="0" y="0" z="0" active="0" name="left, tip"/>
<point z="-6" y="5.125" x="4" active="1" name="bregma"/></PickedPoints>"""
FILES = {
    "a.mrk.json": MARKUPS,
    "a.fcsv": FCSV,
    "a_picked_points.pp": PICKED_POINTS,
    "a.pts": "Version 1.0\n3\nnasion 1.5 -2 3\nleft, tip 9999 9999 9999\nbregma 4 5.125 -6\n",
    "A.CSV": 'Skull 7\nLabel;X (mm);Y (mm);Z (mm)\n;mm;mm;mm\nnasion;1,5;-2;3\n"left, tip";;;\nbregma;4;5,125;-6\n',
    "a.csv": 'label,r,a,s,defined\nnasion,-1.5,2,3,1\n"left, tip",0,0,0,0\nbregma,-4,-5.125,-6,1\nTotal,1,2,3,2\n',
    "landmarks.csv": (
        'id,nasion.x,nasion.y,nasion.z,"left, tip.x","left, tip.y","left, tip.z",bregma.x,bregma.y,bregma.z,sex\n'
        "b,1,1,1,2,2,2,3,3,3,f\nscans/a.ply,1.5,-2,3,NA,NA,NA,4,5.125,-6,m\n"
    ),
    "landmarks.tsv": "specimen\tname\tx\ty\tz\nb\tn\t0\t0\t0\n"
    "a\tnasion\t1.5\t-2\t3\na\tleft, tip\t\t\t\na\tbregma\t4\t5.125\t-6\n",
}
UNNAMED_FILES = {
    "all.tps": "LM3=1\n0 0 0\nID=b\n\nlm3=2\n3 -4 6\nNA NA NA\nCURVES=1\nPOINTS=1\n8 10,25 -12\nid=a\nscale=0,5\n",
    "a.csv": "1.5,-2,3\nNA,NA,NA\n4,5.125,-6\n",
}


def read_beside_mesh(directory, files):
    for name, text in {"a.ply": "", **files}.items():
        (directory / name).write_text(text, newline="")
    return LandmarkFinder().read_landmarks(directory / "a.ply")


@pytest.mark.parametrize(("name", "text"), [*FILES.items(), *UNNAMED_FILES.items()], ids=[*FILES, *UNNAMED_FILES])
@pytest.mark.parametrize("is_from_windows", [False, True])
def test_every_format_gives_the_same_landmarks(name, text, is_from_windows, tmp_path):
    landmarks = read_beside_mesh(tmp_path, {name: "\ufeff" + text.replace("\n", "\r\n") if is_from_windows else text})
    np.testing.assert_array_equal(landmarks.convert_to("").positions, LPS_POSITIONS)
    assert landmarks.names == (NAMES if text in FILES.values() else ("",) * 3)


def test_only_a_stated_space_is_converted_for_a_ras_mesh(tmp_path):
    for name, signs in (("a.fcsv", [-1, -1, 1]), ("a.pts", 1)):
        (tmp_path / name).write_text(FILES[name])
        [landmarks] = read_landmark_file(tmp_path / name).values()
        np.testing.assert_array_equal(landmarks.convert_to("RAS").positions, LPS_POSITIONS * signs)


@given(arrays(float, (4, 3), elements=st.floats(-1e9, 1e9)), st.lists(st.text(min_size=1), min_size=4, max_size=4))
def test_markups_round_trip_in_lps(positions, names):
    positions[1] = np.nan
    data = encode_markups(Landmarks(positions, tuple(names), "RAS"), [""] * 4)
    [landmarks], document = parse_markups(data).values(), json.loads(data)
    np.testing.assert_array_equal(landmarks.positions, positions * [-1, -1, 1])
    assert landmarks.names == tuple(names) and document["markups"][0]["type"] == "Fiducial"
    assert re.search(r"markups-schema-v1\.\d+\.\d+\.json#$", document["@schema"])


@given(
    st.sampled_from([*FILES.items(), *UNNAMED_FILES.items()]),
    st.integers(0, 200),
    st.integers(0, 9),
    st.binary(max_size=3),
)
def test_corrupt_file_is_read_or_rejected_in_one_line(tmp_path_factory, file, offset, length, replacement):
    path, data = tmp_path_factory.getbasetemp() / file[0], file[1].encode()
    path.write_bytes(data[:offset] + replacement + data[offset + length :])
    try:
        specimens = read_landmark_file(path)
    except InputError as error:
        assert path.name in str(error) and "\n" not in str(error)
    else:
        assert all(landmarks.positions.shape == (len(landmarks.names), 3) for landmarks in specimens.values())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.pts": "Version 1.0\n2\nn 1 2 3\n"}, "a.pts: it declares 2 landmarks, and contains 1"),
        ({"a.tps": "LM=1\n1 2\n"}, "line 2 has 2 coordinates, not 3"),
        ({"a.fcsv": FCSV.replace("= 0", "= IJK")}, "coordinate system is 'IJK'"),
        ({"a.csv": "x,y,z\n1,2,three\n"}, "row 2 has the coordinate 'three'"),
        ({"a.mrk.json": MARKUPS, "a.fcsv": FCSV.replace("-1.5", "-2.5")}, "a.mrk.json and a.fcsv give it different"),
    ],
)
def test_invalid_landmarks_name_their_cause(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_beside_mesh(tmp_path, files)


def test_agreeing_files_are_accepted_and_other_meshes_have_none(tmp_path):
    assert read_beside_mesh(tmp_path, {name: FILES[name] for name in ("a.pts", "a.fcsv")}).space == "RAS"
    assert LandmarkFinder().read_landmarks(tmp_path / "b.ply") is None


@pytest.mark.parametrize(
    ("names", "expected_names", "expected"),
    [
        (("B", "c", "a"), ("a", "b", "c"), [2, 0, 1]),
        (("skull_7-2", "skull_7-1", "skull_7-3"), ("F-1", "F-2", "F-3"), [1, 0, 2]),
        (("0", "1", "2"), ("F-1", "F-2", "F-4"), [0, 1, 2]),
        (("", "", ""), ("a", "b", "c"), [0, 1, 2]),
        (("c", "a", "x"), ("a", "b", "c"), "its landmark 3 is named 'x', and the template's 'c'"),
        (("1", "X2", "3"), ("1", "2", "3"), "its landmark 2 is named 'X2'"),
        (("1", "4", "3"), ("1", "2", "3"), "its landmark 2 is named '4'"),
        (("a", "b", "c"), ("a", "b"), "it has 3 landmarks, and the template 2"),
    ],
)
def test_reorder_landmarks_pairs_by_name_or_rejects(names, expected_names, expected):
    landmarks = Landmarks(np.diag([0.0, 1, 2]), names)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            reorder_landmarks(landmarks, expected_names)
    else:
        assert reorder_landmarks(landmarks, expected_names).positions.sum(axis=1).tolist() == expected
