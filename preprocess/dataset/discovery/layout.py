"""Selects the meshes of a dataset from a listing, and assigns their splits and classes."""

import collections
import os
from collections.abc import Sequence
from typing import NamedTuple

from meshmae_preprocess.dataset.discovery.classes import MeshLocation, infer_classes
from meshmae_preprocess.dataset.discovery.directory_names import ORIGINAL_WORDS, SPLITS, get_keyword
from meshmae_preprocess.dataset.discovery.input_file import InputFile
from meshmae_preprocess.dataset.discovery.listing import Directory, ListedFile, Listing, fold_name
from meshmae_preprocess.dataset.discovery.split_directories import DirectoryRole, assign_directory_roles
from meshmae_preprocess.dataset.discovery.split_lists import read_split_lists
from meshmae_preprocess.dataset.discovery.summary import (
    MAX_LISTED_VALUES,
    describe_skipped,
    format_list,
    format_mesh_count,
)
from meshmae_preprocess.dataset.discovery.variants import get_variant_family
from meshmae_preprocess.errors import InputError, format_count
from meshmae_preprocess.io import MESH_SUFFIXES


class Layout(NamedTuple):
    meshes: list[ListedFile]
    input_files: list[InputFile]  # for each of `meshes`, without labels
    split_lists: list[ListedFile]
    summary: list[str]


def infer_layout(listing: Listing) -> Layout:
    """Drops duplicates and originals from `listing.meshes`, and assigns a split and a class to the others.

    Raises:
        InputError: If the directories or the split lists have two interpretations.
    """
    unavailable = [path for path in listing.unavailable if os.path.splitext(path[-1])[1].lower() not in MESH_SUFFIXES]
    roles = assign_directory_roles({*(mesh.directory for mesh in listing.meshes), *unavailable})
    meshes, duplicates = _remove_duplicates(listing.meshes, roles)
    meshes, originals = _remove_originals(meshes, roles)
    summary = [
        *describe_skipped(duplicates, "links to a mesh that is already included"),
        *describe_skipped(originals, "originals outside the split directories; move them into one to use them"),
    ]

    splits = [roles[mesh.directory].split for mesh in meshes]
    has_split_directories = any(split not in (None, "train") for split in splits)
    split_lists = read_split_lists(meshes, [] if has_split_directories else listing.other_files)
    if split_lists.files:
        splits = [split_lists.splits.get(mesh) for mesh in meshes]
        summary += [f"split lists: {format_list([file.name for file in split_lists.files])}", *split_lists.summary]
    unassigned = [mesh.name for mesh, split in zip(meshes, splits, strict=True) if split is None]
    if unassigned and len(unassigned) < len(meshes):
        summary.append(f"{format_mesh_count(len(unassigned))} without a split, now in train: {format_list(unassigned)}")

    locations = [MeshLocation(roles[mesh.directory].components, mesh.stem) for mesh in meshes]
    classes = infer_classes(locations, [roles[path].components for path in unavailable])
    if classes.has_directory_per_mesh:
        summary.append("each mesh has its own directory, which is not a class")
    input_files = [
        InputFile(mesh.path, mesh.name, split=split or "train", class_name=class_name)
        for mesh, split, class_name in zip(meshes, splits, classes.names, strict=True)
    ]
    return Layout(meshes, input_files, split_lists.files, summary)


def describe_layout(input_files: Sequence[InputFile]) -> list[str]:
    """Returns the summary lines about the splits and the classes."""
    split_counts = collections.Counter(file.split for file in input_files)
    class_counts = collections.Counter(file.class_name for file in input_files if file.class_name is not None)
    classes = format_list([f"{name} ({count:,})" for name, count in sorted(class_counts.items())], MAX_LISTED_VALUES)
    if class_counts and (unclassified_count := len(input_files) - class_counts.total()):
        classes += f"; {format_mesh_count(unclassified_count)} without a class"
    summary = [
        "splits: " + ", ".join(f"{split} ({split_counts[split]:,})" for split in SPLITS if split_counts[split]),
        f"{format_count(len(class_counts), 'class', 'classes')}: {classes}" if class_counts else "classes: none",
    ]
    unseen_classes = sorted(class_counts.keys() - {file.class_name for file in input_files if file.split == "train"})
    if unseen_classes and split_counts["train"]:
        summary.append(f"classes without a mesh in train: {format_list(unseen_classes, MAX_LISTED_VALUES)}")
    return summary


def _remove_duplicates(
    meshes: list[ListedFile], roles: dict[Directory, DirectoryRole]
) -> tuple[list[ListedFile], list[str]]:
    """Keeps the most informative path of each file. Returns the meshes, and the names of the other paths."""

    def rank_path(mesh: ListedFile) -> tuple[bool, ...]:
        role = roles[mesh.directory]
        has_class = any(get_keyword(name) not in ("", *ORIGINAL_WORDS) for name in role.components)
        is_in_container = bool(role.components) and not has_class
        return role.split is None, role.outside_splits is not None, is_in_container, mesh.is_linked

    preferred: dict[object, ListedFile] = {}
    for mesh in meshes:
        rival = preferred.setdefault(mesh.file_id, mesh)
        if rival is not mesh and rank_path(mesh) < rank_path(rival):
            preferred[mesh.file_id] = mesh
    kept, duplicates = [], []
    for mesh in meshes:
        if mesh.file_id is None or preferred[mesh.file_id] is mesh:
            kept.append(mesh)
        else:
            duplicates.append(f"{mesh.name} = {preferred[mesh.file_id].name}")
    return kept, duplicates


def _remove_originals(
    meshes: list[ListedFile], roles: dict[Directory, DirectoryRole]
) -> tuple[list[ListedFile], list[str]]:
    """Drops a directory, such as SubdivNet's `raw`, that repeats the shapes of the splits beside it."""
    split_stems = {
        fold_name(stem)
        for mesh in meshes
        if roles[mesh.directory].split and not roles[mesh.directory].outside_splits
        for stem in (mesh.stem, get_variant_family(mesh.stem))
        if stem
    }
    if not split_stems:
        return meshes, []
    kept, originals = [], []
    for mesh in meshes:
        role = roles[mesh.directory]
        is_outside = role.outside_splits is not None or role.split is None
        is_named_original = is_outside and not ORIGINAL_WORDS.isdisjoint(map(get_keyword, mesh.directory))
        if is_named_original or (role.outside_splits and fold_name(mesh.stem) in split_stems):
            originals.append(mesh.name)
        elif role.outside_splits and role.split is None:
            directory = format_list(["/".join(role.outside_splits)])
            raise InputError(
                f"{directory} lies beside the split directories, so its meshes, such as {mesh.name}, may be training "
                "data or copies of test meshes; move it into train, or rename it to `unlabelled` to train on it "
                "without a class, or to `raw` to skip it"
            )
        else:
            kept.append(mesh)
    return kept, originals
