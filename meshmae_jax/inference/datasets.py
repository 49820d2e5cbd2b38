"""Applies a trained model to a preprocessed dataset: its embeddings, and its batches for your own code."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from meshmae_jax.data.prefetch import prefetch
from meshmae_jax.data.sampler import BatchSampler, PackedBatchSampler
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.splits import SPLIT_NAMES
from meshmae_jax.evaluation.embeddings import embed_shapes
from meshmae_jax.evaluation.evaluator import DatasetShapes
from meshmae_jax.inference.predictor import Predictor
from meshmae_jax.tasks.base import Task
from meshmae_jax.tasks.patch_task import PatchTask
from meshmae_jax.tasks.pretrain import Pretrain
from meshmae_jax.training.sharding import get_local_rows, make_device_mesh, put_rows
from meshmae_jax.types import NO_LABEL, PADDING, AnyBatch
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level
from meshmae_preprocess.settings import Settings

READER_THREADS = 2


class DatasetBatches:
    """The packed batches of one split, as training reads them. `meshmae_jax.load_batches` creates it.

    Iterating yields one epoch: each mesh once, in a random order and a random variant. All batches have one shape, and
    their rows are sharded over the devices of all hosts, of which each reads only its own.

    Attributes:
        files: The name of each of the dataset's meshes. A batch's `example_ids` index it, or are -1 for no mesh.
        classes: The names that a batch's `labels` index; -1 is no class.
        face_classes: The label values that a batch's `face_labels` index; -1 is no label.
        device_mesh: The devices over which the rows are sharded.
    """

    def __init__(self, source: DataSource, task: Task, split: str, batch_size: int, seed: int) -> None:
        check_dataset_matches(source, task)
        shapes = np.flatnonzero(source.shapes.splits == split)
        if not len(shapes):
            names = ", ".join(name for name in SPLIT_NAMES if name in source.shapes.splits)
            raise InputError(f"the dataset has no split {split!r}; it has {names}")
        if batch_size < 1:
            raise InputError(f"batch_size must be 1 or more, not {batch_size}")
        targets = read_class_labels(source)
        self.files, self.classes, self.device_mesh = source.shapes.files, targets.names, make_device_mesh()
        self.face_classes = tuple(sorted({value for metadata in source.metadata for value in metadata.face_classes}))
        self._source = source
        self._sampler: BatchSampler
        if isinstance(task, PatchTask):
            spec = dataclasses.replace(task.spec, classes=self.face_classes, mirrored_classes=())
            fields = (*task.record_fields, *["face_labels"] * bool(self.face_classes))
            row_multiple = self.device_mesh.size
            self._sampler = PackedBatchSampler(source, shapes, spec, batch_size, seed, row_multiple, fields, targets)
        else:
            self._sampler = task.make_sampler(source, shapes, batch_size, seed, self.device_mesh.size)
        self._local_rows = get_local_rows(self.device_mesh, self._sampler.rows)

    def __len__(self) -> int:
        """Returns the number of steps in an epoch."""
        return self._sampler.steps_per_epoch

    def __iter__(self) -> Iterator[AnyBatch]:
        return self.iterate(range(len(self)))

    def iterate(self, steps: Iterable[int]) -> Iterator[AnyBatch]:
        """Yields the batch of each of `steps`, which count from 0 across epochs, and reads ahead in threads.

        A batch depends only on the seed and its step, so a loop resumes by starting `steps` later.
        """
        return prefetch(self._read_batch, steps, READER_THREADS)

    def _read_batch(self, step: int) -> AnyBatch:
        batch = self._sampler.read_batch(step, self._local_rows)
        # The sampler's ids are positions among the step's records.
        records = self._sampler.get_records(step)[batch.example_ids]
        shapes = self._source.find_shapes(records)
        example_ids: Any = np.where(batch.example_ids == PADDING, PADDING, shapes).astype(np.int32)
        return put_rows(batch._replace(example_ids=example_ids), self.device_mesh)


def embed_dataset(predictor: Predictor, source: DataSource) -> Float[np.ndarray, "shapes width"]:
    """Returns what `predictor.embed` would for each shape of `source`, from its stored variants, on every host."""
    task = predictor.task
    check_dataset_matches(source, task)
    # The dataset need not have the targets of the model's task, and pretraining reads none.
    reading_task = Pretrain(task.spec) if isinstance(task, PatchTask) else task
    shapes = DatasetShapes(reading_task, source, np.arange(len(source.shapes.files)))
    return embed_shapes(task.compute_embeddings, predictor.params, shapes, predictor.embedding_width)


def check_dataset_matches(source: DataSource, task: Task) -> None:
    """Rejects a dataset whose records the model of `task` cannot take."""
    for directory, metadata in zip(source.directories, source.metadata, strict=True):
        settings = metadata.settings
        if not isinstance(settings, task.settings_type):
            command = f"meshmae-preprocess {task.preprocess_command}"
            raise InputError(f"this model needs a dataset from `{command}`, and {directory} is the other kind")
        if isinstance(settings, Settings):
            for name in sorted({*task.spec.preprocessing.attribute_names} - {*settings.attribute_names}):
                raise InputError(f"this model has the input {name!r}; preprocess {directory} with --attributes {name}")
        elif metadata.settings.topology != task.spec.template.digest:  # type: ignore[union-attr]
            raise InputError(f"the meshes in {directory} do not have the topology of this model's template")


def read_class_labels(source: DataSource) -> Attribute:
    """Returns each shape's class. The classes of several datasets are merged by name."""
    labels = source.shapes.labels
    if len(source.metadata) == 1 or source.class_names != tuple(source.metadata[0].classes):  # or from a table
        return Attribute(Level.MESH, Kind.CATEGORY, labels, labels != NO_LABEL, source.class_names)
    names = sorted({name for metadata in source.metadata for name in metadata.classes})
    labels = np.full(len(source.shapes.files), NO_LABEL)
    for index, metadata in enumerate(source.metadata):
        is_labelled = (source.shapes.datasets == index) & (source.shapes.labels != NO_LABEL)
        labels[is_labelled] = np.searchsorted(names, metadata.classes)[source.shapes.labels[is_labelled]]
    return Attribute(Level.MESH, Kind.CATEGORY, labels, labels != NO_LABEL, tuple(names))
