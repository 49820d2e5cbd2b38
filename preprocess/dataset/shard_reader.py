"""Reads records from shards, and tells corruption from I/O errors."""

import functools
import re
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from array_record.python.array_record_module import ArrayRecordReader
from etils import epath

from meshmae_preprocess.dataset.metadata import DatasetMetadata, IndexEntry, get_geometry_shard
from meshmae_preprocess.dataset.records import (
    IDENTITY_FIELDS,
    Record,
    compute_record_ids,
    decode_record,
    fill_missing_fields,
    has_record_id,
)
from meshmae_preprocess.errors import InputError, retry_io

READER_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"  # for random access
# ArrayRecord raises RuntimeError for every failure. These messages mean that the file itself is wrong.
CORRUPTION_MESSAGE = re.compile(
    r"(Corrupted|Invalid|Truncated) Riegeli|at least 64KB|out of bound|Failed to parse|magic|No such file|NOT_FOUND"
)


class CorruptShardError(InputError):
    """A shard is missing, or does not contain the records that the index declares."""


class RecordRange(NamedTuple):
    """The records of one source file."""

    path: str  # of the shard
    first: int
    record_ids: list[int]


def get_record_ids(entry: IndexEntry, metadata: DatasetMetadata) -> list[int]:
    """Returns the id that each of `entry`'s records must have."""
    key = "" if metadata.is_legacy else entry.key
    return compute_record_ids(entry.file, key, entry.label, range(len(entry.patches)))


def locate_records(directory: epath.Path, entry: IndexEntry, metadata: DatasetMetadata) -> list[RecordRange]:
    """Returns `entry`'s records in its TFDS shard, and then those in its geometry shard if there is one."""
    shards = [entry.shard, get_geometry_shard(entry.shard)] if metadata.has_geometry_shards else [entry.shard]
    return [RecordRange(str(directory / shard), entry.first, get_record_ids(entry, metadata)) for shard in shards]


class ShardReader:
    """Random access to records, from any thread. The `max_open_shards` most recently used shards stay open."""

    def __init__(self, max_open_shards: int = 2) -> None:
        self._get_shard = functools.lru_cache(max_open_shards)(_Shard)

    def read(self, path: str, position: int, record_id: int, names: Iterable[str] | None = None) -> Record:
        """Returns the fields `names`, with the `IDENTITY_FIELDS`, of the record at `position` in the shard `path`.

        Raises:
            CorruptShardError: The shard is missing, a hash is wrong, or the record does not have `record_id`.
            OSError: Any other error that outlasts the retries.
        """
        data = retry_io(lambda: self._get_shard(path).read(position))
        record = decode_record(data, None if names is None else {*names, *IDENTITY_FIELDS})
        if not has_record_id(record, record_id):
            raise _make_corruption_error(path, f"record {position} is not the one in the index")
        return fill_missing_fields(record)

    def read_range(self, records: RecordRange, names: Iterable[str] | None = None) -> Iterator[Record]:
        """Yields the fields `names` of each of `records`."""
        for position, record_id in enumerate(records.record_ids, records.first):
            yield self.read(records.path, position, record_id, names)


class _Shard:
    """One ArrayRecord reader, which all threads share: opening it in a bucket fetches a footer of up to 1 MB."""

    def __init__(self, path: str) -> None:
        self._path, self._lock = path, threading.Lock()
        self._reader: ArrayRecordReader | None = None

    def read(self, position: int) -> bytes:
        try:
            with self._lock:
                if (reader := self._reader) is None:
                    reader = self._reader = ArrayRecordReader(self._path, READER_OPTIONS, file_reader_buffer_size=2**15)
            return reader.read([position])[0]
        except RuntimeError as error:
            self._reader = None  # the next attempt opens the shard again
            cause = str(error).replace(self._path, "it").partition(";")[0]
            if CORRUPTION_MESSAGE.search(cause):
                raise _make_corruption_error(self._path, cause.partition(" (")[0]) from error
            raise OSError(f"cannot read the shard {self._path}: {cause}") from error


def _make_corruption_error(path: str, cause: str) -> CorruptShardError:
    return CorruptShardError(f"the shard {path} is missing or corrupt ({cause}); run `meshmae-preprocess` again")


def find_corrupt_ranges(ranges: list[RecordRange]) -> list[str]:
    """Reads every record in `ranges`. Returns for each range what is wrong with it, or an empty string."""
    reader, messages = ShardReader(), []
    for records in ranges:
        try:
            list(reader.read_range(records, names=()))
            messages.append("")
        except CorruptShardError as error:
            messages.append(str(error))
    return messages
