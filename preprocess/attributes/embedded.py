"""Lists the attributes of a mesh file from its header or a byte search, which is far cheaper than parsing it."""

import html
import json
import os
import re
import struct
from collections.abc import Collection
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.attributes.labels import EDGE_LINES
from meshmae_preprocess.geometry.mesh import Level, MeshFile
from meshmae_preprocess.io import check_file_size, read_mesh_file

COLORS, MATERIALS, GROUPS, OBJECTS = "colors", "materials", "groups", "objects"
HEADER_BYTES = 2**16
OFF_TAIL_BYTES = 2**12

_PLY_GEOMETRY_PROPERTY = re.compile(r"n?[xyz]|normal_?[xyz]|(?:texture_)?[stuv]|texnumber|(?:diffuse_)?alpha|flags")
_PLY_COLOR_PROPERTY = re.compile(r"(?:diffuse_)?(?:red|green|blue)|[rgb]")
_OFF_HEADER = re.compile(rb"(C?)N?OFF(?:\s|#[^\n]*+)*+(\d{1,12})\s+(\d{1,12})", re.IGNORECASE)
_OBJ_COLORED_VERTEX = re.compile(rb"v(?:[ \t]+[-+.\deE]+){6}")
_OBJ_EDGE_LINE = re.compile(rb"\ne[ \t]+\d+[ \t]+\d+[ \t]+\S")
_OBJ_GROUP = re.compile(rb"\n[go][ \t]")
_VTK_DATA_SECTION = re.compile(rb"<(Point|Cell)Data\b[^>]*?(?<!/)>")
_VTK_ARRAY = re.compile(rb"<(?:Data)?Array\b([^<>]*)>")
_XML_ATTRIBUTE = re.compile(r"""(\w{1,40})\s*=\s*(["'])(.*?)\2""")


class AttributeListing(NamedTuple):
    """What a mesh file appears to contain. Parsing the file may find more attributes, or fewer."""

    levels: dict[str, Level]  # by attribute name
    counts: dict[Level, int] | None = None  # of faces and vertices, if known
    categories: Collection[str] = (MATERIALS, GROUPS, OBJECTS)  # the attributes whose values are names


def list_attributes(path: epath.Path) -> AttributeListing:
    """Lists the face and vertex attributes of the mesh file at `path`."""
    list_format = {
        ".ply": _list_ply,
        ".off": _list_off,
        ".obj": _list_obj,
        ".glb": _list_gltf,
        ".gltf": _list_gltf,
        ".vtp": _list_vtk_xml,
        ".vtu": _list_vtk_xml,
        ".stl": lambda _: AttributeListing({}),
    }.get(path.suffix.lower(), _list_by_parsing)
    return list_format(path)


def list_parsed_attributes(mesh_file: MeshFile) -> AttributeListing:
    """Lists the attributes and the counts of a parsed mesh exactly."""
    levels = {name: attribute.level for name, attribute in mesh_file.attributes.items()}
    if mesh_file.edge_labels is not None:
        levels[EDGE_LINES] = Level.FACE
    counts = {Level.FACE: mesh_file.num_file_polygons, Level.VERTEX: len(mesh_file.mesh.vertices)}
    categories = [name for name, attribute in mesh_file.attributes.items() if attribute.names]
    return AttributeListing({name: level for name, level in levels.items() if level != Level.MESH}, counts, categories)


def _list_by_parsing(path: epath.Path) -> AttributeListing:
    return list_parsed_attributes(read_mesh_file(path))


def _list_ply(path: epath.Path) -> AttributeListing:
    with path.open("rb") as stream:
        header, terminator, _ = stream.read(HEADER_BYTES).partition(b"end_header")
    if not terminator:
        return _list_by_parsing(path)
    levels: dict[str, Level] = {}
    counts, level = {}, None
    for line in header.decode(errors="replace").splitlines():
        match line.split():
            case ["element", element, count]:
                level = {"face": Level.FACE, "vertex": Level.VERTEX}.get(element.lower())
                if level and count.isdecimal() and len(count) < 20:
                    counts[level] = int(count)
            case ["property", value_type, *words] if level and value_type != "list":
                name = " ".join(words)
                name = COLORS if _PLY_COLOR_PROPERTY.fullmatch(name.lower()) else name
                if not _PLY_GEOMETRY_PROPERTY.fullmatch(name.lower()) and levels.get(name) != Level.FACE:
                    levels[name] = level
    return AttributeListing(levels, counts if len(counts) == 2 else None)


def _list_off(path: epath.Path) -> AttributeListing:
    with path.open("rb") as stream:
        header = _OFF_HEADER.search(stream.read(OFF_TAIL_BYTES))
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - OFF_TAIL_BYTES))
        last_rows = [line.partition(b"#")[0].split() for line in stream.read().splitlines()[1:]]
    if not header:
        return AttributeListing({})
    counts = {Level.VERTEX: int(header[2]), Level.FACE: int(header[3])}
    face_rows = [row for row in last_rows if row and row[0].isdigit() and len(row[0]) < 6][-counts[Level.FACE] :]
    if any(len(row) >= int(row[0]) + 4 for row in face_rows):
        return AttributeListing({COLORS: Level.FACE}, counts)
    return AttributeListing({COLORS: Level.VERTEX} if header[1] else {}, counts)


def _list_obj(path: epath.Path) -> AttributeListing:
    check_file_size(path)
    data = path.read_bytes()
    levels = {}
    if _OBJ_COLORED_VERTEX.search(data, 0, OFF_TAIL_BYTES):
        levels[COLORS] = Level.VERTEX
    # A search for one byte is many times as fast as one for a statement, and plain files have no such letters.
    if b"u" in data and data.count(b"usemtl") > 1:
        levels[MATERIALS] = Level.FACE
    if (b"g" in data or b"o" in data) and len(_OBJ_GROUP.findall(data)) > 1:
        levels[GROUPS] = Level.FACE
    if b"e" in data and _OBJ_EDGE_LINE.search(data):
        levels[EDGE_LINES] = Level.FACE
    counts = {
        level: data.count(b"\n" + keyword) + data.startswith(keyword)
        for level, keyword in ((Level.FACE, b"f "), (Level.VERTEX, b"v "))
    }
    return AttributeListing(levels, counts if all(counts.values()) else None)


def _list_gltf(path: epath.Path) -> AttributeListing:
    check_file_size(path)
    try:
        with path.open("rb") as stream:
            if path.suffix.lower() == ".glb":
                [json_length] = struct.unpack("<12xI4x", stream.read(20))
                document = json.loads(stream.read(min(json_length, path.stat().length)))
            else:
                document = json.loads(stream.read())
        primitives = [primitive for mesh in document["meshes"] for primitive in mesh["primitives"]]
        names = {name for primitive in primitives for name in primitive["attributes"]}
        levels = {name: Level.VERTEX for name in sorted(names) if name.startswith("_")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error):
        return AttributeListing({})  # the reader reports the cause
    if "COLOR_0" in names:
        levels[COLORS] = Level.VERTEX
    if len(primitives) > 1:
        levels[MATERIALS if document.get("materials") else GROUPS] = Level.FACE
    return AttributeListing(levels)


def _list_vtk_xml(path: epath.Path) -> AttributeListing:
    check_file_size(path)
    data = path.read_bytes().partition(b"<AppendedData")[0]
    levels: dict[str, Level] = {}
    categories, end = [], 0
    while section := _VTK_DATA_SECTION.search(data, end):
        level = Level.FACE if section[1] == b"Cell" else Level.VERTEX
        end = data.find(b"</" + section[1] + b"Data", section.end())
        if end < 0:
            break  # the reader reports the truncation
        for tag in _VTK_ARRAY.findall(data, section.end(), end):
            array = {
                key: html.unescape(value) for key, _, value in _XML_ATTRIBUTE.findall(tag.decode(errors="replace"))
            }
            component_count, value_type = array.get("NumberOfComponents", "1"), array.get("type")
            is_color = value_type == "UInt8" and component_count in ("3", "4")
            name = COLORS if is_color else array.get("Name")
            if name and (is_color or component_count == "1") and levels.get(name) != Level.FACE:
                levels[name] = level
                categories += [name] if value_type == "String" else []
    return AttributeListing(levels, categories=categories)
