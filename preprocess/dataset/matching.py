"""Matches the files in SRC with a published dataset's entries, and decides which entries' sources are gone."""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.dataset.keys import SourceKeys, compute_legacy_key
from meshmae_preprocess.dataset.metadata import DatasetMetadata, IndexEntry
from meshmae_preprocess.dataset.published import PublishedDataset, resolve_location
from meshmae_preprocess.errors import InputError, escape_filename, format_count, format_error, retry_io
from meshmae_preprocess.filesystem import list_directory

MAX_LEGACY_CANDIDATES = 1000  # old names that are tried for one moved file


class Match(NamedTuple):
    """A published entry that was made from the same mesh file, under any name."""

    entry: IndexEntry
    is_current: bool  # whether its labels and settings are the same, too


def match_files(
    source_keys: Mapping[str, SourceKeys], published: PublishedDataset, target: DatasetMetadata
) -> dict[str, Match]:
    """Returns the match of each file in `source_keys` that has one. `target` has the options of this run."""
    by_key = {entry.key: entry for entry in published.entries.values()}
    by_content_key = {entry.content_key: entry for entry in published.entries.values()}
    legacy_candidates = _index_by_path_suffix(
        [entry for entry in published.entries.values() if not entry.content_key and entry.file not in source_keys]
    )
    stored = published.metadata
    has_same_options = stored.has_same_options(target)
    matches = {}
    for name, keys in source_keys.items():
        same_name = published.entries.get(name)
        if same_name and same_name.key == keys.key:
            matches[name] = Match(same_name, is_current=True)
            continue
        candidates = [same_name] if same_name else _find_longest_suffix(legacy_candidates, name)
        if match := _match_legacy_entry(keys, candidates, stored):
            matches[name] = match._replace(is_current=match.is_current and has_same_options)
        elif entry := by_key.get(keys.key) or by_content_key.get(keys.content_key):
            matches[name] = Match(entry, is_current=entry.key == keys.key)
    return matches


def _match_legacy_entry(keys: SourceKeys, candidates: list[IndexEntry], stored: DatasetMetadata) -> Match | None:
    """A key of format 1 or 2 covers the file's name, so it is computed again under each candidate's name."""
    mesh_hashes = keys.legacy_hashes[:2]
    for entry in candidates[:MAX_LEGACY_CANDIDATES]:
        if entry.content_key:
            continue
        if entry.key == compute_legacy_key(entry, stored.settings, keys.legacy_hashes):
            return Match(entry, is_current=not keys.has_other_labels)
        if entry.key == compute_legacy_key(entry, stored.settings, mesh_hashes):  # it has gained a label file
            return Match(entry, is_current=False)
    return None


def _list_path_suffixes(name: str) -> list[tuple[str, ...]]:
    """Returns the trailing components of `name`, from all of them down to none."""
    parts = tuple(name.split("/"))
    return [parts[start:] for start in range(len(parts) + 1)]


def _index_by_path_suffix(entries: list[IndexEntry]) -> dict[tuple[str, ...], list[IndexEntry]]:
    index = collections.defaultdict(list)
    for entry in entries:
        for suffix in _list_path_suffixes(entry.file):
            index[suffix].append(entry)
    return index


def _find_longest_suffix(index: Mapping[tuple[str, ...], list[IndexEntry]], name: str) -> list[IndexEntry]:
    return next((index[suffix] for suffix in _list_path_suffixes(name) if suffix in index), [])


class MissingFiles(NamedTuple):
    """The published entries that discovery did not list."""

    removed: list[str]  # verifiably gone
    kept: dict[str, str]  # from a name to why its source cannot be checked; empty if it exists and was skipped


def classify_missing_files(
    root: epath.Path,
    names: set[str],
    unavailable: Mapping[str, str],
    matches: Mapping[str, Match],
    published: PublishedDataset,
    force: bool,
) -> MissingFiles:
    """Checks each entry that is neither among `names`, the files that discovery lists under `root`, nor moved.

    A file is gone if its nearest existing directory can be listed and has other contents. An empty directory may be a
    mount point, and counts only with `force`.
    """
    new_matches = [match.entry for name, match in matches.items() if name not in published.entries]
    moved_keys = {_get_content_id(entry) for entry in new_matches}

    @functools.cache
    def list_children(directory: epath.Path) -> dict[str, epath.Path]:
        paths = [directory] if directory == root and not root.is_dir() else retry_io(lambda: list_directory(directory))
        return {escape_filename(path.name): path for path in paths}

    def find_reason_to_keep(name: str) -> str | None:
        path = root
        for part in name.split("/"):
            try:
                children = list_children(path)
            except OSError as error:
                return format_error(error)
            if not children and not force:
                return f"{path} is empty, as an unmounted disk would be; delete that directory or pass --force"
            if part not in children:
                return None
            path = children[part]
        return "" if path.exists() else "it is a dangling link"

    missing = MissingFiles([], {})
    for name, entry in published.entries.items():
        if name in names:
            continue
        reason = _find_unavailable_cause(name, unavailable)
        if reason is None and _get_content_id(entry) in moved_keys:
            continue
        reason = reason or find_reason_to_keep(name)
        if reason is None:
            missing.removed.append(name)
        else:
            missing.kept[name] = reason
    return missing


def _get_content_id(entry: IndexEntry) -> str:
    return entry.content_key or entry.key


def _find_unavailable_cause(name: str, unavailable: Mapping[str, str]) -> str | None:
    """Looks up the file `name`, its directories, and the array file of which it names a row."""
    parts = name.split("/")
    prefixes = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return next((unavailable[prefix] for prefix in [*prefixes, name.rpartition("[")[0]] if prefix in unavailable), None)


def reject_other_source(
    root: epath.Path, published: PublishedDataset, matches: Mapping[str, Match], names: set[str], missing: MissingFiles
) -> None:
    """Raises an InputError unless `root` is the dataset's SRC, at its own location or moved or copied.

    Elsewhere than at the stored location, `root` must have most of the dataset's files unchanged under the same names.
    It may lack some only if the stored location no longer exists, or if none is stored.
    """
    matched_keys = {_get_content_id(match.entry) for match in matches.values()}
    unmatched = [name for name, entry in published.entries.items() if _get_content_id(entry) not in matched_keys]
    stored_location = published.source_location
    if stored_location == resolve_location(root):
        is_same_source = bool(matches or missing.kept) or not names.isdisjoint(published.entries)
    else:
        is_partial_copy = missing.removed and stored_location and epath.Path(stored_location).exists()
        unchanged_count = sum(match.entry.file == name for name, match in matches.items())
        is_same_source = 2 * unchanged_count > len(published.entries) and not is_partial_copy
    if is_same_source:
        return
    origin = f" from {escape_filename(stored_location)}" if stored_location else ""
    raise InputError(
        f"{published.directory} contains other meshes{origin}, and {root} lacks or would replace "
        f"{format_count(len(unmatched), 'of them', 'of them')}, such as {unmatched[0]}; pass the dataset's own SRC to "
        "update it, choose a new directory, or pass --force to replace it"
    )
