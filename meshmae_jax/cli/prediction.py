"""The `predict`, `reconstruct` and `show-fields` commands."""

import argparse
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshmae_jax.cli.job import check_stream, iterate_results, open_job
from meshmae_jax.data.table_columns import read_cells
from meshmae_jax.inference.attribute_writer import EncodedFiles
from meshmae_jax.inference.patch_predictor import PatchPredictor
from meshmae_jax.inference.predictor import Predictor
from meshmae_jax.inference.registered_predictor import SpiralPredictor
from meshmae_jax.inference.writers import get_writer_type
from meshmae_jax.spec import Spec
from meshmae_jax.visualization.colors import PREDICTION_COLOR, SURFACE_COLOR
from meshmae_jax.visualization.figures import encode_png, render_receptive_fields, render_reconstructions
from meshmae_preprocess.attributes.table import read_table
from meshmae_preprocess.errors import InputError, escape_filename
from meshmae_preprocess.geometry.mesh import Kind, Level, Mesh, MeshFile
from meshmae_preprocess.geometry.topology import remove_unreferenced_vertices
from meshmae_preprocess.io.write import encode_mesh


def write_predictions(args: argparse.Namespace, predictor: Predictor) -> None:
    _write_attributes(args, predictor, args.up if args.pictures else None, args.probabilities)


def write_reconstructions(args: argparse.Namespace, predictor: Predictor) -> None:
    """Writes a masked autoencoder's reconstructions. Those of a shape model are its predictions, with images."""
    if isinstance(predictor, PatchPredictor):
        _write_masked_reconstructions(args, predictor)
    elif predictor.task.output is not None and predictor.task.output.kind == Kind.POSITION:
        _write_attributes(args, predictor, args.up)
    else:
        raise InputError(f"reconstruct does not apply to a run of {predictor.spec.task}")


def show_receptive_fields(args: argparse.Namespace, predictor: Predictor) -> None:
    if not isinstance(predictor, SpiralPredictor):
        raise InputError(f"show-fields does not apply to a run of {predictor.spec.task}")
    check_stream(predictor.stream_pooled_lengths)
    template = predictor.spec.template
    with open_job(args, args.command, predictor.fingerprint, suffixes=[".png"]) as job:
        for batch_input, result in iterate_results(job, predictor.stream_pooled_lengths):
            image = render_receptive_fields(result.file.mesh, template, result.value, args.up)
            job.output.write(f"{batch_input.stem}.png", encode_png(image))


def _write_attributes(
    args: argparse.Namespace, predictor: Predictor, up_axis: str | None, with_probabilities: bool = False
) -> None:
    spec, table_path = predictor.spec, getattr(args, "table", None)
    check_stream(
        functools.partial(predictor.stream_predictions, inputs={name: [] for name in spec.input_columns if table_path})
    )
    descriptor = predictor.task.output
    assert descriptor is not None
    if with_probabilities and not predictor.task.predicts_categories(Level.FACE):
        raise InputError(f"predict --probabilities does not apply to a run of {predictor.spec.task}")
    writer_type = get_writer_type(descriptor.level, descriptor.kind, has_intervals=bool(spec.target_names))
    writer = writer_type(spec, spec.target_names or descriptor.names, up_axis, with_probabilities)
    table_names = [writer.table_name] if writer.table_name else []
    with open_job(args, f"predict ({writer.description})", predictor.fingerprint, writer.suffixes, table_names) as job:
        rows, inputs = {}, _read_inputs(table_path, list(job.paths), spec) if table_path else None
        for batch_input, result in iterate_results(job, functools.partial(predictor.stream_predictions, inputs=inputs)):
            if writer.suffixes:
                for suffix, data in writer.encode_files(result.file, result.value, caption=batch_input.stem):
                    job.output.write(batch_input.stem + suffix, data)
            if writer.table_name:
                rows[batch_input.name] = writer.format_row(result.file, result.value)
        job.write_table(writer.table_name, ("file", *writer.columns), rows, writer.sort_column)


def _read_inputs(table_path: str, files: list[str], spec: Spec) -> dict[str, Any]:
    if not spec.input_columns:
        raise InputError("this model takes no columns; remove --table")
    table = read_table(table_path, files)
    if table.unmatched_files:
        raise InputError(f"{table_path} has no row for {escape_filename(table.unmatched_files[0])}")
    return {name: read_cells(table, name, isinstance(kind, str)) for name, kind in spec.input_columns.items()}


def _write_masked_reconstructions(args: argparse.Namespace, predictor: PatchPredictor) -> None:
    mask_ratios = list(dict.fromkeys(args.mask_ratio or [predictor.spec.mask_ratio]))
    stream = functools.partial(predictor.stream_reconstructions, mask_ratios=mask_ratios, seed=args.seed)
    check_stream(stream)
    tags = {ratio: f"-{ratio:g}" if len(mask_ratios) > 1 else "" for ratio in mask_ratios}
    suffixes = [".png", "-original.ply"]
    suffixes += [f"-{name}{tag}.ply" for tag in tags.values() for name in ("masked", "prediction")]
    with open_job(args, args.command, predictor.fingerprint, suffixes) as job:
        for batch_input, result in iterate_results(job, stream):
            reconstructions = dict(zip(mask_ratios, result.value, strict=True))
            for suffix, data in _encode_reconstructions(result.file, reconstructions, tags, args.up):
                job.output.write(batch_input.stem + suffix, data)


def _encode_reconstructions(
    file: MeshFile, reconstructions: Mapping[float, tuple[Mesh, np.ndarray]], tags: Mapping[float, str], up_axis: str
) -> EncodedFiles:
    """`reconstructions` has the visible mesh and the predicted points for each mask ratio."""
    yield "-original.ply", encode_mesh(remove_unreferenced_vertices(file.mesh), ".ply", space=file.space)
    for mask_ratio, (visible_mesh, predicted_points) in reconstructions.items():
        yield f"-masked{tags[mask_ratio]}.ply", encode_mesh(visible_mesh, ".ply", space=file.space)
        point_cloud = Mesh(np.concatenate([visible_mesh.vertices, predicted_points]), np.empty((0, 3), np.int32))
        point_counts = len(visible_mesh.vertices), len(predicted_points)
        colors = np.array([SURFACE_COLOR, PREDICTION_COLOR], np.uint8).repeat(point_counts, axis=0)
        encoded_cloud = encode_mesh(point_cloud, ".ply", vertex_colors=colors, space=file.space)
        yield f"-prediction{tags[mask_ratio]}.ply", encoded_cloud
    yield ".png", encode_png(render_reconstructions(file.mesh, reconstructions, up_axis))
