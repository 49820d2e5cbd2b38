"""Runs one experiment, from its config to its result."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from meshmae_jax.config_resolution import ResolvedRun, TrainingConfig, resolve_config
from meshmae_jax.data.sampler import BatchSampler
from meshmae_jax.evaluation.evaluator import DatasetShapes, evaluate_splits, pool_metrics
from meshmae_jax.evaluation.linear_probe import compute_probe_rows, cross_validate_probe, fit_probe
from meshmae_jax.evaluation.out_of_distribution import fit_distribution
from meshmae_jax.evaluation.whitening import fit_search_projection
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.probing import make_evaluation_function, make_studies
from meshmae_jax.raw_meshes import preprocess_raw_meshes
from meshmae_jax.reporting import report_split
from meshmae_jax.spec import SEARCH_ITEM, Spec
from meshmae_jax.tasks.base import Metrics, Task
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.training import checkpoints, sharding
from meshmae_jax.training.logs import MetricWriter
from meshmae_jax.training.loop import SpecFunction, train
from meshmae_jax.training.optimizer import make_optimizer, scale_by_depth
from meshmae_jax.training.runtime import has_fast_bfloat16
from meshmae_jax.training.step import Trainer
from meshmae_jax.training.workdir import CONFIG_FILE, RESULT_FILE, write_json
from meshmae_jax.types import Params
from meshmae_jax.visualization.figures import save_image
from meshmae_jax.visualization.plots import plot_curves
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.filesystem import lock_directory

type Result = dict[str, Any]


def run(config: ConfigDict, workdir: epath.PathLike, task: type[Task] | None = None) -> Result:
    """Trains or probes a model, and evaluates it. If `workdir` contains this run already, it resumes.

    Args:
        config: The settings, as `config_loading.load_config` returns them.
        workdir: The directory for checkpoints, logs and the result.
        task: Your own task class, in place of the one that `config.task` names.

    Returns:
        The contents of result.json.

    Raises:
        ValueError: If a setting, the dataset or the workdir cannot be used. The message names the cause.
    """
    if task is not None:
        config = ConfigDict(config.to_dict() | {"task": task.name})
    return execute_run(resolve_config(preprocess_raw_meshes(config, epath.Path(workdir).expanduser()), workdir))


def execute_run(resolved: ResolvedRun) -> Result:
    return _execute_run(resolved)[0]


def _execute_run(resolved: ResolvedRun) -> tuple[Result, dict[str, Metrics]]:
    """Also returns the metrics of each evaluated split."""
    workdir, is_main_process = resolved.workdir, jax.process_index() == 0
    # Built before the workdir, so that a bad setting leaves nothing behind.
    trainer_arguments = resolved.training and make_trainer(resolved, resolved.training)
    evaluate, studies = make_evaluation_function(resolved), make_studies(resolved)
    sharding.wait_for_hosts("config checked")
    workdir.mkdir(parents=True, exist_ok=True)
    with lock_directory(workdir) if is_main_process else contextlib.nullcontext():
        if is_main_process:
            write_json(workdir / CONFIG_FILE, resolved.record)
            for message in resolved.messages:
                print(message, flush=True)
        if resolved.training and trainer_arguments:
            metrics = _cross_validate(resolved)
            loop_config, make_spec = resolved.training.loop, _make_spec_function(resolved)
            params, spec = train(
                *trainer_arguments, resolved.pretrained_params, loop_config, workdir, make_spec, evaluate
            )
            result: Result = {"steps": loop_config.steps}
        elif (solved_params := resolved.task.solve_params(_get_train_shapes(resolved))) is not None:
            metrics = _cross_validate(resolved)
            params, spec, result = solved_params, resolved.task.spec, {}
            if not checkpoints.find_latest_checkpoint(workdir):
                _save_closed_form(workdir, spec, params)
        else:
            params, spec, result, metrics = _run_probe(resolved)
        resolved = _replace_spec(resolved, spec)
        train_shapes = _get_train_shapes(resolved)
        task = train_shapes.task
        for file_name, contents in task.summarize_training_set(params, train_shapes).items():
            if is_main_process:
                write_json(workdir / file_name, contents)
        result |= _describe_run(resolved, params)
        metrics |= evaluate_splits(task, params, train_shapes, resolved.evaluated_splits)
        for split, split_metrics in metrics.items():
            result |= report_split(task, split, split_metrics, resolved.source.shapes, workdir)
        for run_study in studies:
            result |= run_study(params)
        if resolved.record.get("controls") and metrics:
            result |= _run_controls(resolved, result)
        if is_main_process:
            write_json(workdir / RESULT_FILE, result)
    sharding.wait_for_hosts("result written")
    return result, metrics


def _describe_run(resolved: ResolvedRun, params: Params) -> Result:
    result: Result = {"parameters": sum(leaf.size for leaf in jax.tree.leaves(params))}
    result |= {f"{name}_meshes": len(shapes) for name, shapes in resolved.splits.items()}
    if len(resolved.calibration_shapes):
        result["calibration_meshes"] = len(resolved.calibration_shapes)
    if len(resolved.folds):
        result |= {"folds": int(resolved.folds.max()) + 1, "validation_meshes": len(resolved.folds)}
    result |= {f"{name}_copies_excluded": count for name, count in resolved.copy_counts.items()}
    return result | resolved.task.describe_model()


def _cross_validate(resolved: ResolvedRun) -> dict[str, Metrics]:
    """Trains a model for each fold, in a subdirectory, and pools their metrics as the split `validation`."""
    if not len(resolved.folds):
        return {}
    fold_metrics = []
    for fold in np.unique(resolved.folds).tolist():
        fold_run = resolved.resolve_fold(fold)
        # A fold prints only its first message, which names it. The others are like those of the whole run.
        record, messages = fold_run.record | {"controls": False}, fold_run.messages[:1]
        _, metrics = _execute_run(dataclasses.replace(fold_run, record=record, messages=messages))
        fold_metrics.append(metrics["validation"])
    return {"validation": pool_metrics(resolved.task, fold_metrics, np.bincount(resolved.folds))}


def make_trainer(resolved: ResolvedRun, config: TrainingConfig) -> tuple[Trainer, BatchSampler, jax.sharding.Mesh]:
    task, device_mesh = resolved.task, sharding.make_device_mesh(config.fsdp)
    row_multiple = device_mesh.size * config.microbatch_count
    sampler = task.make_sampler(
        resolved.source, resolved.splits["train"], config.batch_size, resolved.seed, row_multiple
    )
    sampler.withhold_shapes(resolved.calibration_shapes, config.loop.calibration_step)
    optimizer = make_optimizer(config.optimizer, config.loop.steps, task.compute.dtype)
    if config.first_layer_multiplier != 1:
        optimizer = optax.chain(optimizer, scale_by_depth(config.first_layer_multiplier, task.spec.model.depth))
    frozen_modules = ("encoder",) if config.freeze_encoder else ()
    # The seed is an argument of the programs, and the CPU's features decide Muon's dtype.
    settings = config._replace(loop=dataclasses.replace(config.loop, seed=0)), has_fast_bfloat16()
    program_key = task.make_program_key(f"train {settings}")
    return Trainer(task, optimizer, config.microbatch_count, frozen_modules, program_key), sampler, device_mesh


def _get_train_shapes(resolved: ResolvedRun) -> DatasetShapes:
    """Evaluation is always in float32, whatever the run trains in."""
    task = dataclasses.replace(resolved.task, compute=ComputeConfig())
    return DatasetShapes(task, resolved.source, resolved.splits["train"], is_training_set=True)


def _replace_spec(resolved: ResolvedRun, spec: Spec) -> ResolvedRun:
    return dataclasses.replace(resolved, task=dataclasses.replace(resolved.task, spec=spec))


def _make_spec_function(resolved: ResolvedRun) -> SpecFunction:
    assert resolved.training
    loop = resolved.training.loop

    def make_spec(step: int, get_params: Callable[[], Params]) -> Spec:
        nonlocal resolved
        resolved = _complete_spec(resolved)
        if step and step == loop.calibration_step:
            # They are read as new meshes are, so that calibration includes the errors of the pose model.
            shapes = DatasetShapes(_get_train_shapes(resolved).task, resolved.source, resolved.calibration_shapes)
            resolved = _replace_spec(resolved, shapes.task.calibrate(get_params(), shapes))
        if step and step == loop.steps:
            return _add_embedding_statistics(
                get_params, _get_train_shapes(resolved), resolved.record.get("whiten", False)
            )
        return resolved.task.spec

    return make_spec


def _complete_spec(resolved: ResolvedRun) -> ResolvedRun:
    return _replace_spec(resolved, resolved.task.complete_spec(resolved.source, resolved.splits["train"]))


def _add_embedding_statistics(
    get_params: Callable[[], Params], train_shapes: DatasetShapes, whiten: bool = False
) -> Spec:
    """Adds the checkpoint item that is fitted to the final weights' embeddings of the training shapes, if any."""
    task = train_shapes.task
    if not isinstance(task, PatchTask) or not (whiten or task.output):
        return task.spec
    item, fit_arrays = (SEARCH_ITEM, fit_search_projection) if whiten else ("distribution", fit_distribution)
    arrays = fit_arrays(get_params(), train_shapes)
    return dataclasses.replace(task.spec, arrays=task.spec.arrays | {item: arrays}) if arrays else task.spec


def _run_controls(resolved: ResolvedRun, result: Result) -> Result:
    """Trains each of the task's controls in a subdirectory, and plots their curves beside this run's."""
    control_results = {}
    for name, model_overrides in resolved.task.controls.items():
        config = ConfigDict(resolved.record)
        config.update({"controls": False, "init": {"checkpoint": ""}, "model": model_overrides})
        control_results[name] = run(config, resolved.workdir / name)

    metric_keys = [key for key in result if key.startswith(("validation_", "test_")) and not key.endswith("_meshes")]
    for key in metric_keys:
        if key.endswith("_curve") and jax.process_index() == 0:
            split, quantity, _ = key.split("_")
            curves = {name: values[key] for name, values in {"this run": result, **control_results}.items()}
            image = plot_curves(result[f"{quantity}_thresholds"], curves, f"{quantity} error")
            save_image(resolved.workdir / f"{split}_{quantity}.png", image)
    keys = ["parameters", *metric_keys]
    return {f"{name}_{key}": values.get(key) for name, values in control_results.items() for key in keys}


def _save_closed_form(workdir: epath.Path, spec: Spec, params: Params) -> None:
    with checkpoints.CheckpointStore(workdir, spec) as store:
        store.save(0, jax.device_put(params, NamedSharding(sharding.make_device_mesh(), PartitionSpec())))


def _run_probe(resolved: ResolvedRun) -> tuple[Params, Spec, Result, dict[str, Metrics]]:
    """Saves a checkpoint, so that `predict` works on a probe too. The metrics are those of any cross-validation."""
    resolved, seed = _complete_spec(resolved), resolved.record["data"]["split_seed"]
    task, workdir = resolved.task, resolved.workdir
    initial_params = resolved.pretrained_params or jax.jit(task.init_params)(jax.random.key(resolved.seed))
    encoder = jax.device_get(initial_params["encoder"])
    checkpoint = checkpoints.find_latest_checkpoint(workdir)
    if checkpoint and not jax.tree.all(
        jax.tree.map(np.allclose, encoder, checkpoints.read_params(checkpoint)["encoder"])
    ):
        raise InputError(f"{workdir} contains a different run: it probed other weights; choose another workdir")
    rows = compute_probe_rows({"encoder": encoder}, _get_train_shapes(resolved))
    probe = fit_probe(rows, seed)
    params, spec, result = {"encoder": encoder, "head": probe.head}, probe.task.spec, probe.result
    if not checkpoint:
        spec = _add_embedding_statistics(lambda: params, dataclasses.replace(rows.shapes, task=probe.task))
        _save_closed_form(workdir, spec, params)
    if jax.process_index() == 0:
        with contextlib.closing(MetricWriter(workdir, -1)) as metric_writer:
            metric_writer.write(0, result)
    metrics = {"validation": cross_validate_probe(rows, resolved.folds, seed)} if len(resolved.folds) else {}
    return params, spec, dict(result), metrics
