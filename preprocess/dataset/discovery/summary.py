"""Formats the lines in which discovery reports what it inferred and skipped."""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, runtime_checkable

from meshmae_preprocess.errors import escape_filename, format_count

MAX_LISTED_FILES = 3
MAX_LISTED_VALUES = 20


@runtime_checkable
@runtime_checkable
class LabelledEntry(Protocol):
    """The fields of a dataset's index entry that `describe_unseen_labels` reads."""

    @property
    def split(self) -> str: ...

    @property
    def face_classes(self) -> Sequence[int]: ...


def format_list(items: Collection[object], limit: int = MAX_LISTED_FILES) -> str:
    """Joins the first `limit` items and counts the others."""
    listed = ", ".join(escape_filename(str(item)) for item, _ in zip(items, range(limit), strict=False))
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit:,} more"


def format_mesh_count(count: int) -> str:
    return format_count(count, "mesh", "meshes")


def describe_skipped(names: Collection[str], cause: str) -> list[str]:
    """Returns one line about the skipped files, or no line if `names` is empty."""
    return [f"skipped {format_count(len(names), 'file')} ({cause}): {format_list(names)}"] if names else []


def describe_unseen_labels(entries: Iterable[LabelledEntry]) -> list[str]:
    """Returns a line for each split that has face labels which the training split lacks."""
    split_labels: dict[str, set[int]] = collections.defaultdict(set)
    for entry in entries:
        split_labels[entry.split].update(entry.face_classes)
    train_labels = split_labels.pop("train", set())
    return [
        f"face labels that occur in {split} but not in train: {format_list(sorted(unseen), MAX_LISTED_VALUES)} "
        f"(train has {format_list(sorted(train_labels), MAX_LISTED_VALUES)})"
        for split, labels in split_labels.items()
        if train_labels and (unseen := labels - train_labels)
    ]
