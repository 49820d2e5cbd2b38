"""Converts SIGTERM and SIGINT into a stop at a step on which all hosts agree."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

# JAX's preemption service stops the hosts when their counter equals the highest value that it has seen, plus 1. For a
# signal during start-up that is 1, which the step number of a resumed run never equals. So the counter counts the
# calls in this process.
_sync_point_counter = itertools.count(1)


class TrainingInterrupted(Exception):
    """A signal ended the run early, after it saved a checkpoint."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"stopped after step {step}, with a checkpoint; the same command resumes it")
        self.exit_status = 128 + signal_number


@contextlib.contextmanager
def install_signal_handlers() -> Iterator[Callable[[], int]]:
    """Yields a function that returns the number of the signal that requests a stop, or 0. Call it once per step."""
    if jax.process_count() > 1:  # jax.distributed handles SIGTERM, and notifies every host
        yield _poll_preemption_service
        return
    received_signal = 0

    def record_signal(signal_number: int, _: object) -> None:
        nonlocal received_signal
        received_signal = signal_number
        signal.signal(signal_number, previous_handlers[signal_number])  # a second signal takes effect immediately

    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may install handlers
    signal_numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
    previous_handlers = {int(number): signal.getsignal(number) or signal.SIG_DFL for number in signal_numbers}
    for signal_number in previous_handlers:
        signal.signal(signal_number, record_signal)
    try:
        yield lambda: received_signal
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _poll_preemption_service() -> int:
    return signal.SIGTERM if multihost_utils.reached_preemption_sync_point(next(_sync_point_counter)) else 0
