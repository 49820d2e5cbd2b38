"""Averages the outputs for a mesh's variants on the faces of the input file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.patches import FACES_PER_PATCH

VALUES_PER_CHUNK = 2**18  # fits the CPU's cache


class FaceValues:
    """A lazy (faces, channels) array, which would take gigabytes for a large scan with many channels.

    Each output has a row for each patch face, (patches, 64, channels), or for each patch, (patches, channels).
    A face gets the row of its closest patch face, averaged with those of any `face_sources` that lie on it.
    """

    def __init__(self, variants: Sequence[Example], outputs: Sequence[Float[np.ndarray, "... channels"]]) -> None:
        self._patch_face_indices = [variant["original_slots"] for variant in variants]
        self._tables = [output.reshape(-1, output.shape[-1]) for output in outputs]
        self._faces_per_row = FACES_PER_PATCH if outputs[0].ndim == 2 else 1
        self.shape = len(self._patch_face_indices[0]), outputs[0].shape[-1]
        self._averages = [
            _make_averaging_matrix(variant)
            if self._faces_per_row == 1 and len(variant.get("face_sources", ()))
            else None
            for variant in variants
        ]

    def iterate_chunks(self) -> Iterator[Float[np.ndarray, "faces channels"]]:
        """Yields consecutive rows, as float32."""
        face_count, channel_count = self.shape
        chunk_size = max(1, VALUES_PER_CHUNK // channel_count)
        for start in range(0, face_count, chunk_size):
            total = np.zeros((min(chunk_size, face_count - start), channel_count), np.float32)
            rows = slice(start, start + chunk_size)
            for indices, average, table in zip(self._patch_face_indices, self._averages, self._tables, strict=True):
                total += (
                    table.take(indices[rows] // self._faces_per_row, axis=0)
                    if average is None
                    else average[rows] @ table
                )
            yield total / np.float32(len(self._tables))

    def take_channels(self, channels: Int[np.ndarray, " faces"]) -> Float[np.ndarray, " faces"]:
        """Returns one value of each face, from its own channel."""
        values, start = np.empty(len(channels), np.float32), 0
        for chunk in self.iterate_chunks():
            rows = slice(start, start + len(chunk))
            values[rows], start = chunk[np.arange(len(chunk)), channels[rows]], rows.stop
        return values

    def to_array(self) -> Float[np.ndarray, "faces channels"]:
        values, start = np.empty(self.shape, np.float32), 0
        for chunk in self.iterate_chunks():
            values[start : start + len(chunk)] = chunk
            start += len(chunk)
        return values


def _make_averaging_matrix(variant: Example) -> Any:
    """Returns a sparse (faces, patch faces) array whose rows sum to 1."""
    from scipy.sparse import csr_array  # slow to import, and only per-face outputs need it

    slots, sources = variant["original_slots"], variant["face_sources"].ravel()
    rows, columns = np.concatenate([np.arange(len(slots)), sources]), np.concatenate([slots, np.arange(len(sources))])
    weights = (1 / np.bincount(rows)[rows]).astype(np.float32)
    return csr_array((weights, (rows, columns)), (len(slots), len(sources)))
