"""Converts one source file to records. They are staged as files, so that an interrupted run can resume."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from meshmae_preprocess.dataset.copies import compute_mesh_descriptor, compute_point_descriptor
from meshmae_preprocess.dataset.discovery import InputFile, compute_shape_signature, read_vertex_array
from meshmae_preprocess.dataset.examples import VariantAnnotator, get_face_classes, make_geometry_example
from meshmae_preprocess.dataset.keys import SourceKeys, compute_geometry_key, compute_source_keys
from meshmae_preprocess.dataset.metadata import STAGING_DIRECTORY, IndexEntry
from meshmae_preprocess.dataset.records import FIRST_VARIANT_FIELDS, NO_CLASS, Record, decode_record, encode_record
from meshmae_preprocess.dataset.runners import FatalTaskError
from meshmae_preprocess.dataset.shard_reader import RecordRange, ShardReader
from meshmae_preprocess.errors import format_error, retry_io
from meshmae_preprocess.filesystem import write_atomically
from meshmae_preprocess.geometry.measurement import measure_mesh
from meshmae_preprocess.geometry.mesh import Mesh, MeshFile
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.patches import Patches, detect_subdivision_patches
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import RegisteredSettings, Settings
from meshmae_preprocess.template import Template, read_registered_file, read_template, validate_registered_mesh

GEOMETRY_FIELDS = ("vertices", "vertex_ids", "origin", "scale", "as_stored")


class ConversionJob(NamedTuple):
    input_file: InputFile
    settings: Settings | RegisteredSettings
    dataset_directory: str
    # Published records whose patches are reused if the file has this geometry key, or if the key is empty.
    published_records: RecordRange | None = None
    published_geometry_key: str = ""


def convert_file(job: ConversionJob) -> IndexEntry:
    """Stages the records of `job.input_file` under its key, unless they are staged already.

    Returns:
        The fields of the file's index entry that depend on its contents. Its name, split and class are not set.
    """
    keys = compute_source_keys(job.input_file, job.settings)
    if entry := _find_staged_entry(job.dataset_directory, keys.key):
        return entry
    convert = _convert_registered_mesh if isinstance(job.settings, RegisteredSettings) else _convert_to_patches
    entry, records = retry_io(lambda: convert(job, _make_entry(keys)))
    data_path, description_path = _get_staged_paths(job.dataset_directory, keys.key)
    description = json.dumps([entry, [len(record) for record in records]])
    try:
        retry_io(lambda: write_atomically(data_path, b"".join(records)))
        retry_io(lambda: write_atomically(description_path, description.encode()))
    except OSError as error:
        raise FatalTaskError(format_error(error)) from error
    return entry


def describe_published_file(job: ConversionJob) -> IndexEntry:
    """Returns the keys, descriptor and signature that `job.published_records`, of format 1 or 2, lack."""
    assert job.published_records is not None
    entry = _make_entry(compute_source_keys(job.input_file, job.settings))
    record = next(ShardReader().read_range(job.published_records))
    if isinstance(job.settings, RegisteredSettings):
        return _describe_positions(entry, record["positions"])
    mesh = retry_io(lambda: read_mesh_file(job.input_file.path)).mesh
    return _describe_mesh(entry, mesh, job.settings)._replace(signature=_compute_signature(record))


def read_staged_records(dataset_directory: str, key: str) -> Iterator[Record]:
    """Yields the records that `convert_file` staged under `key`."""
    data_path, description_path = _get_staged_paths(dataset_directory, key)
    _, sizes = json.loads(description_path.read_bytes())
    with data_path.open("rb") as file:
        for size in sizes:
            yield decode_record(file.read(size))


def clear_repeated_fields(record: Record) -> Record:
    """Empties the fields that only variant 0 stores."""
    if not record.get("variant"):
        return record
    return record | {name: record[name][:0] for name in FIRST_VARIANT_FIELDS}


def _get_staged_paths(dataset_directory: str, key: str) -> tuple[epath.Path, epath.Path]:
    staging_directory = epath.Path(dataset_directory) / STAGING_DIRECTORY
    return staging_directory / f"{key}.bin", staging_directory / f"{key}.json"


def _find_staged_entry(dataset_directory: str, key: str) -> IndexEntry | None:
    data_path, description_path = _get_staged_paths(dataset_directory, key)
    with contextlib.suppress(OSError, ValueError):  # not staged, or truncated by a power failure
        entry_fields, sizes = json.loads(description_path.read_bytes())
        if sum(sizes) == data_path.stat().length:
            return IndexEntry(*entry_fields)
    return None


def _make_entry(keys: SourceKeys) -> IndexEntry:
    return IndexEntry("", keys.key, "", NO_CLASS, [], [], [], content_key=keys.content_key)


def _convert_to_patches(job: ConversionJob, entry: IndexEntry) -> tuple[IndexEntry, list[bytes]]:
    assert isinstance(job.settings, Settings)
    mesh_file = read_mesh_file(job.input_file.path)
    annotator = VariantAnnotator(job.input_file, mesh_file, job.settings)
    entry = _describe_mesh(entry, mesh_file.mesh, job.settings)
    entry = entry._replace(has_vertex_labels=bool(annotator.labels and annotator.labels.is_from_vertices))
    if job.published_records and job.published_geometry_key in ("", entry.geometry_key):
        variants = ShardReader().read_range(job.published_records, GEOMETRY_FIELDS)
    else:
        variants = _remesh(mesh_file, job.settings, job.input_file.name)

    records, patch_counts = [], []
    for variant, geometry in enumerate(variants):
        # Labels go to the stored, rounded patches, so that they are the same whether or not the patches are reused.
        annotations = annotator.compute_fields(_restore_patches(geometry))
        record = {"variant": variant, **{name: geometry[name] for name in GEOMETRY_FIELDS}, **annotations}
        records.append(encode_record(clear_repeated_fields(record)))
        patch_counts.append(len(record["vertices"]))
        if variant == 0:
            face_classes = get_face_classes(record, job.input_file)
            entry = entry._replace(face_classes=face_classes, signature=_compute_signature(record))
    return entry._replace(patches=patch_counts), records


def _remesh(mesh_file: MeshFile, settings: Settings, name: str) -> Iterator[Record]:
    is_already_remeshed = detect_subdivision_patches(mesh_file.mesh) is not None
    for patches in generate_variants(mesh_file.mesh, settings, name=name):
        geometry = make_geometry_example(patches, is_already_remeshed)
        if not np.isfinite(geometry["vertices"]).all():
            raise FloatingPointError("a vertex of its patches is not finite")
        yield geometry | {"vertices": geometry["vertices"].astype(np.float32)}


def _restore_patches(geometry: Record) -> Patches:
    """Returns a record's patches in the source file's coordinates."""
    vertex_ids = geometry["vertex_ids"].copy()
    unit_vertices = np.zeros((vertex_ids.max() + 1, 3))
    unit_vertices[vertex_ids] = geometry["vertices"]
    return Patches(unit_vertices * geometry["scale"] + geometry["origin"], vertex_ids)


def _describe_mesh(entry: IndexEntry, mesh: Mesh, settings: Settings) -> IndexEntry:
    return entry._replace(
        geometry_key=compute_geometry_key(mesh, settings),
        descriptor=compute_mesh_descriptor(mesh),
        area_and_volume=measure_mesh(mesh),
    )


def _compute_signature(record: Record) -> list[float]:
    return compute_shape_signature(record) if record["as_stored"] else []


def _convert_registered_mesh(job: ConversionJob, entry: IndexEntry) -> tuple[IndexEntry, list[bytes]]:
    template = _read_staged_template(job.dataset_directory, job.settings)
    if job.input_file.array_index is None:
        mesh_file = read_registered_file(job.input_file.path)
    else:
        mesh_file = MeshFile(Mesh(read_vertex_array(job.input_file), template.faces), template.polygon_of_face)
    positions = validate_registered_mesh(mesh_file, template).astype(np.float32)
    return _describe_positions(entry, positions), [encode_record({"positions": positions})]


def _describe_positions(entry: IndexEntry, positions: Float[np.ndarray, "vertices 3"]) -> IndexEntry:
    return entry._replace(patches=[len(positions)], descriptor=compute_point_descriptor(positions.astype(np.float64)))


@functools.lru_cache(1)
def _read_staged_template(dataset_directory: str, _settings: RegisteredSettings) -> Template:
    """Reads the template once in each worker. `_settings` is part of the cache key."""
    return read_template(epath.Path(dataset_directory) / STAGING_DIRECTORY)
