"""The commands that write one file: `export` and `distill-targets`."""

import argparse
from collections.abc import Callable

from etils import epath

from meshmae_jax.data.source import open_data_source
from meshmae_jax.inference.loading import make_exported_model
from meshmae_jax.inference.teacher import TEACHER_NAME, compute_teacher_targets, load_image_encoder
from meshmae_preprocess.errors import InputError, format_count
from meshmae_preprocess.output_directory import OutputDirectory
from meshmae_preprocess.output_manifest import resolve_input_path


def export_model(args: argparse.Namespace) -> None:
    data = make_exported_model(args.model).encode()
    _write_file(args.file, args.command, args.model, lambda: data)
    print(f"exported {args.model} to {args.file} ({len(data) / 1e6:.1f} MB)")


def write_teacher_targets(args: argparse.Namespace) -> None:
    source = open_data_source(args.dataset)

    def encode_targets() -> bytes:
        return compute_teacher_targets(source, load_image_encoder(args.teacher or TEACHER_NAME), args.up).encode()

    _write_file(args.file, args.command, args.dataset, encode_targets)
    print(f"targets for {format_count(len(source.shapes.files), 'mesh', 'meshes')} written to {args.file}")


def _write_file(file: str, command: str, input_name: str, make_data: Callable[[], bytes]) -> None:
    """Reports a conflict before it calls `make_data`, during which the file's directory is unlocked."""
    path = epath.Path(file).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a directory; name the file to write")
    inputs = {resolve_input_path(epath.Path(input_name)): input_name}

    def write_data(data: bytes | None) -> None:
        with OutputDirectory(path.parent, command, exclusive=False) as output:
            output.declare_inputs(inputs)
            output.reserve_result(path.name, [path.name], inputs)
            if data is not None:
                output.write(path.name, data)

    write_data(None)
    write_data(make_data())
