"""What the training benchmarks share: our step on real records, and the machine's matrix-product rate."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Float

from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import resolve_config
from meshmae_jax.experiment import make_trainer
from meshmae_jax.training.sharding import put_rows
from meshmae_preprocess.features import compute_face_features

PATCHES = 96


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    """`function` returns what to wait for. On an accelerator several calls are queued, as in training."""
    queue_length = 1 if jax.default_backend() == "cpu" else 10
    jax.block_until_ready(function())
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(queue_length):
            result = function()
        jax.block_until_ready(result)
        durations.append((time.perf_counter() - start) / queue_length)
    return float(np.median(durations))


def measure_matmul_rate(dtype: str) -> float:
    """Returns the FLOP/s of large square products, at the best of a few sizes."""
    rates, square = [], jax.jit(lambda matrix: matrix @ matrix)
    for size in (1024, 2048, 3072) if jax.default_backend() == "cpu" else (4096, 8192):
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        rates.append(2 * size**3 / measure_median_seconds(lambda matrix=matrix: square(matrix), 5))
    return max(rates)


class TrainingStep:
    """The step that a config trains with, on one full batch. `shape_size` selects shapes of that many patches."""

    def __init__(
        self, config_name: str, fields: Sequence[str], shape_size: int | None = None, compiles: bool = True
    ) -> None:
        config = load_config(config_name, [f"--config.{field}" for field in ("reorient=false", *fields)])
        with tempfile.TemporaryDirectory() as workdir:
            run = resolve_config(config, workdir)
        sizes, shapes = run.source.shapes.sizes, run.splits["train"]
        shapes = np.resize(shapes[sizes[shapes] == shape_size] if shape_size else shapes, run.training.batch_size)
        trainer, sampler, device_mesh = make_trainer(dataclasses.replace(run, splits={"train": shapes}), run.training)
        self.spec, self.source, self.records = run.task.spec, run.source, sampler.get_records(0)
        self.mesh_count, self.flops = len(shapes), sum(map(run.task.count_training_flops, sizes[shapes].tolist()))
        self.batch = put_rows(sampler.read_batch(0, range(sampler.rows)), device_mesh)
        if not compiles:  # the caller needs only the batch
            return
        self._state = jax.jit(trainer.init_state, out_shardings=jax.NamedSharding(device_mesh, jax.P()))(np.uint32(0))
        self._arguments, start = (self.batch, np.uint32(0), np.int32(1)), time.perf_counter()
        self._step = jax.jit(trainer.step, donate_argnums=0).lower(self._state, *self._arguments).compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> object:
        self._state, metrics = self._step(self._state, *self._arguments)
        return metrics

    def read_patches(
        self,
    ) -> tuple[Float[np.ndarray, "meshes patches 64 10"], Float[np.ndarray, "meshes patches 45 3"]]:
        """Returns the batch's features and vertices, for PyTorch."""
        examples = [self.source.read(record, ("vertices", "vertex_ids")) for record in self.records]
        features = np.array([compute_face_features(**example) for example in examples], np.float32)
        return features, np.stack([example["vertices"] for example in examples])
