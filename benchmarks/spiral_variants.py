"""Compares the held-out error of static and adaptive spiral autoencoders over several seeds, beside PCA's.

python benchmarks/spiral_variants.py TEMPLATE_DATASET --epochs 60
python benchmarks/spiral_variants.py TEMPLATE_DATASET --epochs 300 --paper-schedule

Any `--config.FIELD=VALUE` applies to every run. The dataset must fit in memory.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import optax

from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import ResolvedRun, resolve_config
from meshmae_jax.evaluation.pca import compute_pca
from meshmae_jax.training.optimizer import make_optimizer
from meshmae_jax.training.runtime import prepare_process
from meshmae_jax.types import RegisteredBatch

PAPER_LEARNING_RATE, PAPER_DECAY_PER_EPOCH = 1e-3, 0.99


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--variants", nargs="+", default=["static", "III"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--paper-schedule", action="store_true", help="Adam at 0.001, times 0.99 in each epoch")
    args, overrides = parser.parse_known_args()
    prepare_process()

    for variant in args.variants:
        fields = f"data.dir={args.dataset}", f"model.variant={variant}", f"epochs={args.epochs}"
        config = load_config("autoencode", [*(f"--config.{field}" for field in fields), *overrides])
        with tempfile.TemporaryDirectory() as workdir:
            run = resolve_config(config, workdir)
        train, held_out = (read_aligned_positions(run, split) for split in ("train", next(iter(run.evaluated_splits))))
        start = time.process_time()
        errors = np.array(list(train_seeds(run, train, held_out, range(args.seeds), args.paper_schedule)))
        print(
            f"{variant}: held-out {errors[:, 1].round(4)}, mean {errors[:, 1].mean():.4g}; training "
            f"{errors[:, 0].mean():.4g}; {run.training.loop.steps} steps, {time.process_time() - start:.0f} CPU s",
            flush=True,
        )
    mean, components = compute_pca(lambda: [train], *train.shape[:2], run.task.spec.model.latent)
    centred = (held_out - mean).reshape(len(held_out), -1)
    print(f"PCA: held-out {compute_mean_error(centred @ components @ components.T - centred):.4g}")


def read_aligned_positions(run: ResolvedRun, split: str) -> np.ndarray:
    positions = run.source.read_positions(run.source.shapes.starts[run.splits[split]])
    return np.array([run.task.align_training_mesh(mesh) for mesh in positions], np.float32)


def compute_mean_error(differences: np.ndarray) -> float:
    return float(np.linalg.norm(np.reshape(differences, (-1, 3)), axis=1).mean())


def train_seeds(
    run: ResolvedRun, train: np.ndarray, held_out: np.ndarray, seeds: Sequence[int], uses_paper_schedule: bool
) -> Iterator[tuple[float, float]]:
    """Yields the final training and held-out error for each seed. All seeds share one compiled step."""
    task, steps, batch_size = run.task, run.training.loop.steps, run.training.batch_size
    optimizer = make_optimizer(run.training.optimizer, steps)
    if uses_paper_schedule:
        steps_per_epoch = steps // run.record["epochs"]
        schedule = optax.exponential_decay(PAPER_LEARNING_RATE, steps_per_epoch, PAPER_DECAY_PER_EPOCH, staircase=True)
        optimizer = optax.adam(schedule)

    @jax.jit
    def apply_step(params, state, positions):
        batch = RegisteredBatch(positions, np.zeros((batch_size, 1), np.int32))
        gradients = jax.grad(lambda params: task.compute_losses(params, batch, None)["loss"].mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    init_params, reconstruct = jax.jit(task.init_params), jax.jit(task.compute_outputs)
    for seed in seeds:
        rng, params = np.random.default_rng(seed), init_params(jax.random.key(seed))
        order = np.concatenate([rng.permutation(len(train)) for _ in range(steps * batch_size // len(train) + 1)])
        state = jax.jit(optimizer.init)(params)
        for indices in order[: steps * batch_size].reshape(steps, batch_size):
            params, state = jax.block_until_ready(apply_step(params, state, train[indices]))
        train_error, held_out_error = (
            compute_mean_error(reconstruct(params, positions) - positions)
            for positions in (train[: len(held_out)], held_out)
        )
        yield train_error, held_out_error


if __name__ == "__main__":
    main()
