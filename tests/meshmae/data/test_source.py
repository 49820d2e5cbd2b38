import shutil
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds

from helpers import DATA
from meshmae_jax.data.prefetch import prefetch
from meshmae_jax.data.source import open_data_source
from meshmae_preprocess.dataset import shard_reader

STORED = DATA / "format_3/dataset"
TRAINING_FIELDS = ("vertices", "vertex_ids", "as_stored", "origin", "scale", "label", "face_labels")
EVALUATION_FIELDS = ("original_labels", "original_areas", "original_slots")


def test_stored_format_3_dataset_keeps_its_meaning():
    source = open_data_source(str(STORED))
    [metadata], shapes = source.metadata, source.shapes
    assert (metadata.classes, metadata.face_classes, metadata.ignore_label) == (["cat", "dog"], [1], -1)
    assert shapes.files == ["test_set/cat/c.obj", "train_set/cat/a.obj", "train_set/dog/b.obj"]
    assert shapes.splits.tolist() == ["test", "train", "train"] and shapes.labels.tolist() == [0, 0, 1]
    assert shapes.face_classes == [(), (1,), ()] and shapes.sizes.tolist() == [8, 8, 8]
    expected_labels = np.loadtxt(DATA / "format_2_update/meshes/train_set/cat/a.seg", int)
    for record in source.get_records(1):
        fields = source.read(record, ["vertices", "origin", "scale", "face_labels", "original_labels"])
        np.testing.assert_array_equal(fields["original_labels"], expected_labels)
        assert np.unique(fields["face_labels"]).tolist() == [-1, 1]
        radii = np.linalg.norm((fields["vertices"] * fields["scale"] + fields["origin"]) / [1, 1, 1.5], axis=-1)
        assert 0.9 < radii.min() < radii.max() < 1.001  # on the source's ellipsoid


@pytest.mark.parametrize("directory", [DATA / "format_1/dataset", DATA / "format_2_update/dataset", STORED])
def test_read_equals_tfds_in_every_format(directory):
    source = open_data_source(str(directory))
    for expected in tfds.builder_from_directory(directory).as_data_source("train"):
        record = source.get_records(source.shapes.files.index(expected["file"].decode()))[expected["variant"]]
        fields = TRAINING_FIELDS if expected["variant"] else TRAINING_FIELDS + EVALUATION_FIELDS
        np.testing.assert_equal(source.read(record, fields), {name: expected[name] for name in fields})


def test_training_fields_come_from_geometry_shards_alone(tmp_path):
    for shard in shutil.copytree(STORED, tmp_path / "dataset").glob("meshes-*"):
        shard.unlink()
    actual = open_data_source(str(tmp_path / "dataset")).read(3, TRAINING_FIELDS)
    np.testing.assert_equal(actual, open_data_source(str(STORED)).read(3, TRAINING_FIELDS))


def test_content_ids_match_across_datasets():
    shapes = open_data_source(f"{STORED},{DATA / 'format_2_update/dataset'},{STORED}").shapes
    assert shapes.content_ids.tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]
    assert shapes.datasets.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_read_retries_io_error_and_then_reports_its_cause(monkeypatch):
    monkeypatch.setattr("meshmae_preprocess.errors.RETRY_DELAYS", (0, 0, 0))
    error = RuntimeError("open() failed: Stale file handle; opening it")
    open_shard = mock.Mock(wraps=shard_reader.ArrayRecordReader, side_effect=[*[error] * 6, mock.DEFAULT])
    monkeypatch.setattr(shard_reader, "ArrayRecordReader", open_shard)
    source = open_data_source(str(STORED))
    with pytest.raises(OSError, match=r"cannot read the shard .*: Stale file handle$"):
        source.read(4, ["label"])
    assert source.read(4, ["label"]) == {"label": 1}


def test_threads_share_one_reader_for_each_shard(monkeypatch):
    open_shard = mock.Mock(wraps=shard_reader.ArrayRecordReader)
    monkeypatch.setattr(shard_reader, "ArrayRecordReader", open_shard)
    source = open_data_source(str(STORED))
    expected = [source.read(record, TRAINING_FIELDS) for record in range(6)]
    actual = list(prefetch(lambda index: source.read(index % 6, TRAINING_FIELDS), range(600), threads=32))
    np.testing.assert_equal(actual, expected * 100)
    assert open_shard.call_count == 2  # one geometry shard for each split
