"""Chooses the batch size of a run that sets none, and scales the learning rate to any batch size."""

import math
from typing import NamedTuple

import jax

PATCHES_PER_DEVICE = 32_768  # enough for an accelerator's matrix products to outlast their launches
ACTIVATION_BYTES = 48  # for each patch, channel and block: what the backward pass stores in bfloat16, with a margin
MEMORY_FRACTION = 0.5  # for activations; the parameters and the optimizer's state take the rest
MIN_STEPS_PER_EPOCH = 8
USUAL_MAX_PATCHES = 256
MAX_USEFUL_BATCH_SIZE = 4096  # beyond it, a larger batch saves few steps
MIN_MESHES_PER_DEVICE = 8  # on a pod, where that exceeds MAX_USEFUL_BATCH_SIZE
MAX_RATE_MULTIPLIER = 3.0


class Hardware(NamedTuple):
    device_count: int
    memory_bytes: int  # of one accelerator; 0 for a CPU


def detect_hardware() -> Hardware:
    statistics = jax.local_devices()[0].memory_stats() or {}
    gibibytes = round(statistics.get("bytes_limit", 0) / 2**30)  # rounded, so that all hosts agree
    return Hardware(jax.device_count(), gibibytes * 2**30)


def choose_batch_size(minimum: int, shape_count: int, mean_patches: float, channels: int, hardware: Hardware) -> int:
    """Returns `minimum` times a power of 2: the largest that the devices need and the training set allows.

    Args:
        minimum: The config's `default_batch_size`. For meshes beyond USUAL_MAX_PATCHES it shrinks in proportion.
        shape_count: The number of training shapes.
        mean_patches: Their mean patch count.
        channels: The encoder's width times its depth.
        hardware: The devices of all hosts.
    """
    patches_in_memory = MEMORY_FRACTION * hardware.memory_bytes / (ACTIVATION_BYTES * channels)
    meshes_per_device = max(1.0, min(PATCHES_PER_DEVICE, patches_in_memory) / mean_patches)
    limit = min(
        meshes_per_device * hardware.device_count,
        max(MAX_USEFUL_BATCH_SIZE, MIN_MESHES_PER_DEVICE * hardware.device_count),
        shape_count / MIN_STEPS_PER_EPOCH,
    )
    minimum = max(1, min(minimum, round(minimum * USUAL_MAX_PATCHES / mean_patches)))
    return minimum * 2 ** max(0, math.floor(math.log2(limit / minimum)))


def scale_learning_rate(base_rate: float, batch_size: int, reference_batch_size: int) -> float:
    """Raises the rate with the square root of a larger batch, as suits adaptive optimizers (Malladi et al. 2022)."""
    return base_rate * min(MAX_RATE_MULTIPLIER, math.sqrt(max(1.0, batch_size / reference_batch_size)))
