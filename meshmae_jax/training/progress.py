"""Checks each step's loss and logs the metrics and the throughput, without blocking the devices."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from tqdm import tqdm

from meshmae_jax.data.sampler import BatchSampler
from meshmae_jax.tasks.base import Task
from meshmae_jax.training.logs import MetricWriter
from meshmae_jax.training.muon import count_muon_flops
from meshmae_jax.training.runtime import get_peak_flops
from meshmae_jax.types import Metrics, Params
from meshmae_preprocess.errors import InputError

type EvaluationFunction = Callable[[Params], dict[str, float]]

MAX_PENDING_STEPS = 1  # reading a step's loss blocks, so it is read only after the next step has been dispatched


def make_divergence_error(step: int, quantity: str) -> InputError:
    return InputError(f"{quantity} became NaN at step {step}; try a lower optimizer.learning_rate in a new workdir")


def count_step_flops(task: Task, sampler: BatchSampler, optimizer_state: object) -> float:
    """Returns the FLOPs of the matrix products in an average step: the model's and the optimizer's."""
    sizes, mesh_counts = np.unique(sampler.sizes, return_counts=True)
    flops_per_mesh = np.average([task.count_training_flops(float(size)) for size in sizes], weights=mesh_counts)
    return float(sampler.meshes_per_step * flops_per_mesh + count_muon_flops(optimizer_state))


class ProgressTracker:
    """Tracks `steps`, the steps that this process will run. Only host 0 writes logs and shows the progress bar."""

    def __init__(
        self, title: str, sampler: BatchSampler, step_flops: float, steps: range, log_every: int, workdir: epath.Path
    ) -> None:
        resumed_step, self._total_steps = steps.start - 1, steps.stop - 1
        self._sampler, self._step_flops, self._log_every = sampler, step_flops, log_every
        self._writer = MetricWriter(workdir, resumed_step) if jax.process_index() == 0 and steps else None
        disable = None if self._writer else True  # None shows the bar on a terminal only
        self._bar = tqdm(desc=title, initial=resumed_step, total=self._total_steps, unit="step", disable=disable)
        self._pending_steps: collections.deque[tuple[int, dict[str, Any]]] = collections.deque()
        self._start_interval(resumed_step)

    @contextlib.contextmanager
    def measure_data_wait(self) -> Iterator[None]:
        """Counts the duration of the block as waiting for data, unless the devices are still busy at its end."""
        start_time = time.perf_counter()
        yield
        if all(metrics["loss"].is_ready() for _, metrics in self._pending_steps):
            self._data_wait_seconds += time.perf_counter() - start_time

    def add_step(self, step: int, metrics: Metrics) -> None:
        self._pending_steps.append((step, metrics))
        self.flush_metrics(MAX_PENDING_STEPS)

    def flush_metrics(self, max_pending: int = 0) -> None:
        """Waits for the oldest steps, then checks and logs them, until at most `max_pending` remain."""
        while len(self._pending_steps) > max_pending:
            step, metrics = self._finish_oldest_step()
            if step % self._log_every == 0 or step == self._total_steps:
                self._write_step(step, metrics | self._measure_throughput(step))

    def evaluate_last_step(self, evaluate: EvaluationFunction, get_params: Callable[[], Params]) -> None:
        """Logs the step that was just added, with the metrics from `evaluate`. The throughput excludes its time."""
        step, metrics = self._finish_oldest_step()
        throughput, start_time = self._measure_throughput(step), time.perf_counter()
        values = evaluate(get_params())
        self._write_step(step, metrics | throughput | values | {"evaluation_seconds": time.perf_counter() - start_time})
        if self._writer:
            self._bar.write(f"step {step}: " + ", ".join(f"{name} {value:.4g}" for name, value in values.items()))

    def close(self) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()

    def _finish_oldest_step(self) -> tuple[int, dict[str, Any]]:
        step, metrics = self._pending_steps.popleft()
        if not math.isfinite(metrics["loss"]):
            raise make_divergence_error(step, "the loss")
        self._bar.update()
        return step, metrics

    def _write_step(self, step: int, values: dict[str, Any]) -> None:
        if self._writer:
            self._writer.write(step, {name: float(value) for name, value in values.items()})
            self._bar.set_postfix(loss=f"{float(values['loss']):.4f}", refresh=False)
        self._start_interval(step)

    def _start_interval(self, step: int) -> None:
        self._interval_step, self._interval_time = step, time.perf_counter()
        self._data_wait_seconds = 0.0

    def _measure_throughput(self, step: int) -> dict[str, float]:
        """Returns the rates in the interval since the last logged step."""
        seconds = time.perf_counter() - self._interval_time
        steps_per_second = (step - self._interval_step) / seconds
        throughput = {
            "epoch": step / self._sampler.steps_per_epoch,
            "meshes_per_second": steps_per_second * self._sampler.meshes_per_step,
            "flops_per_second": steps_per_second * self._step_flops,
            "data_wait_share": self._data_wait_seconds / seconds,
        }
        if peak_flops := get_peak_flops():
            throughput["utilisation"] = throughput["flops_per_second"] / peak_flops
        return throughput
