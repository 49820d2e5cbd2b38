"""Resolves a config into typed values. An unset field comes from a checkpoint, the data or the task's defaults."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from meshmae_jax.data.augmentation import Augmentation
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.splits import SPLIT_VERSION, Splits, assign_folds
from meshmae_jax.data_resolution import ResolvedData, resolve_data
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import SpecRequest, Task
from meshmae_jax.training import runtime
from meshmae_jax.training.batch_size import choose_batch_size, detect_hardware, scale_learning_rate
from meshmae_jax.training.checkpoints import find_latest_checkpoint, read_spec
from meshmae_jax.training.loop import LoopConfig
from meshmae_jax.training.muon import choose_block_size
from meshmae_jax.training.optimizer import OptimizerConfig
from meshmae_jax.training.pretrained import PretrainedModel, load_pretrained_model, select_pretrained_params
from meshmae_jax.training.workdir import check_resume_config, read_config
from meshmae_jax.types import Params
from meshmae_preprocess.buckets import prepare_buckets, reject_unsupported_bucket
from meshmae_preprocess.errors import InputError, logger
from meshmae_preprocess.geometry.mesh import Indices

FIELD_RANGES = {
    "batch_size": (1, math.inf),
    "epochs": (0, math.inf),
    "seed": (0, 2**32 - 1),
    "log_every": (1, math.inf),
    "checkpoint_every": (1, math.inf),
    "keep_every": (0, math.inf),
    "eval_every": (0, math.inf),
    "probes.max_meshes": (2, math.inf),
    "few_shot.episodes": (2, 10**6),
    "mask_ratio": (0.01, 0.95),
    "model.locality": (0, 100),
    "data.validation": (0, 0.9),
    "data.train_share": (0, 1),
    "data.folds": (0, 10_000),
    "data.split_seed": (0, 2**32 - 2),
    "data.threads": (1, 256),
    "model.face_layers": (0, 16),
    "model.window": (0, 4096),
    "loss.predicted_fraction": (0.01, 1),
    "loss.dropout": (0, 0.95),
    "loss.vertices": (0, math.inf),
    "optimizer.first_layer_share": (0, 1),
    "optimizer.learning_rate": (0, math.inf),
    "optimizer.warmup": (0, 1),
    "optimizer.block_size": (0, math.inf),
    "sharding.accumulate": (1, math.inf),
}
CALIBRATION_FRACTION = 0.75  # of the steps; the calibration shapes join training after it
MAX_COUNTED_CLASSES = 16  # for `default_length.steps_per_class`
RESUME_DEFAULTS = {"optimizer.block_size": 0}  # for a stored config that predates the field


class TrainingConfig(NamedTuple):
    batch_size: int
    fsdp: int
    microbatch_count: int
    freeze_encoder: bool
    first_layer_multiplier: float  # of the learning rate; 1 without a pretrained encoder
    optimizer: OptimizerConfig
    loop: LoopConfig


@dataclasses.dataclass(frozen=True)
class ResolvedRun:
    workdir: epath.Path
    record: dict[str, Any]  # the config with every field set, for config.json
    task: Task
    seed: int
    source: DataSource
    splits: Splits  # the non-empty ones
    evaluated_splits: Splits
    calibration_shapes: Indices  # the training shapes that are withheld up to the calibration step
    folds: Indices  # of each training shape; empty without cross-validation
    resolve_fold: Callable[[int], "ResolvedRun"]  # returns the run that validates on one fold, in a subdirectory
    copy_counts: Mapping[str, int]  # of training shapes, by held-out split
    pretrained_params: Params  # the top-level modules that come from `init.checkpoint`
    training: TrainingConfig | None  # None for a closed-form task
    messages: list[str]  # what was inferred, for the user


def resolve_config(config: ConfigDict, workdir: epath.PathLike) -> ResolvedRun:
    """Checks `config` against the data, `init.checkpoint` and any run in `workdir`, and writes nothing."""
    config, workdir = ConfigDict(config.to_dict()), epath.Path(workdir).expanduser()
    _check_ranges(config)
    reject_unsupported_bucket(workdir, "workdir")
    prepare_buckets([workdir, config.data.dir, config.init.checkpoint])
    runtime.use_compilation_cache()
    stored_version = read_config(workdir).get("data.split_version")
    data = resolve_data(config, stored_version or (1 if find_latest_checkpoint(workdir) else SPLIT_VERSION))
    return _resolve_run(config, workdir, data)


def _resolve_run(original_config: ConfigDict, workdir: epath.Path, data: ResolvedData) -> ResolvedRun:
    config, task_type, source = ConfigDict(original_config.to_dict()), data.task_type, data.joined.source
    stored_config, resume_checkpoint = read_config(workdir), find_latest_checkpoint(workdir)
    # A run from an earlier release keeps training on all its shapes.
    _set_unset_fields(config, {"calibrate": stored_config.get("calibrate", not resume_checkpoint)})
    splits, calibration_shapes = data.splits, _choose_calibration_shapes(config, data)

    # A run that resumes needs nothing from the one that it started from, which may be gone.
    pretrained, init_path = None, epath.Path(config.init.checkpoint).expanduser()
    is_resuming = resume_checkpoint is not None and not task_type.is_closed_form
    if config.init.checkpoint and (init_path.exists() or not is_resuming):
        pretrained = load_pretrained_model(init_path)
    config.init.fingerprint = pretrained.fingerprint if pretrained else stored_config.get("init.fingerprint")

    messages = list(data.joined.messages)
    pretrained_params: Params = {}
    if resume_checkpoint:
        check_resume_config(workdir, config.to_dict())
        spec = read_spec(resume_checkpoint)
    else:
        request = _make_spec_request(config, data, calibration_shapes, pretrained)
        spec = task_type.make_spec(request)
        inferred_fields = _set_unset_fields(config, task_type.infer_config_defaults(spec, request))
        messages += [f"{name}={value}" for name, value in inferred_fields.items()]
        messages += task_type.describe_spec(spec)
    if pretrained and not is_resuming:
        pretrained_params, reasons = select_pretrained_params(pretrained, task_type(spec))
        if reasons and config.get("epochs") == 0:
            raise InputError(f"with epochs=0 the whole model must come from init.checkpoint, but {reasons[0]}")
        if not task_type.is_closed_form:
            messages.append("; ".join([f"from {pretrained.checkpoint}: {', '.join(pretrained_params)}", *reasons]))
        _check_pretraining_split(config, pretrained)

    config.model = ConfigDict(dataclasses.asdict(spec.model))
    training = None
    if not task_type.is_closed_form:
        _set_unset_fields(config, RESUME_DEFAULTS | stored_config if resume_checkpoint else {})
        training = _resolve_training(config, task_type, spec, source.shapes.sizes[splits["train"]])
        if len(calibration_shapes):
            calibration_step = math.ceil(CALIBRATION_FRACTION * training.loop.steps)
            training = training._replace(loop=dataclasses.replace(training.loop, calibration_step=calibration_step))
    check_resume_config(workdir, config.to_dict())
    evaluated_names = ("validation", "test") if config.data.test else ("validation",)
    if task_type.output and not len(data.folds) and not splits.keys() & evaluated_names:
        messages.append("no mesh is held out, so this run gets no score; set data.folds or data.validation for one")
    return ResolvedRun(
        workdir=workdir,
        record=config.to_dict(),
        task=_make_task(config, task_type, spec),
        seed=config.seed,
        source=source,
        splits=splits,
        evaluated_splits={name: splits[name] for name in evaluated_names if name in splits},
        calibration_shapes=calibration_shapes,
        folds=data.folds,
        resolve_fold=lambda fold: _resolve_run(original_config, workdir / f"fold_{fold}", data.select_fold(fold)),
        copy_counts=data.copy_counts,
        pretrained_params=pretrained_params,
        training=training,
        messages=messages,
    )


def _check_ranges(config: ConfigDict) -> None:
    fields = flatten_dict(config.to_dict(), sep=".")
    for name, (low, high) in FIELD_RANGES.items():
        value = fields.get(name)
        if value is not None and not low <= value <= high:
            allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{name} must be {allowed}, not {value}")


def _choose_calibration_shapes(config: ConfigDict, data: ResolvedData) -> Indices:
    shapes, train_shapes = data.joined.source.shapes, data.splits["train"]
    count = data.task_type.count_calibration_shapes(len(train_shapes)) if config.get("calibrate") else 0
    if not count or config.epochs == 0:
        return train_shapes[:0]
    folds = assign_folds(shapes, train_shapes, len(train_shapes) // count, config.data.split_seed + 1)
    sizes = np.bincount(folds)
    return train_shapes[folds == len(sizes) - 1] if len(sizes) > 1 else train_shapes[:0]


def _make_spec_request(
    config: ConfigDict, data: ResolvedData, calibration_shapes: Indices, pretrained: PretrainedModel | None
) -> SpecRequest:
    if pretrained and not isinstance(pretrained.spec.model, data.task_type.architecture_type):
        raise InputError(f"init.checkpoint is a run of {pretrained.spec.task}, which has no weights for {config.task}")
    return SpecRequest(
        source=data.joined.source,
        train_shapes=data.splits["train"],
        calibration_shapes=calibration_shapes,
        model_overrides={name: value for name, value in config.model.items() if value is not None},
        pretrained_spec=pretrained and pretrained.spec,
        pretrained_modules=tuple(pretrained.params) if pretrained else (),
        evaluates_only=pretrained is not None and config.get("epochs") == 0,
        trains_encoder=not (data.task_type.is_closed_form or config.get("freeze_encoder")),
        mask_ratio=config.get("mask_ratio"),
        rotation=config.get("augment", {}).get("rotation"),
        reorient=config.get("reorient", True),
        inputs=data.joined.attribute_inputs,
        uses_size=data.joined.uses_size,
        mirror=config.get("mirror", False),
        balance=config.get("balance", False),
        refine=config.get("refine", False),
    )


def _check_pretraining_split(config: ConfigDict, pretrained: PretrainedModel) -> None:
    stored, data = pretrained.config, config.data
    if data.fingerprint not in stored.get("data.fingerprint", "").split("+"):
        return
    if data.split and not stored.get("data.split"):
        logger.warning(
            f"init.checkpoint trained on this run's held-out meshes, which makes their metrics optimistic; to exclude "
            f"them, train it again with data.table={data.table} and data.split={data.split}"
        )
    defaults = {"split_version": 1, "split_seed": 0, "columns_fingerprint": ""}
    has_other_split = any(stored.get(f"data.{name}", default) != data[name] for name, default in defaults.items())
    if data.validation and (stored["data.validation"] < data.validation or has_other_split):
        logger.warning(
            f"init.checkpoint trained on some of this run's validation meshes, which makes their metrics optimistic; "
            f"to exclude them, train it again with data.validation={data.validation} and this run's other data fields"
        )


def _set_unset_fields(config: ConfigDict, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `values` that it used."""
    unset_names = [name for name, value in flatten_dict(config.to_dict(), sep=".").items() if value is None]
    used_values = {name: values[name] for name in unset_names if name in values}
    config.update_from_flattened_dict(used_values)
    return used_values


def _resolve_training(config: ConfigDict, task_type: type[Task], spec: Spec, train_sizes: Indices) -> TrainingConfig:
    """Also sets the unset training fields of `config`. `train_sizes` are the training shapes' patch counts."""
    mean_size, base_rate = float(train_sizes.mean()), config.optimizer.base_rate
    if config.batch_size is None:
        channels = spec.model.width * spec.model.depth
        config.batch_size = choose_batch_size(
            config.default_batch_size, len(train_sizes), mean_size, channels, detect_hardware()
        )
    base_rate = scale_learning_rate(base_rate, config.batch_size, config.get("default_batch_size", config.batch_size))
    steps_per_epoch = math.ceil(len(train_sizes) / config.batch_size)
    defaults = task_type.get_config_defaults(spec, base_rate, config.batch_size)
    defaults["optimizer.first_layer_share"] = config.get("default_first_layer_share", 1.0)
    length = config.default_length
    min_steps = max(length.steps, length.get("steps_per_class", 0) * min(len(spec.classes), MAX_COUNTED_CLASSES))
    defaults["epochs"] = max(length.epochs, math.ceil(min_steps / steps_per_epoch))
    _set_unset_fields(config, defaults)
    optimizer = config.optimizer
    if optimizer.get("block_size", 0) is None:
        step_flops = config.batch_size * _make_task(config, task_type, spec).count_training_flops(mean_size)
        optimizer.block_size = choose_block_size(spec.model.width, spec.model.depth, step_flops)
    return TrainingConfig(
        batch_size=config.batch_size,
        fsdp=config.sharding.fsdp,
        microbatch_count=config.sharding.accumulate,
        freeze_encoder=config.get("freeze_encoder", False),
        first_layer_multiplier=optimizer.get("first_layer_share", 1.0) if config.init.checkpoint else 1.0,
        optimizer=OptimizerConfig(
            optimizer.name,
            optimizer.learning_rate,
            optimizer.weight_decay,
            optimizer.warmup,
            optimizer.get("block_size", 0),
        ),
        loop=LoopConfig(
            steps=config.epochs * steps_per_epoch,
            seed=config.seed,
            log_every=config.log_every,
            checkpoint_every=config.checkpoint_every,
            reader_threads=config.data.threads,
            profile=config.profile,
            keep_every=config.get("keep_every", 0),
            eval_every=config.get("eval_every", 0),
        ),
    )


def _make_task(config: ConfigDict, task_type: type[Task], spec: Spec) -> Task:
    if "attention" in config:
        compute = runtime.choose_compute(config.dtype, config.attention, config.sharding.remat, spec.model)
    else:
        compute = ComputeConfig(runtime.choose_dtype(config.get("dtype", "float32")))
    loss_fields = dict(config.get("loss", {}))
    for name in loss_fields.keys() - {field.name for field in dataclasses.fields(task_type)}:
        raise InputError(f"the config has loss.{name}, and the task {task_type.name} has no dataclass field {name}")
    return task_type(spec, compute, Augmentation(**config.get("augment", {})), **loss_fields)
