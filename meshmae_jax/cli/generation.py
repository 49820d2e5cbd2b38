"""The `decode`, `interpolate` and `sample` commands, which write a numbered series of meshes from a shape model."""

import argparse
import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from etils import epath

from meshmae_jax.inference.attribute_writer import encode_array
from meshmae_jax.inference.predictor import Predictor
from meshmae_jax.inference.registered_predictor import ShapeModel, require_shape_model
from meshmae_jax.visualization.figures import Panel, encode_png, make_plain_scene, render_grid
from meshmae_preprocess.errors import InputError, escape_filename, format_count
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.io.write import encode_mesh
from meshmae_preprocess.output_directory import OutputDirectory
from meshmae_preprocess.output_manifest import resolve_input_path

MAX_PANELS = 24


def write_decoded_meshes(args: argparse.Namespace, predictor: Predictor) -> None:
    model = require_shape_model(predictor, args.command)
    try:
        codes = np.atleast_2d(np.load(io.BytesIO(epath.Path(args.codes).read_bytes()), allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise InputError(f"{args.codes} is not a .npy file of numbers") from error
    meshes = model.stream_decoded(codes)
    _write_series(args, model, "decoded", meshes, len(codes), model.spec.template.space, input_paths=[args.codes])


def write_interpolation(args: argparse.Namespace, predictor: Predictor) -> None:
    model = require_shape_model(predictor, args.command)
    first, last = args.endpoints
    meshes = model.interpolate(first, last, args.steps)
    space = model.spec.template.space or read_mesh_file(first).space
    _write_series(args, model, "step", meshes, args.steps, space, input_paths=args.endpoints)


def write_samples(args: argparse.Namespace, predictor: Predictor) -> None:
    model = require_shape_model(predictor, args.command)
    codes = model.sample_codes(args.count, args.seed)
    meshes, extra_files = model.stream_decoded(codes), {"sample-codes.npy": encode_array(codes)}
    _write_series(args, model, "sample", meshes, args.count, model.spec.template.space, extra_files=extra_files)


def _write_series(
    args: argparse.Namespace,
    model: ShapeModel,
    stem: str,
    meshes: Iterable[Mesh],
    count: int,
    space: str,
    input_paths: Sequence[str] = (),
    extra_files: Mapping[str, bytes] = {},
) -> None:
    """Writes `count` numbered meshes and an image of the first few, as one result that replaces an earlier series."""
    mesh_names, image_name = [f"{stem}-{index:03}.ply" for index in range(count)], f"{stem}.png"
    inputs = {resolve_input_path(path): escape_filename(path) for path in input_paths}
    with OutputDirectory(epath.Path(args.out), args.command, model.fingerprint) as output:
        output.declare_inputs(inputs)
        output.reserve_result(stem, [*mesh_names, image_name, *extra_files], inputs)
        panels = []
        for index, (name, mesh) in enumerate(zip(mesh_names, meshes, strict=True)):
            output.write(name, encode_mesh(mesh, ".ply", space=space))
            if index < MAX_PANELS:
                panels.append(Panel(f"{stem} {index}", make_plain_scene(mesh)))
        if panels:
            output.write(image_name, encode_png(render_grid(panels, args.up)))
        for name, data in extra_files.items():
            output.write(name, data)
    print(f"{format_count(count, 'mesh', 'meshes')} written to {args.out}")
