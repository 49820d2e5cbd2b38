import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import DATA
from meshmae_jax.data.packing import Layout, pack
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.tasks.pretrain import Pretrain
from meshmae_jax.training.step import Trainer
from model_helpers import make_small_spec


@pytest.fixture(scope="module")
def multi_device_results():
    command = [sys.executable, Path(__file__).with_name("multi_device_step.py")]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(DATA.parent)}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", ["data_parallel", "fsdp"])
def test_step_on_four_devices_matches_one_device(multi_device_results, name):
    actual, expected = multi_device_results[name], multi_device_results["one_device"]
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    error = np.linalg.norm(np.subtract(actual["kernel_changes"], expected["kernel_changes"]))
    assert error < 0.01 * np.linalg.norm(expected["kernel_changes"])
    assert (actual["parameters_per_device"] < 0.5 * expected["parameters_per_device"]) == (name == "fsdp")


@pytest.mark.parametrize("name", ["data_parallel", "fsdp"])
def test_each_of_four_devices_does_quarter_of_muon_work(multi_device_results, name):
    ratio = multi_device_results[name]["muon_flops"] / multi_device_results["one_device"]["muon_flops"]
    assert ratio == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(("dtype", "expected"), [(jnp.float32, "HIGHEST"), (jnp.bfloat16, "DEFAULT")])
def test_step_requests_full_precision_only_for_float32(dtype, expected):
    trainer, seed = Trainer(Pretrain(make_small_spec(depth=1), ComputeConfig(dtype)), optax.sgd(0.1)), np.uint32(0)
    state, batch = jax.eval_shape(trainer.init_state, seed), pack([], Layout(1, 8, 1), trainer.task.spec)
    program = jax.jit(trainer.step).lower(state, batch, seed, np.int32(1)).as_text()
    assert set(re.findall(r"dot_general.*precision = \[(\w+)", program)) == {expected}
