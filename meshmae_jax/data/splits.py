"""Chooses the shapes that a run trains and is evaluated on. Splits are by shape, so no variant crosses one."""

import collections
import hashlib
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Bool

from meshmae_jax.data.source import ShapeIndex
from meshmae_preprocess.geometry.mesh import Indices

SPLIT_NAMES = ("train", "validation", "test")
SPLIT_VERSION = 3  # a run records it as `data.split_version`, and so keeps its split when it resumes

type Splits = dict[str, Indices]


def choose_splits(
    shapes: ShapeIndex,
    has_target: Bool[np.ndarray, " shapes"],
    validation_fraction: float,
    train_fraction: float,
    version: int = SPLIT_VERSION,
    seed: int = 0,
) -> Splits:
    """Returns the shapes that have the task's target, for each of SPLIT_NAMES.

    The validation shapes depend on their dataset, `validation_fraction` and `seed` alone, not on the task or on other
    datasets. So pretraining never sees the shapes that fine-tuning is validated on. In version 1 they depend on
    `has_target`.
    """
    splits = {name: np.flatnonzero(shapes.splits == name) for name in SPLIT_NAMES}
    train_shapes = splits["train"][has_target[splits["train"]]]
    if version == 1:
        held_out = np.setdiff1d(train_shapes, _sample_stratified(train_shapes, shapes.labels, 1 - validation_fraction))
    else:
        candidates = (
            splits["train"][shapes.datasets[splits["train"]] == index] for index in np.unique(shapes.datasets)
        )
        held_out = np.concatenate(
            [_hold_out_groups(shapes, indices, validation_fraction, seed) for indices in candidates]
        )
    splits["train"] = _sample_stratified(np.setdiff1d(train_shapes, held_out), shapes.labels, train_fraction, seed)
    splits["validation"] = np.concatenate([splits["validation"], held_out])
    return {name: indices[has_target[indices]] for name, indices in splits.items()}


def _sample_stratified(shape_indices: Indices, labels: Indices, fraction: float, seed: int = 0) -> Indices:
    """Returns `fraction` of each class, and at least one shape of it."""
    shuffled = np.random.RandomState(seed).permutation(shape_indices)
    is_selected = np.zeros(len(shuffled), bool)
    for label in np.unique(labels[shuffled]):
        class_indices = np.flatnonzero(labels[shuffled] == label)
        selected_count = max(1, round(fraction * len(class_indices)))
        is_selected[class_indices[:selected_count]] = True
    return np.sort(shuffled[is_selected])


def _hold_out_groups(shapes: ShapeIndex, candidates: Indices, fraction: float, seed: int) -> Indices:
    """Returns the shapes of `fraction` of the groups among `candidates`.

    Each class or face class that has two distinct shapes occurs on both sides, where that is possible.
    """
    if not fraction:
        return candidates[:0]
    distinct_shapes = list(
        {shapes.group_ids[shape]: shape for shape in _shuffle_shapes(shapes, candidates, seed)}.values()
    )

    def list_classes(shape: int) -> list[Hashable]:
        return [("mesh", shapes.labels[shape]), *shapes.face_classes[shape]]

    train_counts = collections.Counter(label for shape in distinct_shapes for label in list_classes(shape))
    total_counts, held_out = train_counts.copy(), set[int]()

    def select_shapes(group: Sequence[int], count: int) -> None:
        target_count = len(held_out) + count
        for shape in group:
            is_needed_for_training = any(train_counts[label] == 1 for label in list_classes(shape))
            if len(held_out) < target_count and shape not in held_out and not is_needed_for_training:
                held_out.add(shape)
                train_counts.subtract(list_classes(shape))

    strata, shapes_of_class = collections.defaultdict(list), collections.defaultdict(list)
    for shape in distinct_shapes:
        strata[shapes.labels[shape], shapes.has_face_labels[shape]].append(shape)
        for label in list_classes(shape):
            shapes_of_class[label].append(shape)
    for stratum in strata.values():
        select_shapes(stratum, round(fraction * len(stratum)))
    for label, class_shapes in shapes_of_class.items():
        if train_counts[label] == total_counts[label]:
            select_shapes(class_shapes, 1)
    return candidates[np.isin(shapes.group_ids[candidates], shapes.group_ids[list(held_out)])]


def assign_folds(shapes: ShapeIndex, candidates: Indices, fold_count: int, seed: int) -> Indices:
    """Returns a fold for each of `candidates`. A group has one fold, and each class is spread evenly over the folds."""
    members = collections.defaultdict(list)
    for shape in _shuffle_shapes(shapes, candidates, seed):
        members[shapes.group_ids[shape]].append(shape)
    class_counts = collections.defaultdict[int, np.ndarray](lambda: np.zeros(fold_count, int))
    total_counts, fold_of_group = np.zeros(fold_count, int), {}
    for group, group_shapes in sorted(members.items(), key=lambda item: -len(item[1])):
        labels = shapes.labels[group_shapes].tolist()
        fold_of_group[group] = fold = np.lexsort(
            (total_counts, np.sum([class_counts[label] for label in labels], axis=0))
        )[0]
        total_counts[fold] += len(labels)
        for label in labels:
            class_counts[label][fold] += 1
    return np.array([fold_of_group[group] for group in shapes.group_ids[candidates]])


def merge_groups(first_ids: Indices, second_ids: Indices) -> Indices:
    """Returns ids that are equal for two shapes wherever a chain of equal `first_ids` or `second_ids` joins them."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    offset = first_ids.max() + 1
    node_count = offset + second_ids.max() + 1
    graph = coo_array((np.ones(len(first_ids), bool), (first_ids, offset + second_ids)), (node_count, node_count))
    return connected_components(graph, directed=False)[1][first_ids]


def _shuffle_shapes(shapes: ShapeIndex, candidates: Indices, seed: int) -> list[int]:
    """Orders by a hash of the name, so that a split changes little when the dataset grows."""
    prefix = f"{seed}:" if seed else ""
    return sorted(
        candidates.tolist(), key=lambda shape: hashlib.sha256((prefix + shapes.files[shape]).encode()).digest()
    )
