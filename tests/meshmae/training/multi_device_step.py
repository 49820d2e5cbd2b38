"""Measures training steps on four CPU devices, and prints the results as JSON for test_step.py.

JAX fixes the number of devices when it starts, so this runs in its own process.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from meshmae_jax.data.packing import Layout, pack
from meshmae_jax.ops.rows import DEVICE_AXES
from meshmae_jax.tasks.pretrain import Pretrain
from meshmae_jax.training.muon import make_muon
from meshmae_jax.training.optimizer import OptimizerConfig, make_optimizer
from meshmae_jax.training.sharding import get_shardings, make_device_mesh, put_rows, shard_state
from meshmae_jax.training.step import Trainer
from model_helpers import BLOB_PATCHES, make_small_spec, read_blob_example

SEED = np.uint32(0)


def run_step(trainer, state, batch, device_mesh):
    """Returns the loss, the change of all kernels, and the number of parameters on one device."""
    shardings = get_shardings(shard_state(jax.eval_shape(lambda: state), device_mesh))
    arguments = jax.device_put(state, shardings), put_rows(batch, device_mesh), SEED, np.int32(1)
    with jax.set_mesh(device_mesh):
        new_state, metrics = jax.jit(trainer.step, out_shardings=(shardings, None))(*arguments)
    changes = jax.tree.leaves(jax.tree.map(np.subtract, jax.device_get(new_state.params), state.params))
    return {
        "loss": float(metrics["loss"]),
        "kernel_changes": np.concatenate([change.ravel() for change in changes if change.ndim == 2]).tolist(),
        "parameters_per_device": sum(leaf.addressable_data(0).size for leaf in jax.tree.leaves(new_state.params)),
    }


def count_muon_flops_per_device(device_mesh):
    """Returns XLA's estimate for half of the matrices of four blocks of the `base` encoder."""
    shapes = [(768, 2304), (3072, 768)] * 4
    params = {str(index): jax.ShapeDtypeStruct(shape, jnp.float32) for index, shape in enumerate(shapes)}
    muon = make_muon(lambda _: 0.1, 0.0, jnp.float32)
    params, state = shard_state((params, jax.eval_shape(muon.init, params)), device_mesh)
    with jax.set_mesh(device_mesh):
        update = jax.jit(muon.update, out_shardings=get_shardings((params, state)))
        return update.lower(params, state, params).compile().cost_analysis()["flops"]


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    device_meshes = {
        "one_device": Mesh(np.array(jax.devices()[:1])[:, None], DEVICE_AXES, (AxisType.Auto,) * 2),
        "data_parallel": make_device_mesh(1),
        "fsdp": make_device_mesh(4),
    }
    task = Pretrain(make_small_spec(depth=1))
    trainer = Trainer(task, make_optimizer(OptimizerConfig("muon", 1e-2), steps=10))
    state = jax.device_get(jax.jit(trainer.init_state)(SEED))
    rows = [[read_blob_example() | {"id": index}] for index in range(3)]  # the fourth device has an empty row
    batch = pack(rows, Layout(4, BLOB_PATCHES, 1), task.spec)
    results = {
        name: run_step(trainer, state, batch, device_mesh) | {"muon_flops": count_muon_flops_per_device(device_mesh)}
        for name, device_mesh in device_meshes.items()
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
