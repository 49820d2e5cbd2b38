"""The training loop, which all tasks share."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Array

from meshmae_jax.data.prefetch import prefetch
from meshmae_jax.data.sampler import BatchSampler
from meshmae_jax.program_cache import trace_once
from meshmae_jax.spec import Spec
from meshmae_jax.training.checkpoints import CheckpointStore
from meshmae_jax.training.progress import EvaluationFunction, ProgressTracker, count_step_flops, make_divergence_error
from meshmae_jax.training.sharding import (
    copy_to_host,
    gather_from_hosts,
    get_local_rows,
    get_shardings,
    put_rows,
    shard_state,
)
from meshmae_jax.training.step import Trainer, TrainState
from meshmae_jax.training.stopping import TrainingInterrupted, install_signal_handlers
from meshmae_jax.types import AnyBatch, Metrics, Params

type StateFunction = Callable[..., tuple[TrainState, Metrics]]
type SpecFunction = Callable[[int, Callable[[], Params]], Spec]

PROFILED_STEPS = range(5, 10)  # counted from the start of the process, so that compilation is excluded


@dataclasses.dataclass(frozen=True)
class LoopConfig:
    steps: int
    seed: int
    log_every: int
    checkpoint_every: int
    reader_threads: int
    profile: bool
    calibration_step: int = 0  # a step at which a checkpoint is also saved, so that `make_spec` sees it
    keep_every: int = 0  # 0 is never, for both
    eval_every: int = 0


def train(
    trainer: Trainer,
    sampler: BatchSampler,
    device_mesh: Mesh,
    pretrained_params: Params,
    config: LoopConfig,
    workdir: epath.Path,
    make_spec: SpecFunction,
    evaluate: EvaluationFunction | None = None,
) -> tuple[Params, Spec]:
    """Trains up to step `config.steps`, from the latest checkpoint in `workdir` if there is one.

    Args:
        trainer: The task and its optimizer.
        sampler: Reads the batch of each step.
        device_mesh: The devices of all hosts, from `make_device_mesh`.
        pretrained_params: The top-level modules that a new run takes from another run instead of initializing them.
        config: The length of the run, and how it is logged and saved.
        workdir: The directory for checkpoints and logs.
        make_spec: Returns the spec for a checkpoint. It receives the step, and a function that returns that step's
            parameters as NumPy arrays, which all hosts must call together.
        evaluate: Returns the metrics to log every `config.eval_every` steps and at the last. All hosts call it.

    Returns:
        The final parameters, as NumPy arrays on every host, and the final spec.

    Raises:
        TrainingInterrupted: If SIGTERM or SIGINT ended the run early. The last completed step is saved.
    """
    total_steps, seed = config.steps, np.uint32(config.seed)
    abstract_state = shard_state(trainer.get_abstract_state(), device_mesh)
    step_function = _cache_state_function(trainer.step, abstract_state, trainer.program_key)
    run_step = jax.jit(step_function, donate_argnums=0, out_shardings=(get_shardings(abstract_state), None))
    local_rows = get_local_rows(device_mesh, sampler.rows)

    def load_batch(step_index: int) -> AnyBatch:
        return put_rows(sampler.read_batch(step_index, local_rows), device_mesh)

    with contextlib.ExitStack() as stack:
        poll_stop_signal = stack.enter_context(install_signal_handlers())
        checkpoints = stack.enter_context(CheckpointStore(workdir, trainer.task.spec, total_steps, config.keep_every))
        resumed_step = checkpoints.latest_step or 0
        if checkpoints.latest_step is None:
            state = _initialize_state(trainer, abstract_state, pretrained_params, seed)
        else:
            state = TrainState(*checkpoints.restore(*abstract_state))

        steps = range(resumed_step + 1, total_steps + 1)
        step_flops = count_step_flops(trainer.task, sampler, abstract_state.optimizer)
        progress = ProgressTracker(trainer.task.spec.task, sampler, step_flops, steps, config.log_every, workdir)
        stack.callback(progress.close)
        batches = prefetch(load_batch, range(resumed_step, total_steps), config.reader_threads)
        stack.callback(batches.close)
        profiler = stack.enter_context(contextlib.ExitStack())

        for step in steps:
            if config.profile and step - resumed_step == PROFILED_STEPS[0]:
                profiler.enter_context(jax.profiler.trace(str(workdir)))
            with progress.measure_data_wait():
                batch = next(batches)
            with jax.set_mesh(device_mesh):
                state, metrics = run_step(state, batch, seed, np.int32(step))
            progress.add_step(step, metrics)
            get_params = functools.partial(copy_to_host, state.params)
            # Before the step is saved, so that a run that resumes from it has logged its evaluation.
            if evaluate and (step == total_steps or _is_multiple(step, config.eval_every)):
                progress.evaluate_last_step(evaluate, get_params)
            if config.profile and step - resumed_step == PROFILED_STEPS[-1]:
                progress.flush_metrics()
                profiler.close()

            stop_signal = poll_stop_signal()
            is_periodic = _is_multiple(step, config.checkpoint_every) or _is_multiple(step, config.keep_every)
            if stop_signal or is_periodic or step in (total_steps, config.calibration_step):
                progress.flush_metrics()
                if not _are_all_finite(state.params):
                    raise make_divergence_error(step, "a parameter")
                checkpoints.spec = make_spec(step, get_params)
                checkpoints.save(step, *state)
            if stop_signal and step < total_steps:
                raise TrainingInterrupted(step, stop_signal)
        if checkpoints.latest_step is None:  # the run has 0 steps
            checkpoints.spec = make_spec(0, functools.partial(copy_to_host, state.params))
            checkpoints.save(0, *state)
        return copy_to_host(state.params), checkpoints.spec


def _is_multiple(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


def _initialize_state(
    trainer: Trainer, abstract_state: TrainState, pretrained_params: Params, seed: np.uint32
) -> TrainState:
    shardings = get_shardings(abstract_state)
    compiler_options = {"xla_backend_optimization_level": 1}  # the program runs once, so compile time dominates
    init_state = _cache_state_function(lambda seed: (trainer.init_state(seed), {}), abstract_state, trainer.program_key)
    state, _ = jax.jit(init_state, out_shardings=(shardings, None), compiler_options=compiler_options)(seed)
    device_params = {name: jax.device_put(module, shardings.params[name]) for name, module in pretrained_params.items()}
    return state._replace(params=state.params | device_params)


def _cache_state_function(function: StateFunction, abstract_state: TrainState, key: str) -> StateFunction:
    """Applies `trace_once`, which cannot store the optimizer's classes. The arguments tell two functions apart."""

    def compute_leaves(*arguments: Any) -> tuple[list[Array], Metrics]:
        state, metrics = function(*arguments)
        return jax.tree.leaves(state), metrics

    def compute_state(*arguments: Any) -> tuple[TrainState, Metrics]:
        leaves, metrics = trace_once(compute_leaves, key)(*arguments)
        return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves), metrics

    return compute_state


def _are_all_finite(params: Params) -> bool:
    """Checks each shard on the host that is about to save it, since a program for this takes a second to compile."""
    shards = (shard for leaf in jax.tree.leaves(params) for shard in leaf.addressable_shards if not shard.replica_id)
    return all(gather_from_hosts(all(np.isfinite(np.asarray(shard.data)).all() for shard in shards)))
