"""Imports the packages lazily: their type checks import JAX, which must first see conftest.py's environment."""

import contextlib
import csv
import json
import sys
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"
GOLDEN, SAVED_FILES = DATA / "golden", DATA / "saved_files"
SMALL_PATCHES = ("--base-faces", "32:48")
EQUAL_PATCHES = ("--base-faces", "48:48")  # all meshes then fit one batch layout, so each function compiles once
SMALL_MODEL = {"width": 32, "depth": 2, "heads": 2, "decoder_width": 32, "decoder_depth": 1, "decoder_heads": 2}
SHORT_RUN = {"epochs": 1, "optimizer__name": "adamw"}  # AdamW compiles faster than Muon
SIZE_FROM_CHECKPOINT = {f"model.{name}": None for name in SMALL_MODEL}


def run_command(main, *arguments):
    """Returns the exit status, or the one-line error of a failing command."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as exit_request:
        return exit_request.code
    return 0


def preprocess(*arguments, status=0):
    from meshmae_preprocess import cli

    assert run_command(cli.main, *arguments) == status


def make_config_flags(task, dataset, **fields):
    model = {"kernel_size": 4} if task in ("autoencode", "correspond") else SMALL_MODEL
    defaults = {"data.dir": dataset, **{f"model.{name}": value for name, value in model.items()}}
    if task != "probe":
        defaults |= {
            "batch_size": 8,
            "dtype": "float32",
            "optimizer.learning_rate": 3e-3,
            "log_every": 1,
        }
    fields = defaults | {name.replace("__", "."): value for name, value in fields.items()}
    return [f"--config.{name}={value}" for name, value in fields.items() if value is not None]


def train(task, dataset, workdir, **fields):
    """Two underscores in a field's name stand for a dot."""
    from meshmae_jax.config_loading import load_config
    from meshmae_jax.experiment import run

    return run(load_config(task, make_config_flags(task, dataset, **fields)), workdir)


@contextlib.contextmanager
def enable_optimizations():
    """Turns on the compiler's optimizations, which conftest.py turns off. Only a long run repays their time."""
    import jax

    was_disabled = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)


def make_train_command(task, dataset, workdir, **fields):
    return [
        sys.executable,
        "-m",
        "meshmae_jax.main",
        "--config",
        task,
        "--workdir",
        str(workdir),
        *make_config_flags(task, dataset, **fields),
    ]


def read_metric(workdir, name):
    return [json.loads(line)[name] for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_evaluations(workdir):
    """Returns the lines of metrics.jsonl that have an evaluation, by step."""
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record for record in records if "evaluation_seconds" in record}


def read_probe_scores(workdir):
    return read_table_rows(workdir / "probes.csv")


def read_table_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_result(workdir):
    return json.loads((workdir / "result.json").read_text())


def read_directory(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def are_trees_equal(first, second):
    import jax

    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def compute_areas(mesh):
    a, b, c = mesh.vertices[mesh.faces].transpose(1, 0, 2)
    return np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
