"""Parses 3MF packages: the core specification, color groups, and the multi-part models that slicers write."""

import array
import dataclasses
import graphlib
import io
import re
import urllib.parse
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple
from xml.parsers import expat

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io.attributes import make_categories, make_colors
from meshmae_preprocess.io.limits import SizeLimitError, check_decoded_size, check_mesh_size, reject_doctype
from meshmae_preprocess.io.parsed_mesh import NamedAttribute, ParsedMesh
from meshmae_preprocess.io.scene import concatenate_meshes, instantiate_mesh
from meshmae_preprocess.io.validation import check_vertex_indices

type XmlAttributes = dict[str, str]
type ObjectKey = tuple[str, str]  # The name of the model part in the archive, and the object's id.

MAX_INSTANCES = 100_000
HEX_COLOR = re.compile(r"#([0-9a-f]{6})", re.IGNORECASE)
NO_PROPERTY = -1


class Reference(NamedTuple):
    """A build item or a component."""

    key: ObjectKey
    transform: Float[np.ndarray, "4 4"]


@dataclasses.dataclass
class ModelObject:
    name: str
    attributes: XmlAttributes
    components: list[Reference] = dataclasses.field(default_factory=list)
    coordinates: array.array = dataclasses.field(default_factory=lambda: array.array("d"))
    corners: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    corner_properties: array.array = dataclasses.field(default_factory=lambda: array.array("i"))


class ModelPart:
    """Collects the objects, properties and build items of one model file from a stream of XML elements."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.objects: dict[str, ModelObject] = {}
        self.build_items: list[Reference] = []
        # One entry for each base material or color, of all property groups.
        self.material_names: list[str] = []
        self.colors: list[tuple[float, ...]] = []
        self._property_indices: dict[tuple[str | None, str | None], int] = {}
        self._group_id, self._group_size = "", 0
        self._object = ModelObject("", {})
        self._in_slice_stack = False

    def add_element(self, tag: str, attributes: XmlAttributes) -> None:
        match tag:
            case "triangle":
                self._object.corners.extend((int(attributes["v1"]), int(attributes["v2"]), int(attributes["v3"])))
                if self.colors:
                    self._add_corner_properties(attributes)
            case "vertex" if not self._in_slice_stack:
                self._object.coordinates.extend(map(float, (attributes["x"], attributes["y"], attributes["z"])))
            case "slicestack":  # Its 2D `vertex` elements belong to no mesh.
                self._in_slice_stack = True
            case "object":
                self._in_slice_stack = False
                self._object = ModelObject(attributes.get("name", ""), attributes)
                self.objects[attributes["id"]] = self._object
            case "component":
                self._object.components.append(self._parse_reference(attributes))
            case "item":
                self.build_items.append(self._parse_reference(attributes))
            case "basematerials" | "colorgroup":
                self._group_id, self._group_size = attributes["id"], 0
            case "base":
                name = attributes.get("name") or f"material_{len(self.colors)}"
                self._add_property(name, attributes.get("displaycolor", ""))
            case "color":
                self._add_property("", attributes.get("color", ""))

    def _add_property(self, material_name: str, color: str) -> None:
        self._property_indices[self._group_id, str(self._group_size)] = len(self.colors)
        self._group_size += 1
        digits = HEX_COLOR.match(color)
        self.material_names.append(material_name)
        self.colors.append(tuple(channel / 255 for channel in bytes.fromhex(digits[1])) if digits else (np.nan,) * 3)

    def _add_corner_properties(self, triangle: XmlAttributes) -> None:
        defaults = self._object.attributes
        group_id = triangle.get("pid", defaults.get("pid"))
        first = triangle.get("p1", defaults.get("pindex"))
        for index in (first, triangle.get("p2", first), triangle.get("p3", first)):
            self._object.corner_properties.append(self._property_indices.get((group_id, index), NO_PROPERTY))

    def _parse_reference(self, attributes: XmlAttributes) -> Reference:
        # The production extension's `path` attribute can have any namespace prefix.
        part_name = next((value for key, value in attributes.items() if key.endswith(":path")), self.name)
        transform = np.eye(4)
        if attributes.get("transform"):
            transform[:3] = np.array(attributes["transform"].split(), np.float64).reshape(4, 3).T
        return Reference((_normalize_part_name(part_name), attributes["objectid"]), transform)


class Package:
    """A 3MF archive, whose model parts are parsed on first use."""

    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._members = {_normalize_part_name(info.filename): info for info in self._archive.infolist()}
        self._parts: dict[str, ModelPart] = {}
        self._file_bytes, self._decoded_bytes = len(data), 0

    def read_root_part(self) -> ModelPart:
        targets = []

        def add_relationship(_tag: str, attributes: XmlAttributes) -> None:
            if attributes.get("Type", "").endswith("/3dmodel"):
                targets.append(attributes["Target"])

        self._parse_xml("_rels/.rels", add_relationship)
        if not targets:
            raise InputError("not a 3MF mesh: _rels/.rels names no 3D model")
        return self.read_part(_normalize_part_name(targets[0]))

    def read_part(self, name: str) -> ModelPart:
        if name not in self._parts:
            self._parts[name] = ModelPart(name)
            self._parse_xml(name, self._parts[name].add_element)
        return self._parts[name]

    def read_object(self, key: ObjectKey) -> ModelObject:
        part_name, object_id = key
        objects = self.read_part(part_name).objects
        if object_id not in objects:
            raise InputError(f"invalid 3MF: object {object_id[:40]!r} does not exist in {part_name[:80]!r}")
        return objects[object_id]

    def _parse_xml(self, name: str, add_element: Callable[[str, XmlAttributes], None]) -> None:
        """Streams an archive member, and passes each element's name without its namespace prefix."""
        if name not in self._members:
            raise InputError(f"invalid 3MF: the archive has no {name[:80]!r}")
        member = self._members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"invalid 3MF: {name[:80]!r} uses a compression other than Deflate")
        self._decoded_bytes += member.file_size  # zipfile never returns more than this declared size.
        check_decoded_size(self._decoded_bytes, self._file_bytes)
        parser = expat.ParserCreate()
        parser.StartDoctypeDeclHandler = reject_doctype
        parser.StartElementHandler = lambda tag, attributes: add_element(tag.rpartition(":")[2], attributes)
        with self._archive.open(member) as stream:
            while chunk := stream.read(2**20):
                parser.Parse(chunk)
        parser.Parse(b"", True)


def parse(data: bytes) -> ParsedMesh:
    """Flattens the build items in order, and their components depth first. Coordinates keep the file's unit."""
    try:
        package = Package(data)
        build_items = package.read_root_part().build_items
        objects = _read_referenced_objects(package, build_items)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"truncated file or invalid ZIP archive: {error!s:.200}") from error
    except expat.ExpatError as error:
        raise InputError(f"invalid XML: {error}") from error
    _check_build_size(objects, build_items)

    meshes = {key: _make_mesh(package.read_part(key[0]), item) for key, item in objects.items() if item.corners}
    parts, stack = [], [(reference, "") for reference in reversed(build_items)]
    while stack:
        (key, transform), parent_name = stack.pop()
        name = objects[key].name or parent_name
        if key in meshes:
            parts.append(instantiate_mesh(meshes[key], transform[None], name or f"object_{key[1]}"))
        for component in reversed(objects[key].components):
            stack.append((Reference(component.key, transform @ component.transform), name))
    return concatenate_meshes(parts)


def _normalize_part_name(name: str) -> str:
    """Part names are absolute, percent-encoded and case-insensitive."""
    return urllib.parse.unquote(name).lstrip("/").lower()


def _read_referenced_objects(package: Package, build_items: list[Reference]) -> dict[ObjectKey, ModelObject]:
    objects: dict[ObjectKey, ModelObject] = {}
    pending = list(build_items)
    while pending:
        key = pending.pop().key
        if key not in objects:
            objects[key] = package.read_object(key)
            pending += objects[key].components
    return objects


def _check_build_size(objects: dict[ObjectKey, ModelObject], build_items: list[Reference]) -> None:
    """Computes the flattened size in linear time, although components can multiply it exponentially."""
    children = {key: [component.key for component in item.components] for key, item in objects.items()}
    try:
        children_first = list(graphlib.TopologicalSorter(children).static_order())
    except graphlib.CycleError as error:
        raise InputError("invalid 3MF: an object is a component of itself") from error
    totals: dict[ObjectKey, np.ndarray] = {}  # The counts of instances, vertices and faces.

    def sum_totals(keys: list[ObjectKey], start: tuple[int, int, int]) -> Float[np.ndarray, "3"]:
        total = sum((totals[key] for key in keys), np.array(start, np.float64))
        if total[0] > MAX_INSTANCES:
            raise SizeLimitError(f"the build items and their components exceed the limit of {MAX_INSTANCES:,}")
        check_mesh_size(int(total[1]), int(total[2]))
        return total

    for key in children_first:
        totals[key] = sum_totals(children[key], (1, len(objects[key].coordinates) // 3, len(objects[key].corners) // 3))
    sum_totals([item.key for item in build_items], (0, 0, 0))


def _make_mesh(part: ModelPart, item: ModelObject) -> ParsedMesh:
    vertices, corners = np.asarray(item.coordinates).reshape(-1, 3), np.asarray(item.corners)
    corners = check_vertex_indices(corners, len(vertices))
    attributes = _make_attributes(part, item) if len(item.corner_properties) == len(corners) else []
    return ParsedMesh(vertices, corners, np.full(len(corners) // 3, 3), attributes)


def _make_attributes(part: ModelPart, item: ModelObject) -> list[NamedAttribute]:
    """Colors are per face, unless the corners of some triangle have different ones."""
    properties, corner_properties = np.unique(item.corner_properties, return_inverse=True)
    names = [part.material_names[index] if index != NO_PROPERTY else "" for index in properties]
    palette = np.array([part.colors[index] if index != NO_PROPERTY else (np.nan,) * 3 for index in properties])
    face_properties = corner_properties[::3]
    materials = make_categories(Level.FACE, names, face_properties)
    if (corner_properties.reshape(-1, 3) == face_properties[:, None]).all():
        colors = make_colors(Level.FACE, palette[face_properties])
    else:
        channels = np.full((len(item.coordinates) // 3, 3), np.nan)
        channels[np.asarray(item.corners)] = palette[corner_properties]
        colors = make_colors(Level.VERTEX, channels)
    return [("materials", materials), ("colors", colors)]
