"""Replaces a directory's dataset with a complete draft, so that a crash at any moment loses neither.

The draft is written under the staging directory. A journal then lists its files, and they move into the dataset's
directory. Before the journal exists, the old dataset is intact; after that, `finish_commit` can always complete.
"""

import collections
import contextlib
import io
import json
import os
from collections.abc import Sequence

import tensorflow_datasets as tfds
from etils import epath

from meshmae_preprocess.dataset.metadata import (
    DATASET_NAME,
    GEOMETRY_NAME,
    INDEX_FILE,
    INFO_FILE,
    STAGING_DIRECTORY,
    DatasetMetadata,
    IndexEntry,
    encode_metadata,
)
from meshmae_preprocess.dataset.records import make_tfds_features
from meshmae_preprocess.errors import retry_io
from meshmae_preprocess.filesystem import is_bucket, list_directory, write_atomically

JOURNAL_FILE = "journal"
# The files of an earlier dataset that the draft may have no replacement for.
OBSOLETE_PATTERNS = (f"{DATASET_NAME}-*.array_record-*", f"{GEOMETRY_NAME}-*.array_record", "label.labels.txt")


def get_draft_directory(directory: epath.Path) -> epath.Path:
    """Returns where the next version of the dataset in `directory` is written."""
    return directory / STAGING_DIRECTORY / "draft"


def write_description(draft_directory: epath.Path, entries: Sequence[IndexEntry], metadata: DatasetMetadata) -> None:
    """Writes the index, the metadata and TFDS's own files beside the draft's shards."""
    with (draft_directory / INDEX_FILE).open("w") as index_file:
        for entry in entries:
            index_file.write(json.dumps(entry._asdict()) + "\n")
    shard_lengths: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for entry in entries:
        shard_lengths[entry.split][entry.shard] += len(entry.patches)
    split_infos = []
    for split, lengths in shard_lengths.items():
        byte_count = sum((draft_directory / shard).stat().length for shard in lengths)
        split_infos.append(tfds.core.SplitInfo(split, list(lengths.values()), byte_count))
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints its progress
        tfds.folder_dataset.write_metadata(
            data_dir=draft_directory,
            features=make_tfds_features(metadata),
            split_infos=split_infos,
            check_data=False,
            metadata=tfds.core.MetadataDict(encode_metadata(metadata)),
        )


def commit_draft(directory: epath.Path) -> None:
    """Makes the complete draft the dataset in `directory`, and removes the staging directory."""
    draft_paths = sorted(list_directory(get_draft_directory(directory)))
    if (directory / INDEX_FILE).exists() and not is_bucket(directory):
        for path in draft_paths:  # a power failure must not lose the draft once the old shards are gone
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    journal = json.dumps([path.name for path in draft_paths])
    write_atomically(directory / STAGING_DIRECTORY / JOURNAL_FILE, journal.encode())
    finish_commit(directory)


def finish_commit(directory: epath.Path) -> None:
    """Completes a commit that has written its journal. Without one it does nothing."""
    journal_path = directory / STAGING_DIRECTORY / JOURNAL_FILE
    try:  # `exists` would turn an I/O error into "no journal", and the draft would be discarded
        draft_names = set(json.loads(retry_io(journal_path.read_bytes)))
    except FileNotFoundError:
        return
    retry_io(lambda: _move_draft(directory, draft_names))
    journal_path.unlink()
    remove_staging_directory(directory)


def remove_staging_directory(directory: epath.Path) -> None:
    """Removes the staged records and the draft, if there are any."""
    (directory / STAGING_DIRECTORY).rmtree(missing_ok=True)


def _move_draft(directory: epath.Path, draft_names: set[str]) -> None:
    # No reader opens a dataset without the info file, so it is removed first and replaced last.
    remaining_paths = sorted(list_directory(get_draft_directory(directory)), key=lambda path: path.name == INFO_FILE)
    if not remaining_paths:
        return
    (directory / INFO_FILE).unlink(missing_ok=True)
    for path in list_directory(directory):
        if path.name not in draft_names and any(map(path.match, OBSOLETE_PATTERNS)):
            path.unlink()
    for path in remaining_paths:
        path.replace(directory / path.name)
