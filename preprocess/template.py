"""The template: the mesh whose topology a set of registered meshes shares, with its spirals and pooling levels."""

import hashlib
import io
import zipfile
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import UInt64

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Faces, Indices, Mesh, MeshFile, Vertices, compute_bounds
from meshmae_preprocess.geometry.topology import remove_duplicate_faces
from meshmae_preprocess.hierarchy import Pooling, coarsen_mesh
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.spirals import MAX_WHOLE_MESH_VERTICES, Spirals, make_spirals

TEMPLATE_FILE = "template.npz"
LEVELS = 4
SPIRAL_LENGTH = 96  # at least; on a level of up to MAX_WHOLE_MESH_VERTICES, a spiral also contains every vertex
MAX_VERTICES = 1_000_000
MAX_COORDINATE = 1e18  # its square is a finite float32


class Template(NamedTuple):
    """A mesh with its hierarchy. Level 0 is the mesh itself, and each level has about a quarter of the last's vertices.

    Attributes:
        vertices: Positions in the file's units, as (vertices, 3).
        faces: Triangles, as (faces, 3).
        polygon_of_face: For each triangle, the index of the file's polygon that it is part of.
        spirals: For each of the levels 0 to 3, its spirals as (level size, length); see `make_spirals`.
        poolings: For each of the levels 0 to 3, the maps to and from the next level.
        space: 3D Slicer's coordinate system, "RAS" or "LPS", or "" if the file states none.
    """

    vertices: Vertices
    faces: Faces
    polygon_of_face: Indices
    spirals: tuple[Spirals, ...]
    poolings: tuple[Pooling, ...]
    space: str = ""

    @property
    def level_sizes(self) -> list[int]:
        """The number of vertices on each of the levels 0 to 4."""
        return [len(self.vertices), *(len(pooling.kept) for pooling in self.poolings)]

    @property
    def digest(self) -> str:
        """A hash of the faces and the vertex count, which does not depend on the positions."""
        return hashlib.sha256(np.append(self.faces, len(self.vertices)).astype("<i8").tobytes()).hexdigest()[:32]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that datasets and checkpoints store."""
        arrays = {"vertices": self.vertices, "faces": self.faces, "polygon_of_face": self.polygon_of_face}
        for level, (spirals, pooling) in enumerate(zip(self.spirals, self.poolings, strict=True)):
            arrays |= {f"{name}_{level}": values for name, values in {"spirals": spirals, **pooling._asdict()}.items()}
        if self.space:
            arrays["space"] = np.array(list(self.space.encode()), np.uint8)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Template":
        """Inverts `to_arrays`."""
        spirals = tuple(arrays[f"spirals_{level}"] for level in range(LEVELS))
        poolings = tuple(Pooling(*(arrays[f"{name}_{level}"] for name in Pooling._fields)) for level in range(LEVELS))
        space = arrays["space"].tobytes().decode() if "space" in arrays else ""
        return cls(arrays["vertices"], arrays["faces"], arrays["polygon_of_face"], spirals, poolings, space)


def make_template(file: MeshFile) -> Template:
    """Computes the spirals and pooling levels of a mesh, whose vertices keep their order.

    Raises:
        InputError: If the mesh has too many vertices or a non-finite one, or if its faces share no vertices.
    """
    vertices, faces = file.mesh
    if len(vertices) > MAX_VERTICES:
        raise InputError(f"its {len(vertices):,} vertices exceed a template's limit of {MAX_VERTICES:,}")
    _check_coordinates(vertices)
    if 3 * len(remove_duplicate_faces(faces)) == len(np.unique(faces)):
        raise InputError("no two of its faces share a vertex; export the meshes with shared vertices")
    low, high = compute_bounds(vertices)
    level_mesh, spirals, poolings = Mesh((vertices - low) / (high - low).max(), faces), [], []
    for _ in range(LEVELS):
        size = len(level_mesh.vertices)
        spiral_length = max(size, SPIRAL_LENGTH) if size <= MAX_WHOLE_MESH_VERTICES else SPIRAL_LENGTH
        spirals.append(make_spirals(level_mesh, spiral_length))
        level_mesh, pooling = coarsen_mesh(level_mesh)
        poolings.append(pooling)
    return Template(vertices, faces, file.polygon_of_face, tuple(spirals), tuple(poolings), file.space)


def encode_template(template: Template) -> bytes:
    """Returns the contents of TEMPLATE_FILE."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **template.to_arrays())
    return buffer.getvalue()


def read_template(dataset_directory: epath.PathLike) -> Template:
    """Reads the template of a dataset that `meshmae-preprocess template` wrote.

    Args:
        dataset_directory: That command's DST, a local path or a bucket's.

    Returns:
        The template's mesh, with the spirals and poolings of its four levels.

    Raises:
        InputError: If the directory's template.npz is missing or corrupt.
    """
    path = epath.Path(dataset_directory) / TEMPLATE_FILE
    try:
        return Template.from_arrays(dict(np.load(io.BytesIO(path.read_bytes()))))
    except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is missing or corrupt; run `meshmae-preprocess template` again") from error


def read_registered_file(path: epath.PathLike) -> MeshFile:
    """Reads a mesh whose vertex order matters."""
    if epath.Path(path).suffix.lower() == ".stl":
        raise InputError("STL keeps no vertex order; export the registered meshes as PLY or OBJ")
    return read_mesh_file(path)


def validate_registered_mesh(file: MeshFile, template: Template) -> Vertices:
    """Returns the vertices of a mesh that has the template's faces, in any order and orientation.

    Raises:
        InputError: With the first difference from the template.
    """
    vertices, faces = file.mesh
    for name, actual, expected in (("vertices", vertices, template.vertices), ("triangles", faces, template.faces)):
        if len(actual) != len(expected):
            raise InputError(f"it has {len(actual):,} {name}, and the template {len(expected):,}")
    _check_coordinates(vertices)
    if np.array_equal(faces, template.faces):
        return vertices
    # A quad may be split along either diagonal, so a face matches if its triangle or its polygon does.
    template_hashes = _hash_triangles_and_polygons(template.faces, template.polygon_of_face)
    is_matched = np.isin(_hash_triangles_and_polygons(faces, file.polygon_of_face), template_hashes).any(axis=0)
    if not is_matched.all():
        face = is_matched.argmin()
        raise InputError(
            f"its face {file.polygon_of_face[face]} joins the vertices {faces[face].tolist()}, and the template's "
            f"{template.faces[face].tolist()}, counted from 0"
        )
    return vertices


def _hash_triangles_and_polygons(faces: Faces, polygon_of_face: Indices) -> UInt64[np.ndarray, "2 faces"]:
    return np.stack([_hash_vertex_sets(faces, np.arange(len(faces))), _hash_vertex_sets(faces, polygon_of_face)])


def _hash_vertex_sets(faces: Faces, group_of_face: Indices) -> UInt64[np.ndarray, " faces"]:
    """Returns, for each face, a hash of the set of vertices in its group: the sum of a random number for each."""
    vertex_count = int(faces.max()) + 1
    distinct_pairs = np.unique(group_of_face.astype(np.int64)[:, None] * vertex_count + faces)
    groups, vertices = np.divmod(distinct_pairs, vertex_count)
    vertex_hashes = np.random.default_rng(0).integers(2**64, size=vertex_count, dtype=np.uint64)
    group_starts = np.flatnonzero(np.diff(groups, prepend=-1))
    return np.add.reduceat(vertex_hashes[vertices], group_starts)[group_of_face]


def _check_coordinates(vertices: Vertices) -> None:
    """Rejects an unusable coordinate, even in an unreferenced vertex, since the models receive every vertex."""
    is_valid = (np.abs(vertices) < MAX_COORDINATE).all(axis=1)
    if not is_valid.all():
        raise InputError(f"vertex {is_valid.argmin()}, counted from 0, has a NaN or infinite coordinate")
