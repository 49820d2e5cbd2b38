"""Reduces the errors of Orbax and TensorStore, which have many types and pages of detail, to their cause."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator

from etils import epath

from meshmae_preprocess.errors import InputError, format_error, retry_io
from meshmae_preprocess.filesystem import is_bucket

MAX_CAUSE_LENGTH = 200  # characters
# The TensorStore messages that prove corruption, unless the operating system reported an error.
CORRUPTION_BY_PREFIX = {
    "OUT_OF_RANGE:": "a file is truncated",
    "DATA_LOSS:": "a file fails its checksum",
    "NOT_FOUND:": "a file is missing",
    "FAILED_PRECONDITION: Error reading": "an array cannot be decoded",
}


@contextlib.contextmanager
def wrap_save_errors(directory: epath.Path) -> Iterator[None]:
    """Converts any error into an InputError that names its cause on one line."""
    try:
        yield
    except Exception as error:
        cause = format_error(_find_root_cause(error))[:MAX_CAUSE_LENGTH]
        raise InputError(f"cannot save a checkpoint in {directory}: {cause}") from error


def read_with_retries[Result](checkpoint: epath.Path, read: Callable[[], Result], advice: str = "") -> Result:
    """Returns `read()`, or raises an InputError with the cause of its last failure.

    Every error is retried, because Orbax reports a failed `stat` call as a missing file. The message calls
    `checkpoint` corrupt, and includes `advice`, only if the error proves that.
    """
    try:
        return retry_io(read, is_transient=lambda _: True)
    except Exception as error:
        listing_error = None if is_bucket(checkpoint) else _find_listing_error(checkpoint)
        cause = listing_error or _find_root_cause(error)
        if not listing_error and (corruption := _describe_corruption(cause)):
            message = f"the checkpoint {checkpoint} is corrupt: {corruption}" + (f"; {advice}" if advice else "")
        else:
            message = f"cannot read the checkpoint {checkpoint}: {format_error(cause)[:MAX_CAUSE_LENGTH]}"
        raise InputError(message) from error


def _find_listing_error(checkpoint: epath.Path) -> OSError | None:
    """Returns the error that makes a directory of `checkpoint` unreadable, if there is one."""
    errors: list[OSError] = []
    for _ in checkpoint.walk(on_error=errors.append):
        pass
    return errors[0] if errors else None


def _find_root_cause(error: BaseException) -> BaseException:
    """Returns the first error of a chain, as an OSError if TensorStore's message contains an errno."""
    while error.__cause__:
        error = error.__cause__
    if match := re.search(r"os_error_code='(\d+)'", str(error)):
        return OSError(int(match[1]), os.strerror(int(match[1])))
    return error


def _describe_corruption(cause: BaseException) -> str | None:
    """Returns the kind of corruption that `cause` proves, or None if the stored files may be intact."""
    if isinstance(cause, FileNotFoundError):
        return "a file is missing"
    if isinstance(cause, json.JSONDecodeError | UnicodeDecodeError):
        return "a metadata file is not valid JSON"
    return next((kind for prefix, kind in CORRUPTION_BY_PREFIX.items() if str(cause).startswith(prefix)), None)
