"""The error for unusable input, how a command reports it, and retries of transient I/O errors."""

import contextlib
import errno
import logging
import sys
import time
from collections.abc import Callable, Iterator

# For notices that do not stop a command. Worker processes forward theirs to the parent.
logger = logging.getLogger("meshmae")

RETRY_DELAYS = (0.1, 0.5, 2.0)  # seconds before each further attempt
PERMANENT_ERROR_TYPES = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
PERMANENT_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ELOOP, errno.ENAMETOOLONG)


class InputError(ValueError):
    """A file, directory or setting cannot be used. The message is one line that names the cause."""


def is_transient_error(error: Exception) -> bool:
    """Returns whether `error` is an I/O error that another attempt may not meet, such as EIO or a timeout."""
    if not isinstance(error, OSError) or isinstance(error, PERMANENT_ERROR_TYPES):
        return False
    return error.errno not in PERMANENT_ERROR_CODES


def retry_io[Result](
    operation: Callable[[], Result], is_transient: Callable[[Exception], bool] = is_transient_error
) -> Result:
    """Calls `operation` until it succeeds, at most four times, and returns its result.

    An error for which `is_transient` is false, and the last attempt's error, are raised unchanged.
    """
    for delay in RETRY_DELAYS:
        try:
            return operation()
        except Exception as error:
            if not is_transient(error):
                raise
        time.sleep(delay)
    return operation()


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Returns `count` with its noun, such as "1 mesh" or "1,200 meshes"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def escape_filename(name: str) -> str:
    """Returns a file name as valid text on one line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def format_error(error: BaseException) -> str:
    """Returns the cause of `error` on one line."""
    message = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    message = " ".join(message.split())
    if isinstance(error, MemoryError):
        return f"out of memory: {message}" if message else "out of memory"
    return message if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {message}"


@contextlib.contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Ends a command with one line, where a traceback would only hide the cause."""
    logging.basicConfig(format="%(message)s")  # before absl does, which would prefix each notice with its level
    try:
        yield
    except (InputError, OSError, MemoryError) as error:
        sys.exit(f"error: {format_error(error)}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
