"""Loads a model from a workdir or an exported file."""

import contextlib

from etils import epath

from meshmae_jax.inference.patch_predictor import PatchPredictor
from meshmae_jax.inference.predictor import Predictor
from meshmae_jax.inference.registered_predictor import ShapeModel, SpiralPredictor
from meshmae_jax.tasks.autoencode import CODES_FILE, Autoencode
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.tasks.registered_task import RegisteredTask
from meshmae_jax.tasks.registry import find_task_type
from meshmae_jax.training.checkpoints import read_total_steps
from meshmae_jax.training.exported import ExportedModel
from meshmae_jax.training.pretrained import (
    PretrainedModel,
    describe_unfinished_run,
    load_pretrained_model,
    read_run_file,
)
from meshmae_jax.training.runtime import use_compilation_cache
from meshmae_preprocess.buckets import prepare_buckets
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.remesh.precompilation import start_precompilation
from meshmae_preprocess.worker_pool import WorkerPool

# The most specific task class comes first.
PREDICTOR_TYPES: dict[type, type[Predictor]] = {
    Autoencode: ShapeModel,
    RegisteredTask: SpiralPredictor,
    PatchTask: PatchPredictor,
}
SPLIT_FIELDS = ("data.fingerprint", "data.validation", "data.split_version")  # the config that an export keeps


def load_model(model: epath.PathLike, pool: WorkerPool | None = None) -> Predictor:
    """An unfinished run can embed, but predicts only if `model` names the directory of one of its steps."""
    use_compilation_cache()
    stored, unfinished_message = _read_model(model)
    task = find_task_type(stored.spec.task)(stored.spec)
    predictor_type = next(predictor for base, predictor in PREDICTOR_TYPES.items() if isinstance(task, base))
    if pool and isinstance(task, PatchTask):
        start_precompilation(pool)
    predictor = predictor_type(stored.checkpoint, stored.params, task, pool)
    predictor.prediction_error = unfinished_message
    return predictor


def make_exported_model(model: epath.PathLike) -> ExportedModel:
    """Collects what inference and `init.checkpoint` need. That includes no optimizer state and no file path."""
    stored, unfinished_message = _read_model(model)
    if unfinished_message:
        raise InputError(unfinished_message)
    files = {}
    with contextlib.suppress(FileNotFoundError):
        files[CODES_FILE] = read_run_file(stored.checkpoint, CODES_FILE)
    config = {name: stored.config[name] for name in SPLIT_FIELDS if name in stored.config}
    return ExportedModel(stored.spec, stored.params, config, files)


def _read_model(model: epath.PathLike) -> tuple[PretrainedModel, str]:
    """Also returns why the weights are not final, if they are not."""
    prepare_buckets([model])
    path = epath.Path(model).expanduser()
    stored = load_pretrained_model(path)
    message = describe_unfinished_run(path, stored.checkpoint)
    if not message or read_total_steps(stored.checkpoint) is None:  # older formats keep their outputs
        return stored, ""
    advice = f"run its training command again to finish it, or pass {stored.checkpoint} to use that step"
    return stored, f"{message}; {advice}"
