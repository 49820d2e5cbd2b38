"""The fields of a record, and their serialization as a `tf.train.Example`. docs/formats.md describes each field."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from meshmae_preprocess.dataset.metadata import DatasetMetadata
from meshmae_preprocess.features import NUM_FEATURES
from meshmae_preprocess.patches import FACES_PER_PATCH, VERTICES_PER_PATCH

type Record = dict[str, Any]

NO_CLASS = -1
ARRAY_FIELDS: dict[str, tuple[tuple[int, ...], type]] = {
    "features": ((-1, FACES_PER_PATCH, NUM_FEATURES), np.float32),
    "vertices": ((-1, VERTICES_PER_PATCH, 3), np.float32),
    "vertex_ids": ((-1, VERTICES_PER_PATCH), np.int32),
    "origin": ((3,), np.float64),
    "scale": ((1,), np.float64),
    "face_labels": ((-1, FACES_PER_PATCH), np.int64),
    "original_labels": ((-1,), np.int64),
    "original_areas": ((-1,), np.float32),
    "original_slots": ((-1,), np.int32),
    "face_sources": ((-1, FACES_PER_PATCH), np.int32),
    "original_edges": ((-1, 2), np.int32),
    "original_edge_geometry": ((-1, 2), np.float32),
    "face_attributes": ((-1,), np.float32),  # (patches, 64, channels), flattened
    "positions": ((-1, 3), np.float32),
}
TEXT_FIELDS = ("file", "key")
# These are equal for all variants, and empty after the first.
FIRST_VARIANT_FIELDS = ("original_labels", "original_areas", "original_edges", "original_edge_geometry")
FORMAT_4_FIELDS = ("face_sources", "original_edges", "original_edge_geometry", "face_attributes")
NON_GEOMETRY_FIELDS = (
    "features",
    "original_slots",
    "face_sources",
    *FIRST_VARIANT_FIELDS,
)  # which geometry shards omit
IDENTITY_FIELDS = ("file", "key", "label", "variant")
EMPTY_FIELDS: Record = {
    name: np.empty((0, *ARRAY_FIELDS[name][0][1:]), ARRAY_FIELDS[name][1]) for name in FORMAT_4_FIELDS
}

# The part of `tf.train.Example` that records use. TFDS has the whole message, but importing it takes 0.2 s, and fails
# if several threads do so at once.
EXAMPLE_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type {name: "BytesList" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES}}
message_type {name: "Int64List" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64}}
message_type {
  name: "Feature"
  field {name: "bytes_list" number: 1 type_name: "BytesList"}
  field {name: "int64_list" number: 3 type_name: "Int64List"}
}
message_type {
  name: "Features"
  field {name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry"}
  nested_type {
    name: "FeatureEntry" options {map_entry: true}
    field {name: "key" number: 1 type: TYPE_STRING}
    field {name: "value" number: 2 type_name: "Feature"}
  }
}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
"""
ExampleMessage = message_factory.GetMessages([text_format.Parse(EXAMPLE_SCHEMA, FileDescriptorProto())])["Example"]


def make_tfds_features(metadata: DatasetMetadata) -> Any:
    """Returns the `FeaturesDict` with which TFDS decodes the records of a dataset."""
    import tensorflow_datasets as tfds

    features: dict[str, Any] = {name: tfds.features.Text() for name in TEXT_FIELDS}
    features["label"] = tfds.features.ClassLabel(names=metadata.classes) if metadata.classes else np.int64
    if metadata.is_registered:
        array_names = ["positions"]
    else:
        omitted_names = ("positions",) if metadata.has_features else ("positions", "features")
        array_names = [name for name in ARRAY_FIELDS if name not in omitted_names]
        features |= {"variant": np.int32, "as_stored": np.bool_}
    for name in array_names:
        shape, dtype = ARRAY_FIELDS[name]
        tfds_shape = tuple(None if size < 0 else size for size in shape)
        features[name] = tfds.features.Tensor(shape=tfds_shape, dtype=dtype, encoding="bytes")
    return tfds.features.FeaturesDict(features)


def fill_missing_fields(record: Record) -> Record:
    """Gives a record of patches an empty array for each field that its format lacks."""
    if "variant" not in record:
        return record
    return EMPTY_FIELDS | record


def encode_record(record: Record) -> bytes:
    """Serializes arrays in their stored dtypes, text and integers. Equal records give equal bytes."""
    message = ExampleMessage()
    for name, value in record.items():
        feature = message.features.feature[name]
        if name in ARRAY_FIELDS:
            feature.bytes_list.value.append(np.asarray(value, ARRAY_FIELDS[name][1]).tobytes())
        elif name in TEXT_FIELDS:
            feature.bytes_list.value.append(value.encode())
        else:
            feature.int64_list.value.append(int(value))
    return message.SerializeToString(deterministic=True)


def decode_record(data: bytes, names: Iterable[str] | None = None) -> Record:
    """Decodes those of `names` that the record has, or all its fields, several times as fast as TFDS does."""
    features = ExampleMessage.FromString(data).features.feature
    record: Record = {}
    for name in features if names is None else names:
        if name not in features:
            continue
        if name in ARRAY_FIELDS:
            shape, dtype = ARRAY_FIELDS[name]
            record[name] = np.frombuffer(features[name].bytes_list.value[0], dtype).reshape(shape)
        elif name in TEXT_FIELDS:
            record[name] = features[name].bytes_list.value[0].decode()
        else:
            record[name] = features[name].int64_list.value[0]
    return record


def compute_record_ids(file: str, key: str, label: int, variants: Iterable[int]) -> list[int]:
    """Returns a 32-bit checksum for each of a file's `variants`, which tells its record from any other."""
    file_checksum = zlib.crc32(f"{file}\0{key}\0{label}".encode())
    return [file_checksum ^ variant for variant in variants]


def has_record_id(record: Record, expected_id: int) -> bool:
    """Checks the `IDENTITY_FIELDS` of `record`. Formats 1 and 2 store no key, and registered meshes no variant."""
    variants = [record.get("variant", 0)]
    return compute_record_ids(record["file"], record.get("key", ""), record["label"], variants) == [expected_id]
