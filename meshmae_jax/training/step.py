"""One optimizer step, for any task."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Integer

from meshmae_jax.data.inputs import make_example_keys
from meshmae_jax.ops.rows import shard_rows
from meshmae_jax.tasks.base import Task
from meshmae_jax.types import PADDING, AnyBatch, Metrics, Params


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Provides the pure functions that the training loop compiles.

    Attributes:
        task: Initializes the parameters and computes the losses.
        optimizer: Transforms the gradients of all modules that are not frozen.
        microbatch_count: The number of microbatches over which each batch's gradient is accumulated.
        frozen_modules: The names of the top-level modules whose parameters do not change.
        program_key: Describes all of the above for `trace_once`, or is empty.
    """

    task: Task
    optimizer: optax.GradientTransformation
    microbatch_count: int = 1
    frozen_modules: tuple[str, ...] = ()
    program_key: str = ""

    def init_state(self, seed: Integer[Array, ""]) -> TrainState:
        params = self.task.init_params(jax.random.key(seed))
        return self._add_optimizer_state(params)

    def get_abstract_state(self) -> TrainState:
        return jax.eval_shape(self._add_optimizer_state, self.task.get_param_shapes())

    def _add_optimizer_state(self, params: Params) -> TrainState:
        return TrainState(params, self.optimizer.init(self._select_trainable(params)))

    def step(
        self, state: TrainState, batch: AnyBatch, seed: Integer[Array, ""], step: Integer[Array, ""]
    ) -> tuple[TrainState, Metrics]:
        """Returns the next state and the metrics, which are means over the batch's meshes however they are packed."""
        key = jax.random.fold_in(jax.random.key(seed), step)
        mesh_count = jnp.maximum((batch.example_ids != PADDING).sum(), 1)
        trainable_params = self._select_trainable(state.params)

        def compute_microbatch_loss(params: Params, microbatch: AnyBatch) -> tuple[Float[Array, ""], Metrics]:
            # Dividing by the whole batch's count makes the sum over the microbatches a mean over the batch.
            losses = self.task.compute_losses(state.params | params, microbatch, make_example_keys(key, microbatch))
            valid_mask = microbatch.example_ids != PADDING
            metrics = {name: jnp.where(valid_mask, values, 0).sum() / mesh_count for name, values in losses.items()}
            return metrics["loss"], metrics

        def compute_gradients(microbatch: AnyBatch) -> tuple[Params, Metrics]:
            microbatch = jax.tree.map(shard_rows, microbatch)
            return jax.grad(compute_microbatch_loss, has_aux=True)(trainable_params, microbatch)

        # By default, a TPU multiplies float32 matrices in bfloat16, and a GPU in TF32.
        with jax.default_matmul_precision("highest" if jnp.dtype(self.task.compute.dtype) == jnp.float32 else None):
            gradients, metrics = _sum_over_microbatches(compute_gradients, batch, self.microbatch_count)
        updates, optimizer_state = self.optimizer.update(gradients, state.optimizer, trainable_params)
        return TrainState(state.params | optax.apply_updates(trainable_params, updates), optimizer_state), metrics

    def _select_trainable(self, params: Params) -> Params:
        return {name: module for name, module in params.items() if name not in self.frozen_modules}


def _sum_over_microbatches(function: Callable[[AnyBatch], Any], batch: AnyBatch, microbatch_count: int) -> Any:
    """Calls `function` on the microbatches sequentially, and sums the trees that it returns."""
    if microbatch_count == 1:
        return function(batch)

    def split_rows(rows: Array) -> Array:
        # Row i goes to microbatch i % microbatch_count, so that every microbatch has rows on every device.
        return rows.reshape(-1, microbatch_count, *rows.shape[1:]).swapaxes(0, 1)

    def add_microbatch(total: Any, microbatch: AnyBatch) -> tuple[Any, None]:
        return optax.tree.add(total, function(microbatch)), None

    microbatches = jax.tree.map(split_rows, batch)
    abstract_result = jax.eval_shape(function, jax.tree.map(lambda rows: rows[0], microbatches))
    total, _ = jax.lax.scan(add_microbatch, optax.tree.zeros_like(abstract_result), microbatches)
    return total
