"""A process pool in which a crash or a timeout fails one task and no other.

No permissively licensed library does this. `concurrent.futures` and loky fail every pending task when one worker dies,
and cannot stop a single task; `multiprocessing` also runs the user's `__main__` again in each worker; Pebble is LGPL.

Workers are forks of a server process, so they share its imports and none of the caller's threads. The server kills
them when its socket to the caller closes, which also happens when the caller is killed.
"""

import collections
import contextlib
import importlib
import itertools
import logging.handlers
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple

from meshmae_preprocess.errors import format_error, logger

DEFAULT_TIMEOUT = 1800.0  # seconds for one mesh
TASKS_PER_WORKER = 4  # submitted ahead of the consumer
SERVER_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _run_server; "
    "_run_server(int(sys.argv[1]), sys.argv[2])"
)


class WorkerFailure(NamedTuple):
    """The result of a task whose worker crashed or timed out."""

    cause: str


class _Worker(NamedTuple):
    pid: int
    connection: Connection


def count_available_cores() -> int:
    """Returns the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool:
    """Calls a function on many items in worker processes. Use it in a `with` block, or call `close`.

    A result is the function's value, the exception that it raised, or a `WorkerFailure`. The function must be
    importable from a module other than `__main__`. Each distinct message that workers log to `errors.logger` is logged
    once in this process.

    Args:
        workers: The maximum number of worker processes. They start when tasks need them.
        timeout: The seconds that one task may take.
        preload: A module that the fork server starts to import at once. Pools with the same `preload` share a server,
            so only the first of them waits for the import.
    """

    def __init__(self, workers: int, timeout: float = DEFAULT_TIMEOUT, preload: str = __name__) -> None:
        self.worker_count, self._timeout = workers, timeout
        self._server = _get_server(preload)
        self._threads = ThreadPoolExecutor(workers)  # each waits for one task's result
        self._lock = threading.Lock()
        self._workers: set[_Worker] = set()
        self._idle_workers: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._logged_messages: set[str] = set()
        self._is_closed = False

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills the workers, and cancels the tasks that have not started."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._is_closed = True
            workers = list(self._workers)
        for worker in workers:
            self._stop_worker(worker)

    def submit(self, function: Callable[[Any], Any], item: Any) -> Future[Any]:
        return self._threads.submit(self._run_task, function, item)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], buffer_size: int = 0) -> Iterator[Any]:
        """Yields each item's result, in the order of `items`.

        Workers run ahead of the consumer by at most `buffer_size` items; 0 means four for each worker.
        """
        futures = (self.submit(function, item) for item in items)
        pending = collections.deque(itertools.islice(futures, buffer_size or TASKS_PER_WORKER * self.worker_count))
        try:
            while pending:
                pending[0].result()
                pending.extend(itertools.islice(futures, 1))
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def run(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Yields each item's index and result in the order of completion, so a slow item delays no other."""
        indexed_items = enumerate(items)
        pending: dict[Future[Any], int] = {}
        completed: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        try:
            while True:
                for index, item in itertools.islice(indexed_items, TASKS_PER_WORKER * self.worker_count - len(pending)):
                    future = self.submit(function, item)
                    pending[future] = index
                    future.add_done_callback(completed.put)
                if not pending:
                    return
                future = completed.get()
                yield pending.pop(future), future.result()
        finally:
            for future in pending:
                future.cancel()

    def _run_task(self, function: Callable[[Any], Any], item: Any) -> Any:
        task = pickle.dumps((os.getcwd(), function, item))
        worker = self._acquire_worker()
        deadline = time.monotonic() + self._timeout
        try:
            worker.connection.send_bytes(task)
            while worker.connection.poll(max(0.0, deadline - time.monotonic())):
                message = worker.connection.recv_bytes()
                try:
                    result = pickle.loads(message)
                except Exception as error:  # an exception class whose constructor takes other arguments than it stores
                    result = error
                if not isinstance(result, logging.LogRecord):
                    self._idle_workers.put(worker)
                    return result
                self._log_once(result)
        except (EOFError, OSError):
            return WorkerFailure(f"its worker died ({_describe_exit_code(self._stop_worker(worker))})")
        self._stop_worker(worker)
        return WorkerFailure(f"no result after {self._timeout:g} s")

    def _acquire_worker(self) -> _Worker:
        with contextlib.suppress(queue.Empty):
            # An idle worker sends nothing, so a readable connection means that it has died.
            while (worker := self._idle_workers.get_nowait()).connection.poll():
                self._stop_worker(worker)
            return worker
        worker = self._server.start_worker()
        with self._lock:
            self._workers.add(worker)
        if self._is_closed:
            self._stop_worker(worker)
        return worker

    def _stop_worker(self, worker: _Worker) -> int:
        """Kills `worker` unless another thread has done so, and returns its exit code."""
        with self._lock:
            if worker not in self._workers:
                return -signal.SIGKILL
            self._workers.remove(worker)
        return self._server.stop_worker(worker.pid)

    def _log_once(self, record: logging.LogRecord) -> None:
        with self._lock:
            if record.getMessage() not in self._logged_messages:
                self._logged_messages.add(record.getMessage())
                logger.handle(record)


def _describe_exit_code(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "SIGKILL, most likely out of memory"
    return signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"


class _ForkServer:
    """The caller's handle on a server process. A request is None to start a worker, or the id of one to stop."""

    def __init__(self, preload: str) -> None:
        self._lock = threading.Lock()
        self._connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        # The server and its workers inherit this mask, which leaves Ctrl-C to the caller.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVER_PROGRAM, str(descriptor), preload, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
            child_connection.close()

    def start_worker(self) -> _Worker:
        parent_connection, child_connection = Pipe()
        try:
            with self._lock, child_connection:
                self._connection.send(None)
                send_handle(self._connection, child_connection.fileno(), self.process.pid)
                pid = self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise OSError(f"the workers' fork server died ({_describe_exit_code(self.process.wait())})") from error
        if isinstance(pid, OSError):
            raise OSError(f"cannot start a worker process: {format_error(pid)}")
        return _Worker(pid, parent_connection)

    def stop_worker(self, pid: int) -> int:
        try:
            with self._lock:
                self._connection.send(pid)
                return self._connection.recv()
        except (EOFError, ConnectionError):
            return self.process.wait()


_servers: dict[tuple[int, str], _ForkServer] = {}


def _get_server(preload: str) -> _ForkServer:
    key = os.getpid(), preload  # a fork of this process must not share its connections
    if key not in _servers or _servers[key].process.poll() is not None:
        _servers[key] = _ForkServer(preload)
    return _servers[key]


def _run_server(descriptor: int, preload: str) -> None:
    """Starts and stops workers on request, and kills those that remain when the caller's connection closes."""
    connection = Connection(descriptor)
    with contextlib.suppress(ImportError):  # the first task then returns the error
        importlib.import_module(preload)
    pids: set[int] = set()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if (pid := connection.recv()) is not None:
                pids.remove(pid)
                os.kill(pid, signal.SIGKILL)
                connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            with Connection(recv_handle(connection)) as worker_connection:
                try:
                    pid = os.fork()
                except OSError as error:
                    connection.send(error)
                    continue
                if pid == 0:
                    connection.close()
                    _run_worker(worker_connection)
            pids.add(pid)
            connection.send(pid)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _run_worker(connection: Connection) -> None:
    """Answers tasks until the connection closes, and then exits the process."""
    log_queue: Any = types.SimpleNamespace(put_nowait=connection.send)
    logger.addHandler(logging.handlers.QueueHandler(log_queue))
    try:
        while True:
            connection.send_bytes(_execute_task(connection.recv_bytes()))
    finally:
        os._exit(1)


def _execute_task(task: bytes) -> bytes:
    try:
        working_directory, function, item = pickle.loads(task)
        os.chdir(working_directory)
        return pickle.dumps(function(item))
    except Exception as error:
        try:
            return pickle.dumps(error)
        except Exception:
            return pickle.dumps(RuntimeError(format_error(error)))
