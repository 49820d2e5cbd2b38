"""Runs the commands on a mock of gs://bucket."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from helpers import EQUAL_PATCHES, preprocess, read_metric, read_result, run_command, train
from meshmae_preprocess import cli
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.procedural import write_shapes
from training_job import PRETRAIN_FIELDS, TrainingJob

pytest.importorskip("gcsfs")
from bucket_mock import MockBucket, can_create_namespace

pytestmark = pytest.mark.skipif(not can_create_namespace(), reason="the mock needs a network namespace")

PREPROCESS = (sys.executable, "-m", "meshmae_preprocess.cli")
PATCH_FLAGS = ("--variants", "1", *EQUAL_PATCHES)
DATASET, WORKDIR = "gs://bucket/dataset", "gs://bucket/run"


@pytest.fixture
def bucket(tmp_path_factory):
    return MockBucket(tmp_path_factory.mktemp("bucket"))


def run_in_namespace(prefix, *command):
    return subprocess.run([*prefix, *command], capture_output=True, text=True, timeout=600)


def test_preempted_run_on_unreliable_bucket_matches_local_run(bucket, tmp_path):
    write_shapes(tmp_path / "meshes", train=1, test=1)
    bucket.upload_directory(tmp_path / "meshes", "meshes")
    for name in ("meshes/", "meshes/chair/", "dataset/", "run/"):  # as the Cloud console creates directories
        bucket.get_path(name).touch()
    fields = {"epochs": 8, "checkpoint_every": 100, "optimizer__name": "adamw"}
    with bucket.serve(failure_period=60) as prefix:  # each failure costs a second or more of back-off
        result = run_in_namespace(prefix, *PREPROCESS, "patches", "gs://bucket/meshes", DATASET, *PATCH_FLAGS)
        assert result.returncode == 0, result.stderr
        job = TrainingJob(DATASET, WORKDIR, host_count=2, prefix=prefix, **fields)
        job.send_signal_when(bucket.get_path("run/config.json").exists, signal.SIGTERM).wait(143)
        assert bucket.list_names("run/checkpoints/") and not bucket.list_names("run/checkpoints/8/")
        TrainingJob(DATASET, WORKDIR, host_count=2, prefix=prefix, **fields).wait()
        probe_fields = {"init__checkpoint": WORKDIR, "model__depth": 1}
        TrainingJob(DATASET, "gs://bucket/probe", task="probe", prefix=prefix, **probe_fields).wait()

    preprocess("patches", tmp_path / "meshes", tmp_path / "dataset", *PATCH_FLAGS)
    for path in (tmp_path / "dataset").glob("*.array_record*"):
        assert bucket.get_path(f"dataset/{path.name}").read_bytes() == path.read_bytes()
    train("pretrain", tmp_path / "dataset", tmp_path / "run", **PRETRAIN_FIELDS | fields)
    losses = [json.loads(line)["loss"] for line in bucket.get_path("run/metrics.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(losses, read_metric(tmp_path / "run", "loss"), atol=1e-4)
    train("probe", tmp_path / "dataset", tmp_path / "probe", **probe_fields | {"init__checkpoint": tmp_path / "run"})
    actual = json.loads(bucket.get_path("probe/result.json").read_text())
    assert actual == {name: pytest.approx(value, abs=1e-3) for name, value in read_result(tmp_path / "probe").items()}


def test_listing_takes_one_request_for_each_page(bucket):
    for index in range(2500):
        bucket.get_path(f"meshes/{index}.obj").touch()
    script = (
        "from etils import epath; from meshmae_preprocess.dataset.discovery.listing import list_files;"
        "print(len(list_files(epath.Path('gs://bucket/meshes')).meshes))"
    )
    with bucket.serve() as prefix:
        assert run_in_namespace(prefix, sys.executable, "-c", script).stdout == "2500\n"
    assert bucket.count_requests() < 10


def test_denied_read_is_not_reported_as_missing_directory(bucket, tmp_path):
    with bucket.serve() as prefix:
        result = run_in_namespace(prefix, *PREPROCESS, "patches", "gs://private/meshes", tmp_path / "dataset")
    [line] = result.stderr.splitlines()
    assert "Forbidden" in line and "private" in line


def test_dataset_and_workdir_in_other_bucket_are_rejected(monkeypatch, tmp_path, meshes):
    monkeypatch.setattr(cli, "prepare_buckets", lambda arguments: None)  # as if s3fs were installed
    assert "a dataset cannot be stored at s3://" in run_command(cli.main, "patches", meshes, "s3://bucket/dataset")
    with pytest.raises(InputError, match="a workdir cannot be stored at az://"):
        train("pretrain", tmp_path, "az://bucket/run")
