"""The device mesh: a batch's rows are sharded over all of it, and the training state over its `fsdp` axis."""

import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from meshmae_jax.ops.rows import DEVICE_AXES, ROWS
from meshmae_preprocess.errors import InputError

MIN_SHARDED_SIZE = 2**12  # smaller arrays cost more to gather than to replicate
AXIS_TYPES = (AxisType.Auto,) * len(DEVICE_AXES)


def jit_on_local_devices(function: Callable[[Any, Any], Any], params: Any) -> Callable[[Any], Any]:
    """Returns a function of a batch that evaluates `function(params, batch)` and returns NumPy arrays.

    Matrix products have full float32 precision. The batch's rows are sharded over this host's devices only.
    """
    device_mesh = Mesh(np.array(jax.local_devices())[:, None], DEVICE_AXES, AXIS_TYPES)
    compiled_function = jax.jit(function)
    device_params = jax.device_put(params, NamedSharding(device_mesh, PartitionSpec()))

    def run_batch(batch: Any) -> Any:
        with jax.set_mesh(device_mesh), jax.default_matmul_precision("highest"):
            device_batch = jax.device_put(batch, NamedSharding(device_mesh, ROWS))
            return jax.device_get(compiled_function(device_params, device_batch))

    return run_batch


def make_device_mesh(fsdp: int = 1) -> Mesh:
    """Returns a mesh of all devices, in which groups of `fsdp` share one copy of the parameters; -1 means all."""
    return Mesh(arrange_devices(jax.devices(), fsdp), DEVICE_AXES, AXIS_TYPES)


def arrange_devices(devices: Sequence[Any], fsdp: int) -> np.ndarray:
    """Returns `devices` as a (data, fsdp) array in which each fsdp group uses the fastest links.

    `jax.make_mesh` is unsuitable: it rejects GPUs on several nodes, and most fsdp sizes on TPUs.
    """
    fsdp = len(devices) if fsdp == -1 else fsdp
    if fsdp < 1 or len(devices) % fsdp:
        raise InputError(f"sharding.fsdp must be -1 or a divisor of the device count {len(devices)}, not {fsdp}")
    slice_count = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform != "tpu" or slice_count == 1:
        return mesh_utils.create_device_mesh((len(devices) // fsdp, fsdp), devices, allow_split_physical_axes=True)
    # The network between TPU slices is slow, so an fsdp group spans as few slices as possible.
    slice_size = len(devices) // slice_count
    fsdp_within_slice = math.gcd(fsdp, slice_size)
    fsdp_across_slices = fsdp // fsdp_within_slice
    return mesh_utils.create_hybrid_device_mesh(
        mesh_shape=(slice_size // fsdp_within_slice, fsdp_within_slice),
        dcn_mesh_shape=(slice_count // fsdp_across_slices, fsdp_across_slices),
        devices=devices,
        allow_split_physical_axes=True,
    )


def shard_state[Tree](abstract_state: Tree, device_mesh: Mesh | AbstractMesh) -> Tree:
    """Adds a sharding to each leaf. A large array is sharded along its longest axis that `fsdp` divides."""
    fsdp = device_mesh.shape["fsdp"]

    def add_sharding(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        partitions: list[str | None] = [None] * leaf.ndim
        divisible_axes = [axis for axis, size in enumerate(leaf.shape) if size % fsdp == 0]
        if fsdp > 1 and divisible_axes and leaf.size >= MIN_SHARDED_SIZE:
            partitions[max(divisible_axes, key=lambda axis: leaf.shape[axis])] = "fsdp"
        sharding = NamedSharding(device_mesh, PartitionSpec(*partitions))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(add_sharding, abstract_state)


def get_shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def get_local_rows(device_mesh: Mesh, row_count: int) -> list[int]:
    """Returns the indices of the rows of a batch that are on this host's devices."""
    device_indices = NamedSharding(device_mesh, ROWS).addressable_devices_indices_map((row_count,)).values()
    return sorted(row for index in device_indices if index for row in range(row_count)[index[0]])


def put_rows[Tree](local_batch: Tree, device_mesh: Mesh) -> Tree:
    """Transfers this host's rows to its devices, as its shard of a batch over all hosts."""
    return jax.make_array_from_process_local_data(NamedSharding(device_mesh, ROWS), local_batch)


def copy_to_host[Tree](tree: Tree) -> Tree:
    """Returns a complete NumPy copy of each array, on every host."""

    def copy_array(array: jax.Array) -> np.ndarray:
        return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))

    return jax.tree.map(copy_array, tree)


def sum_over_hosts(values: np.ndarray) -> np.ndarray:
    """Returns the elementwise sum of all hosts' `values`, on every host."""
    if jax.process_count() == 1:
        return values
    # The values are gathered as bytes, because JAX would round 64-bit numbers to 32 bits.
    local_bytes = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    values_by_host = np.array(multihost_utils.process_allgather(local_bytes)).view(values.dtype)
    return values_by_host.sum(axis=0).reshape(values.shape)


def gather_from_hosts[Value](value: Value) -> list[Value]:
    """Returns each host's `value`, on every host. It may be any picklable object of any size."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    max_size = multihost_utils.process_allgather(np.int32(len(data))).max()
    padded_data = multihost_utils.process_allgather(np.pad(data, (0, max_size - len(data))))
    return [pickle.loads(np.asarray(host_data).tobytes()) for host_data in padded_data]


def wait_for_hosts(barrier_name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(barrier_name)
