"""The commands on a library of meshes: `search` and `explore`."""

import argparse
import os
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from meshmae_jax.cli.embedding import group_by_directory
from meshmae_jax.cli.job import open_job
from meshmae_jax.evaluation.shape_index import ShapeIndex
from meshmae_jax.inference.predictor import Predictor
from meshmae_jax.inference.previews import Preview, stream_previews
from meshmae_jax.inference.search import build_index, stream_cached_embeddings
from meshmae_jax.visualization.explorer import Library, make_category_coloring, make_table_colorings, render_page
from meshmae_jax.visualization.figures import encode_png, render_gallery
from meshmae_jax.visualization.projection import NEIGHBOR_COUNT, project_to_plane
from meshmae_preprocess.cli.batch_job import BatchInput, list_input_meshes
from meshmae_preprocess.errors import InputError, escape_filename, format_count
from meshmae_preprocess.geometry.duplicates import group_duplicates
from meshmae_preprocess.io import read_mesh
from meshmae_preprocess.tables import decode_table, encode_table
from meshmae_preprocess.worker_pool import WorkerPool

NEIGHBORS_FILE, NEIGHBORS_HEADER = "neighbors.csv", ("query", "rank", "file", "distance")
PAGE_FILE, DUPLICATES_FILE = "index.html", "duplicates.csv"
MAX_DRAWN_NEIGHBORS, SHOWN_NEIGHBOR_COUNT, DUPLICATE_CANDIDATE_COUNT = 23, 12, 3
MAX_EXPLORED_MESHES = 50_000


def write_neighbors(args: argparse.Namespace, predictor: Predictor, pool: WorkerPool) -> None:
    paths = [mesh.path for mesh in _list_library(args)]
    with open_job(args, "search", predictor.fingerprint, [".png"], [NEIGHBORS_FILE]) as job:
        paths, index = build_index(predictor, paths)
        rows = {}
        for query, embedding in job.iterate_successes(stream_cached_embeddings(predictor, job.paths), _get_failure):
            [indices], [distances] = index.find_neighbors(embedding[None], args.top_k)
            neighbors = [(paths[row], f"{distance:.6f}") for row, distance in zip(indices, distances, strict=True)]
            rows[query.name] = [
                [query.name, str(rank), escape_filename(path), distance]
                for rank, (path, distance) in enumerate(neighbors, 1)
            ]
            job.output.write(f"{query.stem}.png", _draw_neighbors(query.path, neighbors, args.up, pool))
        if rows:
            inputs, merged = job.merge_rows(NEIGHBORS_FILE, rows, _decode_neighbors)
            table = [NEIGHBORS_HEADER, *(row for query_rows in merged for row in query_rows)]
            job.output.write(NEIGHBORS_FILE, encode_table(table, NEIGHBORS_FILE), inputs)


def _list_library(args: argparse.Namespace) -> list[BatchInput]:
    if not epath.Path(args.library).exists():
        raise InputError(f"the library {args.library} does not exist")
    return list_input_meshes(epath.Path(args.library), epath.Path(args.out))


def _get_failure(outcome: object) -> str:
    return outcome if isinstance(outcome, str) else ""


def _draw_neighbors(query_path: str, neighbors: Sequence[tuple[str, str]], up_axis: str, pool: WorkerPool) -> bytes:
    drawn = neighbors[:MAX_DRAWN_NEIGHBORS]
    paths = [query_path, *(path for path, _ in drawn)]
    notes = ["query", *(f"{rank}: {float(distance):.3f}" for rank, (_, distance) in enumerate(drawn, 1))]
    thumbnails = [None if isinstance(item, str) else item.thumbnail for item in stream_previews(paths, up_axis, pool)]
    return encode_png(render_gallery(thumbnails, list(zip(map(os.path.basename, paths), notes, strict=True))))


def _decode_neighbors(data: bytes) -> list[list[list[str]]]:
    """Returns the rows of each query."""
    queries: list[list[list[str]]] = []
    for row in decode_table(data, NEIGHBORS_FILE)[1:]:
        if row[1] == "1":
            queries.append([])
        queries[-1].append(row)
    return queries


def write_explorer(args: argparse.Namespace, predictor: Predictor, pool: WorkerPool) -> None:
    meshes = _list_library(args)
    if len(meshes) > MAX_EXPLORED_MESHES:
        raise InputError(
            f"{args.library} has {len(meshes):,} meshes, and a page shows at most {MAX_EXPLORED_MESHES:,}; "
            "explore its subdirectories, or use `meshmae search`"
        )
    colorings = [make_category_coloring("directory", group_by_directory(mesh.name for mesh in meshes))]
    if args.table:  # before the slow work, so that a bad table is reported at once
        from meshmae_preprocess.attributes.table import read_table

        table = read_table(args.table, [mesh.name for mesh in meshes])
        print(*table.describe(), sep="\n")
        colorings += make_table_colorings(table)
    row_by_path = {mesh.path: row for row, mesh in enumerate(meshes)}

    job_args = argparse.Namespace(meshes=[args.library], out=args.out)
    with open_job(job_args, "explore", predictor.fingerprint, table_names=(PAGE_FILE, DUPLICATES_FILE)) as job:
        results = list(job.iterate_successes(_stream_shapes(predictor, job.paths, args.up, pool), _get_failure))
        if not results:
            return
        inputs, shapes = zip(*results, strict=True)
        embeddings, previews = zip(*shapes, strict=True)
        rows = [row_by_path[mesh.path] for mesh in inputs]
        library = _analyze_library([mesh.path for mesh in inputs], np.array(embeddings), previews)
        names = [meshes[row].name for row in rows]
        page = render_page(escape_filename(args.library), names, library, [item.select(rows) for item in colorings])
        job.output.write(PAGE_FILE, page.encode(), {})
        duplicates = [
            (str(number), inputs[row].name) for number, group in enumerate(library.duplicates, 1) for row in group
        ]
        job.output.write(DUPLICATES_FILE, encode_table([("group", "file"), *duplicates], DUPLICATES_FILE), {})
        groups, outliers = (
            format_count(len(library.duplicates), "group"),
            format_count(len(library.outliers), "outlier"),
        )
        print(f"{groups} of duplicates and {outliers}; open {job.output.path / PAGE_FILE}")


def _stream_shapes(
    predictor: Predictor, paths: Sequence[str], up_axis: str, pool: WorkerPool
) -> Iterator[tuple[np.ndarray, Preview] | str]:
    outcomes = zip(stream_cached_embeddings(predictor, paths), stream_previews(paths, up_axis, pool), strict=True)
    for embedding, preview in outcomes:
        yield embedding if isinstance(embedding, str) else preview if isinstance(preview, str) else (embedding, preview)


def _analyze_library(paths: Sequence[str], embeddings: np.ndarray, previews: Sequence[Preview]) -> Library:
    index = ShapeIndex(embeddings)
    neighbors, distances = index.find_own_neighbors(NEIGHBOR_COUNT)
    leaders = group_duplicates(
        lambda row: read_mesh(paths[row]),
        len(paths),
        signatures=[preview.signature for preview in previews],
        neighbors=neighbors[:, :DUPLICATE_CANDIDATE_COUNT],
    )
    groups: dict[int, list[int]] = {leader: [] for leader in np.unique(leaders).tolist()}
    for row in sorted(range(len(paths)), key=lambda row: row not in groups):  # a group starts with its leader
        groups[int(leaders[row])].append(row)
    distinct = np.array(list(groups))  # a shape with copies can still be an outlier
    return Library(
        thumbnails=[preview.thumbnail for preview in previews],
        face_counts=[preview.signature.face_count for preview in previews],
        coordinates=project_to_plane(index.vectors, neighbors, distances),
        neighbors=neighbors[:, :SHOWN_NEIGHBOR_COUNT],
        distances=distances[:, :SHOWN_NEIGHBOR_COUNT],
        duplicates=sorted((group for group in groups.values() if len(group) > 1), key=len, reverse=True),
        outliers=distinct[ShapeIndex(embeddings[distinct]).find_outliers()].tolist(),
    )
