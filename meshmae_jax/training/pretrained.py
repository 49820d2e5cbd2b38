"""Reads the model that a run starts from, and chooses the modules to take from it."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from meshmae_jax.architecture import Architecture
from meshmae_jax.models.embeddings import INPUT_PROJECTION
from meshmae_jax.spec import SEARCH_ITEM, Spec
from meshmae_jax.tasks.base import Task
from meshmae_jax.training.checkpoints import (
    CHECKPOINT_DIRECTORY,
    check_shapes,
    find_checkpoint,
    read_params,
    read_spec,
    read_total_steps,
)
from meshmae_jax.training.exported import read_exported_model, resolve_builtin
from meshmae_jax.training.workdir import METRICS_FILE, RESULT_FILE, read_config
from meshmae_jax.types import Params
from meshmae_preprocess.errors import logger


class PretrainedModel(NamedTuple):
    checkpoint: epath.Path  # a step's directory, or an exported file
    spec: Spec
    params: Params
    fingerprint: str
    config: Mapping[str, Any]  # of its run, by dotted field names; empty if only the checkpoint remains


def load_pretrained_model(path: epath.Path) -> PretrainedModel:
    """`path` is a workdir, one step's directory in it, an exported file, or `builtin:NAME`."""
    if _is_exported(path := resolve_builtin(path)):
        spec, params, config, _ = read_exported_model(path)
        return PretrainedModel(path, spec, params, compute_params_fingerprint(params), config)
    checkpoint = find_checkpoint(path)
    if message := describe_unfinished_run(path, checkpoint):
        logger.warning(message)
    spec, params = read_spec(checkpoint), read_params(checkpoint)
    config = read_config(checkpoint.parent.parent) if checkpoint.parent.name == CHECKPOINT_DIRECTORY else {}
    return PretrainedModel(checkpoint, spec, params, compute_params_fingerprint(params), config)


def read_run_file(checkpoint: epath.Path, name: str) -> str:
    """Returns the text of a file in the workdir of `checkpoint`, or of its copy in an exported model."""
    if not _is_exported(checkpoint):
        return (checkpoint.parent.parent / name).read_text()
    files = read_exported_model(checkpoint).files
    if name not in files:
        raise FileNotFoundError(name)
    return files[name]


def _is_exported(path: epath.Path) -> bool:
    return path.exists() and not path.is_dir()


def select_pretrained_params(pretrained: PretrainedModel, task: Task) -> tuple[Params, list[str]]:
    """Returns the top-level modules that `task` takes from the checkpoint, and why it reinitializes each other part."""
    stored_classes, classes = (spec.part_names or spec.classes for spec in (pretrained.spec, task.spec))
    changed_classes = sorted(map(str, set(stored_classes) ^ set(classes)))
    is_other_task = pretrained.spec.task != task.name
    params, reasons = {}, []
    for name, expected_shapes in task.get_param_shapes().items():
        stored = pretrained.params.get(name, {})
        if stored and pretrained.spec.preprocessing.attributes != task.spec.preprocessing.attributes:
            stored = _reset_input_projection(stored, expected_shapes)
        if name == "encoder" and task.output and SEARCH_ITEM in pretrained.spec.arrays:
            stored = _reset_specialized_blocks(stored, pretrained.spec.model)
            depth = pretrained.spec.model.general_depth
            reasons.append(f"the blocks after the first {depth} are reset: they are specialized for search")
        if name != "encoder" and not stored:
            reasons.append(f"the {name} is reinitialized: the checkpoint has none")
        elif name == "head" and stored_classes != classes:
            examples = ", ".join(changed_classes[:3]) or "in another order"
            reasons.append(f"the head is reinitialized: the checkpoint has other classes ({examples})")
        elif name == "head" and pretrained.spec.describe_head_interface() != task.spec.describe_head_interface():
            reasons.append("the head is reinitialized: the checkpoint has other targets or inputs")
        elif name == "head" and is_other_task and not _is_same_classifier(task, stored, expected_shapes):
            reasons.append(f"the head is reinitialized: the checkpoint's is for the task {pretrained.spec.task}")
        else:
            check_shapes(stored, expected_shapes, f"the {name} in {pretrained.checkpoint} does not match this model")
            params[name] = stored
    return params, reasons


def _reset_input_projection(stored: Params, expected_shapes: Params) -> Params:
    params = {name: layer for name, layer in stored.items() if name != INPUT_PROJECTION}
    if shapes := expected_shapes.get(INPUT_PROJECTION):
        params[INPUT_PROJECTION] = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return params


def _reset_specialized_blocks(encoder: Params, model: Architecture) -> Params:
    """Makes each block beyond `general_depth` the identity, by zeroing the two layers that add to its input."""
    blocks = dict(encoder["transformer"])
    for name in (f"block_{index}" for index in range(model.general_depth, model.depth)):
        proj, fc2 = jax.tree.map(np.zeros_like, (blocks[name]["proj"], blocks[name]["mlp"]["fc2"]))
        blocks[name] = blocks[name] | {"proj": proj, "mlp": blocks[name]["mlp"] | {"fc2": fc2}}
    return encoder | {"transformer": blocks}


def _is_same_classifier(task: Task, stored: Params, expected_shapes: Params) -> bool:
    """A head carries over between tasks if it has the same classes and form, as from a probe to a classifier."""
    return bool(task.spec.classes) and jax.tree.map(np.shape, stored) == jax.tree.map(np.shape, expected_shapes)


def compute_params_fingerprint(params: Params) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:32]


def describe_unfinished_run(path: epath.Path, checkpoint: epath.Path) -> str:
    """Returns a message if `path` is the workdir of a run that has steps left. A step's own directory gets none."""
    if _is_exported(checkpoint) or (path / "spec").exists():
        return ""
    if (total_steps := read_total_steps(checkpoint)) is not None:
        is_unfinished = int(checkpoint.name) < total_steps
    else:  # before format 4
        is_unfinished = (path / METRICS_FILE).exists() and not (path / RESULT_FILE).exists()
    progress = f"step {checkpoint.name}" + (f" of {total_steps}" if total_steps else "")
    return f"the run in {path} is unfinished, at {progress}" if is_unfinished else ""
