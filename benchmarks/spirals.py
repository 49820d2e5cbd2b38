"""Times a training step of the CoMA autoencoder against PyTorch, and the construction of spirals and levels.

python benchmarks/spirals.py TEMPLATE_DATASET --torch
"""

import argparse
import functools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import numpy as np
from shared import TrainingStep, measure_median_seconds

from meshmae_jax.training.runtime import prepare_process
from meshmae_preprocess import Mesh
from meshmae_preprocess.io import validate_mesh
from meshmae_preprocess.procedural import make_starfish
from meshmae_preprocess.template import make_template, read_template

REFERENCE_LENGTHS = "1,1,312,78"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--variants", nargs="+", default=["static", "III"])
    parser.add_argument("--pooled-lengths", default=REFERENCE_LENGTHS)
    parser.add_argument("--torch", action="store_true")
    args = parser.parse_args()
    prepare_process()

    for mesh in (Mesh(*read_template(args.dataset)[:2]), make_starfish(np.random.default_rng(0), rings=142)):
        seconds = measure_median_seconds(functools.partial(make_template, validate_mesh(mesh)), 3)
        print(f"spirals and levels for {len(mesh.vertices):,} vertices: {seconds:.2f} s")

    for variant in args.variants:
        fields = f"data.dir={args.dataset}", f"model.variant={variant}", f"model.pooled_lengths={args.pooled_lengths}"
        fields += "batch_size=32", "optimizer.name=adamw"
        step = TrainingStep("autoencode:base", fields)
        seconds = measure_median_seconds(step, 15)
        print(f"{variant}: {1000 * seconds:.1f} ms")
        if args.torch:
            from torch_spirals import TorchStep

            torch_seconds = measure_median_seconds(TorchStep(step.spec, np.asarray(step.batch.positions)), 15)
            print(f"  PyTorch: {1000 * torch_seconds:.1f} ms, {torch_seconds / seconds:.1f} times as long")


if __name__ == "__main__":
    main()
