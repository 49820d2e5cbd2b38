"""Pretrains `:tiny` with our defaults and with the paper's recipe in compiled PyTorch, and probes both encoders.

python benchmarks/time_to_accuracy.py DATASET RUNS --epochs 10 --torch-epochs 100

Our time is that of the whole command. PyTorch's is that of its steps alone, without compilation, loading or the
features, which favours it. Its batches have one patch count each, so it needs neither padding nor masks. Both
encoders are scored by `probe`, with cross-validation on the training meshes.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import torch
from etils import epath
from flax.traverse_util import unflatten_dict
from torch_meshmae import MeshMae, compile_blocks, get_torch_name

from meshmae_jax.config_loading import load_config
from meshmae_jax.config_resolution import resolve_config
from meshmae_jax.data.inputs import make_example_keys
from meshmae_jax.data.packing import GEOMETRY_FIELDS, Layout, pack
from meshmae_jax.training.checkpoints import CheckpointStore


def run_config(config: str, dataset: Path, workdir: Path, *fields: str) -> tuple[float, dict]:
    """Returns the command's minutes and its result."""
    flags = [f"--config.{field}" for field in (f"data.dir={dataset}", "data.test=false", *fields)]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "meshmae_jax.main", "--config", config, "--workdir", workdir, *flags], check=True
    )
    return (time.perf_counter() - start) / 60, json.loads((workdir / "result.json").read_text())


def train_in_torch(dataset: Path, workdir: Path, epochs: int) -> float:
    """Saves the encoder as a checkpoint in `workdir`, and returns the minutes of its steps."""
    run = resolve_config(load_config("pretrain_paper:tiny", [f"--config.data.dir={dataset}"]), workdir)
    task, source, batch_size, rng = run.task, run.source, run.training.batch_size, np.random.default_rng(0)
    compute_inputs = jax.jit(lambda batch, key: task.inputs(batch, make_example_keys(key, batch))[:3])
    model = compile_blocks(MeshMae(task.spec.model, tuned=True), dynamic=True)
    optimizer = torch.optim.AdamW(
        model.parameters(), run.training.optimizer.learning_rate, weight_decay=0.05, fused=True
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    seconds = 0.0
    for epoch in range(epochs + 1):  # epoch 0 only compiles
        examples = [
            source.read(rng.choice(source.get_records(shape)), GEOMETRY_FIELDS) for shape in run.splits["train"]
        ]
        sizes = np.array([len(example["vertices"]) for example in examples])
        groups = [rng.permutation(np.flatnonzero(sizes == size)) for size in np.unique(sizes)]
        batches = [part for group in groups for part in np.array_split(group, -(-len(group) // batch_size))]
        for batch_index in rng.permutation(len(batches)):
            indices = batches[batch_index]
            layout = Layout(batch_size, int(sizes[indices[0]]), 1)
            batch = pack([[examples[index] | {"id": index}] for index in indices], layout, task.spec)
            arrays = compute_inputs(batch, jax.random.key(epoch))
            tensors = [torch.tensor(np.array(values)[: len(indices)]).flatten(2) for values in arrays]
            start = time.perf_counter()
            optimizer.zero_grad()
            model(*tensors, layout.length).backward()
            if epoch:
                optimizer.step()
                seconds += time.perf_counter() - start
        if epoch:
            scheduler.step()

    state, shapes = model.state_dict(), {"encoder": task.get_param_shapes()["encoder"]}
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(shapes)]
    params = {name: state[get_torch_name(name, task.spec.model.depth)].numpy().T.copy() for name in names}
    with CheckpointStore(epath.Path(workdir), task.spec) as store:
        store.save(0, unflatten_dict(params, sep="."))
    return seconds / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("runs", type=Path, help="a new directory")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--torch-epochs", type=int, default=100)
    args = parser.parse_args()
    minutes = {
        "ours": run_config("pretrain:tiny", args.dataset, args.runs / "ours", f"epochs={args.epochs}")[0],
        "torch": train_in_torch(args.dataset, args.runs / "torch", args.torch_epochs),
    }
    for name, value in minutes.items():
        _, result = run_config(
            "probe", args.dataset, args.runs / f"{name}-probe", f"init.checkpoint={args.runs / name}"
        )
        print(f"{name}: {value:.1f} minutes, probe {result['cross_validation_accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    main()
