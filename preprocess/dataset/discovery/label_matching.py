"""Pairs label files with meshes by their names and directories."""

import collections
import enum
import functools
import itertools
import re
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from meshmae_preprocess.attributes.label_files import EDGE_SUFFIX, LABEL_SUFFIXES
from meshmae_preprocess.dataset.discovery.directory_names import SPLITS, get_keyword, parse_split_name
from meshmae_preprocess.dataset.discovery.listing import Directory, ListedFile, fold_name

_LABEL_WORD = (
    r"(?:(?:face|vertex|point|part)[-_. ]?)?(?:labels?|seg(?:mentations?|s)?|gt|ground[-_ ]?truth|annotations?|parts)"
)
_LABEL_NAME = re.compile(_LABEL_WORD)
_LABEL_AFFIX = re.compile(rf"^{_LABEL_WORD}[-_. ]|[-_. ]{_LABEL_WORD}$")
_MESH_AFFIX = re.compile(r"^(?:mesh|model|scan)[-_. ]|[-_. ](?:mesh|model|scan)$")


class Precedence(enum.IntEnum):
    """Of several label sources of one mesh, those with the lowest value are read."""

    BESIDE_MESH = enum.auto()
    LABEL_DIRECTORY = enum.auto()
    OTHER_DIRECTORY = enum.auto()
    EDGE_FILE = enum.auto()
    EMBEDDED = enum.auto()
    FACE_COLORS = enum.auto()


class LabelMatch(NamedTuple):
    """A file whose name says that it describes a mesh. It may still contain something other than labels."""

    file: ListedFile
    precedence: Precedence
    affix: str  # the part of its stem that the mesh's stem lacks, such as "_labels"
    directories: Directory  # the components of its directory that the path of no mesh has
    rival: ListedFile | None = None  # a mesh in another directory that the file matches equally well

    @property
    def pattern(self) -> str:
        """The form of the file's name, such as `gt/*_labels.txt`."""
        stem = f"{self.affix}*" if self.affix[-1:] in tuple("-_. ") else f"*{self.affix}"
        return "/".join((*self.directories, stem + self.file.suffix.lower()))

    @property
    def selectors(self) -> set[str]:
        """The values of `--label-source` that select the file."""
        suffix = self.file.suffix
        names = (self.pattern, *self.directories, "/".join(self.directories), self.affix, self.affix + suffix, suffix)
        return {fold_selector(name) for name in names} - {""}


def fold_selector(name: str) -> str:
    return fold_name(name).strip("*-_./ ")


def is_label_directory(name: str) -> bool:
    return _LABEL_NAME.fullmatch(get_keyword(name)) is not None or _LABEL_AFFIX.search(fold_name(name)) is not None


def match_label_files(
    meshes: Sequence[ListedFile], other_files: Sequence[ListedFile], source: str = ""
) -> dict[ListedFile, list[LabelMatch]]:
    """Returns the candidate label files of each mesh. `source` may be an unusual suffix, such as `_v2` or `.lab`."""
    source = fold_selector(source)
    candidates = [
        file for file in other_files if file.suffix.lower() in (*LABEL_SUFFIXES, f".{source}") and file.is_regular
    ]
    matches: dict[ListedFile, list[LabelMatch]] = collections.defaultdict(list)
    if candidates:
        index = _MeshIndex(meshes, {file.directory for file in candidates})
        for file in candidates:
            for mesh, match in index.match_file(file, source):
                matches[mesh].append(match)
    return dict(matches)


@functools.lru_cache(2**12)
def _get_directory_key(name: str) -> str:
    """Returns a key that is equal for corresponding directories of two trees, such as `Train` and `train_labels`."""
    split_name = parse_split_name(_LABEL_AFFIX.sub("", fold_name(name)))
    return split_name.split if split_name and not split_name.needs_train_sibling else fold_name(name)


def _list_stem_readings(file: ListedFile, source: str) -> Iterator[tuple[str, str]]:
    """Yields each mesh stem that a label file may refer to, with the affix that it adds, most literal first."""
    stem = fold_name(file.stem)
    yield stem, ""
    if affix := _LABEL_AFFIX.search(stem):
        yield stem[: affix.start()] + stem[affix.end() :], affix[0]
    custom_affix = re.escape(source.removesuffix(file.suffix.lower()))
    if source and (affix := re.search(rf"[-_. ]?{custom_affix}$", stem)):
        yield stem[: affix.start()], affix[0]


class _MeshIndex:
    """Finds the meshes with a given stem in a directory, or in a tree that corresponds to it."""

    def __init__(self, meshes: Sequence[ListedFile], label_directories: Set[Directory]) -> None:
        self._by_directory: dict[Directory, list[ListedFile]] = collections.defaultdict(list)
        self._by_stem: dict[tuple[Directory, str], list[ListedFile]] = collections.defaultdict(list)
        for mesh in meshes:
            self._by_directory[mesh.directory].append(mesh)
            stem = fold_name(mesh.stem)
            for alias in {stem, stem + mesh.suffix.lower(), _MESH_AFFIX.sub("", stem)}:
                self._by_stem[mesh.directory, alias].append(mesh)
        self._directory_keys = {path: frozenset(map(_get_directory_key, path)) for path in self._by_directory}
        self._all_keys = frozenset().union(*self._directory_keys.values())
        if not self._all_keys.isdisjoint(SPLITS):  # labels under `test` never describe a mesh under `train`
            self._all_keys |= frozenset(SPLITS)
        mesh_ancestors = {path[:depth] for path in self._by_directory for depth in range(len(path) + 1)}
        # The directories without meshes, such as `labels`, whose children repeat those of the meshes.
        self._mirror_roots = {
            path[:depth]
            for path in label_directories - self._by_directory.keys()
            for depth, name in enumerate(path)
            if path[:depth] not in mesh_ancestors and _get_directory_key(name) in self._all_keys
        }
        self._directories_by_stem: dict[tuple[str, str], list[Directory]] = collections.defaultdict(list)
        self._cached_searches: dict[tuple[str, frozenset[str]], list[Directory]] = {}

    def match_file(self, file: ListedFile, source: str) -> Iterator[tuple[ListedFile, LabelMatch]]:
        readings = list(_list_stem_readings(file, source))
        is_per_edge = file.suffix.lower() == EDGE_SUFFIX
        for stem, affix in readings:
            if meshes := self._select_meshes(file, file.directory, stem):
                match = LabelMatch(file, Precedence.EDGE_FILE if is_per_edge else Precedence.BESIDE_MESH, affix, ())
                yield from ((mesh, match) for mesh in meshes)
                return

        neighbors = self._by_directory.get(file.directory, [])
        if _LABEL_NAME.fullmatch(fold_name(file.stem)) and len(neighbors) == 1:  # `mesh.obj` beside `labels.txt`
            yield neighbors[0], LabelMatch(file, Precedence.LABEL_DIRECTORY, f"_{fold_name(file.stem)}", ())
            return

        keys = frozenset(map(_get_directory_key, file.directory)) & self._all_keys
        # In a mirrored tree, `labels/horse` describes no mesh under `cat`, even if there is no directory of horses.
        keys |= {
            _get_directory_key(name)
            for depth, name in enumerate(file.directory)
            if file.directory[:depth] in self._mirror_roots
        }
        own_directories = tuple(name for name in file.directory if fold_name(name) not in keys)
        precedence = Precedence.OTHER_DIRECTORY
        if is_per_edge or any(map(is_label_directory, own_directories)):
            precedence = Precedence.EDGE_FILE if is_per_edge else Precedence.LABEL_DIRECTORY
        for stem, affix in readings:
            if directories := self._find_directories(stem, keys):
                rival = self._by_stem[directories[1], stem][0] if len(directories) > 1 else None
                match = LabelMatch(file, precedence, affix, own_directories, rival)
                yield from ((mesh, match) for mesh in self._select_meshes(file, directories[0], stem))
                return

    def _select_meshes(self, file: ListedFile, directory: Directory, stem: str) -> list[ListedFile]:
        """Returns the meshes with `stem`. Of `a.obj` and `A.obj`, the file `a.seg` gets only the first."""
        meshes = self._by_stem.get((directory, stem), [])
        if len(meshes) < 2:
            return meshes
        literal_matches = [mesh for mesh in meshes if fold_name(mesh.stem) == stem] or meshes
        return [mesh for mesh in literal_matches if mesh.stem in file.stem] or literal_matches

    def _find_directories(self, stem: str, keys: frozenset[str]) -> list[Directory]:
        """Returns up to two directories that have a mesh with `stem`, and a component for each of `keys`."""
        if not self._directories_by_stem:  # most datasets have all labels beside their meshes, and never need it
            for directory, alias in self._by_stem:
                for key in ("", *self._directory_keys[directory]):
                    self._directories_by_stem[alias, key].append(directory)
        if (stem, keys) not in self._cached_searches:
            shortest = min((self._directories_by_stem.get((stem, key), []) for key in ("", *keys)), key=len)
            matching = (directory for directory in shortest if keys <= self._directory_keys[directory])
            self._cached_searches[stem, keys] = list(itertools.islice(matching, 2))
        return self._cached_searches[stem, keys]
