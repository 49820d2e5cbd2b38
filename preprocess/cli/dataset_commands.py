"""The `patches` and `template` commands, which write datasets."""

import argparse
from collections.abc import Callable
from typing import Any

from meshmae_preprocess.cli.arguments import (
    add_pool_arguments,
    add_remeshing_arguments,
    get_setting_options,
    report_and_exit,
)
from meshmae_preprocess.errors import InputError, format_count
from meshmae_preprocess.settings import DEFAULT_IGNORE_LABEL, Settings
from meshmae_preprocess.worker_pool import WorkerPool

WORKER_MODULE = "meshmae_preprocess.dataset.shard_writer"  # imports all that the tasks need


def add_dataset_commands(commands: Any) -> None:
    """Adds both commands to `commands`, the result of `add_subparsers`."""
    patches = _add_command(commands, "patches", "any meshes to a TFDS dataset of patches", _run_patches)
    add_remeshing_arguments(patches, Settings.variants)
    patches.add_argument(
        "--attributes",
        type=lambda text: ",".join(name.strip() for name in text.split(",")),
        default=argparse.SUPPRESS,
        metavar="A,B",
        help="per-vertex or per-face values to store, for data.inputs; `colors` is one of them (none)",
    )
    # None is a value of the next two, so an omitted argument is left out of the namespace.
    patches.add_argument(
        "--label-source",
        type=lambda text: None if text == "auto" else text,
        default=argparse.SUPPRESS,
        metavar="NAME",
        help="where the per-face labels are: a property, array or directory name, colors, materials or none (auto)",
    )
    patches.add_argument(
        "--ignore-label",
        type=parse_ignore_label,
        default=argparse.SUPPRESS,
        metavar="VALUE|none",
        help=f"the label value that means unlabelled ({DEFAULT_IGNORE_LABEL})",
    )
    patches.add_argument(
        "--features",
        dest="has_features",
        action=argparse.BooleanOptionalAction,
        default=argparse.SUPPRESS,
        help="store each face's features for other TFDS readers; training never reads them (on)",
    )

    template = _add_command(commands, "template", "meshes of one topology to a TFDS dataset", _run_template)
    template.add_argument(
        "--template", metavar="FILE", help="the topology (template.* in SRC, or the first training mesh)"
    )


def parse_ignore_label(text: str) -> int | None:
    """Parses an integer, or `none`."""
    return None if text.lower() == "none" else int(text)


def _add_command(
    commands: Any, name: str, description: str, run_command: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    epilog = "In an update, an omitted option keeps the value that the dataset stores."
    parser = commands.add_parser(name, help=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("src", metavar="SRC", help="meshes, flat or in class and train/test directories")
    parser.add_argument("dst", metavar="DST", help="the dataset's directory; running again resumes or updates it")
    parser.add_argument("--runner", choices=("local", "beam"), default="local", help="Beam's own options follow --")
    parser.add_argument(
        "--force", action="store_true", help="remove or replace records even if SRC may not be their source"
    )
    add_pool_arguments(parser)
    parser.set_defaults(run_command=run_command)
    return parser


def _run_patches(args: argparse.Namespace) -> None:
    names = ("attributes", "label_source", "ignore_label", "has_features")
    options = {name: getattr(args, name) for name in names if name in args}
    with WorkerPool(args.workers, args.timeout, preload=WORKER_MODULE) as pool:
        from meshmae_preprocess.dataset.pipeline import write_patch_dataset
        from meshmae_preprocess.remesh.precompilation import start_precompilation

        if args.runner == "local":
            start_precompilation(pool)
        options |= get_setting_options(args)
        entries, failures = write_patch_dataset(pool=pool, options=options, **_get_common_arguments(args))
    meshes = format_count(len(entries), "mesh", "meshes")
    records = format_count(sum(len(entry.patches) for entry in entries), "record")
    report_and_exit(f"{meshes} became {records} in {args.dst}", failures)


def _run_template(args: argparse.Namespace) -> None:
    with WorkerPool(args.workers, args.timeout, preload=WORKER_MODULE) as pool:
        from meshmae_preprocess.dataset.pipeline import write_registered_dataset

        common_arguments = _get_common_arguments(args)
        entries, failures = write_registered_dataset(pool=pool, template_path=args.template, **common_arguments)
    report_and_exit(f"{format_count(len(entries), 'mesh', 'meshes')} stored in {args.dst}", failures)


def _get_common_arguments(args: argparse.Namespace) -> dict[str, Any]:
    from etils import epath

    root, directory, runner = epath.Path(args.src), epath.Path(args.dst), None
    if not root.exists():
        raise InputError(f"{root} does not exist")
    if args.runner == "beam":
        from meshmae_preprocess.dataset.beam import BeamRunner

        runner = BeamRunner(args.beam_options, directory)
    return {"root": root, "directory": directory, "runner": runner, "force": args.force}
