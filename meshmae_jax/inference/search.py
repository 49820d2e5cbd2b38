"""Builds the index of a library of mesh files, from cached embeddings where possible."""

from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from meshmae_jax import __version__
from meshmae_jax.evaluation.shape_index import ShapeIndex
from meshmae_jax.inference.file_cache import Outcome, stream_cached
from meshmae_jax.inference.predictor import Predictor
from meshmae_preprocess.errors import InputError, escape_filename, logger


def stream_cached_embeddings(predictor: Predictor, paths: Sequence[str]) -> Iterator[np.ndarray | str]:
    """Yields each file's embedding, from the cache where possible, or the cause of its failure."""

    def compute_embeddings(new_paths: list[str]) -> Iterator[Outcome]:
        results = predictor.stream_embeddings(new_paths)
        return (result.failure or np.asarray(result.value, np.float32).tobytes() for result in results)

    key = f"embedding {__version__} {predictor.fingerprint} {predictor.spec.to_json()}"
    for outcome in stream_cached(key, paths, compute_embeddings):
        yield outcome if isinstance(outcome, str) else np.frombuffer(outcome, np.float32)


def build_index(predictor: Predictor, paths: Sequence[str]) -> tuple[list[str], ShapeIndex]:
    """Returns those of `paths` that could be embedded, and their index. Each other one gets a warning."""
    embeddings = {}
    outcomes = tqdm(stream_cached_embeddings(predictor, paths), "library", len(paths), False, unit="mesh", disable=None)
    for path, outcome in zip(paths, outcomes, strict=True):
        if isinstance(outcome, str):
            logger.warning(f"skipped {escape_filename(path)}: {outcome}")
        else:
            embeddings[path] = outcome
    if not embeddings:
        raise InputError("no mesh in the library could be embedded")
    return list(embeddings), ShapeIndex(np.array(list(embeddings.values())))
