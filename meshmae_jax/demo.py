"""Runs MeshMAE or the spiral networks from end to end, on procedural meshes."""

import argparse
import json
import pathlib
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshmae_preprocess.errors import InputError, exit_on_input_error

PROGRAM_MODULES = {"meshmae-preprocess": "meshmae_preprocess.cli", "meshmae": "meshmae_jax.cli"}


class DemoSize(NamedTuple):
    train_count: int  # meshes of each class
    test_count: int
    epochs: int


MESHMAE_SIZE = DemoSize(train_count=12, test_count=5, epochs=30)
SPIRALS_SIZE = DemoSize(train_count=400, test_count=40, epochs=40)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m meshmae_jax.demo", description=__doc__)
    parser.add_argument("directory", nargs="?", type=pathlib.Path, help="(runs/demo, or runs/demo-spirals)")
    parser.add_argument("--spirals", action="store_true", help="run the spiral networks instead of MeshMAE")
    args = parser.parse_args(argv)
    name = "demo-spirals" if args.spirals else "demo"
    directory = args.directory or pathlib.Path("runs", name)
    with exit_on_input_error():
        _claim_directory(directory, name)
        if args.spirals:
            _run_spirals_demo(directory, SPIRALS_SIZE)
        else:
            _run_meshmae_demo(directory, MESHMAE_SIZE)


def _claim_directory(directory: pathlib.Path, name: str) -> None:
    """Marks `directory` as this demo's, so that it never writes into a user's own meshes or dataset."""
    marker = directory / f".meshmae-{name}"
    for path in (directory / "meshes", directory / "dataset"):
        if path.exists() and not marker.exists():
            raise InputError(f"{path} was not written by this demo; choose another directory, or delete {directory}")
    directory.mkdir(parents=True, exist_ok=True)
    marker.touch()


def _run_meshmae_demo(directory: pathlib.Path, size: DemoSize) -> None:
    from meshmae_preprocess.procedural import SHAPES, write_shapes

    meshes, dataset, pretrained, images = (directory / name for name in ("meshes", "dataset", "pretrain", "pictures"))
    print(f"Writing {len(SHAPES) * (size.train_count + size.test_count)} meshes of {len(SHAPES)} classes to {meshes}")
    write_shapes(meshes, size.train_count, size.test_count)
    _run_command("meshmae-preprocess", "patches", meshes, dataset, "--variants", 4, "--base-faces", "96:96")
    _train_model("pretrain:tiny", dataset, pretrained, f"epochs={size.epochs}", "batch_size=8")
    result = _train_model("probe", dataset, directory / "probe", f"init.checkpoint={pretrained}")
    test_mesh = min((meshes / "chair" / "test").iterdir())
    _run_command("meshmae", "reconstruct", pretrained, test_mesh, "--out", images)
    print(f"\nLinear probe accuracy on {result['test_meshes']} test meshes: {result['test_accuracy']:.1%}")
    print(f"Image: {images / test_mesh.stem}.png")


def _run_spirals_demo(directory: pathlib.Path, size: DemoSize) -> None:
    from meshmae_preprocess.procedural import write_starfish

    meshes, dataset, model, images = (directory / name for name in ("meshes", "dataset", "autoencode", "pictures"))
    print(f"Writing {size.train_count + size.test_count} starfish of one topology to {meshes}")
    write_starfish(meshes, size.train_count, size.test_count, rings=16)
    _run_command("meshmae-preprocess", "template", meshes, dataset)
    overrides = "model.variant=II", "model.latent=6", f"epochs={size.epochs}", "batch_size=16"
    errors = _train_model("autoencode", dataset, model, *overrides)
    first, second = sorted((meshes / "test").iterdir())[:2]
    _run_command("meshmae", "reconstruct", model, first, "--out", images / "errors")
    _run_command("meshmae", "show-fields", model, first, "--out", images / "fields")
    _run_command("meshmae", "interpolate", model, first, second, "--out", images / "interpolation")
    _run_command("meshmae", "sample", model, "--out", images / "samples")
    matches = _train_model("correspond", dataset, directory / "correspond", "epochs=4", "controls=false")
    print(f"\nMean test error: {errors['test_error_mean']:.2f} mm; with PCA, {errors['pca_error_mean']:.2f} mm")
    print(f"Vertices matched exactly: {matches['test_accuracy']:.1%}")
    print(f"Images: {images}")


def _train_model(config_name: str, dataset: pathlib.Path, workdir: pathlib.Path, *overrides: str) -> dict[str, Any]:
    """Trains with `overrides`, each `field=value`, and returns the contents of result.json."""
    flags = (f"--config.{override}" for override in (f"data.dir={dataset}", *overrides))
    _run_command("python", "-m", "meshmae_jax.main", "--config", config_name, "--workdir", workdir, *flags)
    return json.loads((workdir / "result.json").read_text())


def _run_command(*argv: object) -> None:
    """Prints a command as a user would type it, runs it, and exits if it fails."""
    program, *arguments = map(str, argv)
    print(f"\n$ {shlex.join([program, *arguments])}", flush=True)
    module_arguments = ["-m", PROGRAM_MODULES[program]] if program in PROGRAM_MODULES else []
    if status := subprocess.run([sys.executable, *module_arguments, *arguments]).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main()
