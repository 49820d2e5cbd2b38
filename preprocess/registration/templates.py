"""Prepares what `register` deforms: picks the reference among landmarked meshes, and learns from the others."""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from meshmae_preprocess.attributes.landmark_files import LandmarkFinder
from meshmae_preprocess.attributes.landmarks import reorder_landmarks
from meshmae_preprocess.errors import InputError, escape_filename, format_error, logger
from meshmae_preprocess.geometry.mesh import Mesh, MeshFile, Points, Vertices
from meshmae_preprocess.geometry.procrustes import fit_similarity
from meshmae_preprocess.geometry.simplify import simplify_mesh
from meshmae_preprocess.geometry.topology import remove_unreferenced_vertices, weld_vertices
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.registration.atlas import Atlas, make_atlas
from meshmae_preprocess.registration.landmark_model import LandmarkModel, fit_landmark_model
from meshmae_preprocess.registration.specimens import Registrar, Specimen, locate_landmarks, register_example
from meshmae_preprocess.registration.surface import prepare_scan
from meshmae_preprocess.repair.manifold import cut_to_manifold
from meshmae_preprocess.worker_pool import WorkerFailure, WorkerPool

type Example = tuple[Vertices, Points]  # a registered shape and its landmarks, in the atlas's frame

MAX_RANKING_SPECIMENS = 64  # that each candidate for the reference is compared with


def read_examples(paths: Sequence[str], finder: LandmarkFinder) -> list[Specimen]:
    """Returns the meshes that have the most common set of landmarks, the most typical and complete one first."""
    specimens = []
    for path in paths:
        try:
            if (landmarks := finder.read_landmarks(path)) is not None:
                specimens.append((path, landmarks))
        except (InputError, OSError) as error:
            if len(paths) == 1:
                raise
            report_skipped_example(path, format_error(error))
    if not specimens:
        return []
    common_count = collections.Counter(len(landmarks.names) for _, landmarks in specimens).most_common(1)[0][0]
    name_counts = collections.Counter(
        landmarks.names for _, landmarks in specimens if len(landmarks.names) == common_count
    )
    names, examples = name_counts.most_common(1)[0][0], []
    for path, landmarks in specimens:
        try:
            examples.append(Specimen(path, reorder_landmarks(landmarks, names)))
        except InputError as error:
            report_skipped_example(path, format_error(error))
    positions = [example.landmarks.positions for example in examples if example.landmarks is not None]
    ranks = [(np.isnan(points).sum(), _compute_median_distance(points, positions)) for points in positions]
    return [examples[index] for index in sorted(range(len(examples)), key=ranks.__getitem__)]


def load_reference(specimen: Specimen, max_face_count: int) -> tuple[Atlas, Example | None]:
    """Returns the atlas of a template mesh and, if it has landmarks, the example that it is itself."""
    file = read_mesh_file(specimen.path)
    atlas = make_atlas(_clean_template(file, max_face_count))
    if specimen.landmarks is None:
        return atlas, None
    scan = prepare_scan(Mesh(atlas.to_file.apply(atlas.mean.vertices), atlas.mean.faces))
    positions = scan.to_file.apply(locate_landmarks(specimen.landmarks, file, scan))
    return atlas, (atlas.mean.vertices, atlas.to_file.apply_inverse(positions))


def learn_landmarks(
    registrar: Registrar, known: Example | None, specimens: Sequence[Specimen], names: Sequence[str], pool: WorkerPool
) -> tuple[LandmarkModel, int]:
    """Registers each of `specimens`, and fits the landmarks to them and to `known`. Also returns how many served."""
    mean, examples = registrar.atlas.mean, [] if known is None else [known]
    if known is not None:  # the others' landmarks then give their poses
        registrar = registrar._replace(landmark_model=fit_landmark_model(mean, [known[0]], [known[1]]))
    results = pool.map(functools.partial(register_example, registrar), specimens)
    for specimen, result in zip(specimens, results, strict=True):
        if isinstance(result, WorkerFailure | Exception):
            report_skipped_example(
                specimen.path, result.cause if isinstance(result, WorkerFailure) else format_error(result)
            )
        else:
            examples.append(result)
    if not examples:
        raise InputError("none of the landmarked meshes could be registered")
    shapes, landmarks = zip(*examples, strict=True)
    if (is_missing := np.isnan(landmarks).all(axis=(0, 2))).any():
        logger.warning(f"no template has the landmarks {', '.join(np.array(names)[is_missing])}, so they stay missing")
    return fit_landmark_model(mean, shapes, landmarks), len(examples)


def report_skipped_example(path: str, cause: str) -> None:
    logger.warning(f"skipped the template {escape_filename(path)}: {cause}")


def _compute_median_distance(points: Points, others: Sequence[Points]) -> float:
    """Returns the median Procrustes distance of `others` from `points`, relative to the size of `points`."""
    distances = []
    for other in others[:MAX_RANKING_SPECIMENS]:
        is_shared = np.isfinite(points[:, 0] + other[:, 0])
        source, target = other[is_shared], points[is_shared]
        if len(source) and min(source.std(axis=0).sum(), target.std(axis=0).sum()) > 0:
            squared_errors = np.square(fit_similarity(source, target).apply(source) - target)
            distances.append(np.sqrt(squared_errors.mean() / target.var(axis=0).mean()))
    return float(np.median(distances)) if distances else np.inf


def _clean_template(file: MeshFile, max_face_count: int) -> Mesh:
    """Keeps the file's vertex order, unless it has none, has an invalid vertex or has too many faces."""
    mesh = file.mesh
    if not np.isfinite(mesh.vertices).all():
        mesh = remove_unreferenced_vertices(mesh)
    is_triangle_soup = len(mesh.vertices) == 3 * len(mesh.faces)
    if not is_triangle_soup and len(mesh.faces) <= max_face_count:
        return mesh
    atlas = make_atlas(mesh)
    mesh = weld_vertices(remove_unreferenced_vertices(atlas.mean))
    if len(mesh.faces) > max_face_count:
        mesh = simplify_mesh(cut_to_manifold(mesh), max_face_count)
        logger.warning(
            f"simplified the template from {len(file.mesh.faces):,} to {len(mesh.faces):,} faces (--max-faces)"
        )
    return Mesh(atlas.to_file.apply(mesh.vertices), mesh.faces)
