import dataclasses
import itertools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, PartitionSpec

from meshmae_jax.training.sharding import arrange_devices, shard_state
from meshmae_preprocess.errors import InputError


@dataclasses.dataclass(frozen=True)
class MockDevice:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    process_index: int
    coords: tuple = ()
    core_on_chip: int = 0


def make_tpu_devices(device_kind, topology, slice_count=1):
    chips = itertools.product(range(slice_count), *map(range, reversed(topology)))
    return [
        MockDevice(index, "tpu", device_kind, slice_index, index // 4, (x, y, z))
        for index, (slice_index, z, y, x) in enumerate(chips)
    ]


# On GPUs, JAX reports each node as a slice. Slurm starts one process for each GPU.
GPU_CLUSTER = [MockDevice(index, "gpu", "NVIDIA H100 80GB HBM3", index // 8, index) for index in range(32)]
CLUSTERS = {
    "v4-32": make_tpu_devices("TPU v4", (2, 2, 4)),
    "v4-128": make_tpu_devices("TPU v4", (4, 4, 4)),
    "v5p-256": make_tpu_devices("TPU v5", (4, 4, 8)),
    "v5e-8": make_tpu_devices("TPU v5 lite", (2, 4, 1)),
    "v5e-256": make_tpu_devices("TPU v5 lite", (16, 16, 1)),
    "v6e-32": make_tpu_devices("TPU v6 lite", (4, 8, 1)),
    "2 slices of v5e-16": make_tpu_devices("TPU v5 lite", (4, 4, 1), slice_count=2),
    "4 slices of v4-64": make_tpu_devices("TPU v4", (2, 4, 4), slice_count=4),
    "4 nodes of 8 GPUs": GPU_CLUSTER,
}


@pytest.mark.parametrize("name", CLUSTERS)
def test_arrange_devices_keeps_each_fsdp_group_in_fewest_slices(name):
    devices = CLUSTERS[name]
    slice_size = sum(device.slice_index == 0 for device in devices)
    for fsdp in (size for size in range(1, len(devices) + 1) if len(devices) % size == 0):
        arranged = arrange_devices(devices, fsdp)
        assert arranged.shape == (len(devices) // fsdp, fsdp) and set(arranged.flat) == set(devices)
        for group in arranged:
            assert len({device.slice_index for device in group}) == max(1, fsdp // slice_size)
    assert arrange_devices(devices, -1).shape == (1, len(devices))


@pytest.mark.parametrize("fsdp", [0, 5, 64])
def test_arrange_devices_rejects_fsdp_that_does_not_divide_device_count(fsdp):
    with pytest.raises(InputError, match=f"device count 32, not {fsdp}"):
        arrange_devices(GPU_CLUSTER, fsdp)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((64, 256), (None, "fsdp")), ((64, 255), ("fsdp", None)), ((63, 255), (None, None)), ((8, 8), (None, None))],
)
def test_shard_state_uses_longest_divisible_axis_of_large_arrays(shape, expected):
    leaf = shard_state(jax.ShapeDtypeStruct(shape, np.float32), AbstractMesh((2, 4), ("data", "fsdp")))
    assert leaf.sharding.spec == PartitionSpec(*expected)
