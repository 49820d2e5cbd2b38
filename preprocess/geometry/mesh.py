"""The triangle mesh and the array types that every stage shares."""

import enum
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

# An axis that starts with an underscore is anonymous: two arguments of one call can differ in its length.
type Vertices = Float[np.ndarray, "_vertices 3"]
type Faces = Int[np.ndarray, "_faces 3"]
type Points = Float[np.ndarray, "_points 3"]
type FaceLabels = Int[np.ndarray, " _faces"]
type Indices = Int[np.ndarray, " _n"]
type Values = Float[np.ndarray, " _n"]
type Mask = Bool[np.ndarray, " _n"]


class Mesh(NamedTuple):
    """A triangle mesh: float (vertices, 3) positions, and integer (faces, 3) indices into them."""

    vertices: Vertices
    faces: Faces


class Level(enum.StrEnum):
    """The elements that an attribute has one value for. A face is one of the file's own polygons."""

    MESH = enum.auto()
    FACE = enum.auto()
    VERTEX = enum.auto()


class Kind(enum.StrEnum):
    """What an attribute's values mean."""

    CATEGORY = enum.auto()  # integers or names, without an order
    NUMBER = enum.auto()
    COLOR = enum.auto()  # uint8 red, green and blue
    POSITION = enum.auto()  # x, y and z in the file's coordinates
    VERTEX_INDEX = enum.auto()  # of a template's vertex


class Attribute(NamedTuple):
    """Values of a mesh, its faces or its vertices, as read from a file or predicted by a model."""

    level: Level
    kind: Kind
    values: Shaped[np.ndarray, "..."]  # the first axis is the faces or vertices; a mesh's value has no such axis
    valid: Bool[np.ndarray, "..."] | None = None  # None if every element has a value
    names: tuple[str, ...] = ()  # if not empty, `values` are indices into these
    confidence: Float[np.ndarray, "..."] | None = None  # of a predicted category: its probability
    # Of a predicted category of faces: a function that yields all class probabilities, for consecutive faces.
    iterate_probabilities: Callable[[], Iterator[Float[np.ndarray, "faces classes"]]] | None = None
    interval: Float[np.ndarray, "2 ..."] | None = None  # of predicted numbers: their lower and upper bounds
    is_out_of_distribution: bool | None = None  # of a prediction; None if the model cannot tell


class MeshFile(NamedTuple):
    """A triangulated mesh, and what its file stores about the original faces, which may be polygons.

    Attributes:
      mesh: The triangles in file order. Every referenced vertex is finite.
      polygon_of_face: For each triangle, the index of its polygon. Every polygon has at least one triangle.
      attributes: Per-polygon and per-vertex values by property name, and `colors`, `materials` and `groups`.
      space: 3D Slicer's coordinate system, "RAS" or "LPS", if the file declares one.
      skipped_polygons: The number of polygons with a non-finite vertex. They keep their index and have zero area.
      omitted_polygons: The file's indices of faces with fewer than three corners, which are not polygons of `mesh`.
      edge_labels: The two vertex indices and the label of each `e` line of an OBJ file that MeshCNN exported.
      suffix: The file's suffix in lower case, where a writer is to answer in the same format.
    """

    mesh: Mesh
    polygon_of_face: Indices
    attributes: Mapping[str, Attribute] = {}
    space: str = ""
    skipped_polygons: int = 0
    omitted_polygons: tuple[int, ...] = ()
    edge_labels: Float[np.ndarray, "edges 3"] | None = None
    suffix: str = ""

    @property
    def num_polygons(self) -> int:
        return int(self.polygon_of_face[-1]) + 1

    @property
    def num_file_polygons(self) -> int:
        """The number of faces in the file, including the omitted ones."""
        return self.num_polygons + len(self.omitted_polygons)

    def remove_omitted(self, values: Shaped[np.ndarray, "file_polygons ..."]) -> Shaped[np.ndarray, "polygons ..."]:
        """Converts one value for each face of the file to one for each polygon."""
        return np.delete(values, self.omitted_polygons, axis=0) if self.omitted_polygons else values

    def insert_omitted(self, values: Shaped[np.ndarray, "polygons ..."]) -> Shaped[np.ndarray, "file_polygons ..."]:
        """Converts one value for each polygon to one for each face of the file, repeating the preceding value."""
        if not self.omitted_polygons:
            return values
        is_polygon = np.ones(self.num_file_polygons, bool)
        is_polygon[list(self.omitted_polygons)] = False
        return values[np.maximum(np.cumsum(is_polygon) - 1, 0)]


def compute_bounds(points: Points) -> tuple[Float[np.ndarray, "3"], Float[np.ndarray, "3"]]:
    """Returns the minimum and maximum corners of the axis-aligned bounding box."""
    axes = np.ascontiguousarray(points.T)  # Reductions over contiguous rows are several times faster.
    return axes.min(axis=1), axes.max(axis=1)
