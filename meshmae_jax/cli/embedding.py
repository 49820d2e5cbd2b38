"""The `embed` command."""

import argparse
import io
import re
from collections.abc import Iterable

import jax
import numpy as np
from etils import epath

from meshmae_jax.cli.job import check_stream, iterate_results, open_job
from meshmae_jax.data.source import DataSource
from meshmae_jax.inference.attribute_writer import encode_array, encode_face_chunks
from meshmae_jax.inference.datasets import check_dataset_matches, embed_dataset, read_class_labels
from meshmae_jax.inference.patch_predictor import PatchPredictor
from meshmae_jax.inference.predictor import Predictor
from meshmae_jax.training.sharding import wait_for_hosts
from meshmae_jax.visualization.figures import encode_png
from meshmae_jax.visualization.plots import plot_embeddings
from meshmae_preprocess.dataset.metadata import INDEX_FILE, METADATA_FILE
from meshmae_preprocess.errors import InputError, escape_filename, format_count
from meshmae_preprocess.output_directory import OutputDirectory
from meshmae_preprocess.output_manifest import resolve_input_path
from meshmae_preprocess.tables import encode_table

EMBEDDINGS_FILE, NAMES_FILE, MAP_FILE = "embeddings.npy", "files.txt", "embeddings.png"
LABELS_FILE = "meshes.csv"
MIN_PLOTTED_MESHES = 3
SPLIT_DIRECTORY = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)


def write_embeddings(args: argparse.Namespace, predictor: Predictor) -> None:
    if args.layer is not None:
        predictor = predictor.truncate_encoder(args.layer)
    datasets = [path for path in map(epath.Path, args.meshes) if _is_dataset(path)]
    if datasets and len(args.meshes) > 1:
        raise InputError(f"{datasets[0]} is a dataset; embed it alone, with its own --out")
    if datasets and args.per_face:
        raise InputError(f"embed --per-face needs the mesh files, and {datasets[0]} is a dataset")
    if datasets:
        _write_dataset_embeddings(datasets[0], epath.Path(args.out), predictor)
    elif jax.process_count() > 1:
        raise InputError("embed on several hosts needs a dataset; make one with `meshmae-preprocess`")
    elif not args.per_face:
        _write_mesh_embeddings(args, predictor)
    elif isinstance(predictor, PatchPredictor):
        _write_face_embeddings(args, predictor)
    else:
        raise InputError(f"embed --per-face does not apply to a run of {predictor.spec.task}")


def group_by_directory(paths: Iterable[str]) -> list[str]:
    """Returns each path's directory at the first depth where they differ, apart from splits: usually its class."""
    parents = [[name for name in path.split("/")[:-1] if not SPLIT_DIRECTORY.fullmatch(name)] for path in paths]
    for depth in range(max(map(len, parents))):
        groups = [names[depth] if depth < len(names) else "" for names in parents]
        if len(set(groups) - {""}) > 1:
            return groups
    return [""] * len(parents)


def _is_dataset(path: epath.Path) -> bool:
    return path.is_dir() and all((path / name).exists() for name in (METADATA_FILE, INDEX_FILE))


def _write_dataset_embeddings(directory: epath.Path, output_path: epath.Path, predictor: Predictor) -> None:
    """Each host embeds its shard of the shapes, and host 0 writes all of them."""
    source = DataSource([directory])
    check_dataset_matches(source, predictor.task)
    if jax.process_index() > 0:
        embed_dataset(predictor, source)
    else:
        with OutputDirectory(output_path, "embed DATASET", predictor.fingerprint) as output:
            inputs = {resolve_input_path(directory / INDEX_FILE): escape_filename(str(directory))}
            output.declare_inputs(inputs)
            output.reserve_result("embeddings", (EMBEDDINGS_FILE, NAMES_FILE, LABELS_FILE, MAP_FILE), inputs)
            embeddings, labels = embed_dataset(predictor, source), read_class_labels(source)
            names = list(map(escape_filename, source.shapes.files))
            class_names = [labels.names[label] if label >= 0 else "" for label in labels.values]
            rows = zip(names, source.shapes.splits.tolist(), class_names, strict=True)
            output.write(EMBEDDINGS_FILE, encode_array(embeddings))
            output.write(NAMES_FILE, "".join(f"{name}\n" for name in names).encode())
            output.write(LABELS_FILE, encode_table([("file", "split", "label"), *rows], LABELS_FILE))
            if len(embeddings) >= MIN_PLOTTED_MESHES:
                output.write(MAP_FILE, encode_png(plot_embeddings(embeddings, class_names)))
        print(f"{format_count(len(embeddings), 'mesh', 'meshes')} written to {output_path}")
    wait_for_hosts("embeddings written")


def _write_mesh_embeddings(args: argparse.Namespace, predictor: Predictor) -> None:
    check_stream(predictor.stream_embeddings)
    with open_job(args, "embed", predictor.fingerprint, table_names=(EMBEDDINGS_FILE, NAMES_FILE, MAP_FILE)) as job:
        results = iterate_results(job, predictor.stream_embeddings)
        new_rows = {batch_input.name: result.value for batch_input, result in results}
        if not new_rows:
            return
        inputs, rows = job.merge_rows(EMBEDDINGS_FILE, new_rows, lambda data: np.load(io.BytesIO(data)))
        embeddings = np.array(rows, np.float32)
        job.output.write(EMBEDDINGS_FILE, encode_array(embeddings), inputs)
        job.output.write(NAMES_FILE, "".join(f"{name}\n" for name in inputs.values()).encode(), inputs)
        if len(embeddings) >= MIN_PLOTTED_MESHES:
            job.output.write(MAP_FILE, encode_png(plot_embeddings(embeddings, group_by_directory(inputs))))


def _write_face_embeddings(args: argparse.Namespace, predictor: PatchPredictor) -> None:
    check_stream(predictor.stream_face_embeddings)
    with open_job(args, "embed --per-face", predictor.fingerprint, suffixes=[".npy"]) as job:
        for batch_input, result in iterate_results(job, predictor.stream_face_embeddings):
            chunks = encode_face_chunks(result.file, result.value.iterate_chunks(), width=result.value.shape[1])
            job.output.write(f"{batch_input.stem}.npy", chunks)
