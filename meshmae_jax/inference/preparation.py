"""Reads and remeshes one input of a model. It runs in worker processes, and so never imports JAX."""

import os
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.attributes.transfer import LabelTransfer
from meshmae_preprocess.dataset.examples import Example, make_geometry_example
from meshmae_preprocess.errors import escape_filename
from meshmae_preprocess.geometry.measurement import measure_mesh
from meshmae_preprocess.geometry.mesh import Level, Mesh, MeshFile
from meshmae_preprocess.io import read_mesh_file, validate_mesh
from meshmae_preprocess.patches import detect_subdivision_patches
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.template import read_registered_file

type MeshLike = str | os.PathLike[str] | epath.Path | Mesh


class PreparedMesh(NamedTuple):
    file: MeshFile | None  # None if the result needs nothing from it
    variants: list[Example]


def prepare_patches(
    mesh: MeshLike, settings: Settings, keep_file: bool, level: Level = Level.MESH, measures: bool = False
) -> PreparedMesh:
    """Each variant has the record fields that map its outputs to the file's elements of `level`."""
    file = read_mesh_file(mesh) if isinstance(mesh, str | os.PathLike) else validate_mesh(mesh)
    if isinstance(mesh, str | os.PathLike):
        file = file._replace(suffix=os.path.splitext(mesh)[1].lower())
    as_stored = detect_subdivision_patches(file.mesh) is not None
    transfer = LabelTransfer(file, as_stored) if level != Level.MESH or settings.attributes else None
    variants, name = [], escape_filename(os.fspath(mesh)) if isinstance(mesh, str | os.PathLike) else ""
    measurements = {"area_and_volume": measure_mesh(file.mesh)} if measures else {}
    for patches in generate_variants(file.mesh, settings, name):
        example = make_geometry_example(patches, as_stored) | measurements
        if transfer and level == Level.VERTEX:
            example["original_slots"] = transfer.match_vertices(patches)
        if transfer and settings.attributes:
            example["face_attributes"] = transfer.transfer_attributes(settings.attribute_names, patches)
        if transfer and level == Level.FACE:
            example["original_slots"] = transfer.match_faces(patches)
        if transfer and level == Level.FACE and settings.whole_surface:
            example["face_sources"] = transfer.find_source_polygons(patches)
            example["original_areas"] = transfer.polygon_areas
            example["original_edges"], example["original_edge_geometry"] = transfer.edges
        variants.append(example)
    return PreparedMesh(file if keep_file else None, variants)


def prepare_registered_mesh(mesh: MeshLike) -> PreparedMesh:
    file = read_registered_file(mesh) if isinstance(mesh, str | os.PathLike) else validate_mesh(mesh)
    return PreparedMesh(file._replace(attributes={}), [{"positions": file.mesh.vertices}])
