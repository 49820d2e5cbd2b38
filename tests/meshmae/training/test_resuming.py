"""Trains in separate processes, to test several hosts, signals and failed writes.

Starting a process and compiling its programs dominate the time, so each process serves as many checks as it can.
"""

import os
import resource
import signal
import sys

import jax
import numpy as np
import pytest

import meshmae_jax
from helpers import (
    SHORT_RUN,
    preprocess,
    read_evaluations,
    read_metric,
    read_probe_scores,
    read_result,
    run_command,
    train,
)
from meshmae_jax import cli
from meshmae_preprocess.procedural import write_starfish
from training_job import PRETRAIN_FIELDS, HostProcesses, TrainingJob, count_logged_steps

TOTAL_STEPS = 60
EMBEDDING_SCRIPT = """
import sys
import meshmae_jax
from meshmae_jax import cli
from meshmae_jax.training.sharding import copy_to_host

cli.main(sys.argv[1:])
batches = meshmae_jax.load_batches(sys.argv[3], meshmae_jax.load(sys.argv[2]), "test", batch_size=8)
[batch] = batches
assert len(batch.labels.addressable_data(0)) == len(batch.labels) / 2
assert sorted(label for label in copy_to_host(batch.labels).flat if label >= 0) == list(range(8))
"""


@pytest.fixture(scope="module")
def baseline_workdir(dataset, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("baseline")
    TrainingJob(dataset, workdir).wait()
    return workdir


def list_checkpoint_steps(workdir):
    return sorted(int(name) for name in os.listdir(workdir / "checkpoints") if name.isdecimal())


def assert_losses_match(workdir, expected_workdir, step_count, tolerance=1e-4):
    assert read_metric(workdir, "step") == list(range(1, step_count + 1))
    np.testing.assert_allclose(read_metric(workdir, "loss"), read_metric(expected_workdir, "loss"), 0, tolerance)


def assert_results_match(workdir, expected_workdir, **tolerance):
    expected = {name: pytest.approx(value, **tolerance) for name, value in read_result(expected_workdir).items()}
    assert read_result(workdir) == expected


def test_run_is_bitwise_unchanged_by_signals_failed_save_and_probes(dataset, baseline_workdir, tmp_path):
    # The checkpoint of step 20 is still being written when step 21 is logged.
    TrainingJob(dataset, tmp_path).send_signal_at_step(21, signal.SIGKILL).wait(-signal.SIGKILL)
    job = TrainingJob(dataset, tmp_path).send_signal_at_step(count_logged_steps(tmp_path) + 2, signal.SIGINT)
    assert "resumes it" in job.wait(130)
    if hasattr(resource, "prlimit"):
        saved_step, job = list_checkpoint_steps(tmp_path)[-1], TrainingJob(dataset, tmp_path)
        resource.prlimit(job.processes[0].pid, resource.RLIMIT_FSIZE, (40_000, 40_000))
        [line] = job.wait(1).splitlines()
        assert "cannot save a checkpoint" in line and list_checkpoint_steps(tmp_path)[-1] == saved_step
    TrainingJob(dataset, tmp_path, eval_every=50).wait()
    assert_losses_match(tmp_path, baseline_workdir, TOTAL_STEPS, tolerance=0)
    assert list(read_evaluations(tmp_path)) == [50, 60]
    actual, expected = (meshmae_jax.load(workdir).params for workdir in (tmp_path, baseline_workdir))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_hosts_stop_together_and_resume_with_other_sharding(dataset, baseline_workdir, tmp_path):
    """Runs data-parallel on two hosts, then with fsdp. In test_bucket.py, SIGTERM arrives during start-up."""
    TrainingJob(dataset, tmp_path, host_count=2).send_signal_at_step(5, signal.SIGTERM).wait(143)
    assert list_checkpoint_steps(tmp_path)[-1] == count_logged_steps(tmp_path) < TOTAL_STEPS

    TrainingJob(dataset, tmp_path, host_count=2, sharding__fsdp=-1, eval_every=TOTAL_STEPS).wait()
    probe_workdir = tmp_path / "probe"
    train("probe", dataset, probe_workdir, init__checkpoint=tmp_path, model__depth=1, probes__all_layers=True)
    [scores] = read_probe_scores(probe_workdir)
    for name in ("knn_mean_class_accuracy", "linear_mean_class_accuracy"):
        assert read_evaluations(tmp_path)[TOTAL_STEPS][f"probe_{name}"] == pytest.approx(float(scores[name]), abs=1e-4)
    assert_losses_match(tmp_path, baseline_workdir, TOTAL_STEPS)
    assert_results_match(tmp_path, baseline_workdir, abs=1e-3)
    train("pretrain", dataset, tmp_path, **PRETRAIN_FIELDS)  # one host restores the sharded checkpoint
    assert_results_match(tmp_path, baseline_workdir, abs=1e-3)


def test_probe_on_two_hosts_matches_one_host(dataset, baseline_workdir, tmp_path):
    fields = {"init__checkpoint": baseline_workdir, "model__depth": 1, "probes__all_checkpoints": True}
    fields |= {"few_shot__shots": 2, "few_shot__episodes": 20}
    TrainingJob(dataset, tmp_path / "actual", host_count=2, task="probe", **fields).wait()
    train("probe", dataset, tmp_path / "expected", **fields)
    assert_results_match(tmp_path / "actual", tmp_path / "expected", abs=1e-4)
    assert read_probe_scores(tmp_path / "actual") == read_probe_scores(tmp_path / "expected")


def test_embed_and_batches_on_two_hosts_match_one_host(dataset, baseline_workdir, tmp_path):
    arguments = ["embed", str(baseline_workdir), str(dataset), "--out"]
    HostProcesses([sys.executable, "-c", EMBEDDING_SCRIPT, *arguments, str(tmp_path / "actual")], host_count=2).wait()
    assert run_command(cli.main, *arguments, tmp_path / "expected") == 0
    actual, expected = (np.load(tmp_path / name / "embeddings.npy") for name in ("actual", "expected"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_shape_model_on_two_hosts_matches_one_host(tmp_path):
    write_starfish(tmp_path / "meshes", 14, 3, rings=8)
    dataset, fields = (
        tmp_path / "dataset",
        SHORT_RUN | {"epochs": 3, "model__variant": "static", "model__kernel_size": 2},
    )
    preprocess("template", tmp_path / "meshes", dataset)
    TrainingJob(dataset, tmp_path / "actual", host_count=2, task="autoencode", **fields).wait()
    train("autoencode", dataset, tmp_path / "expected", **fields)
    assert_losses_match(tmp_path / "actual", tmp_path / "expected", 6)
    assert_results_match(tmp_path / "actual", tmp_path / "expected", rel=2e-3)
