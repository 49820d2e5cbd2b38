"""Times how many meshes one core reads and packs, and counts the fraction of tokens that are not padding.

python benchmarks/input_pipeline.py DATASET [--bucket-latency 0.02]

With a latency in seconds, a mock bucket serves the dataset from a second core.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from meshmae_jax.architecture import Architecture
from meshmae_jax.data.prefetch import prefetch
from meshmae_jax.data.sampler import PackedBatchSampler
from meshmae_jax.data.source import open_data_source
from meshmae_jax.spec import Spec
from meshmae_jax.training.runtime import prepare_process
from meshmae_jax.types import PADDING
from meshmae_preprocess.buckets import prepare_buckets

EPOCHS = 10
READER_THREADS = 2  # the default of `data.threads`


def measure_rates(dataset: str) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    prepare_process()
    prepare_buckets([dataset])
    source = open_data_source(dataset)
    spec = Spec("pretrain", Architecture(), source.metadata[0].settings)
    shapes = np.flatnonzero(source.shapes.splits == "train")
    for batch_size in (32, 256):
        sampler = PackedBatchSampler(source, shapes, spec, batch_size, seed=0, row_multiple=1)
        steps, start = range(EPOCHS * sampler.steps_per_epoch), time.perf_counter()
        cpu_start = time.process_time()
        read_batch = functools.partial(sampler.read_batch, rows=range(sampler.layout.rows))
        batches = prefetch(read_batch, steps, READER_THREADS)
        valid_fraction = np.mean([(batch.segments != PADDING).mean() for batch in batches])
        seconds = time.perf_counter() - start
        rate, load = len(steps) * sampler.meshes_per_step / seconds, (time.process_time() - cpu_start) / seconds
        print(
            f"batches of {batch_size}: {rate:,.0f} meshes a second, with the core {load:.0%} busy; "
            f"{valid_fraction:.1%} of tokens are not padding"
        )


def measure_rates_on_mock_bucket(dataset: str, latency: float) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from bucket_mock import MockBucket

    with tempfile.TemporaryDirectory() as directory:
        bucket = MockBucket(Path(directory) / "bucket")
        for path in Path(dataset).iterdir():
            bucket.get_path(f"dataset/{path.name}").symlink_to(path.absolute())
        with bucket.serve(latency=latency) as prefix:
            subprocess.run([*prefix, sys.executable, __file__, "gs://bucket/dataset"], check=True)
        print(f"{bucket.count_requests():,} requests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--bucket-latency", type=float)
    args = parser.parse_args()
    if args.bucket_latency is None:
        measure_rates(args.dataset)
    else:
        measure_rates_on_mock_bucket(args.dataset, args.bucket_latency)


if __name__ == "__main__":
    main()
