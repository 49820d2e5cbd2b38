"""Evaluation beyond a run's result: periodically during training, and by step, by layer or in few-shot episodes.

Each `make_` function checks its settings and writes nothing, so that a bad setting leaves no workdir behind.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from meshmae_jax.config_resolution import ResolvedRun
from meshmae_jax.data.source import DataSource, open_data_source
from meshmae_jax.evaluation.embeddings import embed_shapes, make_embedding_function
from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.evaluation.few_shot import EpisodeSampler, evaluate_episodes
from meshmae_jax.evaluation.probe_set import PROBES, ProbeSet
from meshmae_jax.formatting import make_interval_key
from meshmae_jax.inference.datasets import check_dataset_matches, read_class_labels
from meshmae_jax.models.transformer import ComputeConfig
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.training.checkpoints import CHECKPOINT_DIRECTORY, list_checkpoints, read_params
from meshmae_jax.training.progress import EvaluationFunction
from meshmae_jax.types import NO_LABEL, Params
from meshmae_jax.visualization.figures import save_image
from meshmae_jax.visualization.plots import plot_probe_scores
from meshmae_preprocess.buckets import prepare_buckets
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind, Level
from meshmae_preprocess.tables import write_table

type Study = Callable[[Params], dict[str, Any]]  # from the run's parameters to entries of result.json

PROBES_TABLE, PROBES_PLOT = "probes.csv", "probes.png"
NO_SHAPES = np.zeros(0, int)


def make_evaluation_function(resolved: ResolvedRun) -> EvaluationFunction | None:
    """Returns what the training loop calls every `eval_every` steps, or None if that is 0."""
    if not resolved.record.get("eval_every"):
        if resolved.training and resolved.record.get("probes", {}).get("dir"):
            raise InputError("probes.dir is set, and eval_every is 0; set it to the steps between probes")
        return None
    functions = [_make_validation_function(resolved)] if "validation" in resolved.splits else []
    if "probes" in resolved.record and (probe_set := _make_pretraining_probe_set(resolved)):
        resolved.messages.append(probe_set.describe())
        functions.append(functools.partial(_run_probes, probe_set))
    if not functions and len(resolved.folds):
        return None  # each fold's run has a validation split
    if not functions:
        advice = ", or probes.dir to a dataset with classes" if "probes" in resolved.record else ""
        raise InputError(f"eval_every has no validation split to evaluate; set data.validation{advice}")
    return lambda params: {name: value for function in functions for name, value in function(params).items()}


def make_studies(resolved: ResolvedRun) -> list[Study]:
    """Returns what the fields `probes.*` and `few_shot.*` add to a `probe` run."""
    settings, studies = resolved.record.get("probes", {}), []
    if settings.get("all_checkpoints") or settings.get("all_layers"):
        studies.append(_make_probe_study(resolved, settings["all_checkpoints"], settings["all_layers"]))
    if resolved.record.get("few_shot", {}).get("shots"):
        studies.append(_make_few_shot_study(resolved, **resolved.record["few_shot"]))
    return studies


def _make_validation_function(resolved: ResolvedRun) -> EvaluationFunction:
    @functools.cache
    def prepare_validation() -> tuple[DatasetShapes, Any]:
        spec = resolved.task.complete_spec(resolved.source, resolved.splits["train"])
        task = dataclasses.replace(resolved.task, spec=spec, compute=ComputeConfig())
        baseline = task.fit_baseline(DatasetShapes(task, resolved.source, resolved.splits["train"], True))
        return DatasetShapes(task, resolved.source, resolved.splits["validation"]), baseline

    def evaluate_validation(params: Params) -> dict[str, float]:
        shapes, baseline = prepare_validation()
        metrics = shapes.task.evaluate(params, shapes, baseline)
        values = {**metrics.values, **metrics.baseline_values}
        scalars = {name: float(value) for name, value in values.items() if np.ndim(value) == 0}
        return {f"validation_{name}": value for name, value in scalars.items() if math.isfinite(value)}

    return evaluate_validation


def _run_probes(probe_set: ProbeSet, params: Params) -> dict[str, float]:
    [scores] = probe_set.score_encoder(params["encoder"])
    scores["baseline"] = probe_set.baseline
    return {f"probe_{name}_{probe_set.metric}": score for name, score in scores.items()}


def _make_pretraining_probe_set(resolved: ResolvedRun) -> ProbeSet | None:
    """Returns None if the run's own meshes have neither classes nor numeric targets."""
    source, splits = resolved.source, resolved.splits
    if directory := resolved.record["probes"]["dir"]:
        prepare_buckets([directory])
        source = open_data_source(directory)
        check_dataset_matches(source, resolved.task)
        splits = {name: np.flatnonzero(source.shapes.splits == name) for name in ("train", "validation")}
    if source.targets is not None and source.targets.level == Level.MESH:
        return _make_probe_set(resolved, source, source.targets, splits)
    targets = read_class_labels(source)
    if len(set(targets.values[splits["train"]].tolist()) - {NO_LABEL}) > 1:
        return _make_probe_set(resolved, source, targets, splits)
    if directory:
        raise InputError(f"probes.dir={directory} needs training meshes of two or more classes")
    return None


def _make_probe_set(
    resolved: ResolvedRun, source: DataSource, targets: Attribute, splits: dict[str, Indices]
) -> ProbeSet:
    settings, shapes = resolved.record["probes"], (splits["train"], splits.get("validation", NO_SHAPES))
    task, seed = _get_encoder_task(resolved), resolved.record["data"]["split_seed"]
    return ProbeSet(task, source, targets, shapes, settings["max_meshes"], seed, settings.get("all_layers", False))


def _make_probe_study(resolved: ResolvedRun, all_checkpoints: bool, all_layers: bool) -> Study:
    init_path, checkpoints = epath.Path(resolved.record["init"]["checkpoint"]).expanduser(), []
    if all_checkpoints:
        workdir = init_path.parent.parent if init_path.parent.name == CHECKPOINT_DIRECTORY else init_path
        checkpoints = list_checkpoints(workdir) if resolved.pretrained_params else []
        if not checkpoints:
            raise InputError("probes.all_checkpoints needs a run's workdir as init.checkpoint")
    targets, depth = resolved.task.read_targets(resolved.source), resolved.task.spec.model.depth
    assert targets is not None
    probe_set = _make_probe_set(resolved, resolved.source, targets, resolved.splits)
    resolved.messages.append(f"{probe_set.describe()}; their scores go to {resolved.workdir / PROBES_TABLE}")

    def run_study(params: Params) -> dict[str, Any]:
        scores = {
            checkpoint.name: probe_set.score_encoder(read_params(checkpoint)["encoder"]) for checkpoint in checkpoints
        } or {"": probe_set.score_encoder(params["encoder"])}
        layers = range(1 if all_layers else depth, depth + 1)
        if jax.process_index() == 0:
            _write_probe_scores(resolved.workdir, probe_set, scores, layers)
        return {}

    return run_study


def _write_probe_scores(
    workdir: epath.Path, probe_set: ProbeSet, scores: dict[str, list[dict[str, float]]], layers: range
) -> None:
    """`scores` has each layer's scores by step, which is "" for the run's own encoder."""
    rows = [["step", "layer", *(f"{name}_{probe_set.metric}" for name in (*PROBES, "baseline"))]]
    for step, layer_scores in scores.items():
        for layer, values in zip(layers, layer_scores, strict=True):
            rows.append([step, str(layer), *(f"{value:.4f}" for value in (*values.values(), probe_set.baseline))])
    write_table(workdir / PROBES_TABLE, rows)
    grids = {name: np.array([[values[name] for values in row] for row in scores.values()]) for name in PROBES}
    steps = [int(step) for step in scores if step]
    save_image(workdir / PROBES_PLOT, plot_probe_scores(grids, steps, layers, probe_set.metric, probe_set.baseline))


def _make_few_shot_study(resolved: ResolvedRun, ways: str, shots: str, episodes: int) -> Study:
    source, targets = resolved.source, resolved.task.read_targets(resolved.source)
    if targets is None or targets.kind != Kind.CATEGORY:
        raise InputError("few_shot.shots needs classes, and the target is numeric")
    query_split = next((name for name in ("test", "validation") if name in resolved.evaluated_splits), "train")
    train_shapes, query_shapes = resolved.splits["train"], resolved.splits[query_split]
    shapes = np.union1d(train_shapes, query_shapes)
    rows = np.searchsorted(shapes, train_shapes), np.searchsorted(shapes, query_shapes)
    labels, groups = targets.values[shapes], source.shapes.group_ids[shapes]
    samplers = [
        EpisodeSampler(labels, groups, *rows, way_count, shot_count)
        for way_count in _parse_counts("few_shot.ways", ways, minimum=2)
        for shot_count in _parse_counts("few_shot.shots", shots, minimum=1)
    ]

    def run_study(params: Params) -> dict[str, Any]:
        task, result = _get_encoder_task(resolved), dict[str, Any]()
        dataset_shapes = DatasetShapes(task, source, shapes, is_training_set=True)
        function, encoder = make_embedding_function(task), {"encoder": params["encoder"]}
        embeddings = embed_shapes(function, encoder, dataset_shapes, task.spec.model.width)
        for sampler in samplers:
            values = evaluate_episodes(embeddings, rows[0], sampler, episodes, resolved.record["data"]["split_seed"])
            name, interval = f"{sampler.ways}_way_{sampler.shots}_shot_accuracy", [values["low"], values["high"]]
            result |= {name: values["accuracy"], make_interval_key(name): interval, f"{name}_std": values["std"]}
            if jax.process_index() == 0:
                print(
                    f"{name} {values['accuracy']:.4f} ({values['low']:.4f} to {values['high']:.4f}; chance "
                    f"{1 / sampler.ways:.4f}) in {episodes:,} episodes from {sampler.class_count} classes, with "
                    f"queries from the {query_split} split"
                )
        return result

    return run_study


def _parse_counts(field: str, text: str, minimum: int) -> list[int]:
    if not re.fullmatch(r"\d{1,9}(, ?\d{1,9})*", text) or min(map(int, text.split(","))) < minimum:
        raise InputError(f"{field} must be integers of {minimum} or more, joined by commas, not {text!r}")
    return sorted(set(map(int, text.split(","))))


def _get_encoder_task(resolved: ResolvedRun) -> PatchTask:
    assert isinstance(resolved.task, PatchTask)
    return dataclasses.replace(resolved.task, compute=ComputeConfig())
