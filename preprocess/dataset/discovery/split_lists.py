"""Reads the lists, such as `train.txt` and `test.txt`, that assign meshes to splits."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.dataset.discovery.directory_names import parse_split_name
from meshmae_preprocess.dataset.discovery.listing import Directory, ListedFile, fold_name
from meshmae_preprocess.dataset.discovery.summary import format_list
from meshmae_preprocess.errors import InputError, format_count
from meshmae_preprocess.io import MESH_SUFFIXES

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")


class SplitLists(NamedTuple):
    splits: dict[ListedFile, str]  # of the meshes that a list names
    files: list[ListedFile]  # the lists that name at least one mesh
    summary: list[str]


def read_split_lists(meshes: Sequence[ListedFile], other_files: Sequence[ListedFile]) -> SplitLists:
    """Assigns `meshes` to the splits whose lists name them, by path, file name, stem or directory.

    Raises:
        InputError: If the lists of two splits name one mesh.
    """
    candidates = {
        file: split_name
        for file in other_files
        if file.suffix.lower() in LIST_SUFFIXES and (split_name := parse_split_name(file.stem))
    }
    if not candidates:
        return SplitLists({}, [], [])
    mesh_stems = {(mesh.directory, fold_name(mesh.stem)) for mesh in meshes}
    candidates = {  # `train_01.txt` beside `train_01.obj` has labels
        file: split_name
        for file, split_name in candidates.items()
        if not split_name.needs_train_sibling or (file.directory, fold_name(file.stem)) not in mesh_stems
    }
    exact_candidates = {file: name for file, name in candidates.items() if not name.needs_train_sibling}
    index = _MeshIndex(meshes)

    assignments: dict[ListedFile, tuple[str, ListedFile]] = {}
    files, summary = [], []
    for file, split_name in (exact_candidates or candidates).items():
        text = epath.Path(file.path).read_bytes().decode("utf-8-sig", "surrogateescape")
        lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
        matches = {line: index.find_meshes(line, file.directory) for line in lines}
        if not any(matches.values()) or 2 * len(matches) < len(lines):  # a column of labels repeats its values
            continue
        files.append(file)
        if unmatched := [line for line, matched in matches.items() if not matched]:
            count = format_count(len(unmatched), "line")
            summary.append(f"{file.name} has {count} without a matching mesh: {format_list(unmatched)}")
        for mesh in (mesh for matched in matches.values() for mesh in matched):
            split, first_list = assignments.setdefault(mesh, (split_name.split, file))
            if split != split_name.split:
                raise InputError(
                    f"{mesh.name} is in both {first_list.name} and {file.name}; remove it from one of the lists, or "
                    "give its directory in them if several meshes have that name"
                )
    return SplitLists({mesh: split for mesh, (split, _) in assignments.items()}, files, summary)


class _MeshIndex:
    """Finds meshes by the trailing components of their paths."""

    def __init__(self, meshes: Sequence[ListedFile]) -> None:
        self._by_path: dict[Directory, list[ListedFile]] = collections.defaultdict(list)
        self._by_directory: dict[Directory, list[ListedFile]] = collections.defaultdict(list)
        for mesh in meshes:
            path = tuple(map(fold_name, (*mesh.directory, mesh.stem)))
            for start in range(len(path)):
                self._by_path[path[start:]].append(mesh)
                for end in range(start + 1, len(path)):
                    self._by_directory[path[start:end]].append(mesh)

    def find_meshes(self, line: str, list_directory: Directory) -> list[ListedFile]:
        """Returns the meshes that a line names, preferring those under the list's own directory."""
        for components, suffix in _parse_line(line):
            # The line may be absolute, or relative to a directory above the root.
            for start in range(len(components)):
                matches = self._by_path.get(components[start:]) or self._by_directory.get(components[start:])
                if matches:
                    matches = [mesh for mesh in matches if mesh.suffix.lower() == suffix] or matches
                    depth = len(list_directory)
                    return [mesh for mesh in matches if mesh.directory[:depth] == list_directory] or matches
        return []


def _parse_line(line: str) -> Iterator[tuple[Directory, str]]:
    """Yields the components and the mesh suffix of the whole line, of its file names, and of its first field."""
    fields = [field.strip("\"' ") for field in re.split(r"[,;\t]", line)]
    file_names = [field for field in fields if field.lower().endswith(tuple(MESH_SUFFIXES))]
    for text in (line, *file_names, fields[0], line.split()[0]):
        stem, suffix = os.path.splitext(fold_name(text).strip("\"'"))
        if suffix not in MESH_SUFFIXES:
            stem, suffix = stem + suffix, ""
        yield tuple(component for component in re.split(r"[/\\]", stem) if component not in ("", ".", "..")), suffix
