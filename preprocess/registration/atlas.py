"""What is registered onto scans: a template mesh or a linear shape model."""

import dataclasses
import functools
import hashlib

import numpy as np

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Faces, Mesh, Vertices
from meshmae_preprocess.geometry.procrustes import Transform, fit_similarity
from meshmae_preprocess.geometry.topology import compute_face_areas, find_coincident_vertices
from meshmae_preprocess.registration.deformation import STAGES, DisplacementBasis, build_bases
from meshmae_preprocess.registration.linear_fit import Components, SampledModel, sample_model
from meshmae_preprocess.registration.pose_search import NearestSampleGrid, build_sample_grid
from meshmae_preprocess.registration.surface import (
    Samples,
    compute_normalization,
    find_boundary_faces,
    orient_surface,
    sample_surface,
)
from meshmae_preprocess.repair.outliers import find_stray_faces

COARSE_SAMPLE_COUNT, FINE_SAMPLE_COUNT = 400, 2000
MAX_WELDED_COORDINATE = 100  # an unreferenced vertex may be anywhere


@dataclasses.dataclass(frozen=True, eq=False)
class Atlas:
    """A normalized mean shape with its modes of variation. Each process computes the search structures on first use.

    Attributes:
        mean: The template's vertices, with the faces that are matched: welded, oriented outwards, and not stray.
        output_faces: The template's own faces, which every registered mesh gets.
        to_file: The transform from the normalized frame to the template's file.
        components: The modes of a shape model; none for a mesh.
    """

    mean: Mesh
    output_faces: Faces
    to_file: Transform
    components: Components

    @functools.cached_property
    def digest(self) -> str:
        arrays = *self.mean, self.output_faces, self.components
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    @functools.cached_property
    def samples(self) -> Samples:
        return sample_surface(self.mean, find_boundary_faces(self.mean.faces))

    @functools.cached_property
    def sample_grid(self) -> NearestSampleGrid:
        return build_sample_grid(self.samples)

    @functools.cached_property
    def coarse_model(self) -> SampledModel:
        return sample_model(self.mean, self.components, self.samples.take(COARSE_SAMPLE_COUNT))

    @functools.cached_property
    def fine_model(self) -> SampledModel:
        return sample_model(self.mean, self.components, self.samples.take(FINE_SAMPLE_COUNT))

    @functools.cached_property
    def bases(self) -> list[DisplacementBasis]:
        return build_bases(self.mean, self.samples, STAGES)

    def estimate_pose(self, vertices: Vertices) -> Transform:
        """Returns the transform that superimposes the mean shape on registered `vertices`, weighted by area."""
        indices = self.mean.faces[self.samples.face_indices, 0]
        return fit_similarity(self.mean.vertices[indices], vertices[indices])


def make_atlas(template: Mesh, components: Components | None = None) -> Atlas:
    """`components` are in the units of `template`, whose vertices must be finite."""
    areas = compute_face_areas(*template)
    if not areas.any():
        raise InputError("all of its faces have zero area")
    faces = template.faces[(areas > 0) & ~find_stray_faces(template, areas)]
    to_file = compute_normalization(Mesh(template.vertices, faces))
    vertices = to_file.apply_inverse(template.vertices)
    faces = find_coincident_vertices(np.clip(vertices, -MAX_WELDED_COORDINATE, MAX_WELDED_COORDINATE))[faces]
    components = np.zeros((len(vertices), 3, 0)) if components is None else components / to_file.scale
    return Atlas(Mesh(vertices, orient_surface(Mesh(vertices, faces))), template.faces, to_file, components)
