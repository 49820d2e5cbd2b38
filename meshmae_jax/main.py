"""Trains, fine-tunes or probes a model. Running the same command again resumes it."""

import argparse
import sys
from collections.abc import Sequence

from meshmae_jax.cli.arguments import add_host_arguments
from meshmae_jax.formatting import format_summary
from meshmae_jax.startup import defer_garbage_collection
from meshmae_preprocess.buckets import prepare_buckets
from meshmae_preprocess.errors import exit_on_input_error


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m meshmae_jax.main",
        description=__doc__,
        epilog="Set any field of the config as in --config.data.dir=DATASET or --config.epochs=50.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--config",
        required=True,
        metavar="NAME[:SIZE]",
        help="pretrain, probe, classify, regress, segment, autoencode, pca, correspond or a file; tiny, small, base",
    )
    add("--workdir", required=True, help="the directory for checkpoints, logs and the result")
    add("--profile", action="store_true", help="record five steps for TensorBoard's profiler, in the workdir")
    add_host_arguments(parser)
    args, overrides = parser.parse_known_args(argv)

    defer_garbage_collection()
    with exit_on_input_error():
        prepare_buckets(sys.argv[1:] if argv is None else argv)
        from meshmae_jax.config_loading import load_config

        config = load_config(args.config, [*overrides, *["--config.profile"] * args.profile])

        import jax

        from meshmae_jax.training.runtime import initialize_distributed, prepare_process
        from meshmae_jax.training.stopping import TrainingInterrupted

        prepare_process()
        initialize_distributed(args.coordinator, args.num_hosts, args.host_id, args.distributed)
        from meshmae_jax.experiment import run

        try:
            result = run(config, args.workdir)
        except TrainingInterrupted as interruption:
            print(interruption, file=sys.stderr)
            sys.exit(interruption.exit_status)
        if jax.process_index() == 0:
            print(*format_summary(result), f"the run is in {args.workdir}", sep="\n")


if __name__ == "__main__":
    main()
