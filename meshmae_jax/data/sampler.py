"""The batch of step n, as a pure function of the seed and n.

The shapes are sorted by size into as many buckets as a batch has meshes. Each batch takes one shape from each bucket,
so all batches have about the same number of patches, and one layout fits them all.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from meshmae_jax.data.mirroring import mirror_example
from meshmae_jax.data.packing import GEOMETRY_FIELDS, choose_layout, pack
from meshmae_jax.data.source import DataSource
from meshmae_jax.spec import Spec
from meshmae_jax.types import PADDING, AnyBatch, Batch, RegisteredBatch
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind, Level, Vertices

NO_RECORD = -1


def get_target_fields(targets: Attribute | None, shape: int) -> Example:
    """Returns one shape's per-mesh target as an example's fields: `label` for a class index, `target` for numbers."""
    if targets is None or targets.level != Level.MESH:
        return {}
    if targets.kind == Kind.CATEGORY:
        return {"label": targets.values[shape]}
    return {"target": np.atleast_1d(targets.values[shape]).astype(np.float32)}


class BatchSampler(abc.ABC):
    rows: int  # of a batch, over all hosts

    def __init__(self, source: DataSource, shapes: Indices, sizes: Indices, batch_size: int, seed: int) -> None:
        self._source, self._shapes, self.sizes, self._seed = source, shapes, sizes, seed
        self.steps_per_epoch = math.ceil(len(shapes) / batch_size)
        self.meshes_per_step = len(shapes) / self.steps_per_epoch
        self._bucket_count = math.ceil(self.meshes_per_step)
        self._bucket_starts = np.arange(self._bucket_count + 1) * len(shapes) // self._bucket_count
        self._get_epoch = functools.lru_cache(2)(self._sample_epoch)
        self._withheld_shapes, self._withheld_steps = shapes[:0], 0

    def withhold_shapes(self, shapes: Indices, step_count: int) -> None:
        """Leaves `shapes` out of the first `step_count` batches, which are then slightly smaller."""
        self._withheld_shapes, self._withheld_steps = shapes, step_count

    def get_records(self, step: int) -> Int[np.ndarray, " buckets"]:
        """Returns one record from each bucket, or NO_RECORD for a bucket that skips this step."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        records = self._get_epoch(epoch)[step_in_epoch]
        if step < self._withheld_steps:
            return np.where(np.isin(self._source.find_shapes(records), self._withheld_shapes), NO_RECORD, records)
        return records

    @abc.abstractmethod
    def read_batch(self, step: int, rows: Sequence[int]) -> AnyBatch:
        """Reads only the given rows, so that each host reads those of its own devices."""

    def _sample_epoch(self, epoch: int) -> Int[np.ndarray, "steps buckets"]:
        rng, starts = np.random.default_rng([self._seed, epoch]), self._source.shapes.starts
        shapes_by_size = self._shapes[np.lexsort((rng.random(len(self._shapes)), self.sizes))]
        records = rng.integers(starts[shapes_by_size], starts[shapes_by_size + 1])  # one variant of each shape
        table = np.full((self.steps_per_epoch, self._bucket_count), NO_RECORD)
        # The buckets that are one shape short skip different steps, so that batches differ by one mesh at most.
        short_bucket_count = 0
        for bucket, bucket_records in enumerate(np.split(records, self._bucket_starts[1:-1])):
            short_bucket_count += len(bucket_records) < self.steps_per_epoch
            steps = (short_bucket_count + np.arange(len(bucket_records))) % self.steps_per_epoch
            table[steps, bucket] = rng.permutation(bucket_records)
        return table


class PackedBatchSampler(BatchSampler):
    def __init__(
        self,
        source: DataSource,
        shapes: Indices,
        spec: Spec,
        batch_size: int,
        seed: int,
        row_multiple: int,
        fields: Sequence[str] = GEOMETRY_FIELDS,
        targets: Attribute | None = None,
    ) -> None:
        super().__init__(source, shapes, np.maximum(source.shapes.sizes[shapes], spec.model.pad_to), batch_size, seed)
        max_bucket_sizes = np.sort(self.sizes)[self._bucket_starts[1:] - 1]
        self.layout, row_of_bucket = choose_layout(max_bucket_sizes, row_multiple)
        self.rows, self._spec, self._fields, self._targets = self.layout.rows, spec, fields, targets
        self.buckets_of_row = [np.flatnonzero(row_of_bucket == row).tolist() for row in range(self.rows)]

    def read_batch(self, step: int, rows: Sequence[int]) -> Batch:
        records = self.get_records(step)
        row_buckets = [[bucket for bucket in self.buckets_of_row[row] if records[bucket] != NO_RECORD] for row in rows]
        flat_buckets = itertools.chain.from_iterable(row_buckets)
        results = iter(
            self._source.map_reads(lambda bucket: self._read_example(step, records[bucket], bucket), flat_buckets)
        )
        examples = [list(itertools.islice(results, len(buckets))) for buckets in row_buckets]
        layout = self.layout._replace(rows=len(rows))
        target_width = len(get_target_fields(self._targets, 0).get("target", ()))
        return pack(examples, layout, self._spec, "face_labels" in self._fields, target_width)

    def _read_example(self, step: int, record: int, bucket: int) -> Example:
        shape = self._source.find_shapes(record)
        example = {**self._source.read(record, self._fields), **get_target_fields(self._targets, shape), "id": bucket}
        is_mirrored = self._spec.mirrored_classes and np.random.default_rng([self._seed, step, bucket]).integers(2)
        return mirror_example(example, self._spec) if is_mirrored else example


class RegisteredBatchSampler(BatchSampler):
    def __init__(
        self,
        source: DataSource,
        shapes: Indices,
        batch_size: int,
        seed: int,
        row_multiple: int,
        align_mesh: Callable[[Vertices], Vertices],
    ) -> None:
        super().__init__(source, shapes, source.shapes.sizes[shapes], batch_size, seed)
        self.rows, self._align_mesh = math.ceil(self.meshes_per_step / row_multiple) * row_multiple, align_mesh

    def read_batch(self, step: int, rows: Sequence[int]) -> RegisteredBatch:
        all_records = np.full(self.rows, NO_RECORD)
        all_records[: self._bucket_count] = self.get_records(step)
        is_valid = all_records[rows] != NO_RECORD
        # An empty row repeats a valid mesh: zeros could lie far from the data, and overflow.
        records = np.where(is_valid, all_records[rows], all_records.max())
        meshes = [self._align_mesh(vertices) for vertices in self._source.read_positions(records)]
        positions: Any = np.array(meshes, np.float32)
        example_ids: Any = np.where(is_valid, rows, PADDING).astype(np.int32)[:, None]
        return RegisteredBatch(positions, example_ids)
