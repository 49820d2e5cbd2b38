"""A dataset's metadata and its index, which has a line for each source file. docs/formats.md describes both."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from meshmae_preprocess.buckets import reject_unsupported_bucket
from meshmae_preprocess.errors import InputError, retry_io
from meshmae_preprocess.settings import RegisteredSettings, Settings, parse_settings

FORMAT_VERSION = 5
DATASET_NAME, GEOMETRY_NAME = "meshes", "geometry"  # the prefixes of the two kinds of shard
INFO_FILE, METADATA_FILE, INDEX_FILE = "dataset_info.json", "metadata.json", "index.jsonl"
STAGING_DIRECTORY = ".unfinished"


class DatasetMetadata(NamedTuple):
    """The contents of metadata.json. The defaults after `fingerprint` are what formats 1 and 2 imply."""

    settings: Settings | RegisteredSettings
    classes: list[str]
    face_classes: list[int]  # the label values that occur, without the unlabelled value
    fingerprint: str  # changes whenever a record's geometry, labels or split does
    ignore_label: int | None = None
    label_source: str | None = None  # None if discovery chooses it
    face_class_names: Mapping[str, int] = {}  # from a part's name to its label value
    has_features: bool = True
    format_version: int = FORMAT_VERSION

    @property
    def is_registered(self) -> bool:
        return isinstance(self.settings, RegisteredSettings)

    @property
    def is_legacy(self) -> bool:
        return self.format_version < 3

    @property
    def has_geometry_shards(self) -> bool:
        """Whether each TFDS shard has a compact copy. Without features, the TFDS shards are compact themselves."""
        return self.has_features and not self.is_registered and not self.is_legacy

    def has_same_options(self, other: "DatasetMetadata") -> bool:
        """Returns whether a source file gives the same patches and labels in both datasets."""
        return all(getattr(self, name) == getattr(other, name) for name in ("settings", "ignore_label", "label_source"))


class IndexEntry(NamedTuple):
    """One source file. Its records, one for each variant, are consecutive in one shard."""

    file: str
    key: str  # a hash of the file's bytes, its labels and the settings
    split: str
    label: int
    patches: list[int]  # of each variant; for a registered mesh, its vertex count
    face_classes: list[int]
    signature: list[float]  # of an already remeshed file, to find the other variants of its shape
    shape: str = ""  # the first file of the same shape
    shard: str = ""
    first: int = 0  # the position of variant 0 in the shard
    content_key: str = ""  # a hash of the mesh file's bytes alone; empty if `key` is of format 1 or 2
    geometry_key: str = ""  # a hash of the parsed vertices and faces, and the settings
    descriptor: Sequence[float] = ()  # nearly equal for two exports of one mesh
    is_pinned: bool = False  # whether split, class and shape come from format 1 or 2, and stay until the file moves
    has_vertex_labels: bool = False  # whether its face labels were voted from labels of its vertices
    area_and_volume: Sequence[float] = ()  # of the file's own mesh, as `measure_mesh` returns them


def get_geometry_shard(shard: str) -> str:
    """Returns the name of the compact copy of the TFDS shard named `shard`."""
    # TFDS would take a name of its own pattern for a second dataset.
    return GEOMETRY_NAME + shard.removeprefix(DATASET_NAME).replace(".array_record", "") + ".array_record"


def hash_json(value: Any) -> str:
    """Returns 32 hexadecimal digits that identify a JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def read_metadata(directory: epath.Path) -> DatasetMetadata:
    """Reads the metadata of the finished dataset in `directory`, in any format up to `FORMAT_VERSION`."""
    reject_unsupported_bucket(directory, "dataset")
    if not directory.is_dir():
        raise InputError(f"the dataset directory {directory} does not exist")
    if not (directory / INFO_FILE).exists() and (directory / STAGING_DIRECTORY).exists():
        raise InputError(f"{directory} is unfinished; wait for `meshmae-preprocess`, or run it again to complete it")
    if not all((directory / name).exists() for name in (INFO_FILE, METADATA_FILE, INDEX_FILE)):
        raise InputError(f"{directory} contains no dataset; make one with `meshmae-preprocess patches` or `template`")
    return read_metadata_file(directory / METADATA_FILE)


def read_metadata_file(path: epath.Path) -> DatasetMetadata:
    """Reads a metadata.json, whatever the state of the files beside it."""
    data = retry_io(path.read_bytes)
    try:
        fields = json.loads(data)
        if fields["format_version"] <= FORMAT_VERSION:
            stored = fields["settings"]
            fields["settings"] = RegisteredSettings(**stored) if "topology" in stored else parse_settings(stored)
            return DatasetMetadata(**{name: fields[name] for name in DatasetMetadata._fields if name in fields})
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt") from error
    raise InputError(
        f"{path.parent} has format version {fields['format_version']}, and this release reads up to "
        f"{FORMAT_VERSION}; upgrade meshmae-jax"
    )


def encode_metadata(metadata: DatasetMetadata) -> dict[str, Any]:
    """Returns the JSON object of metadata.json."""
    face_class_names = dict(sorted(metadata.face_class_names.items()))
    return metadata._asdict() | {
        "settings": dataclasses.asdict(metadata.settings),
        "face_class_names": face_class_names,
    }


def compute_fingerprint(entries: Iterable[IndexEntry], metadata: DatasetMetadata) -> str:
    """Hashes all that training sees of a dataset. Whether features are stored does not count."""
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(_encode_for_fingerprint(entry, metadata))
    return digest.hexdigest()[:32]


def _encode_for_fingerprint(entry: IndexEntry, metadata: DatasetMetadata) -> bytes:
    if metadata.is_legacy:  # its keys cover the name, the split and the label
        return entry.key.encode()
    return json.dumps([entry.key, entry.file, entry.split, entry.label, entry.shape]).encode()


def read_index(directory: epath.Path, metadata: DatasetMetadata | None = None) -> Iterator[IndexEntry]:
    """Yields the entries of index.jsonl, and then checks them against the fingerprint in `metadata`."""
    metadata = metadata or read_metadata(directory)
    path, digest, is_parsed = directory / INDEX_FILE, hashlib.sha256(), True
    for line in retry_io(path.read_bytes).splitlines():
        try:
            entry = IndexEntry(**json.loads(line))
        except (ValueError, TypeError):
            is_parsed = False
            continue
        digest.update(_encode_for_fingerprint(entry, metadata))
        yield entry
    if not is_parsed or digest.hexdigest()[:32] != metadata.fingerprint:
        reject_updated_dataset(directory, metadata)
        raise InputError(f"{path} is corrupt; run `meshmae-preprocess` again")


def reject_updated_dataset(directory: epath.Path, metadata: DatasetMetadata) -> None:
    """Raises an InputError if the dataset in `directory` is no longer the one that `metadata` describes."""
    is_committing = (directory / STAGING_DIRECTORY).exists() and not (directory / INFO_FILE).exists()
    if is_committing or read_metadata_file(directory / METADATA_FILE) != metadata:
        raise InputError(
            f"the dataset {directory} was updated while this job was reading it; start a new job on the updated "
            "dataset, and update a copy while a job runs"
        )
