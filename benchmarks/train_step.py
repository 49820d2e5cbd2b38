"""Times a pretraining step on real meshes of 96 patches, against the machine's limit and against PyTorch.

python benchmarks/train_step.py DATASET --sizes base small tiny --torch compiled
python benchmarks/train_step.py DATASET --dtypes bfloat16 --torch compiled   # on a GPU

Our step has the default recipe and batch size. PyTorch runs the paper's recipe on the same batch.
"""

import argparse
import itertools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import numpy as np
from shared import PATCHES, TrainingStep, measure_matmul_rate, measure_median_seconds

from meshmae_jax.training.runtime import prepare_process

ROUNDS = {"tiny": 15, "small": 3, "base": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--sizes", nargs="+", default=["base"])
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--torch", choices=("padded", "eager", "compiled"))
    args = parser.parse_args()
    prepare_process()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")

    for dtype, size in itertools.product(args.dtypes, args.sizes):
        fields = [
            f"data.dir={args.dataset}",
            f"dtype={dtype}",
            *[f"batch_size={args.batch_size}"] * bool(args.batch_size),
        ]
        step, matmul_rate = TrainingStep(f"pretrain:{size}", fields, PATCHES), measure_matmul_rate(dtype)
        print(f"{size}, {dtype}, {step.mesh_count} meshes; matrix products run at {matmul_rate / 1e9:.0f} GFLOP/s")
        steps = {"default": step}
        if args.torch:
            import torch_meshmae

            print(f"  PyTorch's matrix products run at {torch_meshmae.measure_matmul_rate(dtype) / 1e9:.0f} GFLOP/s")
            steps[f"PyTorch, {args.torch}"] = torch_meshmae.TorchStep(
                step.spec.model, *step.read_patches(), args.torch, dtype
            )
        # The two take turns, so that a drift in the machine's speed affects both.
        rounds = [[measure_median_seconds(function, 3) for function in steps.values()] for _ in range(ROUNDS[size])]
        durations = np.median(rounds, axis=0)
        for name, seconds in zip(steps, durations, strict=True):
            print(f"  {name}: {1000 * seconds:.1f} ms, {seconds / durations[0]:.2f} times ours")
        print(f"  our model runs at {step.flops / durations[0] / matmul_rate:.0%} of JAX's rate", flush=True)


if __name__ == "__main__":
    main()
