"""Runs a model function over a stream of meshes, in batches of fixed shapes. Evaluation and inference share it."""

import abc
import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from meshmae_jax.data.packing import Layout, count_columns, pack
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.base import BatchFunction
from meshmae_jax.training.sharding import jit_on_local_devices
from meshmae_jax.types import Params
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.geometry.mesh import Indices
from meshmae_preprocess.patches import FACES_PER_PATCH, MAX_STORED_PATCHES
from meshmae_preprocess.settings import RETRY_MAX_PATCHES

PATCHES_PER_CPU = 1280  # one mesh's variants, so that a single file is quick
PATCHES_PER_ACCELERATOR = 8192
MIN_BUDGETED_LENGTH = 128
# Up to this many variants for each device, packing the usual meshes into long rows is faster than a second compilation.
MAX_SMALL_JOB_VARIANTS = 256
MAX_LOGITS_PER_DEVICE = 2**23  # with many face classes, fewer patches fit in a batch
ROWS_PER_DEVICE = 16  # of registered meshes
# Meshes that may wait for a batch to fill. Those with per-patch outputs take far more memory.
MAX_PENDING_MESHES, MAX_PENDING_PER_PATCH_MESHES = 64, 2


@dataclasses.dataclass
class _PendingMesh:
    tag: Any
    variants: Sequence[Example]
    outputs: dict[int, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Item:
    """One variant, and the mesh that receives its output."""

    mesh: _PendingMesh
    variant_index: int

    @property
    def example(self) -> Example:
        return self.mesh.variants[self.variant_index]


type _OpenBatches = collections.defaultdict[Any, list[Any]]


class BatchRunner(abc.ABC):
    """Runs `function(params, batch)` on this host's devices, in full float32."""

    max_pending_meshes = MAX_PENDING_MESHES

    def __init__(self, function: BatchFunction, params: Params) -> None:
        self._function = jit_on_local_devices(function, params)

    def __call__[Tag](
        self, meshes: Iterable[tuple[Tag, Sequence[Example]]]
    ) -> Iterator[tuple[Tag, Sequence[Example], list[Any]]]:
        """Yields each mesh's tag and variants, with the output for each variant, in the order of `meshes`."""
        pending: collections.deque[_PendingMesh] = collections.deque()
        batches: _OpenBatches = collections.defaultdict(list)

        def pop_finished(flush: bool) -> Iterator[tuple[Tag, Sequence[Example], list[Any]]]:
            for key in list(batches) if flush else ():
                self._run_batch(key, batches.pop(key))
            while pending and len(pending[0].outputs) == len(pending[0].variants):
                mesh = pending.popleft()
                yield mesh.tag, mesh.variants, [mesh.outputs[index] for index in range(len(mesh.variants))]

        for tag, variants in meshes:
            pending.append(_PendingMesh(tag, variants))
            for variant_index in range(len(variants)):
                self._add_item(batches, _Item(pending[-1], variant_index))
            yield from pop_finished(flush=len(pending) > self.max_pending_meshes)
        yield from pop_finished(flush=True)

    @abc.abstractmethod
    def _add_item(self, batches: _OpenBatches, item: _Item) -> None:
        """Adds the item to one of the open batches, and runs that batch if it is full."""

    @abc.abstractmethod
    def _run_batch(self, key: Any, rows: list[Any]) -> None:
        """Stores each item's output in its mesh."""


class PackedBatchRunner(BatchRunner):
    """For patches. The function returns a tree of arrays with an entry for each segment or, if `per_patch`, column.

    It compiles for few layouts: one mesh of the usual size to a row, and rows of doubling lengths for larger meshes.
    An example without an `id` gets its index among the variants.
    """

    def __init__(
        self, function: BatchFunction, params: Params, spec: Spec, per_patch: bool, sizes: Indices | None
    ) -> None:
        super().__init__(function, params)
        self._spec, self._per_patch = spec, per_patch
        usual_length = count_columns(spec.preprocessing.min_patches, spec)
        max_patches = 0 if sizes is None else int(sizes.max(initial=0))
        max_length = max(usual_length, max_patches, spec.preprocessing.max_patches, RETRY_MAX_PATCHES)
        is_small_job = sizes is not None and len(sizes) <= MAX_SMALL_JOB_VARIANTS * jax.device_count()
        min_length = min(max_patches, MAX_STORED_PATCHES) if is_small_job else 0
        budget = PATCHES_PER_CPU if jax.default_backend() == "cpu" else PATCHES_PER_ACCELERATOR
        if per_patch:
            budget = min(budget, MAX_LOGITS_PER_DEVICE // (FACES_PER_PATCH * max(1, len(spec.classes))))
            self.max_pending_meshes = MAX_PENDING_PER_PATCH_MESHES * jax.local_device_count()
        self._layouts = [
            Layout(
                rows=jax.local_device_count() * max(1, budget // max(length, MIN_BUDGETED_LENGTH)),
                length=length,
                slots=length // usual_length,
            )
            for length in _list_row_lengths(usual_length, spec.preprocessing.max_patches, max_length)
            if length >= min_length
        ]

    def _count_columns(self, item: _Item) -> int:
        return count_columns(len(item.example["vertices"]), self._spec)

    def _add_item(self, batches: _OpenBatches, item: _Item) -> None:
        size = self._count_columns(item)
        layout = next(layout for layout in self._layouts if size <= layout.length)
        for row in batches[layout]:
            if len(row) < layout.slots and size + sum(map(self._count_columns, row)) <= layout.length:
                row.append(item)
                return
        if len(batches[layout]) == layout.rows:
            self._run_batch(layout, batches.pop(layout))
        batches[layout].append([item])

    def _run_batch(self, key: Layout, rows: list[list[_Item]]) -> None:
        examples = [[{"id": item.variant_index, **item.example} for item in row] for row in rows]
        outputs = self._function(pack(examples, key, self._spec))
        for row_index, row in enumerate(rows):
            start = 0
            for segment_id, item in enumerate(row):
                columns = slice(start, start + len(item.example["vertices"]))
                index = row_index, columns if self._per_patch else segment_id
                item.mesh.outputs[item.variant_index] = _copy_entries(outputs, index)
                start += self._count_columns(item)


class FixedBatchRunner(BatchRunner):
    """For arrays of one shape, such as registered meshes. The function receives the stacked `field` of the examples."""

    def __init__(self, function: BatchFunction, params: Params, field: str = "positions") -> None:
        super().__init__(function, params)
        self._field, self._row_count = field, ROWS_PER_DEVICE * jax.local_device_count()
        self.max_pending_meshes = max(MAX_PENDING_MESHES, self._row_count)

    def _add_item(self, batches: _OpenBatches, item: _Item) -> None:
        batches[None].append(item)
        if len(batches[None]) == self._row_count:
            self._run_batch(None, batches.pop(None))

    def _run_batch(self, key: None, rows: list[_Item]) -> None:
        padded_rows = rows + rows[:1] * (self._row_count - len(rows))
        outputs = self._function(np.array([item.example[self._field] for item in padded_rows], np.float32))
        for row_index, item in enumerate(rows):
            item.mesh.outputs[item.variant_index] = _copy_entries(outputs, row_index)


def _list_row_lengths(usual_length: int, patch_limit: int, max_length: int) -> list[int]:
    lengths = [usual_length]
    if usual_length < patch_limit < MAX_STORED_PATCHES:
        lengths.append(patch_limit)
    while lengths[-1] < max_length:
        lengths.append(min(max_length, max(2 * lengths[-1], MAX_STORED_PATCHES)))
    return lengths


def _copy_entries(outputs: Any, index: Any) -> Any:
    """Copies, so that the whole batch's arrays can be freed."""
    return jax.tree.map(lambda values: np.array(values[index]), outputs)


def make_batch_runner(
    function: BatchFunction, params: Params, spec: Spec, per_patch: bool = False, sizes: Indices | None = None
) -> BatchRunner:
    """`sizes` has the patch count of each variant that the runner will receive, if those are known."""
    if "template" in spec.arrays:
        return FixedBatchRunner(function, params)
    return PackedBatchRunner(function, params, spec, per_patch, sizes)
