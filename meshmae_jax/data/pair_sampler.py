"""Batches that contain two variants of each shape."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from meshmae_jax.data.sampler import NO_RECORD, PackedBatchSampler
from meshmae_jax.types import PADDING, Batch
from meshmae_preprocess.patches import VERTICES_PER_PATCH

PARTNER_STREAM = 2**31  # a seed word that is no bucket's index


class _PartnerSampler(PackedBatchSampler):
    """Draws the same shapes as its base class, and another variant of each one that has several."""

    def get_records(self, step: int) -> Int[np.ndarray, " buckets"]:
        records, starts = super().get_records(step), self._source.shapes.starts
        shapes = np.searchsorted(starts, np.maximum(records, 0), side="right") - 1
        first_records, variant_counts = starts[shapes], starts[shapes + 1] - starts[shapes]
        shifts = np.random.default_rng([self._seed, step, PARTNER_STREAM]).integers(1, np.maximum(variant_counts, 2))
        partners = first_records + (records - first_records + shifts) % variant_counts
        return np.where(records == NO_RECORD, NO_RECORD, partners)


class PairSampler(PackedBatchSampler):
    """Each row is an ordinary row followed by its partners, so a pair is never split among devices or microbatches.

    A partner has its own example id, and with it its own augmentation and mask.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._partner_sampler = _PartnerSampler(*arguments)

    def read_batch(self, step: int, rows: Sequence[int]) -> Batch:
        batch, partners = super().read_batch(step, rows), self._partner_sampler.read_batch(step, rows)
        offsets = {
            "vertex_ids": self.layout.length * VERTICES_PER_PATCH,
            "segments": self.layout.slots,
            "example_ids": self._bucket_count,
        }
        for name, offset in offsets.items():
            ids = getattr(partners, name)
            ids[ids != PADDING] += offset
        return jax.tree.map(lambda *halves: np.concatenate(halves, axis=1), batch, partners)
