"""The `inspect` command: what a mesh file or a dataset contains, and what is wrong with it."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from meshmae_preprocess.dataset.metadata import DatasetMetadata, IndexEntry, read_index, read_metadata
from meshmae_preprocess.errors import InputError, escape_filename, format_count
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.geometry.topology import (
    compute_face_areas,
    compute_topology,
    count_components_and_genus,
    weld_vertices,
)
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.patches import detect_subdivision_patches
from meshmae_preprocess.remesh.remesher import make_first_variant, measure_coverage, normalize_mesh
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.tables import FAILURES_FILE
from meshmae_preprocess.template import read_template

type Rows = Iterator[tuple[str, str]]
MAX_VALUES_SHOWN = 40


def inspect_path(name: str, settings: Settings) -> Rows:
    """Yields each property's name and value, for a dataset directory or for a mesh file remeshed with `settings`."""
    path = epath.Path(name)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return _inspect_dataset(path) if path.is_dir() else _inspect_mesh(path, settings)


def _inspect_mesh(path: epath.Path, settings: Settings) -> Rows:
    file = read_mesh_file(path)
    unit_mesh, transform = normalize_mesh(file.mesh)
    component_count, boundary_edge_count, non_manifold_edge_count, genus = compute_topology(weld_vertices(unit_mesh))
    triangle_count = len(file.mesh.faces)
    polygons = f" from {file.num_polygons:,} polygons" if file.num_polygons != triangle_count else ""
    yield "vertices", f"{len(file.mesh.vertices):,}"
    yield "triangles", f"{triangle_count:,}{polygons}, {(compute_face_areas(*unit_mesh) == 0).sum():,} without area"
    if stray_count := triangle_count - len(unit_mesh.faces):
        yield "stray triangles", f"{stray_count:,}, far from the rest and left out below"
    yield "size", " x ".join(f"{side:.6g}" for side in np.ptp(unit_mesh.vertices, axis=0) * transform.size)
    yield "components", f"{component_count:,}"
    yield "genus", "none: not a closed manifold" if genus is None else str(genus)
    yield "boundary edges", f"{boundary_edge_count:,}"
    yield "non-manifold edges", f"{non_manifold_edge_count:,}"
    if file.attributes:
        descriptions = [f"{name} (per {attribute.level})" for name, attribute in file.attributes.items()]
        yield "attributes", _format_values(descriptions)
    if stored_patches := detect_subdivision_patches(file.mesh):
        yield "repair", "none: already remeshed, and taken as it is"
        yield "patches", str(len(stored_patches.vertex_ids))
    else:
        yield from _inspect_remeshing(unit_mesh, transform.size, settings)


def _inspect_remeshing(unit_mesh: Mesh, size: float, settings: Settings) -> Rows:
    """`size` converts lengths to the file's units."""
    context, patches = make_first_variant(unit_mesh, settings)
    manifold, _, voxel_size, capped_hole_count, _ = context.surface
    steps = [f"cap {format_count(capped_hole_count, 'small hole')}"] if capped_hole_count else []
    if voxel_size:
        component_count, genus = count_components_and_genus(manifold)
        components = format_count(component_count, "component")
        steps.append(f"wrap in a shell of {components} and genus {genus}, on voxels of {voxel_size * size:.3g}")
    yield "repair", ", then ".join(steps) or "none"
    yield "patches", str(len(patches.vertex_ids))
    yield "coverage", f"{measure_coverage(context, patches, settings):.1%}"


def _inspect_dataset(directory: epath.Path) -> Rows:
    """Ends by reading every record, and raises an InputError if one is corrupt."""
    metadata = read_metadata(directory)
    entries = list(read_index(directory, metadata))
    entries_by_split = collections.defaultdict(list)
    for entry in entries:
        entries_by_split[entry.split].append(entry)
    unit = "vertices" if metadata.is_registered else "patches"
    for split, split_entries in entries_by_split.items():
        sizes = [size for entry in split_entries for size in entry.patches]
        shape_count = len({entry.shape for entry in split_entries})
        yield split, f"{shape_count:,} shapes, {len(sizes):,} records of {min(sizes)} to {max(sizes)} {unit}"
    yield "classes", _format_values(metadata.classes)
    if metadata.is_registered:
        yield "levels", ", ".join(map(str, read_template(directory).level_sizes))
    else:
        names = {value: name for name, value in metadata.face_class_names.items()}
        yield "face classes", _format_values([names.get(value, str(value)) for value in metadata.face_classes])
        yield "ignored label", "none" if metadata.ignore_label is None else str(metadata.ignore_label)
        yield "features", "stored" if metadata.has_features else "not stored"
    yield "settings", ", ".join(f"{name} {value}" for name, value in vars(metadata.settings).items())
    yield "format version", str(metadata.format_version)
    if (directory / FAILURES_FILE).exists():
        yield "failed files", str(len((directory / FAILURES_FILE).read_bytes().splitlines()) - 1)
    _verify_records(directory, entries, metadata)
    yield "shards", f"{len({entry.shard for entry in entries})}, every record verified"


def _verify_records(directory: epath.Path, entries: Sequence[IndexEntry], metadata: DatasetMetadata) -> None:
    from meshmae_preprocess.dataset.shard_reader import ShardReader, locate_records

    reader, field = ShardReader(), "positions" if metadata.is_registered else "vertices"
    for entry in entries:
        for records in locate_records(directory, entry, metadata):
            if [len(record[field]) for record in reader.read_range(records, [field])] != entry.patches:
                raise InputError(f"{records.path} does not match the index at {entry.file}")


def _format_values(values: Sequence[str]) -> str:
    if not values:
        return "none"
    ellipsis = ", ..." if len(values) > MAX_VALUES_SHOWN else ""
    return f"{len(values)}: {escape_filename(', '.join(values[:MAX_VALUES_SHOWN]))}{ellipsis}"
