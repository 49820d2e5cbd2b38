import fcntl
import os
import shutil
import tempfile

import hypothesis
import pytest

from helpers import SMALL_PATCHES, enable_optimizations, preprocess, train

# Tests share compiled programs with each other, and leave the user's cache alone.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"meshmae-tests-{os.getuid()}"))
os.environ["XDG_CACHE_HOME"] = os.environ["JAX_COMPILATION_CACHE_DIR"]  # the search index
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Small models mostly wait for the compiler, and the workers already occupy the cores. See `enable_optimizations`.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("PJRT_NPROC", "1")  # XLA's threads
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, worker_id):
    """Returns a function that fills a named directory, once for all of pytest-xdist's workers."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def build_directory(name, build):
        with (root / f"{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return build_directory


@pytest.fixture(scope="session")
def meshes(build_once):
    """Eight classes of three training meshes and one test mesh, with per-face labels."""
    from meshmae_preprocess.procedural import write_shapes

    return build_once("meshes", lambda directory: write_shapes(directory, train=3, test=1, with_parts=True))


@pytest.fixture(scope="session")
def dataset(build_once, meshes):
    flags = "--variants", 2, *SMALL_PATCHES
    return build_once("dataset", lambda directory: preprocess("patches", meshes, directory, *flags))


@pytest.fixture(scope="session")
def pretrained(build_once, dataset):
    fields = {"epochs": 60, "eval_every": 70, "keep_every": 70, "checkpoint_every": 100}
    return build_once("pretrained", lambda workdir: train("pretrain", dataset, workdir, **fields))


@pytest.fixture(scope="session")
def classifier(build_once, dataset):
    return build_once("classifier", lambda workdir: train("classify", dataset, workdir, epochs=60))


@pytest.fixture(scope="session")
def segmenter(build_once, dataset):
    fields = {"epochs": 40, "batch_size": 4, "log_every": 20}
    with enable_optimizations():
        return build_once("segmenter", lambda workdir: train("segment", dataset, workdir, **fields))
