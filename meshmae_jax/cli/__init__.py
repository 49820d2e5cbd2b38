"""The `meshmae` command. It imports a command's module only after parsing, so that `--help` is fast."""

import argparse
import sys
from collections.abc import Sequence

from meshmae_jax.cli.arguments import make_parser
from meshmae_jax.startup import defer_garbage_collection
from meshmae_preprocess.buckets import prepare_buckets
from meshmae_preprocess.errors import exit_on_input_error
from meshmae_preprocess.worker_pool import WorkerPool


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    args = make_parser().parse_args(argv)
    if args.command != "distill-targets":  # Triton, which Transformers imports, would report frozen objects as leaks
        defer_garbage_collection()
    with exit_on_input_error():
        prepare_buckets(argv)
        # A pool is created before the slow imports, so that its workers' own imports overlap with them.
        if args.command == "show-patches":
            with WorkerPool(args.workers, args.timeout, preload="meshmae_jax.cli.patches") as pool:
                from meshmae_jax.cli.patches import show_patches

                show_patches(args, pool)
        elif args.command == "register":
            with WorkerPool(args.workers, args.timeout, preload="meshmae_preprocess.registration.specimens") as pool:
                from meshmae_jax.cli.registration import register_meshes

                register_meshes(args, pool)
        elif "workers" in args:
            with WorkerPool(args.workers, args.timeout, preload="meshmae_jax.inference.preload") as pool:
                _run_model_command(args, pool)
        else:
            _run_model_command(args, None)


def _run_model_command(args: argparse.Namespace, pool: WorkerPool | None) -> None:
    from meshmae_jax.training.runtime import initialize_distributed, prepare_process

    prepare_process()
    if "coordinator" in args:
        initialize_distributed(args.coordinator, args.num_hosts, args.host_id, args.distributed)
    if args.command == "import-torch":
        _import_torch(args)
        return
    if args.command in ("export", "distill-targets"):
        from meshmae_jax.cli.export import export_model, write_teacher_targets

        (export_model if args.command == "export" else write_teacher_targets)(args)
        return

    from meshmae_jax.cli import embedding, generation, morphometrics, prediction
    from meshmae_jax.inference.loading import load_model

    if args.command in ("search", "explore") and pool:
        from meshmae_jax.cli.library import write_explorer, write_neighbors

        (write_neighbors if args.command == "search" else write_explorer)(args, load_model(args.model, pool), pool)
        return
    commands = {
        "predict": prediction.write_predictions,
        "reconstruct": prediction.write_reconstructions,
        "show-fields": prediction.show_receptive_fields,
        "embed": embedding.write_embeddings,
        "decode": generation.write_decoded_meshes,
        "interpolate": generation.write_interpolation,
        "sample": generation.write_samples,
        "morphometrics": morphometrics.write_morphometrics,
    }
    commands[args.command](args, load_model(args.model, pool))


def _import_torch(args: argparse.Namespace) -> None:
    from etils import epath

    from meshmae_jax.inference.torch_import import import_checkpoint

    spec = import_checkpoint(epath.Path(args.checkpoint), epath.Path(args.workdir), args.heads, args.classes)
    head = f"with a head for {len(spec.classes)} classes" if spec.classes else "without its decoder"
    print(f"imported an encoder of {spec.model.depth} x {spec.model.width}, {head}, into {args.workdir}")
