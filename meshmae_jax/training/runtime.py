"""Sets up the process and its hosts, and chooses the fastest settings for the back end."""

import contextlib
import ctypes
import functools
import logging
import os
import pathlib
import platform
import resource
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from llvmlite.binding import get_host_cpu_features

from meshmae_jax.architecture import Architecture
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.ops.attention import FUSED_EXTRA_WIDTH, AttentionConfig
from meshmae_jax.program_cache import enable_program_cache
from meshmae_preprocess.errors import InputError

# The dense bfloat16 FLOP/s of one device, from the vendors' data sheets, by its exact `device_kind`.
PEAK_FLOPS = {
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100-PCIE-40GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H200": 989e12,
    "NVIDIA H200 NVL": 835e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5e": 197e12,
    "TPU v5": 459e12,
    "TPU v5p": 459e12,
    "TPU v6 lite": 918e12,
    "TPU v6e": 918e12,
}
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
# Never return memory to the system, never allocate with mmap, and use a single arena.
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}
SHUTDOWN_TIMEOUT = 60  # seconds that a failed host waits for the others, which meanwhile wait for it in a collective
CUDNN_HEAD_WIDTHS = range(8, 129, 8)


def initialize_distributed(coordinator: str | None, num_hosts: int | None, host_id: int | None, detect: bool) -> None:
    """Connects this process to the other hosts of a run, if the arguments name any or `detect` is true.

    Cluster detection may query a cloud's metadata server, so it runs only with `detect`.
    """
    initialize = functools.partial(jax.distributed.initialize, shutdown_timeout_seconds=SHUTDOWN_TIMEOUT)
    if detect:
        try:
            initialize(coordinator, num_hosts, host_id)
        except ValueError as error:
            raise InputError(f"--distributed found no TPU pod or Slurm job: {error}") from error
    elif (coordinator, num_hosts, host_id) != (None, None, None):
        if coordinator is None or num_hosts is None or host_id is None or not 0 <= host_id < num_hosts:
            raise InputError("give --coordinator, --num_hosts and --host_id together, with 0 <= host_id < num_hosts")
        # Without a bind address, JAX would listen on every network interface.
        initialize(
            coordinator, num_hosts, host_id, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
        )


def use_compilation_cache() -> None:
    """Caches compiled programs in the user's cache directory, if it is writable and JAX has no cache configured."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = pathlib.Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "meshmae-jax"
        with contextlib.suppress(OSError):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def prepare_process() -> None:
    """Changes process-wide settings. Only a command may call it, and before JAX starts its threads."""
    enable_program_cache()
    # Orbax raises an I/O error, but also logs it once for each array and abandons its coroutines.
    for logger_name in ("absl", "asyncio", "concurrent.futures"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    sys.unraisablehook = _ignore_closed_event_loop
    with contextlib.suppress(ValueError, OSError):  # every shard that is read stays open, if the limit allows
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # XLA's CPU back end allocates its scratch memory in each step, and glibc would map and zero it each time.
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _ignore_closed_event_loop(unraisable: Any) -> None:
    if "loop is closed" not in str(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


def _is_ampere_or_later() -> bool:
    device = jax.local_devices()[0]
    return device.platform == "gpu" and float(getattr(device, "compute_capability", 0)) >= 8


def has_fast_bfloat16() -> bool:
    """Returns whether the back end multiplies bfloat16 matrices in hardware."""
    if jax.default_backend() == "cpu":  # XLA uses the AVX-512 BF16 instructions from jax 0.12 on
        return jax.__version_info__ >= (0, 12) and bool(get_host_cpu_features().get("avx512bf16"))
    return _is_ampere_or_later() or jax.default_backend() == "tpu"


def choose_dtype(dtype: str) -> jnp.dtype:
    """Returns the dtype of that name, or for "auto" the fastest one on this back end."""
    if dtype not in ("auto", "float32", "bfloat16"):
        raise InputError(f"dtype must be auto, float32 or bfloat16, not {dtype!r}")
    fastest_dtype = "bfloat16" if has_fast_bfloat16() else "float32"
    return jnp.dtype(fastest_dtype if dtype == "auto" else dtype)


def choose_compute(dtype: str, attention: str, remat: bool, model: Architecture) -> ComputeConfig:
    """Validates the settings, and replaces each "auto" with the fastest choice on this back end."""
    if attention not in ("auto", "xla", "cudnn"):
        raise InputError(f"attention must be auto, xla or cudnn, not {attention!r}")
    compute_dtype = choose_dtype(dtype)
    can_fuse = AttentionConfig(model.locality, model.falloff, model.window).can_fuse
    if attention == "cudnn" and not can_fuse:
        raise InputError("attention=cudnn needs model.window=0, and model.falloff=quadratic or model.locality=0")
    if attention == "auto":
        head_widths = model.width // model.heads, model.decoder_width // model.decoder_heads
        has_supported_widths = all(width + FUSED_EXTRA_WIDTH in CUDNN_HEAD_WIDTHS for width in head_widths)
        is_supported = _is_ampere_or_later() and compute_dtype == jnp.bfloat16 and has_supported_widths
        attention = "cudnn" if is_supported and can_fuse else "xla"
    return ComputeConfig(compute_dtype, attention, remat)


def get_peak_flops() -> float | None:
    """Returns the peak FLOP/s of all devices together, or None for a device kind that is not in PEAK_FLOPS."""
    device_kind = jax.local_devices()[0].device_kind
    return PEAK_FLOPS[device_kind] * jax.device_count() if device_kind in PEAK_FLOPS else None
