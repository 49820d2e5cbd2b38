"""Where the per-file and per-shard tasks run: the interface, and the local implementation."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from tqdm import tqdm

from meshmae_preprocess.errors import format_error
from meshmae_preprocess.worker_pool import WorkerFailure, WorkerPool


class FatalTaskError(OSError):
    """A task's error that is no fault of its item, such as a full disk. It stops the whole command."""


@runtime_checkable
class Runner(Protocol):
    def map(self, function: Callable[[Any], Any], items: Sequence[Any], description: str) -> list[Any]:
        """Returns `function`'s value for each of `items`, or a `WorkerFailure` with the cause.

        The value must be JSON-serializable, and a tuple may come back as a list.
        """


class LocalRunner:
    """Runs tasks in a `WorkerPool`, with a progress bar."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], description: str) -> list[Any]:
        results: list[Any] = [None] * len(items)
        progress = tqdm(self._pool.run(function, items), description, len(items), unit="", disable=None, leave=False)
        for index, result in progress:
            results[index] = convert_to_failure(result) if isinstance(result, Exception) else result
        return results


def convert_to_failure(error: Exception) -> WorkerFailure:
    """Returns the result of a task that raised `error`, or raises a `FatalTaskError` again."""
    if isinstance(error, FatalTaskError):
        raise error
    return WorkerFailure(format_error(error))
