"""Parses the landmark files of 3D Slicer, MeshLab, Landmark Editor and tps programs, and writes Slicer's."""

import csv
import io
import json
import math
import os
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

import numpy as np

from meshmae_preprocess.attributes.landmarks import Landmarks
from meshmae_preprocess.errors import InputError

# The landmarks of each specimen in a file. The key is "" if the file names no specimen.
type Specimens = dict[str, Landmarks]

MISSING = (math.nan,) * 3
MISSING_TOKENS = ("", "na", "nan", "none")
PTS_MISSING_COORDINATE = 9999
MAX_COORDINATE = 1e18
MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)
SPACES = {"RAS": "RAS", "0": "RAS", "LPS": "LPS", "1": "LPS"}
FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
FCSV_STATUS_COLUMN, FCSV_DEFINED_STATUS = 14, "2"


def make_landmarks(points: Sequence[Sequence[float]], names: Iterable[str], space: str = "") -> Landmarks:
    """A point with one missing coordinate is missing altogether."""
    if not len(points):
        raise InputError("it contains no landmarks")
    positions = np.array(points, float).reshape(len(points), 3)
    if (np.abs(positions) > MAX_COORDINATE).any():
        raise InputError(f"landmark {(np.abs(positions) > MAX_COORDINATE).any(axis=1).argmax() + 1} is at infinity")
    positions[np.isnan(positions).any(axis=1)] = np.nan
    return Landmarks(positions, tuple(names), space)


def parse_markups(data: bytes) -> Specimens:
    """Parses a .mrk.json file. Its point lists and curves are concatenated."""
    points: list[Sequence[float]] = []
    names: list[str] = []
    for markup in json.loads(data)["markups"]:
        space = _parse_space(markup.get("coordinateSystem", "LPS"))
        control_points = markup.get("controlPoints", [])
        positions = [
            _parse_point(point["position"], f"landmark {len(names) + index + 1}")
            if point.get("positionStatus", "defined") == "defined"
            else MISSING
            for index, point in enumerate(control_points)
        ]
        names += [str(point.get("label", "")) for point in control_points]
        if positions:
            points += make_landmarks(positions, [], space).convert_to("LPS").positions.tolist()
    return {"": make_landmarks(points, names, "LPS")}


def parse_fcsv(data: bytes) -> Specimens:
    space, columns, points, names = "RAS", FCSV_COLUMNS.lower().split(","), [], []
    reader = csv.reader(io.StringIO(_decode_text(data), newline=""))
    for row in reader:
        if not "".join(row).strip():
            continue
        if row[0].lstrip().startswith("#"):
            key, _, value = (text.strip("#, \t") for text in ",".join(row).partition("="))
            if key.lower() == "coordinatesystem":
                space = _parse_space(value)
            elif key.lower() == "columns":
                columns = [name.strip() for name in value.lower().split(",")]
            continue
        cells = dict(zip(columns, row, strict=False))
        status = row[FCSV_STATUS_COLUMN].strip() if len(row) > FCSV_STATUS_COLUMN else ""
        point = _parse_point([cells[axis] for axis in "xyz" if axis in cells], f"line {reader.line_num}")
        points.append(point if status in ("", FCSV_DEFINED_STATUS) else MISSING)
        names.append(cells.get("label", "").strip())
    return {"": make_landmarks(points, names, space)}


def parse_picked_points(data: bytes) -> Specimens:
    """Parses MeshLab's .pp file."""
    elements = ElementTree.fromstring(data.lstrip()).findall("point")
    points = [
        _parse_point([element.attrib[axis] for axis in "xyz"], f"landmark {index + 1}")
        if element.get("active") != "0"
        else MISSING
        for index, element in enumerate(elements)
    ]
    return {"": make_landmarks(points, (element.get("name", "") for element in elements))}


def parse_pts(data: bytes) -> Specimens:
    """Parses Landmark Editor's .pts file."""
    lines = _split_lines(data)
    if len(lines) < 2 or not lines[0][1].lower().startswith("version") or not lines[1][1].isdecimal():
        raise InputError("a .pts file of landmarks starts with `Version 1.0` and their count")
    if int(lines[1][1]) != len(lines) - 2:
        raise InputError(f"it declares {lines[1][1]} landmarks, and contains {len(lines) - 2}")
    points = [_parse_point(line.split()[-3:], location) for location, line in lines[2:]]
    names = (" ".join(line.split()[:-3]) for _, line in lines[2:])
    return {
        "": make_landmarks([MISSING if set(point) == {PTS_MISSING_COORDINATE} else point for point in points], names)
    }


def parse_tps(data: bytes) -> Specimens:
    """The points of a specimen's curves follow its landmarks. Its key is the stem of its IMAGE, or else its ID."""
    records: list[tuple[dict[str, str], list[int], list[Sequence[float]]]] = []  # fields, declared counts, and points
    for location, line in _split_lines(data):
        key, separator, value = (text.strip() for text in line.partition("="))
        if separator and key.upper() in ("LM", "LM3"):
            records.append(({}, [], []))
        if not records:
            raise InputError(f"{location} comes before the first LM3=")
        fields, counts, points = records[-1]
        if not separator:
            points.append(_parse_point(line.split(), location))
        elif key.upper() in ("LM", "LM3", "POINTS"):
            counts.append(int(value))
        else:
            fields[key.upper()] = value

    specimens = {}
    for number, (fields, counts, points) in enumerate(records, start=1):
        image_stem = os.path.splitext(fields.get("IMAGE", "").replace("\\", "/").rpartition("/")[2])[0]
        name = image_stem or fields.get("ID", "")
        if sum(counts) != len(points):
            raise InputError(f"specimen {name or number} declares {sum(counts)} landmarks, and contains {len(points)}")
        if name in specimens:
            raise InputError(f"specimen {number} has the same ID as an earlier one, {name!r}")
        scale = float(fields.get("SCALE", "1").replace(",", "."))
        if not scale > 0:
            raise InputError(f"specimen {name or number} has SCALE={scale}, which is not positive")
        specimens[name] = make_landmarks((scale * np.array(points)).tolist(), [""] * len(points))
    if not specimens:
        raise InputError("it contains no landmarks")
    return specimens


def encode_markups(landmarks: Landmarks, descriptions: Sequence[str]) -> bytes:
    """Returns a .mrk.json file, in LPS coordinates, with a description for each landmark."""
    positions = landmarks.convert_to("LPS").positions
    control_points = [
        {"id": str(index + 1), "label": name or str(index + 1), "description": description}
        | {
            "position": position.tolist() if is_defined else "",
            "positionStatus": "defined" if is_defined else "undefined",
        }
        for index, (name, description, position, is_defined) in enumerate(
            zip(landmarks.names, descriptions, positions, np.isfinite(positions[:, 0]), strict=True)
        )
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": control_points}
    return json.dumps({"@schema": MARKUPS_SCHEMA, "markups": [markup]}, indent=1).encode()


def _decode_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "backslashreplace")


def _split_lines(data: bytes) -> list[tuple[str, str]]:
    """Returns each line that is not blank, after its location for error messages."""
    lines = enumerate(_decode_text(data).splitlines(), start=1)
    return [(f"line {number}", line.strip()) for number, line in lines if line.strip()]


def _parse_space(text: object) -> str:
    if str(text).upper() not in SPACES:
        raise InputError(f"its coordinate system is {text!r}, not LPS or RAS")
    return SPACES[str(text).upper()]


def _parse_point(tokens: Sequence[object], location: str) -> tuple[float, ...]:
    """These formats never group digits, so a comma within a number is a decimal separator."""
    texts = [str(token).strip() for token in tokens]
    if len(texts) != 3:
        raise InputError(f"{location} has {len(texts)} coordinates, not 3")
    try:
        return tuple(math.nan if text.lower() in MISSING_TOKENS else float(text.replace(",", ".")) for text in texts)
    except ValueError:
        raise InputError(f"{location} has the coordinates {' '.join(texts)[:80]!r}, which are not numbers") from None
