"""The shapes of one or more datasets, and random access to their variants."""

import array
import dataclasses
import resource
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, Int, Shaped, UInt32

from meshmae_preprocess.dataset.copies import DESCRIPTOR_SIZE, group_copies
from meshmae_preprocess.dataset.examples import split_attributes
from meshmae_preprocess.dataset.metadata import (
    DatasetMetadata,
    IndexEntry,
    get_geometry_shard,
    read_index,
    read_metadata,
    reject_updated_dataset,
)
from meshmae_preprocess.dataset.records import FIRST_VARIANT_FIELDS, NON_GEOMETRY_FIELDS, Record
from meshmae_preprocess.dataset.shard_reader import CorruptShardError, ShardReader, get_record_ids
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.filesystem import is_bucket
from meshmae_preprocess.geometry.mesh import Attribute
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import count_available_cores

MAX_OPEN_SHARDS = 16_384  # a million meshes take about 12,000 shards
REQUESTS_PER_CORE = 64  # in flight at once; at 20 ms each, they deliver 3,200 records a second
MAX_REQUESTS = 512
FILE_DESCRIPTORS_PER_SHARD = 4  # a reader takes about three in a bucket, and the rest of the process needs some
SHAPE_FIELDS = ("area_and_volume", "columns")  # `DataSource.read` takes these from the index and the table


@dataclasses.dataclass(frozen=True)
class ShapeIndex:
    """What the index says about each shape. Shape i has the records from `starts[i]` up to `starts[i + 1]`."""

    starts: Int[np.ndarray, " shapes_plus_one"]
    splits: Shaped[np.ndarray, " shapes"]
    labels: Int[np.ndarray, " shapes"]
    has_face_labels: Bool[np.ndarray, " shapes"]
    sizes: Int[np.ndarray, " shapes"]  # the largest patch count of any variant
    files: list[str]  # the name of the shape's first file
    datasets: Int[np.ndarray, " shapes"]  # an index into `DataSource.directories`
    content_ids: Int[np.ndarray, " shapes"]  # equal for copies of one mesh; all distinct in formats 1 and 2
    face_classes: list[tuple[int, ...]]  # the label values that occur, without the unlabelled value
    has_vertex_labels: Bool[np.ndarray, " shapes"]
    group_ids: Int[np.ndarray, " shapes"]  # equal for shapes that stay on one side of a split
    areas_and_volumes: Float[np.ndarray, "shapes 2"]  # zeros before format 5


@dataclasses.dataclass(frozen=True)
class Shard:
    dataset_index: int
    path: str
    geometry_path: str  # equals `path` if the dataset has no geometry shards


class DataSource:
    """Reads records on demand, from any thread, and keeps twelve bytes in memory for each.

    Attributes:
        directories: The datasets' directories.
        metadata: The metadata of each dataset.
        fingerprint: Changes whenever a record of any dataset does.
        is_remote: Whether any dataset is in a bucket.
        shapes: The shapes of all datasets.
        class_names: The names of `shapes.labels`.
        targets: The numbers that `data.target` names, if any.
        input_columns: Each shape's cell of each table column in `data.inputs`.
    """

    def __init__(self, directories: Sequence[epath.Path]) -> None:
        self.directories = directories
        self.metadata = [read_metadata(directory) for directory in directories]
        self.fingerprint = "+".join(metadata.fingerprint for metadata in self.metadata)
        open_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._reader = ShardReader(min(MAX_OPEN_SHARDS, open_file_limit // FILE_DESCRIPTORS_PER_SHARD))
        self.is_remote = any(map(is_bucket, directories))
        request_count = min(MAX_REQUESTS, REQUESTS_PER_CORE * count_available_cores())
        self._executor = ThreadPoolExecutor(request_count) if self.is_remote else None
        builder = _IndexBuilder()
        for dataset_index, (directory, metadata) in enumerate(zip(directories, self.metadata, strict=True)):
            for entry in read_index(directory, metadata):
                builder.add_entry(dataset_index, directory, metadata, entry)
        self.shapes, self._locations = builder.build()
        self._shards = builder.shards
        self.class_names = tuple(self.metadata[0].classes)
        self.targets: Attribute | None = None
        self.input_columns: dict[str, Sequence[float | str]] = {}

    @property
    def attribute_names(self) -> list[str]:
        """The per-face values that the first dataset stores."""
        settings = self.metadata[0].settings
        return settings.attribute_names if isinstance(settings, Settings) else []

    def find_shapes(self, records: Any) -> Any:
        """Returns the shape of one record index, or of each in an array."""
        return np.searchsorted(self.shapes.starts, records, side="right") - 1

    def get_records(self, shape: int) -> range:
        """Returns the record index of each of `shape`'s variants."""
        return range(self.shapes.starts[shape], self.shapes.starts[shape + 1])

    def read(self, record: int, fields: Iterable[str]) -> dict[str, Any]:
        """Reads `fields` of the record with the index `record`, in the shapes that docs/formats.md gives.

        The fields that only variant 0 stores are filled for every variant, and `face_attributes` is a dictionary.

        Raises:
            InputError: The dataset was updated since it was opened, or a shard is corrupt.
            OSError: A read failed, and so did its retries.
        """
        fields = tuple(fields)
        values = self._read_stored_fields(record, [name for name in fields if name not in SHAPE_FIELDS])
        shape = self.find_shapes(record)
        values["area_and_volume"] = self.shapes.areas_and_volumes[shape]
        values["columns"] = {name: cells[shape] for name, cells in self.input_columns.items()}
        shared_fields = [name for name in fields if name in FIRST_VARIANT_FIELDS]
        if shared_fields and values["variant"] > 0:
            first_values = self._read_stored_fields(record - values["variant"], shared_fields)
            values |= {name: first_values[name] for name in shared_fields}
        return {name: values[name] for name in fields}

    def map_reads[Item, Result](self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Returns `read(item)` for each item. For a bucket the calls run concurrently, which hides their latency."""
        return list(self._executor.map(read, items) if self._executor else map(read, items))

    def read_positions(self, records: Iterable[int]) -> Float[np.ndarray, "records vertices 3"]:
        """Reads the vertices of registered meshes, as float32 in the files' units."""
        return np.stack(self.map_reads(lambda record: self.read(record, ["positions"])["positions"], records))

    def _read_stored_fields(self, record: int, fields: Sequence[str]) -> Record:
        shard_index, position, record_id = self._locations[record].tolist()
        shard = self._shards[shard_index]
        path = shard.path if any(name in NON_GEOMETRY_FIELDS for name in fields) else shard.geometry_path
        try:
            values = self._reader.read(path, position, record_id, fields)
        except CorruptShardError:
            # An open shard keeps its records after an update. One that is opened later has others, or is gone.
            reject_updated_dataset(self.directories[shard.dataset_index], self.metadata[shard.dataset_index])
            raise
        settings = self.metadata[shard.dataset_index].settings
        if "face_attributes" in fields and isinstance(settings, Settings):
            values["face_attributes"] = split_attributes(values["face_attributes"], settings.attribute_names)
        return values


class _IndexBuilder:
    """Groups index entries into shapes, in compact arrays, since a dataset may have ten million records."""

    def __init__(self) -> None:
        self.shards: list[Shard] = []
        self._shard_indices: dict[tuple[int, str], int] = {}
        self._shape_indices: dict[tuple[int, str], int] = {}
        # One item for each shape.
        self._files: list[str] = []
        self._splits: list[str] = []
        self._labels: list[int] = []
        self._has_face_labels: list[bool] = []
        self._face_classes: list[tuple[int, ...]] = []
        self._has_vertex_labels: list[bool] = []
        self._areas_and_volumes = array.array("d")
        # One item for each record, in the order of the index.
        self._record_shapes, self._record_sizes, self._record_locations = (array.array("I") for _ in range(3))
        # One item for each file that has a descriptor.
        self._descriptors, self._descriptor_shapes = array.array("d"), array.array("i")

    def add_entry(
        self, dataset_index: int, directory: epath.Path, metadata: DatasetMetadata, entry: IndexEntry
    ) -> None:
        shape_index = self._shape_indices.setdefault((dataset_index, entry.shape), len(self._files))
        if shape_index == len(self._files):
            self._files.append(entry.file)
            self._splits.append(entry.split)
            self._labels.append(entry.label)
            self._has_face_labels.append(True)
            self._face_classes.append(())
            self._has_vertex_labels.append(entry.has_vertex_labels)
            self._areas_and_volumes.extend(entry.area_and_volume or (0, 0))
        self._has_face_labels[shape_index] &= bool(entry.face_classes)
        self._face_classes[shape_index] = tuple(sorted({*self._face_classes[shape_index], *entry.face_classes}))
        if entry.descriptor:
            self._descriptors.extend(entry.descriptor)
            self._descriptor_shapes.append(shape_index)

        shard_index = self._shard_indices.setdefault((dataset_index, entry.shard), len(self.shards))
        if shard_index == len(self.shards):
            geometry_shard = get_geometry_shard(entry.shard) if metadata.has_geometry_shards else entry.shard
            self.shards.append(Shard(dataset_index, str(directory / entry.shard), str(directory / geometry_shard)))
        self._record_shapes.extend([shape_index] * len(entry.patches))
        self._record_sizes.extend(entry.patches)
        for position, record_id in enumerate(get_record_ids(entry, metadata), entry.first):
            self._record_locations.extend((shard_index, position, record_id))

    def build(self) -> tuple[ShapeIndex, UInt32[np.ndarray, "records 3"]]:
        """Returns the shapes, and each record's shard index, position in that shard, and id."""
        order = np.argsort(self._record_shapes, kind="stable")
        starts = np.concatenate([[0], np.cumsum(np.bincount(self._record_shapes))])
        descriptors = np.array(self._descriptors).reshape(-1, DESCRIPTOR_SIZE)
        content_ids = group_copies(descriptors, np.array(self._descriptor_shapes), len(self._files))
        shapes = ShapeIndex(
            starts=starts,
            splits=np.array(self._splits),
            labels=np.array(self._labels),
            has_face_labels=np.array(self._has_face_labels),
            sizes=np.maximum.reduceat(np.array(self._record_sizes, np.int32)[order], starts[:-1]),
            files=self._files,
            datasets=np.array([dataset_index for dataset_index, _ in self._shape_indices]),
            content_ids=content_ids,
            face_classes=self._face_classes,
            has_vertex_labels=np.array(self._has_vertex_labels),
            group_ids=content_ids,
            areas_and_volumes=np.array(self._areas_and_volumes).reshape(-1, 2),
        )
        return shapes, np.array(self._record_locations).reshape(-1, 3)[order]


def open_data_source(directories: str) -> DataSource:
    """Opens `directories`, which is one dataset's directory, or several joined by commas."""
    if not directories:
        raise InputError("data.dir is not set; pass --config.data.dir=DIRECTORY")
    names = [directories] if epath.Path(directories).exists() else directories.split(",")
    return DataSource([epath.Path(name).expanduser() for name in names])
