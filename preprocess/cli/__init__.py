"""The `meshmae-preprocess` command. Each subcommand imports what it needs when it runs, so that `--help` is fast."""

import argparse
import sys
from collections.abc import Sequence

from meshmae_preprocess.buckets import prepare_buckets
from meshmae_preprocess.cli.arguments import (
    add_base_faces,
    add_pool_arguments,
    add_remeshing_arguments,
    get_setting_options,
    make_settings,
    parse_positive_integer,
    report_and_exit,
)
from meshmae_preprocess.cli.dataset_commands import add_dataset_commands
from meshmae_preprocess.errors import exit_on_input_error, format_count
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import WorkerPool

__all__ = ["add_base_faces", "add_pool_arguments", "main", "make_settings", "parse_positive_integer", "report_and_exit"]


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line `argv`. Arguments that it does not know, and those after `--`, are Beam's."""
    parser = _make_parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args, unknown_arguments = parser.parse_known_args(argv[:separator_index])
    args.beam_options = unknown_arguments + argv[separator_index + 1 :]
    if args.beam_options and getattr(args, "runner", None) != "beam":
        parser.error(f"unrecognized arguments: {' '.join(args.beam_options)}")
    with exit_on_input_error():
        prepare_buckets(argv[:separator_index])
        args.run_command(args)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshmae-preprocess", description="Converts raw meshes to datasets.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_dataset_commands(commands)

    remesh = commands.add_parser("remesh", help="meshes to OBJ files with subdivision connectivity")
    remesh.add_argument("src", metavar="SRC", help="a mesh or a directory")
    remesh.add_argument("dst", metavar="DST", help="a directory, or for one mesh an .obj or .ply file")
    add_remeshing_arguments(remesh, default_variants=1)
    add_pool_arguments(remesh)
    remesh.set_defaults(run_command=_run_remesh, variants=1)

    inspect = commands.add_parser("inspect", help="what a mesh or a dataset contains, and what is wrong with it")
    inspect.add_argument("path", metavar="PATH")
    add_base_faces(inspect)
    inspect.set_defaults(run_command=_run_inspect)
    return parser


def _run_remesh(args: argparse.Namespace) -> None:
    settings = Settings(**get_setting_options(args))
    with WorkerPool(args.workers, args.timeout, preload="meshmae_preprocess.cli.export") as pool:
        from etils import epath

        from meshmae_preprocess.cli.export import remesh_files

        mesh_count, failures = remesh_files(epath.Path(args.src), epath.Path(args.dst), settings, pool)
    report_and_exit(f"{format_count(mesh_count, 'mesh', 'meshes')} remeshed into {args.dst}", failures)


def _run_inspect(args: argparse.Namespace) -> None:
    from meshmae_preprocess.cli.inspection import inspect_path

    for name, value in inspect_path(args.path, make_settings(args.base_faces)):
        print(f"{name:20}{value}")
