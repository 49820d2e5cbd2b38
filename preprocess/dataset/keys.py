"""Hashes that tell whether a source file's records are up to date. No hash depends on the file's name or class."""

import dataclasses
import hashlib
from typing import NamedTuple

import numpy as np
from etils import epath

from meshmae_preprocess.dataset.discovery import InputFile, read_vertex_array
from meshmae_preprocess.dataset.metadata import IndexEntry, hash_json
from meshmae_preprocess.errors import retry_io
from meshmae_preprocess.filesystem import get_file_id
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.io import check_file_size, list_dependencies
from meshmae_preprocess.settings import CLOSED_REMESHER_VERSION, RegisteredSettings, Settings

# What the keys of formats 1 and 2 covered.
LEGACY_REMESHER_VERSION = 1
LEGACY_LABEL_SUFFIXES = (".seg", ".txt", ".npy", ".json")
LEGACY_SETTINGS = ("variants", "min_patches", "max_patches", "seed", "proxy_faces", "topology")


class SourceKeys(NamedTuple):
    """The first two fields are those of `IndexEntry`."""

    key: str
    content_key: str
    legacy_hashes: list[str]  # the suffix and hash of the mesh file, and of each label file that formats 1 and 2 read
    has_other_labels: bool  # whether it has a label file that formats 1 and 2 did not read


def compute_source_keys(
    input_file: InputFile, settings: Settings | RegisteredSettings, with_legacy: bool = False
) -> SourceKeys:
    """Hashes the bytes of `input_file` and its label files. The last two fields are empty unless `with_legacy`."""
    path = epath.Path(input_file.path)
    if input_file.array_index is None:
        mesh_hash = _hash_file(path)
        content_key = hash_json([path.suffix.lower(), mesh_hash, *map(_hash_file, list_dependencies(path))])
    else:
        content_key = mesh_hash = _hash_arrays(read_vertex_array(input_file))
    label_paths = [epath.Path(label_path) for label_path in input_file.label_paths]
    label_hashes = [[label_path.suffix.lower(), _hash_file(label_path)] for label_path in label_paths]
    key = hash_json([_describe_settings(settings), content_key, label_hashes, input_file.label_spec])
    if not with_legacy:
        return SourceKeys(key, content_key, [], False)

    legacy_label_paths = _find_legacy_label_files(path)
    legacy_hashes = [path.suffix, mesh_hash]
    for label_path in legacy_label_paths.values():
        legacy_hashes += [label_path.suffix, _hash_file(label_path)]
    has_other_labels = any(get_file_id(label_path) not in legacy_label_paths for label_path in label_paths)
    return SourceKeys(key, content_key, legacy_hashes, has_other_labels)


def compute_geometry_key(mesh: Mesh, settings: Settings) -> str:
    """Hashes all that the patches depend on. Labels inside the mesh file do not change it."""
    return hash_json([_describe_settings(settings), _hash_arrays(mesh.vertices, mesh.faces)])


def compute_legacy_key(entry: IndexEntry, settings: Settings | RegisteredSettings, legacy_hashes: list[str]) -> str:
    """Returns the key that formats 1 and 2 gave to files with `legacy_hashes`, under `entry`'s name and class."""
    values = {name: value for name, value in dataclasses.asdict(settings).items() if name in LEGACY_SETTINGS}
    return hash_json([LEGACY_REMESHER_VERSION, entry.file, entry.split, entry.label, values, *legacy_hashes])


def _describe_settings(settings: Settings | RegisteredSettings) -> dict[str, object]:
    """Omits the settings that have their default, so that adding a field to `Settings` changes no key."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    defaults["remesher_version"] = CLOSED_REMESHER_VERSION
    values = {name: value for name, value in sorted(vars(settings).items()) if value != defaults[name]}
    return {"remesher_version": CLOSED_REMESHER_VERSION, **values}


def _find_legacy_label_files(mesh_path: epath.Path) -> dict[object, epath.Path]:
    """Returns the files by their id, which merges two spellings of one name on a case-insensitive file system."""
    suffixes = [spelling for suffix in LEGACY_LABEL_SUFFIXES for spelling in (suffix, suffix.upper())]
    return {get_file_id(path): path for path in sorted(map(mesh_path.with_suffix, suffixes)) if path.exists()}


def _hash_file(path: epath.Path) -> str:
    def hash_bytes() -> str:
        check_file_size(path)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return retry_io(hash_bytes)


def _hash_arrays(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
