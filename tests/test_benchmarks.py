"""Checks that the benchmarks run and that their baseline computes the same function. Nothing is timed."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from meshmae_jax.data.inputs import make_example_keys
from meshmae_jax.data.packing import Layout, pack
from meshmae_jax.models.meshmae import OFFSET_SCALE
from meshmae_jax.tasks.pretrain import Pretrain
from model_helpers import BLOB_PATCHES, make_small_spec, read_blob_example

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def convert_params(params):
    from torch_meshmae import get_torch_name

    state = {get_torch_name(name, depth=2): np.array(value).T for name, value in flatten_dict(params, sep=".").items()}
    return {name: value * (OFFSET_SCALE if name.startswith("offsets") else 1) for name, value in state.items()}


@pytest.mark.parametrize("tuned", [False, True])
def test_torch_baseline_gives_same_loss_on_same_weights(tuned):
    torch = pytest.importorskip("torch")
    from torch_meshmae import MeshMae

    task = Pretrain(make_small_spec(features="raw", locality=0.0, decoder_attention="self"))
    batch = pack([[read_blob_example()]], Layout(1, BLOB_PATCHES, 1), task.spec)
    params, keys = jax.jit(task.init_params)(jax.random.key(0)), make_example_keys(jax.random.key(1), batch)
    expected = jax.jit(task.compute_losses)(params, batch, keys)["loss"].item()

    inputs, _ = jax.jit(lambda batch: task.make_module_arguments(task.inputs(batch), keys))(batch)
    model = MeshMae(task.spec.model, tuned)
    model.load_state_dict({name: torch.tensor(value) for name, value in convert_params(params).items()})
    tensors = (
        torch.tensor(np.array(values)).flatten(2) for values in (inputs.features, inputs.centres, inputs.offsets)
    )
    assert model.compute_loss(*tensors, BLOB_PATCHES).item() == pytest.approx(expected, rel=1e-5)


def test_accelerator_benchmark_reports_each_result_and_error(tmp_path):
    command = [sys.executable, BENCHMARKS / "accelerator.py", tmp_path, "--cases=tiny/default-*", "--batch-size=2"]
    subprocess.run(command, check=True, capture_output=True)
    xla, cudnn = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert xla["case"] == "tiny/default-xla" and xla["meshes_per_second"] == pytest.approx(2000 / xla["step_ms"])
    assert ("error" in cudnn) == (jax.default_backend() != "gpu")
