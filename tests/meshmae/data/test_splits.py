import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmae_jax.data.source import ShapeIndex
from meshmae_jax.data.split_checks import check_held_out_classes, remove_training_copies
from meshmae_jax.data.splits import assign_folds, choose_splits
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level

FACE_TARGETS = Attribute(Level.FACE, Kind.CATEGORY, np.empty(0))


def make_index(labels, face_classes=None, **overrides):
    count = len(labels)
    face_classes = face_classes or [()] * count
    fields = {field.name: np.zeros(count, int) for field in dataclasses.fields(ShapeIndex)} | {
        "labels": np.array(labels),
        "splits": np.array(["train"] * count),
        "files": [f"{index}.obj" for index in range(count)],
        "content_ids": np.arange(count),
        "group_ids": overrides.get("content_ids", np.arange(count)),
        "areas_and_volumes": np.zeros((count, 2)),
        "face_classes": face_classes,
        "has_vertex_labels": np.zeros(count, bool),
        "has_face_labels": np.array([bool(classes) for classes in face_classes]),
    }
    return ShapeIndex(**fields | overrides)


def choose_validation(shapes, fraction, has_target=None, **options):
    has_target = np.ones(len(shapes.labels), bool) if has_target is None else has_target
    return choose_splits(shapes, has_target, fraction, 1.0, **options)["validation"].tolist()


@given(st.lists(st.tuples(st.integers(-1, 4), st.booleans()), min_size=1, max_size=60), st.floats(0.01, 0.9))
def test_validation_is_independent_of_task_and_has_every_class_with_two_shapes(rows, fraction):
    shapes = make_index([label for label, _ in rows], [(1,) * is_labelled for _, is_labelled in rows])
    pretraining = choose_splits(shapes, np.ones(len(rows), bool), fraction, 1.0)
    assert sorted([*pretraining["train"], *pretraining["validation"]]) == list(range(len(rows)))
    for has_target in (shapes.labels >= 0, shapes.has_face_labels):
        expected = [shape for shape in pretraining["validation"] if has_target[shape]]
        assert choose_validation(shapes, fraction, has_target) == expected
    labels, counts = np.unique(shapes.labels, return_counts=True)
    assert set(shapes.labels[pretraining["train"]]) == set(labels)
    assert set(shapes.labels[pretraining["validation"]]) == set(labels[counts > 1])


def test_validation_has_the_fraction_of_each_class_and_of_the_labelled_shapes():
    shapes = make_index([0] * 50 + [1] * 10, [(1, 2)] * 10 + [()] * 50)
    validation = choose_validation(shapes, 0.2)
    assert np.bincount(shapes.labels[validation]).tolist() == [10, 2]
    assert shapes.has_face_labels[validation].sum() == 2


def test_rare_face_class_is_on_both_sides_and_a_unique_one_in_training():
    shapes = make_index([-1] * 40, [(0, 1)] * 37 + [(0, 7), (0, 7), (0, 9)])
    for fraction in (0.05, 0.9):
        assert len({37, 38} & set(validation := choose_validation(shapes, fraction))) == 1
        assert 39 not in validation


def test_validation_is_independent_of_other_datasets():
    alone = make_index([0] * 20)
    joined = make_index([0] * 50, datasets=np.repeat([0, 1], [30, 20]), files=[*"x" * 30, *alone.files])
    assert [shape - 30 for shape in choose_validation(joined, 0.3) if shape >= 30] == choose_validation(alone, 0.3)


def test_copies_stay_on_one_side():
    validation = choose_validation(make_index([0] * 30, content_ids=np.arange(30) // 3), 0.3)
    assert set(np.bincount(np.array(validation) // 3)) == {0, 3} and len(validation) == 9


def test_version_1_gives_the_split_of_release_0_3():
    shapes = make_index([0] * 6 + [-1] * 4 + [1] * 6)
    assert choose_validation(shapes, 0.34, shapes.labels >= 0, version=1) == [0, 5, 11, 13]


def test_train_fraction_keeps_one_shape_of_each_class():
    shapes = make_index([0] * 40 + [1] * 3)
    assert np.bincount(shapes.labels[choose_splits(shapes, np.ones(43, bool), 0.0, 0.1)["train"]]).tolist() == [4, 1]


def test_copies_of_training_shapes_leave_the_test_split(caplog):
    shapes = make_index([0] * 4, content_ids=np.array([0, 1, 0, 2]))
    splits = {"train": np.array([0, 1]), "validation": np.array([], int), "test": np.array([2, 3])}
    splits, counts = remove_training_copies(shapes, splits)
    assert (splits["test"].tolist(), counts) == ([3], {"test": 1}) and "such as 2.obj" in caplog.text


def test_shifted_face_labels_are_rejected_and_a_new_one_is_reported(caplog):
    shapes = make_index([-1] * 3, [(0, 1, 2), (1, 2, 3), (0, 1, 8)])
    with pytest.raises(InputError, match="run from 1 to 3, and the training labels from 0 to 2"):
        check_held_out_classes(shapes, FACE_TARGETS, np.array([0]), {"test": np.array([1])}, is_strict=True)
    check_held_out_classes(shapes, FACE_TARGETS, np.array([0]), {"test": np.array([2])}, is_strict=True)
    assert "1 label that no training mesh has (8)" in caplog.text


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20)), min_size=1, max_size=60), st.integers(2, 6))
def test_folds_keep_groups_together_and_are_all_used(rows, fold_count):
    labels, groups = np.array(rows).T
    folds = assign_folds(make_index(labels, group_ids=groups), np.arange(len(rows)), fold_count, 0)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert len(set(folds)) == min(fold_count, len(set(groups)))


def test_folds_are_stratified_and_the_seed_changes_every_drawn_split():
    shapes, indices = make_index([0] * 30 + [1] * 10), np.arange(40)
    first, second = (assign_folds(shapes, indices, 5, seed) for seed in (0, 1))
    assert np.bincount(first[30:]).tolist() == [2] * 5 and not np.array_equal(first, second)
    assert choose_validation(shapes, 0.2, seed=0) != choose_validation(shapes, 0.2, seed=1)
    assert not np.array_equal(*(choose_splits(shapes, indices >= 0, 0.0, 0.2, seed=seed)["train"] for seed in (0, 1)))
