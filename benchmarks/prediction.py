"""Times what the model adds to preprocessing in `predict`, and counts its compilations.

python benchmarks/prediction.py WORKDIR MESH_DIRECTORY
"""

import argparse
import time

import jax
from etils import epath

import meshmae_jax
from meshmae_jax.data.prefetch import prefetch
from meshmae_jax.inference.preparation import prepare_patches
from meshmae_jax.training.runtime import prepare_process
from meshmae_preprocess.dataset.discovery import find_input_files
from meshmae_preprocess.worker_pool import count_available_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workdir")
    parser.add_argument("mesh_directory", type=epath.Path, help="its test split is used, if it has one")
    args = parser.parse_args()
    paths = [input_file.path for input_file in find_input_files(args.mesh_directory)]
    paths = [path for path in paths if "test" in epath.Path(path).parts] or paths

    prepare_process()
    model, compilations = meshmae_jax.load(args.workdir), []
    settings = model.spec.preprocessing
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if event.endswith("backend_compile_duration") else None
    )
    start = time.perf_counter()
    model.predict(paths)
    total_seconds = time.perf_counter() - start
    for _ in prefetch(lambda path: prepare_patches(path, settings, False), paths, count_available_cores()):
        pass
    preprocessing_seconds = time.perf_counter() - start - total_seconds
    model_ms = 1000 * (total_seconds - preprocessing_seconds) / len(paths) / settings.variants
    print(f"{len(paths)} files: {total_seconds:.1f} s, of which preprocessing takes {preprocessing_seconds:.1f} s")
    print(f"the model adds {model_ms:.1f} ms to each variant; programs compiled or loaded: {len(compilations)}")


if __name__ == "__main__":
    main()
