"""The subcommands and flags of `meshmae`."""

import argparse
from typing import Any

from meshmae_preprocess.cli.arguments import add_base_faces, add_pool_arguments, parse_integer, parse_positive_integer

MIN_MASK_RATIO, MAX_MASK_RATIO = 0.01, 0.95


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshmae", description="Use a trained model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    _add_mesh_commands(commands)
    _add_library_commands(commands)
    _add_generation_commands(commands)
    _add_register_command(commands)
    _add_file_commands(commands)
    _add_import_command(commands)
    return parser


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `training.runtime.initialize_distributed` takes."""
    parser.add_argument("--distributed", action="store_true", help="detect a TPU pod or a Slurm job")
    parser.add_argument("--coordinator", metavar="ADDRESS:PORT", help="of host 0, for a cluster set up by hand")
    parser.add_argument("--num_hosts", type=int, metavar="N")
    parser.add_argument("--host_id", type=int, metavar="I")


def parse_mask_ratio(text: str) -> float:
    if not MIN_MASK_RATIO <= float(text) <= MAX_MASK_RATIO:
        raise argparse.ArgumentTypeError(f"must be from {MIN_MASK_RATIO} to {MAX_MASK_RATIO}, not {text}")
    return float(text)


def parse_seed(text: str) -> int:
    return parse_integer(text, 0, 2**32 - 1)


def _add_mesh_commands(commands: Any) -> None:
    """Adds the commands that write a result for each input mesh."""
    predict = commands.add_parser("predict", help="predict values for each mesh, face or vertex")
    embed = commands.add_parser("embed", help="write a vector for each mesh or face; also reads a dataset")
    reconstruct = commands.add_parser("reconstruct", help="show what a pretrained model or a shape model reconstructs")
    show_patches = commands.add_parser("show-patches", help="draw each mesh beside its patches")
    show_fields = commands.add_parser("show-fields", help="draw the receptive fields of adaptive spirals")
    for command in (predict, embed, reconstruct, show_patches, show_fields):
        if command is not show_patches:
            _add_model(command)
        command.add_argument("meshes", nargs="+", metavar="MESH_OR_DIR")
        _add_output_arguments(command, draws_meshes=command is not embed)

    predict.add_argument("--pictures", action="store_true", help="also draw each output mesh as a PNG")
    predict.add_argument("--probabilities", action="store_true", help="also write each face's class probabilities")
    predict.add_argument(
        "--table", metavar="FILE", help="each mesh's values of the columns that the model takes as inputs"
    )
    embed.add_argument("--per-face", action="store_true", help="write <stem>.npy, with a row for each face")
    embed.add_argument("--layer", type=int, metavar="N", help="embed with the first N blocks of the encoder (all)")
    add_host_arguments(embed)
    reconstruct.add_argument(
        "--mask-ratio", type=parse_mask_ratio, nargs="+", metavar="R", help="one row of images each (the run's own)"
    )
    _add_seed(reconstruct, "masks")
    add_base_faces(show_patches)
    for command in (predict, embed, reconstruct, show_patches, show_fields):
        add_pool_arguments(command)


def _add_library_commands(commands: Any) -> None:
    search = commands.add_parser("search", help="find the meshes in a library that are most similar to each query")
    explore = commands.add_parser("explore", help="write a page with a library's map, duplicates and outliers")
    for command in (search, explore):
        _add_model(command)
        command.add_argument("library", metavar="LIBRARY", help="a directory of meshes")
        _add_output_arguments(command, draws_meshes=True)
        add_pool_arguments(command)
    search.add_argument("--query", dest="meshes", nargs="+", action="extend", required=True, metavar="MESH_OR_DIR")
    _add_integer(search, "--top-k", 10, "the number of results for each query")
    explore.add_argument("--table", metavar="FILE", help="a CSV, TSV or xlsx with a row for each mesh, to color by")


def _add_generation_commands(commands: Any) -> None:
    """Adds the commands that write a series of meshes from a shape model."""
    decode = commands.add_parser("decode", help="convert a shape model's codes to meshes")
    interpolate = commands.add_parser("interpolate", help="interpolate between two meshes with a shape model")
    sample = commands.add_parser("sample", help="sample new meshes from a shape model")
    morphometrics = commands.add_parser("morphometrics", help="export component scores and Procrustes coordinates")
    for command in (decode, interpolate, sample, morphometrics):
        _add_model(command)
        _add_output_arguments(command, draws_meshes=True)

    decode.add_argument("codes", metavar="CODES.npy", help="one code in each row, as `embed` writes them")
    interpolate.add_argument("endpoints", nargs=2, metavar="MESH")
    _add_integer(interpolate, "--steps", 5, "the number of meshes, including both endpoints")
    add_pool_arguments(interpolate)
    morphometrics.add_argument("meshes", nargs="+", metavar="MESH_OR_DIR", help="meshes with the model's topology")
    add_pool_arguments(morphometrics)
    _add_integer(sample, "--count", 6, "the number of meshes")
    _add_seed(sample, "codes")


def _add_register_command(commands: Any) -> None:
    register = commands.add_parser("register", help="deform a template onto raw scans, and transfer its landmarks")
    add = register.add_argument
    add("template", metavar="TEMPLATE", help="a mesh, a directory of meshes with landmarks, or a shape model")
    add("meshes", nargs="+", metavar="MESH_OR_DIR")
    _add_output_arguments(register, draws_meshes=False)
    add("--mirror", action="store_true", help="also try each scan's mirror image, for a set of left and right parts")
    add("--landmarks", metavar="MESH_OR_DIR", help="meshes with landmarks, if TEMPLATE is a shape model")
    add("--ignore-scan-landmarks", action="store_true", help="do not let a scan's own landmarks constrain its fit")
    add("--keep-failed", action="store_true", help="also write the fits that errors.csv marks as failed")
    _add_integer(register, "--max-faces", 100_000, "a template mesh with more faces is simplified")
    add_pool_arguments(register)


def _add_file_commands(commands: Any) -> None:
    """Adds the commands that write one file."""
    export = commands.add_parser("export", help="write a trained model as one safetensors file")
    _add_model(export)
    export.add_argument("file", metavar="FILE", help="such as model.safetensors")
    distill = commands.add_parser("distill-targets", help="compute an image model's features, for `loss.teacher`")
    distill.add_argument("dataset", metavar="DATASET", help="one dataset, or several joined by commas")
    distill.add_argument("file", metavar="FILE", help="such as teacher.npz")
    distill.add_argument("--teacher", metavar="NAME_OR_DIR", help="a DINOv2 model (downloads facebook/dinov2-small)")
    _add_up_axis(distill)


def _add_import_command(commands: Any) -> None:
    command = commands.add_parser("import-torch", help="convert a checkpoint of the MeshMAE authors' code to a workdir")
    command.add_argument("checkpoint", metavar="CHECKPOINT")
    command.add_argument("workdir", metavar="WORKDIR")
    command.add_argument(
        "--heads",
        type=parse_positive_integer,
        required=True,
        metavar="N",
        help="attention heads, which the file does not store; the paper has 12",
    )
    command.add_argument("--classes", nargs="+", default=(), metavar="NAME", help="in the head's order (0, 1, ...)")


def _add_model(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "model", metavar="MODEL", help="builtin:tiny, a run's workdir, or a file from `meshmae export`"
    )


def _add_output_arguments(command: argparse.ArgumentParser, draws_meshes: bool) -> None:
    command.add_argument("--out", required=True, metavar="DIR", help="the directory for this command's outputs")
    if draws_meshes:
        _add_up_axis(command)


def _add_up_axis(command: argparse.ArgumentParser) -> None:
    command.add_argument("--up", choices=("x", "y", "z"), default="z", help="the vertical axis in images (z)")


def _add_seed(command: argparse.ArgumentParser, subject: str) -> None:
    command.add_argument("--seed", type=parse_seed, default=1, metavar="N", help=f"the seed of the {subject} (1)")


def _add_integer(command: argparse.ArgumentParser, flag: str, default: int, description: str) -> None:
    command.add_argument(
        flag, type=parse_positive_integer, default=default, metavar="N", help=f"{description} ({default})"
    )
