"""What earlier runs left in a dataset's directory."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator

from etils import epath

from meshmae_preprocess.buckets import reject_unsupported_bucket
from meshmae_preprocess.dataset.commit import finish_commit
from meshmae_preprocess.dataset.metadata import (
    INFO_FILE,
    METADATA_FILE,
    STAGING_DIRECTORY,
    DatasetMetadata,
    IndexEntry,
    read_index,
    read_metadata_file,
)
from meshmae_preprocess.dataset.records import NO_CLASS
from meshmae_preprocess.dataset.runners import Runner
from meshmae_preprocess.dataset.shard_reader import RecordRange, find_corrupt_ranges, locate_records
from meshmae_preprocess.errors import InputError, retry_io
from meshmae_preprocess.filesystem import is_bucket, list_directory, lock_directory
from meshmae_preprocess.tables import FAILURES_FILE
from meshmae_preprocess.worker_pool import WorkerFailure

SOURCE_FILE = ".source"  # the location of SRC; apart from it, a dataset's bytes do not depend on any path


@dataclasses.dataclass
class PublishedDataset:
    """The dataset that an update starts from."""

    directory: epath.Path
    metadata: DatasetMetadata
    entries: dict[str, IndexEntry]  # by file name
    source_location: str  # empty if unknown
    needs_repair: bool
    corrupt_files: set[str] = dataclasses.field(default_factory=set)  # whose records cannot be read

    def get_class_name(self, entry: IndexEntry) -> str | None:
        return None if entry.label == NO_CLASS else self.metadata.classes[entry.label]

    def locate_records(self, entry: IndexEntry) -> RecordRange:
        """Returns `entry`'s complete records, which are those in its TFDS shard."""
        return locate_records(self.directory, entry, self.metadata)[0]

    def verify_shards(self, runner: Runner) -> None:
        """Reads every record, and updates `corrupt_files` and `needs_repair`. An I/O error is raised."""
        shards: dict[str, dict[str, RecordRange]] = collections.defaultdict(dict)
        for entry in self.entries.values():
            for records in locate_records(self.directory, entry, self.metadata):
                shards[records.path][entry.file] = records
        results = runner.map(find_corrupt_ranges, [list(ranges.values()) for ranges in shards.values()], "verifying")
        for ranges, messages in zip(shards.values(), results, strict=True):
            if isinstance(messages, WorkerFailure):
                raise OSError(f"cannot verify {self.directory}: {messages.cause}")
            for (file, records), message in zip(ranges.items(), messages, strict=True):
                self.needs_repair |= bool(message)
                if message and records == self.locate_records(self.entries[file]):
                    self.corrupt_files.add(file)


def resolve_location(path: epath.Path) -> str:
    """Returns a name of `path` that depends on neither the working directory nor links."""
    return str(path) if is_bucket(path) else os.path.realpath(path)


@contextlib.contextmanager
def open_dataset_directory(directory: epath.Path, is_registered: bool) -> Iterator[PublishedDataset | None]:
    """Creates and locks `directory`, completes an interrupted commit, and yields its dataset if it has one.

    Raises:
        InputError: The directory contains other files, or the other kind of dataset.
    """
    reject_unsupported_bucket(directory, "dataset")
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        try:
            finish_commit(directory)
            published = _read_published_dataset(directory)
            if published and published.metadata.is_registered != is_registered:
                raise InputError(f"{directory} contains the other kind of dataset; choose a new directory")
            yield published
        finally:
            if is_new and not is_bucket(directory) and not any(directory.iterdir()):
                directory.rmdir()


def _read_published_dataset(directory: epath.Path) -> PublishedDataset | None:
    names = {path.name for path in list_directory(directory)}
    if METADATA_FILE not in names or not names & {INFO_FILE, STAGING_DIRECTORY}:
        other_names = [name for name in names if not name.startswith(".") and name != FAILURES_FILE]
        if other_names and STAGING_DIRECTORY not in names:
            raise InputError(
                f"{directory} contains other files, such as {min(other_names)}; choose a new or empty directory"
            )
        return None
    metadata = read_metadata_file(directory / METADATA_FILE)
    source_location = os.fsdecode(retry_io((directory / SOURCE_FILE).read_bytes)) if SOURCE_FILE in names else ""
    published = PublishedDataset(directory, metadata, {}, source_location, needs_repair=INFO_FILE not in names)
    try:
        for entry in read_index(directory, metadata):
            published.entries[entry.file] = entry
    except (InputError, FileNotFoundError):  # the lines that were read are still checked against their records
        published.needs_repair = True
    return published
