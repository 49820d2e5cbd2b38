"""Builds AdamW or Muon with a linear warm-up and a cosine decay, and provides layer-wise learning rate decay."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from meshmae_jax.training.muon import make_muon
from meshmae_jax.training.runtime import has_fast_bfloat16
from meshmae_jax.types import Params
from meshmae_preprocess.errors import InputError

HIDDEN_KERNEL_PATTERN = re.compile(r"(transformer|level_|layer_).*/kernel$")
BLOCK_PATTERN = re.compile(r"block_(\d+)")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The resolved `optimizer.*` fields of a config."""

    name: str
    learning_rate: float
    weight_decay: float = 0.05
    warmup: float = 0.05  # as a fraction of the steps
    block_size: int = 0


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Returns the learning rate as a function of the number of completed steps."""
    warmup_steps, peak_rate = max(1, round(config.warmup * steps)), config.learning_rate
    return optax.warmup_cosine_decay_schedule(
        init_value=peak_rate / warmup_steps,
        peak_value=peak_rate,
        warmup_steps=warmup_steps,
        decay_steps=max(steps, warmup_steps + 1),
    )


def make_optimizer(config: OptimizerConfig, steps: int, dtype: DTypeLike = jnp.float32) -> optax.GradientTransformation:
    """Returns the optimizer for a run of `steps` steps. Weight decay applies to kernels only.

    `dtype` is the model's compute dtype. Muon iterates in it, unless the hardware would have to emulate it.
    """
    schedule = make_schedule(config, steps)
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=config.weight_decay, mask=_make_kernel_mask)
    if config.name == "adamw":
        return adamw
    if config.name == "muon":
        muon = make_muon(
            schedule, config.weight_decay, dtype if has_fast_bfloat16() else jnp.float32, config.block_size
        )
        # Checkpoints store the states in the sort order of these labels.
        return optax.partition({"adam": adamw, "muon": muon}, assign_optimizers)
    raise InputError(f"optimizer.name must be adamw or muon, not {config.name!r}")


def assign_optimizers(params: Params) -> Params:
    """Labels the hidden layers' matrices "muon", and all else "adam": Muon does not suit input and output layers."""

    def choose_label(path: jax.tree_util.KeyPath, parameter: Any) -> str:
        return "muon" if parameter.ndim == 2 and HIDDEN_KERNEL_PATTERN.search(_format_path(path)) else "adam"

    return jax.tree.map_with_path(choose_label, params)


def scale_by_depth(first_multiplier: float, depth: int) -> optax.GradientTransformation:
    """Scales updates geometrically, from `first_multiplier` at the embeddings to 1 at the last of `depth` blocks."""

    def scale_update(path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
        name = _format_path(path)
        if match := BLOCK_PATTERN.search(name):
            relative_depth = (int(match[1]) + 1) / depth
            return update * first_multiplier ** (1 - relative_depth)
        return update * first_multiplier if name.startswith(("encoder/patch", "encoder/position")) else update

    return optax.stateless(lambda updates, _: jax.tree.map_with_path(scale_update, updates))


def _make_kernel_mask(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _format_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
