"""Times preprocessing beside the fastest pip-installable way to do the paper's first step alone.

    python benchmarks/preprocessing.py RAW_MESHES [--closed CLOSED_MESHES] [--large]

That baseline is Manifold (point-cloud-utils) and quadric simplification to 500 faces (fast-simplification).
"""

import argparse
import contextlib
import io
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fast_simplification
import numpy as np
import point_cloud_utils
from etils import epath

from meshmae_preprocess import Mesh, read_mesh, write_mesh
from meshmae_preprocess.cli.dataset_commands import WORKER_MODULE
from meshmae_preprocess.dataset.discovery import InputFile, find_input_files
from meshmae_preprocess.dataset.pipeline import write_patch_dataset
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import WorkerPool


class InProcessPool:
    """Replaces the worker pool, so that this process's CPU clock counts all the work."""

    def map(self, function, items, buffer_size=0):
        return map(function, items)

    def run(self, function, items):
        return enumerate(map(function, items))


def time_baseline(input_files: list[InputFile]) -> float:
    """Returns the baseline's CPU seconds per mesh."""
    meshes = [read_mesh(input_file.path) for input_file in input_files]
    start = time.process_time()
    for mesh in meshes:
        fast_simplification.simplify(*point_cloud_utils.make_mesh_watertight(*mesh, 20_000), target_count=500)
    return (time.process_time() - start) / len(meshes)


def time_dataset(input_files: list[InputFile], pool, clock, warm_up_files: list[InputFile] | None = None) -> float:
    """Returns the seconds per mesh from files to a published dataset. A first pass loads the kernels."""
    for batch in (warm_up_files or input_files[:8], input_files):
        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as dataset_directory:
            for index, input_file in enumerate(batch):
                shutil.copy(input_file.path, f"{root}/{index}{Path(input_file.path).suffix}")
            start = clock()
            with contextlib.redirect_stdout(io.StringIO()):
                report = write_patch_dataset(epath.Path(root), epath.Path(dataset_directory), pool, options={})
            seconds = clock() - start
        assert not report.failures, report.failures
    return seconds / len(input_files)


def time_command(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "meshmae_preprocess.cli", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def make_bumpy_torus(face_count: int, is_closed: bool) -> Mesh:
    """An open torus lacks a quarter of its tube."""
    side = int((face_count / 2) ** 0.5)
    u, v = np.meshgrid(*[np.linspace(0, 2 * np.pi, side, endpoint=False)] * 2, indexing="ij")
    tube_radius = 0.35 + 0.05 * np.sin(5 * u) * np.cos(3 * v)
    axis_distance = 1 + tube_radius * np.cos(v)
    vertices = np.stack([axis_distance * np.cos(u), axis_distance * np.sin(u), tube_radius * np.sin(v)], -1)
    corners = np.arange(side**2).reshape(side, side)
    next_u, next_v, opposite = np.roll(corners, -1, 0), np.roll(corners, -1, 1), np.roll(corners, (-1, -1), (0, 1))
    quads = np.stack([corners, next_u, opposite, corners, opposite, next_v], -1)
    return Mesh(vertices.reshape(-1, 3), (quads if is_closed else quads[:, : 3 * side // 4]).reshape(-1, 3))


def time_large_meshes(warm_up_files: list[InputFile]) -> None:
    for is_closed in (True, False):
        for face_count in (200_000, 2_000_000):
            with tempfile.TemporaryDirectory() as directory, WorkerPool(1) as pool:
                mesh = make_bumpy_torus(face_count if is_closed else 4 * face_count // 3, is_closed)
                write_mesh(f"{directory}/torus.obj", mesh)
                seconds = time_dataset(find_input_files(epath.Path(directory)), pool, time.perf_counter, warm_up_files)
                [usage] = pool.map(resource.getrusage, [resource.RUSAGE_SELF])
            kind = "closed" if is_closed else "open"
            print(f"{kind} OBJ of {face_count:,} faces: {seconds:.2f} s, peak {usage.ru_maxrss / 2**20:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("raw", type=epath.Path)
    parser.add_argument("--closed", type=epath.Path, help="small closed meshes, of which 60 are timed")
    parser.add_argument("--large", action="store_true", help="also time meshes of 200,000 and 2 million faces")
    args = parser.parse_args()
    input_files = find_input_files(args.raw)

    baseline, per_mesh = time_baseline(input_files), time_dataset(input_files, InProcessPool(), time.process_time)
    print(f"baseline: {baseline:.3f} CPU s per mesh")
    print(f"ten variants, file to dataset: {per_mesh:.3f} CPU s per mesh, {per_mesh / baseline:.3f} of the baseline")
    if args.closed:
        closed_files = find_input_files(args.closed)
        sample = closed_files[:: max(1, len(closed_files) // 60)]
        per_variant = time_dataset(sample, InProcessPool(), time.process_time) / Settings.variants
        ratio = baseline / per_variant
        print(f"closed meshes: {1000 * per_variant:.1f} CPU ms per variant, 1/{ratio:.0f} of the baseline")
    wall_seconds = []
    for worker_count in (1, 2):
        with WorkerPool(worker_count, preload=WORKER_MODULE) as pool:
            wall_seconds.append(time_dataset(input_files, pool, time.perf_counter))
    print(f"two workers: {wall_seconds[0] / wall_seconds[1]:.2f} times as fast as one")
    with tempfile.TemporaryDirectory() as directory:
        smallest = min((input_file.path for input_file in input_files), key=lambda path: Path(path).stat().st_size)
        seconds = time_command("patches", smallest, directory, "--variants", "1")
    print(f"the whole command on one small mesh: {seconds:.2f} s")
    if args.large:
        time_large_meshes(input_files[:2])


if __name__ == "__main__":
    main()
