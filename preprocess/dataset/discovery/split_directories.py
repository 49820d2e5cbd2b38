"""Decides which directories are splits, by comparing each directory with its siblings."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from meshmae_preprocess.dataset.discovery.directory_names import (
    LABELLED_WORDS,
    ORIGINAL_WORDS,
    UNLABELLED_WORDS,
    SplitName,
    get_keyword,
    parse_split_name,
    split_words,
)
from meshmae_preprocess.dataset.discovery.listing import Directory, fold_name
from meshmae_preprocess.dataset.discovery.summary import format_list
from meshmae_preprocess.errors import InputError

# Beside other classes, these are classes too: a vehicle, and the opposite of `invalid`.
CLASS_LIKE_SPLIT_NAMES = ("train", "valid")


class DirectoryRole(NamedTuple):
    """What a directory's path says about the meshes in it."""

    split: str | None = None
    components: Directory = ()  # the path without its split, which determines the class
    outside_splits: Directory | None = None  # its ancestor that lies beside the split directories, if any


@dataclasses.dataclass
class _Node:
    path: Directory
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)


def assign_directory_roles(directories: Iterable[Directory]) -> dict[Directory, DirectoryRole]:
    """Returns the role of each of `directories` and of their ancestors.

    Raises:
        InputError: If a directory can be both a split and a class.
    """
    root = _Node(())
    for directory in directories:
        node = root
        for name in directory:
            node = node.children.get(name) or node.children.setdefault(name, _Node((*node.path, name)))

    roles = {root.path: DirectoryRole()}
    pending = [root]
    while pending:
        parent = pending.pop()
        parent_role = roles[parent.path]
        split_names = _select_split_directories(parent, parent_role)
        has_several_splits = len({name.split for name in split_names.values()}) > 1
        for name, child in parent.children.items():
            if split_name := split_names.get(name):
                components = (*parent_role.components, *filter(None, [split_name.remainder]))
                roles[child.path] = parent_role._replace(split=split_name.split, components=components)
            else:
                is_outside = has_several_splits and get_keyword(name) not in UNLABELLED_WORDS | LABELLED_WORDS
                outside_splits = parent_role.outside_splits or (child.path if is_outside else None)
                roles[child.path] = DirectoryRole(parent_role.split, (*parent_role.components, name), outside_splits)
            pending.append(child)
    return roles


def _parse_split_names(parent: _Node) -> dict[str, SplitName]:
    """Returns the children whose names denote splits. `chair_test` needs `chair_train`, so `test_tube` is none."""
    parsed = {name: split_name for name in parent.children if (split_name := parse_split_name(name))}
    splits_by_remainder = collections.defaultdict(set)
    for split_name in parsed.values():
        splits_by_remainder[split_name.remainder].add(split_name.split)

    def has_siblings(split_name: SplitName) -> bool:
        splits = splits_by_remainder[split_name.remainder]
        if split_name.remainder in LABELLED_WORDS | UNLABELLED_WORDS:
            return True
        return "train" in splits and len(splits) > 1

    return {name: value for name, value in parsed.items() if not value.needs_train_sibling or has_siblings(value)}


def _select_split_directories(parent: _Node, parent_role: DirectoryRole) -> dict[str, SplitName]:
    """Returns the children of `parent` that are splits. The others with a split's name are classes."""
    split_names = _parse_split_names(parent)
    if not split_names:
        return {}
    neutral_words = {"", *LABELLED_WORDS, *UNLABELLED_WORDS, *ORIGINAL_WORDS}
    classes = [name for name in parent.children if name not in split_names and get_keyword(name) not in neutral_words]
    has_several_splits = len({name.split for name in split_names.values()}) > 1
    if parent_role.split:  # `train/{train,val}` divides the training split, and `test/train` is a class
        is_divided = has_several_splits and not classes and any(name.split == "train" for name in split_names.values())
        return split_names if is_divided else {}
    if not classes:
        return split_names
    # In `train/{train,test}` beside `car/{train,test}`, the outer `train` is a class.
    if any(_parse_split_names(parent.children[name]) for name in classes):
        has_own_splits = {name for name in split_names if _parse_split_names(parent.children[name])}
        split_names = {name: value for name, value in split_names.items() if name not in has_own_splits}
    if has_several_splits:
        return split_names
    return {name: value for name, value in split_names.items() if _is_split_beside_classes(parent, name, classes)}


def _is_split_beside_classes(parent: _Node, name: str, classes: list[str]) -> bool:
    """Decides the role of the only child of `parent` with a split's name, whose siblings are `classes`."""
    subdirectories = set(map(fold_name, parent.children[name].children))
    are_classes_flat = not any(parent.children[class_name].children for class_name in classes)
    if not subdirectories.isdisjoint(map(fold_name, classes)) or (subdirectories and are_classes_flat):
        return True
    if fold_name(name) in CLASS_LIKE_SPLIT_NAMES or split_words(name) == ["train", "set"]:
        return False
    if fold_name(name) != "test":
        return True
    raise InputError(
        f"{format_list(['/'.join(parent.children[name].path)])} may be the test split, or a class like "
        f"{format_list(classes)}; for a split, move its siblings into a directory train beside it, and for a class, "
        "move it there too"
    )
