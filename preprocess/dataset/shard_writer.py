"""Assigns source files to shards, and writes a shard from staged and published records."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

from meshmae_preprocess.dataset.conversion import clear_repeated_fields, read_staged_records
from meshmae_preprocess.dataset.metadata import DATASET_NAME, DatasetMetadata, IndexEntry, get_geometry_shard
from meshmae_preprocess.dataset.records import NON_GEOMETRY_FIELDS, Record, encode_record
from meshmae_preprocess.dataset.shard_reader import RecordRange, ShardReader
from meshmae_preprocess.errors import retry_io
from meshmae_preprocess.features import compute_face_features
from meshmae_preprocess.filesystem import use_local_temporary_file

# A small dataset still has several shards, so that all workers write. With features, a shard takes 10 to 330 MB.
MIN_SHARD_COUNT = 8
MIN_PATCHES_PER_SHARD, MAX_PATCHES_PER_SHARD = 3_000, 100_000
VERTICES_PER_PATCH_SIZE = 256  # this many registered vertices take about as many bytes as a patch
WRITER_OPTIONS = "group_size:1,max_parallelism:1"
# Zstandard removes the vertices that patches share and the labels' repeats. Features would hardly shrink.
COMPRESSED, UNCOMPRESSED = "zstd:3", "uncompressed"


class ShardMember(NamedTuple):
    entry: IndexEntry
    published_records: RecordRange | None  # None if its records are staged


class ShardJob(NamedTuple):
    path: str
    members: list[ShardMember]
    metadata: DatasetMetadata
    dataset_directory: str


def assign_shards(entries: Sequence[IndexEntry], is_registered: bool) -> list[IndexEntry]:
    """Returns `entries` with `shard` and `first` set. Each split's files fill its shards in order."""
    unit = VERTICES_PER_PATCH_SIZE if is_registered else 1
    total_size = sum(sum(entry.patches) for entry in entries)
    capacity = np.clip(total_size / MIN_SHARD_COUNT, unit * MIN_PATCHES_PER_SHARD, unit * MAX_PATCHES_PER_SHARD)
    # These three describe each split's last shard so far.
    shard_indices, sizes, record_counts = (collections.Counter[str]() for _ in range(3))
    locations = []
    for entry in entries:
        if sizes[entry.split] >= capacity:
            shard_indices[entry.split] += 1
            sizes[entry.split] = record_counts[entry.split] = 0
        locations.append((shard_indices[entry.split], record_counts[entry.split]))
        sizes[entry.split] += sum(entry.patches)
        record_counts[entry.split] += len(entry.patches)
    return [
        entry._replace(
            shard=f"{DATASET_NAME}-{entry.split}.array_record-{shard_index:05}-of-{shard_indices[entry.split] + 1:05}",
            first=first,
        )
        for entry, (shard_index, first) in zip(entries, locations, strict=True)
    ]


def write_shard(job: ShardJob) -> None:
    """Writes the TFDS shard `job.path`, and its geometry shard if the dataset has those."""
    retry_io(lambda: _write_shard_files(job))


def _write_shard_files(job: ShardJob) -> None:
    path, metadata = epath.Path(job.path), job.metadata
    if not metadata.has_geometry_shards:
        with _open_writer(path, UNCOMPRESSED if metadata.is_registered else COMPRESSED) as write_record:
            for record in _read_member_records(job):
                record.pop("features", None)
                write_record(record)
        return
    geometry_path = path.with_name(get_geometry_shard(path.name))
    with _open_writer(path, UNCOMPRESSED) as write_record, _open_writer(geometry_path, COMPRESSED) as write_geometry:
        for record in _read_member_records(job):
            if "features" not in record:
                record["features"] = compute_face_features(record["vertices"], record["vertex_ids"])
            write_record(record)
            write_geometry({name: value for name, value in record.items() if name not in NON_GEOMETRY_FIELDS})


def _read_member_records(job: ShardJob) -> Iterator[Record]:
    """Yields the shard's records, under their files' current names and classes."""
    reader = ShardReader()
    for entry, published_records in job.members:
        if published_records:
            records = reader.read_range(published_records)
        else:
            records = read_staged_records(job.dataset_directory, entry.key)
        for record in records:
            yield clear_repeated_fields(record) | {"file": entry.file, "key": entry.key, "label": entry.label}


@contextlib.contextmanager
def _open_writer(path: epath.Path, compression: str) -> Iterator[Callable[[Record], None]]:
    try:
        with use_local_temporary_file(path) as local_path:
            writer = ArrayRecordWriter(local_path, f"{WRITER_OPTIONS},{compression}")
            yield lambda record: writer.write(encode_record(record))
            writer.close()
    except RuntimeError as error:
        raise OSError(f"cannot write {path}: {error}") from error
