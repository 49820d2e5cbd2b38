"""Writes metrics.jsonl and TensorBoard events, with each step once however often the run restarts."""

import contextlib
import json
import pathlib
import sys
import tempfile
import threading
import time

from etils import epath

from meshmae_jax.training.workdir import METRICS_FILE
from meshmae_preprocess.errors import format_error, logger, retry_io
from meshmae_preprocess.filesystem import is_bucket, write_atomically

# tensorboardX imports PyTorch if it can, which takes a second and loads a second set of CUDA libraries.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
finally:
    if sys.modules["torch"] is None:
        del sys.modules["torch"]

UPLOAD_INTERVAL = 10.0  # seconds


class MetricWriter:
    """Appends to the logs in `workdir`, after dropping the steps beyond `resumed_step`, which will run again."""

    def __init__(self, workdir: epath.Path, resumed_step: int) -> None:
        previous_lines = retry_io(lambda: _read_lines(workdir / METRICS_FILE))
        # The last line is incomplete if the process was killed while writing it.
        kept_lines = [line for line in previous_lines if line.endswith("}\n")]
        kept_lines = [line for line in kept_lines if json.loads(line)["step"] <= resumed_step]

        self._uploader = _BackgroundUploader(workdir) if is_bucket(workdir) else None
        directory = epath.Path(self._uploader.local_directory) if self._uploader else workdir
        self._metrics_path = directory / METRICS_FILE
        with self._lock_files():
            write_atomically(self._metrics_path, "".join(kept_lines).encode())
            # SummaryWriter is unsuitable: its thread dies on a full disk, and the next write then blocks forever.
            self._events = EventsWriter(str(directory / "events"))
            self._write_event(resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        with self._lock_files():
            with self._metrics_path.open("a") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")
            self._write_event(step, summary=Summary(value=scalars))

    def close(self) -> None:
        self._events.close()
        if self._uploader:
            self._uploader.close()

    def _lock_files(self) -> contextlib.AbstractContextManager[object]:
        return self._uploader.lock if self._uploader else contextlib.nullcontext()

    def _write_event(self, step: int, **contents: object) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **contents))
        self._events.flush()


def _read_lines(path: epath.Path) -> list[str]:
    try:
        return path.read_text().splitlines(keepends=True)
    except FileNotFoundError:
        return []


class _BackgroundUploader:
    """Copies the files of a temporary directory to a bucket, periodically and when it is closed.

    An object cannot be appended to, so each upload replaces it. A failed upload is therefore repaired by the next.
    """

    def __init__(self, remote_directory: epath.Path) -> None:
        self._remote_directory = remote_directory
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.local_directory = pathlib.Path(self._temporary_directory.name)
        self.lock = threading.Lock()  # writers acquire it, so that no upload contains part of a record
        self._uploaded_sizes: dict[str, int] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._upload_periodically, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._upload_or_warn()
        self._temporary_directory.cleanup()

    def _upload_periodically(self) -> None:
        while not self._closed.wait(UPLOAD_INTERVAL):
            self._upload_or_warn()

    def _upload_or_warn(self) -> None:
        try:
            retry_io(self._upload_changed_files, is_transient=lambda _: True)
        except Exception as error:  # each storage client has its own error types, and logs must not end a run
            logger.warning(f"cannot upload the logs to {self._remote_directory}: {format_error(error)}")

    def _upload_changed_files(self) -> None:
        with self.lock:
            contents = {path.name: path.read_bytes() for path in self.local_directory.iterdir()}
        for name, data in contents.items():
            if len(data) != self._uploaded_sizes.get(name):
                (self._remote_directory / name).write_bytes(data)
                self._uploaded_sizes[name] = len(data)
