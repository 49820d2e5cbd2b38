"""Times each command and Python call as a user runs it: in a new process, on small, large and many inputs.

python benchmarks/interfaces.py SCRATCH_DIRECTORY [--small]

Each is run twice. The caches start empty, as after an installation, so a first run compiles what no earlier row has.
Training is one epoch long, which leaves mostly its start-up and evaluation.
"""

import argparse
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import time

import numpy as np

from meshmae_preprocess import write_mesh
from meshmae_preprocess.procedural import make_starfish, write_shapes, write_starfish

SIZES = ["one", "huge"]
TRAIN, ONE_EPOCH = "python -m meshmae_jax.main --workdir {out} --config", "--config.epochs=1"
SWEEP = "python -m meshmae_jax.sweep --workdir {out} --config classify:tiny --vary seed=0,1"
TRAINING_RUNS = [
    ("pretrain:tiny", "dataset", ONE_EPOCH),
    ("probe", "dataset", "--config.init.checkpoint=pretrain"),
    ("classify:tiny", "dataset", ONE_EPOCH),
    ("regress:tiny", "dataset", f"{ONE_EPOCH} --config.data.table=values.csv --config.data.target=value"),
    ("segment:tiny", "dataset", ONE_EPOCH),
    ("autoencode", "shards", ONE_EPOCH),
    ("correspond", "shards", ONE_EPOCH),
    ("pca", "shards", ""),
]
LOAD = 'python -c \'import glob, meshmae_jax; meshmae_jax.load("{run}").{call}(glob.glob("{files}/*.ply"))\''
# A name, its output directory, the command, and its inputs. Later rows use the first outputs of earlier ones.
ROWS = [
    ("`--help`", "", "{files} --help", ["meshmae", "meshmae-preprocess"]),
    ("`read_mesh`", "", "python -c 'import meshmae_preprocess as m; m.read_mesh(\"{files}/0.ply\")'", SIZES),
    ("`remesh`", "remeshed", "meshmae-preprocess remesh {files} {out}", [*SIZES, "many"]),
    ("`patches`", "dataset", "meshmae-preprocess patches {files} {out} --base-faces 96", ["parts", "huge", "many"]),
    ("`inspect`", "", "meshmae-preprocess inspect {files}/0.ply", SIZES),
    ("`template`", "shards", "meshmae-preprocess template {files} {out}", ["registered", "fine"]),
    *(
        (
            f"`{config}`",
            config.removesuffix(":tiny"),
            f"{TRAIN} {config} --config.data.dir={{files}} {flags}",
            [dataset],
        )
        for config, dataset, flags in TRAINING_RUNS
    ),
    ("`sweep`", "out", f"{SWEEP} --config.data.dir={{files}} {ONE_EPOCH}", ["dataset"]),
    ("`predict`, classifier", "out", "meshmae predict classify {files} --out {out}", [*SIZES, "many"]),
    ("`predict`, segmenter", "out", "meshmae predict segment {files} --out {out}", [*SIZES, "many"]),
    ("`embed`", "out", "meshmae embed builtin:tiny {files} --out {out}", [*SIZES, "many"]),
    ("`load().embed`", "", LOAD.format(run="builtin:tiny", call="embed", files="{files}"), SIZES),
    ("`search`", "out", "meshmae search builtin:tiny {files} --query one --out {out}", ["parts", "many"]),
    ("`explore`", "out", "meshmae explore builtin:tiny {files} --out {out}", ["parts", "many"]),
    ("`reconstruct`", "out", "meshmae reconstruct pretrain {files} --out {out}", SIZES),
    ("`show-patches`", "out", "meshmae show-patches {files} --out {out}", SIZES),
    ("`export`", "out", "meshmae export {files} {out}/model.safetensors", ["segment"]),
    ("`register`", "out", "meshmae register registered/train/starfish_000.ply {files} --out {out}", SIZES),
    ("`morphometrics`", "out", "meshmae morphometrics pca {files} --out {out}", ["registered"]),
    ("`predict`, shape model", "out", "meshmae predict autoencode {files} --out {out}", ["one", "registered"]),
    ("`show-fields`", "out", "meshmae show-fields autoencode {files} --out {out}", ["one"]),
    ("`sample`", "samples", "meshmae sample autoencode --count {files} --out {out}", ["1", "1000"]),
    ("`decode`", "out", "meshmae decode autoencode {files}/sample-codes.npy --out {out}", ["samples"]),
    ("`interpolate`", "out", "meshmae interpolate autoencode {files}/0.ply {files}/0.ply --out {out}", ["one"]),
]


def write_inputs(is_small: bool) -> None:
    write_shapes("parts", 2, 1, with_parts=True)
    write_starfish("registered", 90, 10)
    stems = sorted(path.stem for path in pathlib.Path("parts").rglob("*.seg"))
    pathlib.Path("values.csv").write_text("file,value\n" + "".join(f"{stem},{len(stem)}.5\n" for stem in stems))
    for name, rings in (("one", 24), ("huge", 634))[: 1 if is_small else 2]:  # 2,760 and 2 million faces
        pathlib.Path(name).mkdir()
        write_mesh(f"{name}/0.ply", make_starfish(np.random.default_rng(999), rings))
    if not is_small:
        write_shapes("many", 20, 10)
        write_starfish("fine", 32, 1, rings=142)


def time_command(command: str, files: str, output_path: str) -> float:
    shutil.rmtree(output_path, ignore_errors=True)
    start = time.perf_counter()
    subprocess.run(shlex.split(command.format(files=files, out=output_path)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=pathlib.Path, help="a new one")
    parser.add_argument("--small", action="store_true", help="run each command once, on its first input")
    args = parser.parse_args()
    args.directory.mkdir(parents=True)
    os.chdir(args.directory)
    os.environ["PATH"] = f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["NUMBA_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = os.path.abspath("cache")
    write_inputs(args.small)

    for name, output, command, inputs in ROWS:
        cells = []
        for index, files in enumerate(inputs[: 1 if args.small else None]):
            output_path = f"{output or 'out'}{index or ''}"
            durations = [time_command(command, files, output_path) for _ in range(1 if args.small else 2)]
            cells.append(f"{files}: {', then '.join(f'{seconds:.1f} s' for seconds in durations)}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
