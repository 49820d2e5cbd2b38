import json
import threading

import pytest
from etils import epath
from etils.epath import gpath

from helpers import read_metric
from meshmae_jax.training import logs
from meshmae_jax.training.logs import MetricWriter


class MockBucket:
    """A local directory whose uploads can block or fail."""

    def __init__(self, directory):
        self.is_reachable, self.upload_started, self.upload_may_end = True, threading.Event(), threading.Event()
        self.upload_may_end.set()
        bucket = self

        class BucketPath(gpath.PosixGPath):
            def write_bytes(self, data):
                bucket.upload_started.set()
                assert bucket.upload_may_end.wait(60)
                if not bucket.is_reachable:
                    raise RuntimeError("HTTP 503")
                return super().write_bytes(data)

        self.workdir = BucketPath(directory)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "is_bucket", lambda path: True)
    monkeypatch.setattr(logs, "UPLOAD_INTERVAL", 0.01)
    monkeypatch.setattr("meshmae_preprocess.errors.RETRY_DELAYS", (0,))
    return MockBucket(tmp_path)


def write_steps(workdir, resumed_step, steps):
    writer = MetricWriter(workdir, resumed_step)
    for step in steps:
        writer.write(step, {"loss": 1 / step})
    writer.close()


def test_metric_writer_drops_repeated_steps_and_incomplete_line(tmp_path):
    lines = [json.dumps({"step": step, "loss": 0.0}) + "\n" for step in (1, 2, 3)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 4, "lo')
    write_steps(epath.Path(tmp_path), 2, [3, 4])
    assert read_metric(tmp_path, "loss") == [0, 0, 1 / 3, 1 / 4]


def test_metric_writer_resumes_on_bucket(bucket, tmp_path):
    write_steps(bucket.workdir, 0, [1, 2, 3])
    write_steps(bucket.workdir, 2, [3, 4])
    assert read_metric(tmp_path, "step") == [1, 2, 3, 4]
    assert all(b"loss" in path.read_bytes() for path in tmp_path.iterdir()) and any(tmp_path.glob("events.*"))


def test_metric_writer_does_not_wait_for_upload(bucket, tmp_path):
    bucket.upload_may_end.clear()
    writer = MetricWriter(bucket.workdir, 0)
    assert bucket.upload_started.wait(60)
    writer.write(1, {"loss": 1.0})
    assert not any(tmp_path.iterdir())
    bucket.upload_may_end.set()
    writer.close()
    assert read_metric(tmp_path, "step") == [1]


def test_metric_writer_repairs_failed_upload_with_next_one(bucket, tmp_path, monkeypatch):
    warning_logged = threading.Event()
    monkeypatch.setattr(logs.logger, "warning", lambda message: "HTTP 503" in message and warning_logged.set())
    bucket.is_reachable = False
    writer = MetricWriter(bucket.workdir, 0)
    writer.write(1, {"loss": 1.0})
    assert warning_logged.wait(60)
    bucket.is_reachable = True
    writer.write(2, {"loss": 0.5})
    writer.close()
    assert read_metric(tmp_path, "step") == [1, 2]
