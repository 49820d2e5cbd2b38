import itertools
import os
import signal
import subprocess
import sys
import time

import pytest

from meshmae_preprocess.errors import logger
from meshmae_preprocess.worker_pool import WorkerFailure, WorkerPool


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_pool_isolates_worker_crash_and_timeout():
    with WorkerPool(2, timeout=2) as pool:
        results = dict(pool.run(signal.raise_signal, [signal.SIGCHLD, signal.SIGKILL, signal.SIGCHLD]))
        assert results == {0: None, 1: WorkerFailure("its worker died (SIGKILL, most likely out of memory)"), 2: None}
        assert list(pool.map(time.sleep, [0, 600, 0])) == [None, WorkerFailure("no result after 2 s"), None]


def test_map_returns_values_and_exceptions_in_order():
    with WorkerPool(2) as pool:
        first, error, last = pool.map(int, iter(["1", "x", "3"]))
    assert (first, type(error), last) == (1, ValueError, 3)


def test_map_runs_ahead_of_consumer_by_buffer_size(tmp_path):
    counter = itertools.count()
    with WorkerPool(1) as pool:
        results = pool.map(os.mkdir, (tmp_path / str(index) for index in counter), buffer_size=5)
        next(results)
        wait_until((tmp_path / "5").exists)
    assert next(counter) == 6


def test_pool_forwards_each_log_message_once(caplog):
    with WorkerPool(2) as pool:
        list(pool.map(logger.warning, ["notice"] * 3))
    assert caplog.messages == ["notice"]


def test_pool_does_not_run_unguarded_script_again(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from meshmae_preprocess.worker_pool import WorkerPool\n"
        "print('started', flush=True)\n"
        "print(*WorkerPool(2).map(abs, [-1, -2]))\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert (process.stdout, process.stderr) == ("started\n1 2\n", "")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_busy_worker_dies_with_parent(signal_number):
    task = "import os; print(os.getpid(), flush=True); sum(range(10**13))"  # runs no signal handler and no thread
    program = f"from meshmae_preprocess.worker_pool import WorkerPool; list(WorkerPool(1).map(exec, [{task!r}]))"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        worker_pid = int(parent.stdout.readline())
        parent.send_signal(signal_number)
        try:
            parent.communicate(timeout=60)  # returns once every process that shares the pipe has exited
        except subprocess.TimeoutExpired:
            os.kill(worker_pid, signal.SIGKILL)
            raise
    assert parent.returncode == -signal_number
