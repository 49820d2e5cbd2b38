"""The record of which files in a directory our commands wrote, and from which inputs.

A file's record goes into a journal before the file gets its name, and the journal is merged into the manifest when the
command ends. So whenever a command is killed, each of its files has a record.
"""

import filecmp
import functools
import hashlib
import json
import os
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.filesystem import is_bucket, write_atomically

FORMAT_VERSION = 1
MANIFEST_FILE = ".meshmae-outputs.json"
STAGING_DIRECTORY = ".meshmae-staging"  # contains the journal, and the file that is being written
READ_BYTES = 2**20

type Inputs = dict[str, str]  # from each input's `resolve_input_path` to the name that tables show for it


class OutputRecord(NamedTuple):
    """Describes one output file. The field names are stored."""

    command: str
    model: str  # the fingerprint of the weights; empty if the command uses no model
    inputs: Inputs  # of a table: one for each row, in order
    stem: str  # common to the files of one result; empty for a table
    exclusive: bool  # whether the file reserves its directory for its command
    sha256: str = ""


type Manifest = dict[str, OutputRecord]  # by the file's path relative to the directory


def resolve_input_path(path: epath.PathLike) -> str:
    """Returns the same string for every spelling of a path. A link to a file keeps its own name."""
    if is_bucket(epath.Path(path)):
        return str(path)
    parent, name = os.path.split(path)
    return os.path.join(os.path.realpath(parent), name)


def compute_sha256(path: epath.Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def is_unmodified(path: epath.Path, record: OutputRecord) -> bool:
    return path.exists() and not path.is_dir() and compute_sha256(path) == record.sha256


def read_manifest(directory: epath.Path) -> Manifest:
    """Returns the records of the files that still exist, including those of a command that was killed."""
    manifest = _read_records(directory / MANIFEST_FILE, directory)
    if (directory / STAGING_DIRECTORY).exists():
        for entry in sorted((directory / STAGING_DIRECTORY).glob("entry-*.json")):
            records = _read_records(entry, directory)
            manifest |= {name: record for name, record in records.items() if is_unmodified(directory / name, record)}
    return manifest


def write_manifest(directory: epath.Path, manifest: Manifest) -> None:
    _write_records(directory / MANIFEST_FILE, directory, manifest)


def write_journal_entry(directory: epath.Path, index: int, name: str, record: OutputRecord) -> None:
    """Writes one file for each entry, because an object in a bucket cannot be appended to."""
    _write_records(directory / STAGING_DIRECTORY / f"entry-{index:09}.json", directory, {name: record})


def _resolve_directory(directory: epath.Path) -> str:
    return str(directory) if is_bucket(directory) else os.path.realpath(directory)


def _write_records(path: epath.Path, directory: epath.Path, records: Manifest) -> None:
    files = {name: record._asdict() for name, record in records.items()}
    stored = {"format_version": FORMAT_VERSION, "directory": _resolve_directory(directory), "files": files}
    write_atomically(path, json.dumps(stored).encode())


def _read_records(path: epath.Path, directory: epath.Path) -> Manifest:
    try:
        stored = json.loads(path.read_bytes())
        version, original_directory = stored["format_version"], stored["directory"]
        if version != FORMAT_VERSION:
            raise ValueError(f"format_version is {version}, and this release reads {FORMAT_VERSION}")
        records = {name: OutputRecord(**fields) for name, fields in stored["files"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a valid manifest ({error}); delete it and the outputs beside it") from error

    records = {name: record for name, record in records.items() if _is_inside(name) and (directory / name).exists()}
    current_directory = _resolve_directory(directory)
    if current_directory == original_directory:
        return records
    relocate = functools.cache(lambda path: _relocate_input(path, original_directory, current_directory))
    return {
        name: record._replace(inputs={relocate(path): shown for path, shown in record.inputs.items()})
        for name, record in records.items()
    }


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _relocate_input(path: str, original_directory: str, current_directory: str) -> str:
    """Returns the new path of an input that was moved or copied together with the output directory, or else `path`."""
    candidate = os.path.normpath(os.path.join(current_directory, os.path.relpath(path, original_directory)))
    if os.path.isfile(candidate) and (not os.path.exists(path) or filecmp.cmp(path, candidate, shallow=False)):
        return candidate
    return path
