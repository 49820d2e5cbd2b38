"""Resolves a config's `data.*` fields: the dataset with its table, the task that suits it, and its splits."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from meshmae_jax.data.near_duplicates import group_near_duplicates
from meshmae_jax.data.source import DataSource, open_data_source
from meshmae_jax.data.split_checks import check_held_out_classes, remove_training_copies
from meshmae_jax.data.splits import SPLIT_VERSION, Splits, assign_folds, choose_splits
from meshmae_jax.data.table_columns import ColumnRequest, JoinedSource, join_columns
from meshmae_jax.tasks.base import Task
from meshmae_jax.tasks.registry import find_task_type
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Indices, Kind, Level
from meshmae_preprocess.settings import Settings

DEFAULT_PROBE_FOLDS, MAX_DEFAULT_FOLD_SHAPES = 5, 5000
MAX_COMPARED_SHAPES, MAX_SHAPES_COMPARED_FOR_CALIBRATION = 5000, 500


class ResolvedData(NamedTuple):
    task_type: type[Task]
    joined: JoinedSource
    splits: Splits  # the non-empty ones
    folds: Indices  # of each training shape; empty without cross-validation
    copy_counts: Mapping[str, int]  # of training shapes, by held-out split

    def select_fold(self, fold: int) -> "ResolvedData":
        shapes = self.splits["train"]
        splits = {"train": shapes[self.folds != fold], "validation": shapes[self.folds == fold]}
        messages = [f"fold_{fold} validates on {len(splits['validation']):,} of {len(shapes):,} meshes"]
        return ResolvedData(self.task_type, self.joined._replace(messages=messages), splits, self.folds[:0], {})


def resolve_data(config: ConfigDict, split_version: int) -> ResolvedData:
    """Also sets `config.task`, and the fields of `config.data` that identify the data."""
    data, task_type = config.data, find_task_type(config.task)
    request = ColumnRequest(data.table, data.target, data.group, data.split, data.get("inputs"))
    joined = join_columns(_open_source(data.dir, task_type), request, task_type.get_target_kind())
    task_type = task_type.specialize(joined.source)
    if data.target and task_type.predicts_categories(Level.FACE):
        raise InputError(f"{task_type.name} takes its labels from the dataset; use --label-source, not data.target")
    if data.folds == 1 or (data.folds and data.validation):
        raise InputError(f"data.folds must be 0, or at least 2 with data.validation=0, not {data.folds}")
    config.task, data.split_version = task_type.name, split_version
    data.fingerprint, data.columns_fingerprint = joined.source.fingerprint, joined.fingerprint

    if split_version == SPLIT_VERSION and _should_compare_shapes(data, task_type, joined.source):
        group_ids, messages = group_near_duplicates(joined.source)
        joined.source.shapes = dataclasses.replace(joined.source.shapes, group_ids=group_ids)
        joined.messages.extend(messages)
    splits, copy_counts = _resolve_splits(data, task_type, joined.source)

    if data.folds and "validation" in splits:
        splits["train"] = np.union1d(splits["train"], splits.pop("validation"))
    shapes, fold_count = joined.source.shapes, data.folds
    group_count = len(np.unique(shapes.group_ids[splits["train"]]))
    if fold_count is None:
        has_held_out_shapes = "validation" in splits or (data.test and "test" in splits)
        is_cheap = task_type.is_closed_form and group_count > 2 and len(splits["train"]) <= MAX_DEFAULT_FOLD_SHAPES
        fold_count = min(DEFAULT_PROBE_FOLDS, group_count) if is_cheap and not has_held_out_shapes else 0
    if fold_count > group_count:
        raise InputError(f"data.folds={fold_count} exceeds the number of distinct meshes or groups, {group_count}")
    folds = assign_folds(shapes, splits["train"], fold_count, data.split_seed) if fold_count else np.empty(0, int)
    return ResolvedData(task_type, joined, splits, folds, copy_counts)


def _should_compare_shapes(data: ConfigDict, task_type: type[Task], source: DataSource) -> bool:
    """Returns whether to look for near-identical shapes, which takes about 15 ms for each."""
    shape_count = len(source.shapes.files)
    if task_type.settings_type is not Settings:  # registered meshes are all alike
        return False
    has_own_folds = task_type.is_closed_form and not (data.test and "test" in source.shapes.splits)
    if data.validation or data.folds or has_own_folds:
        return shape_count <= MAX_COMPARED_SHAPES
    is_per_mesh = task_type.output is not None and task_type.output.level == Level.MESH
    return is_per_mesh and shape_count <= MAX_SHAPES_COMPARED_FOR_CALIBRATION


def _open_source(directories: str, task_type: type[Task]) -> DataSource:
    source = open_data_source(directories)
    for directory, metadata in zip(source.directories, source.metadata, strict=True):
        if not isinstance(metadata.settings, task_type.settings_type):
            command = f"meshmae-preprocess {task_type.preprocess_command}"
            raise InputError(f"{task_type.name} needs a dataset from `{command}`, and {directory} is the other kind")
    return source


def _resolve_splits(data: ConfigDict, task_type: type[Task], source: DataSource) -> tuple[Splits, dict[str, int]]:
    targets, version = task_type.read_targets(source), data.split_version
    has_target = np.ones(len(source.shapes.files), bool) if targets is None or targets.valid is None else targets.valid
    splits = choose_splits(source.shapes, has_target, data.validation, data.train_share, version, data.split_seed)
    if not len(splits["train"]):
        requirement = "" if targets is None else f" with {task_type.target_description}"
        raise InputError(f"data.dir={data.dir} has no training meshes{requirement}")
    # A run of version 1 keeps its results.
    splits, copy_counts = remove_training_copies(source.shapes, splits) if version > 1 else (splits, {})
    if targets is not None and targets.kind == Kind.CATEGORY:
        held_out = {name: splits[name] for name in ("validation", "test") if name != "test" or data.test}
        check_held_out_classes(source.shapes, targets, splits["train"], held_out, is_strict=version > 1)
    return {name: shapes for name, shapes in splits.items() if len(shapes)}, copy_counts
