"""Transfers per-face values between the faces of an input file and the faces of its patches."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.attributes.adjacency import PolygonEdges, find_polygon_edges
from meshmae_preprocess.attributes.voting import vote_by_group
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.closest_point import AabbTree, build_aabb_tree, project_points
from meshmae_preprocess.geometry.kernels import TINY
from meshmae_preprocess.geometry.mesh import FaceLabels, Indices, Kind, Level, Mesh, MeshFile, Points, Values
from meshmae_preprocess.geometry.sampling import compute_face_centroids
from meshmae_preprocess.geometry.topology import compute_face_areas
from meshmae_preprocess.patches import FACES_PER_PATCH, Patches, get_patch_face_indices
from meshmae_preprocess.remesh.normalization import classify_faces, normalize_faces
from meshmae_preprocess.settings import count_channels
from meshmae_preprocess.worker_pool import count_available_cores

type FaceAttributes = dict[str, Float[np.ndarray, "patches 64 _channels"]]

FACES_PER_CHUNK, MAX_THREADS = 100_000, 16  # together they bound the temporary memory
MAX_POLYGONS_PER_FACE = 4  # beyond it, hardly any polygon contains several patch faces


class PatchLabels(NamedTuple):
    """The labels of the patches' faces, and what evaluation on the file's own polygons needs."""

    face_labels: Int[np.ndarray, "patches 64"]
    original_labels: Int[np.ndarray, " polygons"]
    original_areas: Float[np.ndarray, " polygons"]  # fractions of the total area
    original_slots: Int[np.ndarray, " polygons"]  # the index of each polygon's face in `Patches.mesh`
    face_sources: Int[np.ndarray, "_patches 64"] = np.empty((0, FACES_PER_PATCH), np.int32)  # each one's polygon
    original_edges: Int[np.ndarray, "_edges 2"] = np.empty((0, 2), np.int32)  # the fields of `PolygonEdges`
    original_edge_geometry: Float[np.ndarray, "_edges 2"] = np.empty((0, 2), np.float32)


class LabelTransfer:
    """Matches the polygons of a file with the faces of its variants, in both directions, by closest points.

    Every polygon is matched to a patch face. A stray or zero-area one never gives its label to a patch face, and its
    entry in `polygon_areas` is 0.

    Args:
        source: The file that the variants were remeshed from.
        as_stored: Whether the file already has subdivision connectivity, so that its faces are those of the patches.
    """

    def __init__(self, source: MeshFile, as_stored: bool) -> None:
        self._source, self._polygon_of_face, self._as_stored = source, source.polygon_of_face, as_stored
        self._last_projection: tuple[Patches, tuple[Points, Indices]] | None = None
        has_area, is_stray = classify_faces(source.mesh)
        is_surface = has_area if as_stored else has_area & ~is_stray
        self._unit_mesh, self._transform = normalize_faces(source.mesh, is_surface)
        areas = compute_face_areas(*self._unit_mesh) * is_surface
        self._has_area = areas > 0
        self.polygon_areas: Values = np.bincount(source.polygon_of_face, areas) / areas.sum()
        # A concave polygon's centroid may lie outside it, so its largest triangle represents it.
        self._largest_faces = _find_largest_faces(source.polygon_of_face, areas)

    def match_faces(self, patches: Patches) -> Indices:
        """Returns, for each polygon, the index in `patches.mesh` of the closest face, as int32."""
        if self._as_stored:
            return get_patch_face_indices(len(patches.vertex_ids))[self._largest_faces]
        tree = build_aabb_tree(*self._normalize_patches(patches))

        def match_chunk(face_indices: Indices) -> Indices:
            chunk = Mesh(self._unit_mesh.vertices, self._unit_mesh.faces.take(face_indices, axis=0))
            return project_points(tree, compute_face_centroids(chunk))[1]

        chunks = np.array_split(self._largest_faces, len(self._largest_faces) // FACES_PER_CHUNK + 1)
        with ThreadPoolExecutor(min(count_available_cores(), MAX_THREADS)) as threads:
            return np.concatenate([*threads.map(match_chunk, chunks)])

    def match_vertices(self, patches: Patches) -> Indices:
        """Returns, for each vertex of the file, the index in `patches.mesh` of the closest face."""
        points = np.nan_to_num(self._transform.normalize(self._source.mesh.vertices)).clip(-1, 1)
        return project_points(build_aabb_tree(*self._normalize_patches(patches)), points)[1]

    def find_source_polygons(self, patches: Patches) -> Int[np.ndarray, "_patches 64"]:
        """Returns the closest polygon to each patch face, or no rows if the polygons are much smaller than those."""
        if (
            self._as_stored
            or len(self.polygon_areas) > MAX_POLYGONS_PER_FACE * patches.vertex_ids.shape[0] * FACES_PER_PATCH
        ):
            return np.empty((0, FACES_PER_PATCH), np.int32)
        return self._polygon_of_face[self._project_faces(patches)[1]].reshape(-1, FACES_PER_PATCH).astype(np.int32)

    def transfer_labels(self, labels: FaceLabels, patches: Patches, votes: bool = False) -> PatchLabels:
        """Gives each patch face the label of the closest polygon. `labels` has one value for each polygon.

        With `votes`, a patch face that polygons are matched to takes the most frequent of their labels instead, so that
        a label survives the way back even on a polygon that is smaller than the patch face. The result
        then also has the fields that refining a prediction needs.
        """
        face_labels, slots = labels[self._polygon_of_face[self._project_faces(patches)[1]]], self.match_faces(patches)
        if not votes:
            return PatchLabels(face_labels.reshape(-1, FACES_PER_PATCH), labels, self.polygon_areas, slots)
        has_area = self.polygon_areas > 0
        face_labels = vote_by_group(face_labels, slots[has_area], labels[has_area]).reshape(-1, FACES_PER_PATCH)
        return PatchLabels(
            face_labels, labels, self.polygon_areas, slots, self.find_source_polygons(patches), *self.edges
        )

    def transfer_attributes(self, names: Sequence[str], patches: Patches) -> FaceAttributes:
        """Returns the attributes' values at the centre of each patch face, with NaN where a value is missing."""
        points, faces = self._project_faces(patches)
        corners = self._unit_mesh.vertices[self._unit_mesh.faces[faces]] - points[:, None]
        opposite_areas = np.linalg.norm(np.cross(np.roll(corners, -1, axis=1), np.roll(corners, -2, axis=1)), axis=2)
        weights = (opposite_areas + TINY) / (opposite_areas + TINY).sum(axis=1, keepdims=True)
        attributes = {}
        for name in names:
            level, values = _read_attribute_channels(self._source, name)
            if level == Level.VERTEX:
                values = np.einsum("fk,fkc->fc", weights, values[self._source.mesh.faces[faces]])
            else:
                values = values[self._polygon_of_face[faces]]
            attributes[name] = values.astype(np.float32).reshape(len(patches.vertex_ids), FACES_PER_PATCH, -1)
        return attributes

    @functools.cached_property
    def edges(self) -> PolygonEdges:
        return find_polygon_edges(self._unit_mesh, self._polygon_of_face)

    def _project_faces(self, patches: Patches) -> tuple[Points, Indices]:
        """Returns the closest point of the unit mesh to each patch face's centre, and the triangle that it is in."""
        if self._last_projection is None or self._last_projection[0] is not patches:
            centroids = compute_face_centroids(self._normalize_patches(patches))
            if self._as_stored:
                self._last_projection = (
                    patches,
                    (centroids, np.argsort(get_patch_face_indices(len(patches.vertex_ids)))),
                )
            else:
                self._last_projection = patches, project_points(self._input_tree, centroids)
        return self._last_projection[1]

    @functools.cached_property
    def _input_tree(self) -> AabbTree:
        """The tree of the faces that have an area, which returns their indices among all faces."""
        face_indices = np.flatnonzero(self._has_area).astype(np.int32)
        tree = build_aabb_tree(self._unit_mesh.vertices, self._unit_mesh.faces.take(face_indices, axis=0))
        return tree._replace(face_indices=face_indices[tree.face_indices])

    def _normalize_patches(self, patches: Patches) -> Mesh:
        return Mesh(self._transform.normalize(patches.vertices), patches.mesh.faces)


def _find_largest_faces(polygon_of_face: Indices, areas: Values) -> Indices:
    """Returns the index of each polygon's largest triangle. The triangles of a polygon are consecutive."""
    first_faces = np.flatnonzero(np.diff(polygon_of_face, prepend=-1))
    if len(first_faces) == len(areas):
        return first_faces
    return np.lexsort((-areas, polygon_of_face))[first_faces]


def _read_attribute_channels(source: MeshFile, name: str) -> tuple[Level, Float[np.ndarray, "elements channels"]]:
    """Returns an attribute's level, and its values as `count_channels(name)` numbers for each face or vertex."""
    available = {
        key: value for key, value in source.attributes.items() if value.level != Level.MESH and not value.names
    }
    if name not in available:
        raise InputError(f"it has no numeric attribute {name!r}; it has {', '.join(available) or 'none'}")
    level, kind, values, valid, *_ = available[name]
    values = values[:, :3] / 255 if kind == Kind.COLOR else values.reshape(len(values), -1).astype(float)
    if values.shape[1] != count_channels(name):
        raise InputError(
            f"its attribute {name!r} has {values.shape[1]} values for each {level}, not {count_channels(name)}"
        )
    is_valid = np.abs(values) <= np.finfo(np.float32).max
    return level, np.where(is_valid if valid is None else is_valid & valid[:, None], values, np.nan)
