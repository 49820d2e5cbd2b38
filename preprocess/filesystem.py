"""Listings, atomic writes and locks, for local directories and buckets."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator

from etils import epath

from meshmae_preprocess.errors import InputError


def is_bucket(path: epath.Path) -> bool:
    return "://" in str(path)


def get_file_id(path: epath.Path) -> object:
    """Returns a value that is equal for two names of one file, through links and in any letter case."""
    if is_bucket(path) or not path.exists():
        return str(path)
    status = os.stat(path)
    return status.st_dev, status.st_ino


def list_bucket_directory(directory: epath.Path) -> dict[str, bool]:
    """Returns whether each child of `directory` is a directory itself, by name, with one request for each page."""
    import fsspec

    filesystem, key = fsspec.url_to_fs(str(directory))
    try:
        entries = filesystem.ls(key, detail=True)
    except FileNotFoundError:  # a bucket has no empty directories
        return {}
    # A directory that was made in the Cloud console contains a placeholder with its own name.
    names = {entry["name"].rstrip("/")[len(key) + 1 :]: entry["type"] == "directory" for entry in entries}
    return {name: is_directory for name, is_directory in names.items() if name}


def list_directory(directory: epath.Path) -> list[epath.Path]:
    """Returns the children of a local directory, or of one in a bucket."""
    if is_bucket(directory):
        return [directory / name for name in list_bucket_directory(directory)]
    return list(directory.iterdir())


@contextlib.contextmanager
def use_local_temporary_file(path: epath.Path) -> Iterator[str]:
    """Yields a local file name for a library that cannot write to buckets, and then copies that file to `path`."""
    if not is_bucket(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        local_path = epath.Path(temporary_directory) / path.name
        yield str(local_path)
        local_path.copy(path, overwrite=True)


@contextlib.contextmanager
def attribute_errors_to(path: epath.Path) -> Iterator[None]:
    """Makes an OSError name `path`, and not the temporary file that was being written for it."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_atomically(path: epath.Path, data: bytes) -> None:
    """Writes `data` so that a reader sees either the old file or the complete new one."""
    if is_bucket(path):  # an upload is atomic, and a rename is not
        path.write_bytes(data)
        return
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with attribute_errors_to(path):
            temporary_path.write_bytes(data)
            temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def lock_directory(directory: epath.Path, blocking: bool = False) -> Iterator[None]:
    """Excludes other commands on this machine from `directory`, until the block or the process ends.

    If another command has the lock, this waits when `blocking` is true, and raises an InputError otherwise.
    """
    if is_bucket(directory):
        yield
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{directory} is in use by another run") from None
        except OSError:
            pass  # Network file systems cannot lock a directory.
        yield
    finally:
        os.close(descriptor)
