"""Runs the commands on the label and layout cases of `reported_files`, and compares with their expected.json."""

import json
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath

from helpers import DATA, SMALL_PATCHES, preprocess
from meshmae_jax.data.source import DataSource
from meshmae_jax.data.splits import choose_splits
from meshmae_preprocess.dataset.metadata import read_index, read_metadata

CASES = sorted(
    path.name
    for pattern in ("labels_*", "layout_*", "sidecar_*", "registered_*", "unread_*")
    for path in (DATA / "reported_files").glob(pattern)
)
LABEL_SOURCES = {"labels_obj_materials": "materials", "labels_vertex_colours": "colors"}


def read_original_labels(dataset):
    splits = tfds.builder_from_directory(dataset).as_data_source().values()
    return {record["file"].decode(): record["original_labels"].tolist() for split in splits for record in split}


@pytest.mark.parametrize("case", CASES)
def test_commands_read_reported_case(tmp_path, case):
    source, dataset = tmp_path / "source", epath.Path(tmp_path / "dataset")
    shutil.copytree(DATA / "reported_files" / case, source, ignore=shutil.ignore_patterns("expected.json"))
    expected = json.loads((DATA / "reported_files" / case / "expected.json").read_text())

    if expected.get("command") == "template":
        preprocess("template", source, dataset, "--workers", 1)
        for split, records in tfds.builder_from_directory(dataset).as_data_source().items():
            positions = np.stack([record["positions"] for record in records])
            np.testing.assert_array_equal(positions, np.load(source / f"preprocessed/{split}.npy"))
            assert len(positions) == expected["records"].pop(split)
        assert not expected["records"]
        return

    flags = ["--label-source", LABEL_SOURCES[case]] if case in LABEL_SOURCES else []
    preprocess("patches", source, dataset, "--variants", 1, "--workers", 1, *SMALL_PATCHES, *flags)
    metadata, labels = read_metadata(dataset), read_original_labels(dataset)
    splits = {entry.file: entry.split for entry in read_index(dataset)}

    assert expected["file"] in splits
    assert len(splits) == expected.get("meshes_in_folder", len(splits))
    assert metadata.classes == expected.get("classes", metadata.classes)
    assert all(splits.get(name) != "train" for name in expected.get("not_in_train", ()))
    assert all(splits[name] == split for split, names in expected.get("splits", {}).items() for name in names)
    if "labels" in expected:
        pairs = zip(labels[expected["file"]], expected["labels"], strict=True)
        assert all(expected_label in (label, None) for label, expected_label in pairs)
    for name, part_names in expected.get("label_names", {}).items():
        assert labels[name] == [metadata.face_class_names[part_name] for part_name in part_names]
    if case == "sidecar_not_labels":
        assert not metadata.face_classes
    if "validation_meshes" in expected:
        shapes = DataSource([dataset]).shapes
        validation = choose_splits(shapes, shapes.has_face_labels, expected["validation"], 1.0)["validation"]
        assert len(validation) == expected["validation_meshes"]
