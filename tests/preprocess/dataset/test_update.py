"""Updates of a published dataset. Tasks run in this process, so that a test can count calls and inject errors."""

import errno
import itertools
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath

from helpers import DATA, preprocess, read_directory, run_command
from meshmae_jax.data.source import open_data_source
from meshmae_preprocess import cli, write_mesh
from meshmae_preprocess.dataset import conversion, shard_reader
from meshmae_preprocess.dataset.metadata import read_index, read_metadata
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.procedural import make_ellipsoid
from meshmae_preprocess.worker_pool import WorkerFailure, WorkerPool

OPTIONS = ("--variants", 2, "--base-faces", "8:8")
NAMES = ["cat/train/a.obj", "cat/train/b.obj", "dog/test/c.obj", "dog/train/d.obj"]
LEGACY = DATA / "format_2_update"
FIELDS = "vertices vertex_ids as_stored origin scale face_labels original_labels original_areas original_slots"


class InProcessPool(WorkerPool):
    def __init__(self, *args, **kwargs):
        pass

    def __exit__(self, *args):
        pass

    def map(self, function, items, buffer_size=0):
        for item in items:
            try:
                yield function(item)
            except Exception as error:
                yield error

    def run(self, function, items):
        return enumerate(self.map(function, items))


@pytest.fixture(autouse=True)
def run_in_process(monkeypatch):
    monkeypatch.setattr("meshmae_preprocess.cli.dataset_commands.WorkerPool", InProcessPool)
    monkeypatch.setattr("meshmae_preprocess.errors.RETRY_DELAYS", (0, 0, 0))


@pytest.fixture
def remesher(monkeypatch):
    spy = mock.Mock(wraps=conversion.generate_variants)
    monkeypatch.setattr(conversion, "generate_variants", spy)
    return spy


def write_ellipsoid(path, length):
    """Returns the mesh's face count."""
    mesh = make_ellipsoid((0, 0, 0), (length, 1, 0.7))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_mesh(path, mesh)
    return len(mesh.faces)


def write_labels(path, face_count, values=(0, 1)):
    np.savetxt(path, np.array(values)[np.arange(face_count) * len(values) // face_count], fmt="%d")


@pytest.fixture
def source(tmp_path):
    for index, name in enumerate(NAMES):
        face_count = write_ellipsoid(tmp_path / "source" / name, 1.2 + 0.2 * index)
        write_labels((tmp_path / "source" / name).with_suffix(".seg"), face_count)
    return tmp_path / "source"


@pytest.fixture
def published(source, tmp_path):
    preprocess("patches", source, tmp_path / "dataset", *OPTIONS)
    return tmp_path / "dataset"


@pytest.fixture
def legacy(tmp_path):
    """A dataset that release 0.3.0 wrote, and its source. That release took train_set and test_set for classes."""
    shutil.copytree(LEGACY, tmp_path / "legacy")
    return tmp_path / "legacy/meshes", tmp_path / "legacy/dataset"


def list_files(directory):
    return [entry.file for entry in read_index(epath.Path(directory))]


def read_stored_files(directory):
    return {name: data for name, data in read_directory(directory).items() if name != "failures.tsv"}


def read_all_records(directory):
    data_source = open_data_source(str(directory))
    return {
        file: [data_source.read(record, FIELDS.split()) for record in data_source.get_records(shape)]
        for shape, file in enumerate(data_source.shapes.files)
    }


def assert_equals_fresh_dataset(directory, source, *options):
    preprocess("patches", source, directory.with_name("fresh"), *OPTIONS, *options)
    assert read_directory(directory) == read_directory(directory.with_name("fresh"))


def remove_mesh(path):
    path.unlink()
    path.with_suffix(".seg").unlink()


def count_faces(source):
    return len((source / "cat/train/a.seg").read_text().split())


CHANGES = {
    "nothing": (lambda source: None, (), 0),
    "new_file": (lambda source: write_ellipsoid(source / "bird/train/e.obj", 3), (), 1),
    "geometry": (lambda source: write_ellipsoid(source / NAMES[0], 3), (), 1),
    "removal": (lambda source: remove_mesh(source / NAMES[0]), (), 0),
    "labels": (lambda source: write_labels(source / "cat/train/a.seg", count_faces(source), (5, -1, 7)), (), 0),
    "comment": (lambda source: (source / NAMES[0]).write_text("# a\n" + (source / NAMES[0]).read_text()), (), 0),
    "class_name": (lambda source: (source / "cat").rename(source / "lion"), (), 0),
    "split": (lambda source: (source / "dog/test").rename(source / "dog/val"), (), 0),
    "seed": (lambda source: None, ("--seed", 1), 4),
    "features": (lambda source: None, ("--no-features",), 0),
    "ignore_label": (lambda source: None, ("--ignore-label", 0), 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_update_equals_fresh_dataset_and_remeshes_only_new_geometry(source, published, remesher, change):
    change_source, options, expected_remesh_count = CHANGES[change]
    change_source(source)
    preprocess("patches", source, published, *options)
    assert remesher.call_count == expected_remesh_count
    assert_equals_fresh_dataset(published, source, *options)


def test_update_keeps_omitted_options_and_restores_features(source, tmp_path):
    directory, options = tmp_path / "dataset", ("--seed", 3, "--ignore-label", "none", "--label-source", "faces")
    preprocess("patches", source, directory, *OPTIONS, *options, "--no-features")
    expected = read_directory(directory)
    preprocess("patches", source, directory)
    assert read_directory(directory) == expected
    preprocess("patches", source, directory, "--features")
    assert_equals_fresh_dataset(directory, source, *options)


@pytest.mark.parametrize("pattern", ["meshes-train.*", "geometry-train-*", "index.jsonl"])
def test_update_repairs_truncated_file(source, published, pattern):
    [path] = published.glob(pattern)
    os.truncate(path, path.stat().st_size * 6 // 10)
    assert path.name in run_command(cli.main, "inspect", published)
    preprocess("patches", source, published)
    assert_equals_fresh_dataset(published, source)


@pytest.mark.parametrize("other_source", ["single_file", "one_shared_name", "same_names", "partial_copy"])
def test_update_rejects_other_source(source, published, tmp_path, other_source):
    root = tmp_path / "other"
    if other_source == "single_file":
        root = source / NAMES[0]
    elif other_source == "partial_copy":
        remove_mesh(shutil.copytree(source, root) / NAMES[0])
    else:
        for index, name in enumerate(NAMES if other_source == "same_names" else NAMES[:1]):
            write_labels((root / name).with_suffix(".seg"), write_ellipsoid(root / name, 4 + index))
    expected = read_directory(published)
    assert "contains other meshes" in run_command(cli.main, "patches", root, published)
    assert read_directory(published) == expected
    preprocess("patches", root, published, "--force")
    assert_equals_fresh_dataset(published, root)


def test_update_follows_moved_source(source, published, remesher):
    moved = source.rename(source.with_name("moved"))
    remove_mesh(moved / NAMES[0])
    preprocess("patches", moved, published)
    assert list_files(published) == NAMES[1:] and remesher.call_count == 0


@pytest.mark.parametrize("fault", ["file_link", "directory_link", "empty_mount_point", "truncated", "all_truncated"])
def test_update_keeps_records_of_unreadable_sources(source, published, fault):
    expected = read_stored_files(published)
    if fault == "file_link":
        (source / NAMES[0]).unlink()
        (source / NAMES[0]).symlink_to(source / "unmounted")
    elif fault in ("directory_link", "empty_mount_point"):
        shutil.rmtree(source / "dog")
        (source / "dog").mkdir() if fault == "empty_mount_point" else (source / "dog").symlink_to(source / "unmounted")
    else:
        for name in NAMES if fault == "all_truncated" else NAMES[:1]:
            os.truncate(source / name, 50)
    preprocess("patches", source, published, status=1)
    assert read_stored_files(published) == expected


def test_update_keeps_record_after_worker_failure(source, published, monkeypatch):
    expected = read_stored_files(published)
    write_ellipsoid(source / NAMES[0], 3)
    monkeypatch.setattr("meshmae_preprocess.dataset.update.convert_file", lambda job: WorkerFailure("timed out"))
    preprocess("patches", source, published, status=1)
    assert read_stored_files(published) == expected


def test_update_copies_kept_records_into_new_shards(source, published):
    expected = read_all_records(published)
    os.truncate(source / NAMES[0], 50)
    write_ellipsoid(source / "bird/train/e.obj", 3)
    preprocess("patches", source, published, status=1)
    actual = read_all_records(published)
    del actual["bird/train/e.obj"]
    np.testing.assert_equal(actual, expected)
    assert open_data_source(str(published)).shapes.labels.tolist() == [0, 1, 1, 2, 2]


def test_update_rejects_new_settings_that_would_lose_a_record(source, published):
    expected = read_all_records(published)
    os.truncate(source / NAMES[0], 50)
    assert "cannot be converted with the new options" in run_command(
        cli.main, "patches", source, published, "--seed", 1
    )
    np.testing.assert_equal(read_all_records(published), expected)


@pytest.mark.parametrize(
    ("errors", "expected_cause"),
    [
        ([OSError(errno.EIO, "Input/output error")] * 2, None),
        ([OSError(errno.EIO, "Input/output error")] * 4, "Input/output error"),
        ([MemoryError()], "out of memory"),
    ],
)
def test_update_retries_read_and_reports_real_cause(source, published, monkeypatch, errors, expected_cause):
    read_mesh_file = mock.Mock(wraps=conversion.read_mesh_file, side_effect=[*errors, mock.DEFAULT])
    monkeypatch.setattr(conversion, "read_mesh_file", read_mesh_file)
    write_ellipsoid(source / NAMES[0], 3)
    preprocess("patches", source, published, status=int(bool(expected_cause)))
    assert list_files(published) == NAMES
    assert (expected_cause or "") in (published / "failures.tsv").read_text()


def test_update_stops_at_shard_read_error_without_changing_dataset(source, published, monkeypatch):
    expected = read_directory(published)
    error = RuntimeError("read() failed: Input/output error; reading it")
    monkeypatch.setattr(shard_reader, "ArrayRecordReader", mock.Mock(side_effect=error))
    message = run_command(cli.main, "patches", source, published)
    assert "Input/output error" in message and "corrupt" not in message
    assert read_directory(published) == expected


def test_commit_survives_crash_at_every_rename_and_removal(source, published, tmp_path):
    """The source of one record is unreadable throughout, so only the published copy can provide it."""
    os.truncate(source / NAMES[0], 50)
    (source / "dog/test").rename(source / "dog/val")
    reference = shutil.copytree(published, tmp_path / "reference")
    preprocess("patches", source, reference, status=1)

    for crash_index in itertools.count():
        directory = shutil.copytree(published, tmp_path / f"crash_{crash_index}")
        calls = itertools.count()

        def crash_once(function, calls=calls, crash_index=crash_index):
            def wrapper(*args, **kwargs):
                if next(calls) == crash_index:
                    raise KeyboardInterrupt
                return function(*args, **kwargs)

            return wrapper

        with pytest.MonkeyPatch.context() as patch:
            for name in ("replace", "rename", "remove", "unlink"):
                patch.setattr(os, name, crash_once(getattr(os, name)))
            if run_command(cli.main, "patches", source, directory) != 130:
                break
        status = run_command(cli.main, "inspect", directory)
        assert status == 0 or "is unfinished" in status
        preprocess("patches", source, directory, status=1)
        assert read_directory(directory) == read_directory(reference)
    assert crash_index > 10


@pytest.mark.parametrize("change", ["geometry", "labels", "removal", "class_name", "split", "features"])
def test_running_job_reads_own_records_or_reports_update(source, published, change):
    started_job, idle_job = open_data_source(str(published)), open_data_source(str(published))
    fields, records = ["vertices", "face_labels", "label"], range(8)
    expected = [started_job.read(record, fields) for record in records]
    change_source, options, _ = CHANGES[change]
    change_source(source)
    preprocess("patches", source, published, *options)

    np.testing.assert_equal([started_job.read(record, fields) for record in records], expected)
    with pytest.raises(InputError, match="was updated while this job was reading it"):
        for record in records:
            np.testing.assert_equal(idle_job.read(record, fields), expected[record])


def test_unchanged_legacy_dataset_keeps_its_bytes(legacy, remesher):
    source, directory = legacy
    preprocess("patches", source, directory)
    assert read_directory(directory) == read_directory(LEGACY / "dataset") and remesher.call_count == 0


def test_legacy_update_rejects_subdirectory_of_source(legacy):
    source, directory = legacy
    assert "contains other meshes" in run_command(cli.main, "patches", source / "train_set", directory)
    assert read_directory(directory) == read_directory(LEGACY / "dataset")


def test_legacy_dataset_migrates_with_its_meaning(legacy, remesher):
    source, directory = legacy
    running_job = open_data_source(str(directory))
    write_ellipsoid(source / "train_set/dog/new.obj", 3)
    preprocess("patches", source, directory)
    assert remesher.call_count == 1

    metadata = read_metadata(epath.Path(directory))
    assert (metadata.format_version, metadata.ignore_label, metadata.face_classes) == (5, None, [-1, 1])
    assert metadata.classes == ["test_set", "train_set"]
    assert [(entry.split, entry.label) for entry in read_index(epath.Path(directory))] == [("train", 0)] + 3 * [
        ("train", 1)
    ]
    actual = read_all_records(directory)
    del actual["train_set/dog/new.obj"]
    np.testing.assert_equal(actual, read_all_records(LEGACY / "dataset"))
    old_record, new_record = (
        tfds.builder_from_directory(path).as_data_source("train")[2] for path in (LEGACY / "dataset", directory)
    )
    np.testing.assert_array_equal(new_record["features"], old_record["features"])
    with pytest.raises(InputError, match="was updated while"):
        running_job.read(0, ["vertices"])

    expected = read_directory(directory)
    preprocess("patches", source, directory)
    assert read_directory(directory) == expected and remesher.call_count == 1


def test_moved_legacy_file_gets_inferred_split_without_remeshing(legacy, remesher):
    source, directory = legacy
    (source / "test_set/cat").rename(source / "test_set/dog")
    preprocess("patches", source, directory)
    [entry] = (entry for entry in read_index(epath.Path(directory)) if entry.file.endswith("c.obj"))
    assert (entry.file, entry.split, remesher.call_count) == ("test_set/dog/c.obj", "test", 0)


def test_ignore_label_relabels_legacy_dataset_without_remeshing(legacy, remesher):
    source, directory = legacy
    preprocess("patches", source, directory, "--ignore-label", -1)
    assert json.loads((directory / "metadata.json").read_text())["face_classes"] == [1] and remesher.call_count == 0
