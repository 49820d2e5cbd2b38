"""Measures what matters on a GPU in about eight minutes, on generated data.

python benchmarks/accelerator.py OUTPUT_DIRECTORY [--cases PATTERN] [--batch-size N]

Each case compiles in a process of its own, all at once. They are then timed one by one, with nothing else running.
Each result is appended to results.jsonl as it arrives, and a case that fails leaves its error there. A TPU belongs to
one process at a time, so pass `--parallel 1` there.
"""

import argparse
import collections
import fnmatch
import gzip
import itertools
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

READY = "compiled"
COMPILE_TIMEOUT, MEASUREMENT_TIMEOUT = 270, 60  # seconds
KERNELS_LISTED = 40
DEVICE_TESTS = ("tests/meshmae/ops", "tests/meshmae/models", "tests/test_formats.py")


class Case(NamedTuple):
    config: str
    fields: tuple[str, ...] = ()
    uses_torch: bool = False
    profiles: bool = False


def list_cases() -> dict[str, Case]:
    cases = {}
    for size in ("tiny", "small", "base"):
        cases[f"{size}/default-xla"] = Case(f"pretrain:{size}", ("attention=xla",))
        cases[f"{size}/default-cudnn"] = Case(f"pretrain:{size}", ("attention=cudnn",), profiles=size == "base")
        cases[f"{size}/paper"] = Case(f"pretrain_paper:{size}")
        cases[f"{size}/torch"] = Case(f"pretrain_paper:{size}", uses_torch=True)
    return cases | {
        f"spirals/{name}": Case("autoencode:base", (f"model.variant={name}",)) for name in ("static", "III")
    }


def generate_datasets(directory: Path, with_spirals: bool) -> None:
    from meshmae_preprocess.cli import main as preprocess
    from meshmae_preprocess.procedural import write_shapes, write_starfish

    write_shapes(directory / "shapes", 2, 0)
    preprocess(["patches", f"{directory}/shapes", f"{directory}/pretrain", "--variants=1", "--base-faces=96:96"])
    if with_spirals:
        write_starfish(directory / "starfish", 32, 0, rings=45)  # 4,950 vertices
        preprocess(["template", f"{directory}/starfish", f"{directory}/autoencode"])


def run_case(case: Case, data_directory: Path, batch_size: int) -> dict[str, Any]:
    """Compiles, waits for a line on standard input, and measures."""
    import jax
    from shared import TrainingStep, measure_median_seconds

    from meshmae_jax.training.runtime import get_peak_flops

    task = "pretrain" if case.config.startswith("pretrain") else "autoencode"
    fields = [f"data.dir={data_directory / task}", *case.fields, *[f"batch_size={batch_size}"] * (task == "pretrain")]
    function = step = TrainingStep(case.config, fields, compiles=not case.uses_torch)
    start = time.perf_counter()
    if case.uses_torch:
        from torch_meshmae import TorchStep

        function = TorchStep(step.spec.model, *step.read_patches(), "compiled", "bfloat16")
        jax.block_until_ready([function() for _ in range(3)])  # CUDA graphs are recorded after a warm-up
    compile_seconds = time.perf_counter() - start if case.uses_torch else step.compile_seconds
    print(READY, flush=True)
    sys.stdin.readline()

    seconds, peak_flops = measure_median_seconds(function, 5), get_peak_flops()
    result = {
        "device": jax.devices()[0].device_kind,
        "compile_seconds": compile_seconds,
        "step_ms": 1000 * seconds,
        "meshes_per_second": step.mesh_count / seconds,
        "utilisation": peak_flops and step.flops / seconds / peak_flops,
    }
    return result | ({"kernel_ms": profile_kernels(function)} if case.profiles else {})


def profile_kernels(function: Any) -> dict[str, float]:
    """Returns the milliseconds of one step's slowest kernels."""
    import jax

    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, create_perfetto_trace=True):
            jax.block_until_ready(function())
        events = json.loads(gzip.decompress(next(Path(directory).rglob("perfetto*.gz")).read_bytes()))["traceEvents"]
    milliseconds = collections.Counter[str]()
    for event in events:
        if "hlo_op" in event.get("args", {}):
            milliseconds[event["name"][:80]] += event.get("dur", 0) / 1000
    return dict(milliseconds.most_common(KERNELS_LISTED))


def measure_cases(names: tuple[str, ...], data_directory: Path, args: argparse.Namespace) -> None:
    processes, log_paths = {}, {name: data_directory / f"{name.replace('/', '-')}.log" for name in names}
    for name in names:
        command = [sys.executable, __file__, data_directory, f"--worker={name}", f"--batch-size={args.batch_size}"]
        with log_paths[name].open("w") as log:
            processes[name] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
    deadline = time.monotonic() + COMPILE_TIMEOUT
    for process in processes.values():
        has_output = select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]
        if not has_output or process.stdout.readline().strip() != READY:
            process.kill()

    for name, process in processes.items():
        try:
            result = json.loads(process.communicate("\n", MEASUREMENT_TIMEOUT)[0])
        except (subprocess.TimeoutExpired, ValueError):
            process.kill()
            result = {"error": log_paths[name].read_text()[-600:] or "timed out"}
        write_result(args.output_directory, {"case": name, **result})


def write_result(output_directory: Path, result: dict[str, Any]) -> None:
    with (output_directory / "results.jsonl").open("a") as file:
        file.write(json.dumps(result) + "\n")
    print({name: value for name, value in result.items() if name != "kernel_ms"}, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--cases", default="*", metavar="PATTERN", help="such as 'base/*'; the tests are named 'tests'")
    parser.add_argument("--batch-size", type=int, default=256, help="of pretraining (%(default)s)")
    parser.add_argument("--parallel", type=int, default=os.cpu_count(), help="cases that compile at once (all cores)")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share the GPU
    if args.worker:
        print(json.dumps(run_case(list_cases()[args.worker], args.output_directory, args.batch_size)))
        return

    args.output_directory.mkdir(parents=True, exist_ok=True)
    names = fnmatch.filter(list_cases(), args.cases)
    with tempfile.TemporaryDirectory() as directory:
        generate_datasets(Path(directory), with_spirals=any(name.startswith("spirals") for name in names))
        for group in itertools.batched(names, args.parallel):
            measure_cases(group, Path(directory), args)
    if fnmatch.fnmatch("tests", args.cases):
        with (args.output_directory / "tests.log").open("w") as log:  # names each test as it finishes
            command = [sys.executable, "-m", "pytest", "-v", f"-n={args.parallel // 2}", *DEVICE_TESTS]
            status = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=log, stderr=log).returncode
        write_result(args.output_directory, {"case": "tests", "exit_status": status})


if __name__ == "__main__":
    main()
