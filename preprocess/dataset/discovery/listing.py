"""Lists the files under a directory, without reading their contents."""

import dataclasses
import os
import re
import stat
import unicodedata
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.attributes.label_files import LABEL_SUFFIXES
from meshmae_preprocess.dataset.discovery.predictions import list_predictions
from meshmae_preprocess.errors import InputError, escape_filename, format_error, retry_io
from meshmae_preprocess.filesystem import get_file_id, is_bucket, list_bucket_directory
from meshmae_preprocess.io import MESH_SUFFIXES
from meshmae_preprocess.output_manifest import MANIFEST_FILE

HIDDEN_PREFIXES = (".", "__MACOSX")
_FILE_SUFFIX = re.compile(r"\.[a-z]{2,4}")

type Directory = tuple[str, ...]  # the components of a path relative to the root


class ListedFile(NamedTuple):
    path: str
    directory: Directory
    stem: str
    suffix: str
    file_id: object = None  # equal for all links to one file; None if unknown
    is_linked: bool = False  # whether a symbolic link leads to it
    is_regular: bool = True

    @property
    def name(self) -> str:
        """The printable path relative to the root."""
        return escape_filename("/".join((*self.directory, self.stem + self.suffix)))


@dataclasses.dataclass
class Listing:
    """The visible files under a root directory, in order of name."""

    meshes: list[ListedFile] = dataclasses.field(default_factory=list)
    other_files: list[ListedFile] = dataclasses.field(default_factory=list)
    predictions: list[ListedFile] = dataclasses.field(default_factory=list)  # the unmodified outputs of a model
    unavailable: dict[Directory, str] = dataclasses.field(default_factory=dict)  # each path with its cause
    output_directories: set[Directory] = dataclasses.field(default_factory=set)  # those that a command wrote into


class _Entry(NamedTuple):
    name: str
    is_directory: bool
    is_link: bool = False
    is_regular: bool = True
    file_id: object = None
    error: str = ""


def fold_name(name: str) -> str:
    """Returns a key that is equal for names which differ only in letter case or Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def is_mesh(file: ListedFile) -> bool:
    return file.suffix.lower() in MESH_SUFFIXES


def list_files(root: epath.Path, skip: epath.Path | None = None, is_recursive: bool = True) -> Listing:
    """Lists the files under `root`, following links, except those in the directory `skip`."""
    if not root.exists():
        raise InputError(f"{root} does not exist")
    # A link that leads to the root or above it would repeat the tree, or add the root's siblings.
    excluded = [root] if is_bucket(root) else [root, *root.resolve().parents]
    walker = _Walker(is_recursive)
    walker.walk(root, (), {get_file_id(path) for path in (*excluded, *([skip] if skip else []))}, is_linked=False)
    return walker.listing


class _Walker:
    def __init__(self, is_recursive: bool) -> None:
        self.listing = Listing()
        self._is_recursive = is_recursive
        self._prediction_paths: set[Directory] = set()
        self._followed_links: set[tuple[object, str]] = set()

    def walk(self, path: epath.Path, directory: Directory, excluded_ids: set[object], is_linked: bool) -> None:
        entries = retry_io(lambda: _read_directory(path))
        names = {entry.name for entry in entries}
        predictions = list_predictions(path, names)
        self._prediction_paths.update((*directory, *name.split("/")) for name in predictions)
        if predictions or MANIFEST_FILE in names:
            self.listing.output_directories.add(directory)
        path_prefix = str(path / "_")[:-1]  # joining each name to `path` would take most of the time
        for entry in entries:
            if entry.name.startswith(HIDDEN_PREFIXES):
                continue
            if entry.is_directory:
                self._walk_child(path, entry, directory, excluded_ids, is_linked)
                continue
            stem, suffix = os.path.splitext(entry.name)
            file = ListedFile(
                path_prefix + entry.name,
                directory,
                stem,
                suffix,
                entry.file_id,
                is_linked or entry.is_link,
                entry.is_regular,
            )
            may_be_directory = not _FILE_SUFFIX.fullmatch(suffix.lower()) and suffix.lower() not in LABEL_SUFFIXES
            if entry.error and (is_mesh(file) or may_be_directory):
                self.listing.unavailable[*directory, entry.name] = entry.error
            if (*directory, entry.name) in self._prediction_paths:
                self.listing.predictions.append(file)
            else:
                (self.listing.meshes if is_mesh(file) else self.listing.other_files).append(file)

    def _walk_child(
        self, parent: epath.Path, entry: _Entry, directory: Directory, excluded_ids: set[object], is_linked: bool
    ) -> None:
        path = parent / entry.name
        directory_id = get_file_id(path)
        if not self._is_recursive or directory_id in excluded_ids:
            return
        if entry.is_link:  # following each link once keeps nested links from multiplying the paths
            link_id = get_file_id(parent), entry.name
            if link_id in self._followed_links:
                return
            self._followed_links.add(link_id)
        try:
            self.walk(path, (*directory, entry.name), excluded_ids | {directory_id}, is_linked or entry.is_link)
        except OSError as error:
            self.listing.unavailable[*directory, entry.name] = format_error(error)


def _read_directory(path: epath.Path) -> list[_Entry]:
    if is_bucket(path):
        return sorted(_Entry(*child) for child in list_bucket_directory(path).items())
    with os.scandir(path) as children:
        return sorted(map(_describe_entry, children), key=lambda entry: entry.name)


def _describe_entry(child: os.DirEntry[str]) -> _Entry:
    try:
        status = child.stat()
    except OSError as error:
        is_dangling = isinstance(error, FileNotFoundError) and child.is_symlink()
        cause = f"dangling link to {os.readlink(child.path)}" if is_dangling else format_error(error)
        return _Entry(child.name, is_directory=False, error=escape_filename(cause))
    # Some network file systems give unrelated files one inode number, so the size and time must agree too.
    file_id = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns) if status.st_ino else None
    return _Entry(child.name, stat.S_ISDIR(status.st_mode), child.is_symlink(), stat.S_ISREG(status.st_mode), file_id)
