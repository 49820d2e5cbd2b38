"""Runs MeshMAE's accuracy table with default settings, and prints it. Finished runs are kept, and others resume.

python benchmarks/accuracy.py DATASETS RUNS [--raw DIRECTORY] [--rows 'few-*' aliens] [--seeds 0] [--config.FIELD=VALUE]

DATASETS has each row's dataset, which docs/accuracy.md describes. With `--raw`, each is first preprocessed
from the directory of the same name there. benchmarks/rotate_meshes.py makes the meshes of shrec11_turned, and with
`--axis-aligned --only test` those of modelnet10_rotated.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

BUILTIN = "init.checkpoint=builtin:tiny"
PSB_KINDS = ("airplane", "ant", "chair", "cup", "fourleg", "hand", "plier", "teddy")
PREPROCESSING_FLAGS = {"masif": ("--label-source=iface", "--attributes=charge,hbond,hphob")}


class Row(NamedTuple):
    dataset: str
    config: str
    init_row: str = ""  # the row whose run of the same seed is `init.checkpoint`
    fields: tuple[str, ...] = ()  # config overrides
    metric: str = "test_accuracy"


ROWS = {
    "pretrain": Row("modelnet10", "pretrain", metric="test_loss"),
    "continued": Row("modelnet10", "pretrain", fields=(BUILTIN,), metric="test_loss"),
    "probe": Row("modelnet10", "probe", "pretrain"),
    "probe-random": Row("modelnet10", "probe"),
    "fine-tuned": Row("modelnet10", "modelnet10", "pretrain"),
    "from-scratch": Row("modelnet10", "modelnet10"),
    "as-given": Row("modelnet10", "modelnet10", "from-scratch", ("epochs=0", "reorient=false")),
    "rotated": Row("modelnet10_rotated", "modelnet10", "from-scratch", ("epochs=0",)),
    "few-fine-tuned": Row("modelnet10", "modelnet10_few", "pretrain"),
    "few-continued": Row("modelnet10", "modelnet10_few", "continued"),
    "few-builtin": Row("modelnet10", "modelnet10_few", fields=(BUILTIN,)),
    "few-from-scratch": Row("modelnet10", "modelnet10_few"),
    "defaults": Row("modelnet10", "classify", "pretrain"),
    "paper": Row("modelnet10", "pretrain_paper", metric="test_loss"),
    "probe-paper": Row("modelnet10", "probe", "paper"),
    "shrec11": Row("shrec11", "classify"),
    "shrec11-turned": Row("shrec11_turned", "classify"),
    "aliens": Row("coseg_aliens", "segment"),
    "bodies": Row("human_body", "segment"),
    "arches": Row("arches", "segment"),
    "mfcad": Row("mfcad", "segment"),
    "masif": Row("masif", "segment", fields=("data.inputs=charge,hbond,hphob",), metric="test_auc"),
    **{f"psb-{kind}-builtin": Row(f"psb_parts/{kind}", "segment", fields=(BUILTIN,)) for kind in PSB_KINDS},
    **{f"psb-{kind}-from-scratch": Row(f"psb_parts/{kind}", "segment") for kind in PSB_KINDS},
}


def run_module(module: str, arguments: Sequence[object], log: Path) -> None:
    with log.open("a") as file:
        subprocess.run([sys.executable, "-m", module, *map(str, arguments)], stdout=file, stderr=file, check=True)


def preprocess_dataset(name: str, args: argparse.Namespace) -> None:
    arguments = [args.raw / name, args.datasets / name, "--no-features", *PREPROCESSING_FLAGS.get(name, ())]
    run_module("meshmae_preprocess.cli", ["patches", *arguments], args.runs / "preprocessing.log")


def measure_row(name: str, seed: int, args: argparse.Namespace, init_run: Future | None) -> tuple[float, float]:
    """Returns a run's metric, and the minutes that its command took, start-up and evaluation included."""
    row, workdir = ROWS[name], args.runs / f"{name}-{seed}"
    if not (workdir / "minutes").exists():
        fields = [f"data.dir={args.datasets / row.dataset}", f"seed={seed}", *row.fields]
        if init_run:
            init_run.result()
            fields.append(f"init.checkpoint={args.runs / f'{row.init_row}-{seed}'}")
        arguments = [f"--workdir={workdir}", f"--config={row.config}:tiny", *(f"--config.{field}" for field in fields)]
        start = time.perf_counter()
        run_module("meshmae_jax.main", [*arguments, *args.config_flags], workdir.with_suffix(".log"))
        (workdir / "minutes").write_text(f"{(time.perf_counter() - start) / 60:.2f}")
    return json.loads((workdir / "result.json").read_text())[row.metric], float((workdir / "minutes").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--raw", type=Path, metavar="DIRECTORY")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help=", ".join(ROWS))
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs")
    args, config_flags = parser.parse_known_args()
    args.config_flags = config_flags
    selected = {name for pattern in args.rows for name in fnmatch.filter(ROWS, pattern)}
    if not selected:
        parser.error(f"--rows {' '.join(args.rows)} matches no row")
    names = [name for name in ROWS if name in selected | {ROWS[name].init_row for name in selected}]
    args.runs.mkdir(parents=True, exist_ok=True)
    for dataset in {ROWS[name].dataset for name in names} if args.raw else ():
        preprocess_dataset(dataset, args)

    # A row follows its `init_row` in the queue, so a run waits only for one that has started.
    with ThreadPoolExecutor(args.jobs) as executor:
        futures: dict[tuple[str, int], Future] = {}
        for name in names:
            for seed in args.seeds:
                init_run = futures.get((ROWS[name].init_row, seed))
                futures[name, seed] = executor.submit(measure_row, name, seed, args, init_run)
        print("| Row | Metric | Mean | Each seed | Minutes |\n|---|---|---|---|---|")
        for name in names:
            values, minutes = np.transpose([futures[name, seed].result() for seed in args.seeds])
            cells = name, ROWS[name].metric, f"{values.mean():.4f}", ", ".join(f"{value:.4f}" for value in values)
            print(f"| {' | '.join(cells)} | {minutes.mean():.1f} |", flush=True)


if __name__ == "__main__":
    main()
