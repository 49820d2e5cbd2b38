"""A value for each mesh file, kept in the user's cache directory until that file changes."""

import contextlib
import hashlib
import os
import pathlib
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from etils import epath

from meshmae_preprocess.errors import InputError, format_error, logger
from meshmae_preprocess.io import list_dependencies

COMMIT_INTERVAL = 2.0  # seconds of work that a killed command loses
LOCK_TIMEOUT = 60.0  # seconds

type Outcome = bytes | str  # a value, or the cause of a failure


def stream_cached(
    key: str, paths: Sequence[str], compute: Callable[[list[str]], Iterable[Outcome]]
) -> Iterator[Outcome]:
    """Yields the outcome for each of `paths`, and passes only new or changed files to `compute`.

    `key` describes all that a value depends on apart from its file. Failures are not cached.
    """
    with _open_database(key) as database:
        # The stamp is read before the file is, so a change during the computation invalidates the value.
        entries = [(os.fsencode(path if "://" in path else os.path.abspath(path)), _read_stamp(path)) for path in paths]
        query = "SELECT value FROM files WHERE path = ? AND stamp = ?"
        cached_rows = [database.execute(query, entry).fetchone() for entry in entries]
        computed = iter(compute([path for path, row in zip(paths, cached_rows, strict=True) if row is None]))
        new_rows: list[tuple[bytes, str | None, bytes]] = []
        commit_time = time.monotonic()
        try:
            for entry, row in zip(entries, cached_rows, strict=True):
                outcome = row[0] if row else next(computed)
                if row is None and isinstance(outcome, bytes):
                    new_rows.append((*entry, outcome))
                if new_rows and time.monotonic() > commit_time + COMMIT_INTERVAL:
                    _insert_rows(database, new_rows)
                    new_rows, commit_time = [], time.monotonic()
                yield outcome
        finally:
            _insert_rows(database, new_rows)


def _insert_rows(database: sqlite3.Connection, rows: Sequence[tuple[bytes, str | None, bytes]]) -> None:
    with database:
        database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", rows)


def _read_stamp(path: str) -> str | None:
    """Returns a text that changes with the file's contents, or None, which matches nothing, if it is unreadable."""
    try:
        if "://" in path:
            status = epath.Path(path).stat()
            return f"{status.length} {status.mtime}"
        files = [path, *list_dependencies(path)] if path.lower().endswith(".gltf") else [path]
        # Unlike the modification time, the status change time cannot be preserved by a copy.
        return repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(os.stat, files)])
    except (OSError, InputError):
        return None


@contextlib.contextmanager
def _open_database(key: str) -> Iterator[sqlite3.Connection]:
    directory = pathlib.Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "meshmae-jax" / "index"
    path = str(directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.sqlite")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        logger.warning(f"the index is not cached: {format_error(error)}; set XDG_CACHE_HOME to a writable directory")
        path = ":memory:"
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT, value BLOB)")
            yield database
    except sqlite3.Error as error:
        raise InputError(f"cannot use the cached index {path}: {error}; delete it, or set XDG_CACHE_HOME") from error
