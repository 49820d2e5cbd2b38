"""The `register` command. It imports JAX only to read a shape model."""

import argparse
import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from meshmae_jax.cli.job import open_job
from meshmae_preprocess.attributes.landmark_files import LandmarkFinder
from meshmae_preprocess.attributes.landmark_formats import encode_markups
from meshmae_preprocess.attributes.landmark_tables import format_coordinates, format_landmark_header
from meshmae_preprocess.attributes.landmarks import Landmarks, reorder_landmarks
from meshmae_preprocess.cli.batch_job import BatchJob, list_input_meshes
from meshmae_preprocess.errors import InputError, escape_filename, format_count, format_error, logger
from meshmae_preprocess.geometry.mesh import Faces, Mesh
from meshmae_preprocess.io import MESH_SUFFIXES, UNSUPPORTED_SUFFIXES
from meshmae_preprocess.io.write import encode_mesh
from meshmae_preprocess.registration.atlas import Atlas, make_atlas
from meshmae_preprocess.registration.quality import Quality, Status
from meshmae_preprocess.registration.specimens import LandmarkSource, Registrar, Specimen, register_specimen
from meshmae_preprocess.registration.templates import (
    Example,
    learn_landmarks,
    load_reference,
    read_examples,
    report_skipped_example,
)
from meshmae_preprocess.worker_pool import WorkerPool

ERRORS_FILE, LANDMARKS_FILE = "errors.csv", "landmarks.csv"
ERRORS_HEADER = ("file", "status", *Quality._fields, "mirrored", "given_landmarks", "cause")
MODEL_MARKERS = ("checkpoints", "spec")  # in a workdir, and in one step's directory


def register_meshes(args: argparse.Namespace, pool: WorkerPool) -> None:
    finder = LandmarkFinder()
    atlas, known_example, examples = _load_template(args, finder)
    template_landmarks = examples[0].landmarks if examples else None
    suffixes, table_names = [".ply"], [ERRORS_FILE]
    if template_landmarks is not None:
        suffixes, table_names = [".ply", ".mrk.json"], [ERRORS_FILE, LANDMARKS_FILE]

    with open_job(args, args.command, _compute_fingerprint(atlas, examples), suffixes, table_names) as job:
        registrar = Registrar(atlas, allows_mirroring=args.mirror)
        if template_landmarks is None:
            print("the template has no landmarks, so none are read or written", flush=True)
        else:
            names, others = template_landmarks.get_column_names(), examples[known_example is not None :]
            model, example_count = learn_landmarks(registrar, known_example, others, names, pool)
            registrar = registrar._replace(landmark_model=model)
            print(f"landmarks: {len(names)}, from {format_count(example_count, 'mesh', 'meshes')}", flush=True)
        specimens: Sequence[Specimen | Exception] = [Specimen(path) for path in job.paths]
        if template_landmarks is not None and not args.ignore_scan_landmarks:
            specimens = [_read_specimen(path, finder, template_landmarks.names) for path in job.paths]
        results = _register_specimens(registrar, specimens, pool)
        _write_registrations(job, results, atlas.output_faces, template_landmarks, args.keep_failed)


def _load_template(args: argparse.Namespace, finder: LandmarkFinder) -> tuple[Atlas, Example | None, list[Specimen]]:
    """Returns the atlas and the landmarked meshes. If the first of those is the atlas, it also returns its example."""
    path, output_path = epath.Path(args.template), epath.Path(args.out)

    def list_examples(root: epath.Path) -> list[Specimen]:
        return read_examples([mesh.path for mesh in list_input_meshes(root, output_path)], finder)

    if _is_shape_model(path):
        examples = list_examples(epath.Path(args.landmarks)) if args.landmarks else []
        if args.landmarks and not examples:
            raise InputError(f"--landmarks {args.landmarks} contains no mesh with landmarks")
        return _load_shape_model(args), None, examples
    if args.landmarks:
        raise InputError("--landmarks is for a shape model; a mesh's landmarks are in a file beside it")
    examples = list_examples(path)
    if not examples and len(meshes := list_input_meshes(path, output_path)) > 1:
        raise InputError(f"none of the {len(meshes)} meshes in {path} has landmarks; name one mesh as the TEMPLATE")
    candidates = examples or [Specimen(meshes[0].path)]
    while True:
        name = escape_filename(candidates[0].path)
        try:
            atlas, example = load_reference(candidates[0], args.max_faces)
        except InputError as error:
            if len(candidates) == 1:
                raise InputError(f"{name}: {error}") from error
            report_skipped_example(candidates.pop(0).path, format_error(error))
        else:
            print(f"the template is {name}, with {len(atlas.mean.vertices):,} vertices", flush=True)
            return atlas, example, examples


def _is_shape_model(path: epath.Path) -> bool:
    if path.is_dir():
        return any((path / name).exists() for name in MODEL_MARKERS)
    if not path.exists() and not str(path).startswith("builtin:"):
        raise InputError(f"{path} does not exist")
    return path.suffix.lower() not in {*MESH_SUFFIXES, *UNSUPPORTED_SUFFIXES}


def _load_shape_model(args: argparse.Namespace) -> Atlas:
    from meshmae_jax.training.runtime import prepare_process

    prepare_process()
    from meshmae_jax.inference.loading import load_model
    from meshmae_jax.inference.registered_predictor import require_shape_model

    mean, components = require_shape_model(load_model(args.template), args.command).compute_linear_model()
    print(f"the template is a shape model with {format_count(components.shape[2], 'component')}", flush=True)
    return make_atlas(mean, components)


def _compute_fingerprint(atlas: Atlas, examples: Sequence[Specimen]) -> str:
    digest = hashlib.sha256(atlas.digest.encode())
    for _, landmarks in examples:
        assert landmarks is not None
        digest.update(repr((landmarks.names, landmarks.positions.tolist())).encode())
    return digest.hexdigest()[:32]


def _read_specimen(path: str, finder: LandmarkFinder, names: tuple[str, ...]) -> Specimen | Exception:
    try:
        landmarks = finder.read_landmarks(path)
        return Specimen(path, None if landmarks is None else reorder_landmarks(landmarks, names))
    except (InputError, OSError) as error:
        return error


def _register_specimens(
    registrar: Registrar, specimens: Sequence[Specimen | Exception], pool: WorkerPool
) -> Iterator[Any]:
    """Yields a `Registration` or a failure for each of `specimens`."""
    valid_specimens = [specimen for specimen in specimens if isinstance(specimen, Specimen)]
    if count := sum(specimen.landmarks is not None for specimen in valid_specimens):
        print(f"scans whose own landmarks constrain the fit: {count:,}", flush=True)
    registrations = pool.map(functools.partial(register_specimen, registrar), valid_specimens)
    return (next(registrations) if isinstance(specimen, Specimen) else specimen for specimen in specimens)


def _write_registrations(
    job: BatchJob, results: Iterable[Any], faces: Faces, template_landmarks: Landmarks | None, keeps_failed: bool
) -> None:
    error_rows, landmark_rows, doubtful_names = {}, {}, []
    for (_, name, stem), result in job.iterate_successes(results):
        status, cause = result.quality.classify()
        given_count = result.landmark_sources.count(LandmarkSource.GIVEN)
        measures = [f"{value:.4g}" for value in result.quality]
        error_rows[name] = [status, *measures, str(result.is_mirrored).upper(), str(given_count), cause]
        if status == Status.FAILED and not keeps_failed:
            job.failures[name] = cause
            job.success_count -= 1
            continue
        if status != Status.OK:
            doubtful_names.append(name)
        arrays = {"distance": result.distances.astype(np.float32)}
        encoded_mesh = encode_mesh(Mesh(result.vertices, faces), ".ply", space=result.space, vertex_arrays=arrays)
        job.output.write(f"{stem}.ply", encoded_mesh)
        if template_landmarks is not None:
            landmarks = Landmarks(result.landmarks, template_landmarks.names, result.space or "LPS")
            job.output.write(f"{stem}.mrk.json", encode_markups(landmarks, result.landmark_sources))
            landmark_rows[name] = format_coordinates(result.mirrored_landmarks)

    for name, cause in job.failures.items():
        error_rows.setdefault(name, [Status.FAILED, *[""] * (len(ERRORS_HEADER) - 3), cause])
    job.write_table(ERRORS_FILE, ERRORS_HEADER, error_rows)
    if template_landmarks is not None:
        job.write_table(LANDMARKS_FILE, ["file", *format_landmark_header(template_landmarks)], landmark_rows)
    if doubtful_names:
        fits = format_count(len(doubtful_names), "fit")
        logger.warning(f"check {fits}, such as {doubtful_names[0]}; {job.output.path / ERRORS_FILE} has the causes")
