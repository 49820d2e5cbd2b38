"""Chooses the patch count of a labelled dataset from the detail of its labels."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from meshmae_preprocess.dataset.discovery import InputFile
from meshmae_preprocess.dataset.examples import VariantAnnotator
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import DEFAULT_PATCHES, Settings
from meshmae_preprocess.worker_pool import WorkerPool

PATCH_COUNTS = (256, 384, 512, 768)
MAX_COARSE_POLYGONS = 400  # a mesh with fewer, such as a machined part, starts from DEFAULT_PATCHES
SAMPLE_SIZE = 6  # files
TARGET_AGREEMENT = 0.99  # of the polygons keep their label on the way to the patches and back


def choose_patch_count(input_files: Sequence[InputFile], settings: Settings, pool: WorkerPool) -> int:
    """Returns the smallest patch count that preserves the labels of a typical training mesh."""
    labelled_files = [file for file in input_files if file.label_paths or file.label_spec.name]
    candidates = [file for file in labelled_files if file.split == "train"] or labelled_files
    sample = candidates[:: max(1, len(candidates) // SAMPLE_SIZE)][:SAMPLE_SIZE]
    results = pool.map(functools.partial(_find_patch_count, settings=settings), sample)
    # A file that fails is reported when it is converted.
    counts = sorted(count for count in results if isinstance(count, int))
    return counts[len(counts) // 2] if counts else PATCH_COUNTS[0]


def _find_patch_count(input_file: InputFile, settings: Settings) -> int:
    mesh_file = read_mesh_file(input_file.path)
    annotator = VariantAnnotator(input_file, mesh_file, settings)
    coarse_counts = (DEFAULT_PATCHES,) if mesh_file.num_polygons < MAX_COARSE_POLYGONS else ()
    for patch_count in (*coarse_counts, *PATCH_COUNTS[:-1]):
        patches = next(generate_variants(mesh_file.mesh, dataclasses.replace(settings, min_patches=patch_count), None))
        labels = annotator.compute_labels(patches)
        is_preserved = labels.face_labels.ravel()[labels.original_slots.astype(int)] == labels.original_labels
        if np.count_nonzero(is_preserved) >= TARGET_AGREEMENT * len(is_preserved):
            return patch_count
    return PATCH_COUNTS[-1]
