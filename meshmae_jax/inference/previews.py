"""What a library needs from each mesh besides its embedding. It runs in worker processes, and so never imports JAX."""

import functools
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshmae_jax import __version__
from meshmae_jax.inference.file_cache import Outcome, stream_cached
from meshmae_jax.visualization.figures import encode_thumbnail
from meshmae_preprocess.cli.batch_job import describe_failure
from meshmae_preprocess.geometry.duplicates import Signature, compute_signature
from meshmae_preprocess.io import read_mesh
from meshmae_preprocess.worker_pool import WorkerPool


class Preview(NamedTuple):
    thumbnail: bytes  # WebP
    signature: Signature


def stream_previews(paths: Sequence[str], up_axis: str, pool: WorkerPool) -> Iterator[Preview | str]:
    """Yields each file's preview, from the cache where possible, or the cause of its failure."""

    def compute_previews(new_paths: list[str]) -> Iterator[Outcome]:
        results = pool.map(functools.partial(_encode_preview, up_axis=up_axis), new_paths)
        return (describe_failure(result) or result for result in results)

    for outcome in stream_cached(f"preview {__version__} {up_axis}", paths, compute_previews):
        yield outcome if isinstance(outcome, str) else _decode_preview(outcome)


def _encode_preview(path: str, up_axis: str) -> bytes:
    mesh, buffer = read_mesh(path), io.BytesIO()
    signature = compute_signature(mesh)
    np.save(buffer, np.append(signature.descriptor, signature.face_count))
    return buffer.getvalue() + encode_thumbnail(mesh, up_axis)


def _decode_preview(data: bytes) -> Preview:
    buffer = io.BytesIO(data)
    values = np.load(buffer)
    return Preview(buffer.read(), Signature(int(values[-1]), values[:-1]))
