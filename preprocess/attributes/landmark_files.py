"""Finds and reads the landmarks that belong to a mesh file."""

import csv
import os
import unicodedata
from collections.abc import Callable
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from etils import epath

from meshmae_preprocess.attributes import landmark_formats
from meshmae_preprocess.attributes.landmark_formats import Specimens
from meshmae_preprocess.attributes.landmark_tables import read_landmark_table
from meshmae_preprocess.attributes.landmarks import Landmarks
from meshmae_preprocess.errors import InputError, escape_filename, format_error, logger
from meshmae_preprocess.filesystem import list_directory
from meshmae_preprocess.io import MESH_SUFFIXES
from meshmae_preprocess.output_manifest import read_manifest

PARSERS: dict[str, Callable[[bytes], Specimens]] = {
    ".json": landmark_formats.parse_markups,
    ".fcsv": landmark_formats.parse_fcsv,
    ".pp": landmark_formats.parse_picked_points,
    ".pts": landmark_formats.parse_pts,
    ".tps": landmark_formats.parse_tps,
}
SIDECAR_SUFFIXES = (".mrk.json", ".fcsv", ".pp", "_picked_points.pp", ".pts", ".tps", ".csv")
TABLE_NAMES = ("landmarks.csv", "landmarks.tsv", "landmarks.xlsx")
MAX_FILE_BYTES = 2**26


def read_landmark_file(path: epath.PathLike) -> Specimens:
    """Reads a .mrk.json, .fcsv, .pp, .pts or .tps file, or a table.

    Returns:
        The landmarks of each specimen, by its name in the file; that is "" in the formats for one specimen.

    Raises:
        ValueError: If the file is invalid. The message names the file and the cause.
    """
    file = epath.Path(path)
    try:
        if (byte_count := file.stat().length) > MAX_FILE_BYTES:
            raise InputError(f"its {byte_count:,} bytes exceed the limit of {MAX_FILE_BYTES:,} for landmarks")
        parser = PARSERS.get(file.suffix.lower())
        return parser(file.read_bytes()) if parser else read_landmark_table(file)
    except InputError as error:
        raise InputError(f"{escape_filename(file.name)}: {error}") from error
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
        csv.Error,
        ElementTree.ParseError,
    ) as error:
        raise InputError(f"{escape_filename(file.name)} is no landmark file: {format_error(error)[:200]}") from error


class _Directory(NamedTuple):
    paths: dict[str, epath.Path]  # by folded name
    shared_landmarks: dict[str, list[tuple[epath.Path, Landmarks]]]  # from files of many specimens, by folded stem


class LandmarkFinder:
    """Lists each directory once, and reads its files of many specimens once."""

    def __init__(self) -> None:
        self._directories: dict[epath.Path, _Directory] = {}

    def read_landmarks(self, mesh_path: epath.PathLike) -> Landmarks | None:
        """Returns the landmarks beside a mesh, or None if it has none.

        They are in a file with the mesh's stem, or under that stem in a .tps file or in `landmarks.csv`.

        Raises:
            InputError: If such a file is invalid, or if two of them differ.
        """
        path = epath.Path(mesh_path)
        if path.parent not in self._directories:
            self._directories[path.parent] = _read_directory(path.parent)
        directory, stem = self._directories[path.parent], _fold_name(path.stem)
        sources = list(directory.shared_landmarks.get(stem, ()))
        for sidecar in filter(None, (directory.paths.get(stem + suffix) for suffix in SIDECAR_SUFFIXES)):
            specimens = read_landmark_file(sidecar)
            matches = [value for name, value in specimens.items() if len(specimens) == 1 or _get_stem(name) == stem]
            if not matches:
                raise InputError(
                    f"{escape_filename(sidecar.name)} has {len(specimens)} specimens, and none is named so"
                )
            sources.append((sidecar, matches[0]))
        sources.sort(key=lambda source: not source[1].space)  # a format that states its space comes first
        for other_path, other in sources[1:]:
            if not _are_landmarks_equal(sources[0][1], other):
                names = " and ".join(escape_filename(source.name) for source in (sources[0][0], other_path))
                raise InputError(f"{names} give it different landmarks; remove one")
        return sources[0][1] if sources and np.isfinite(sources[0][1].positions).any() else None


def _read_directory(directory: epath.Path) -> _Directory:
    children = list_directory(directory) if directory.exists() else []
    paths = {_fold_name(path.name): path for path in sorted(children) if not path.name.startswith(".")}
    mesh_stems = {_get_stem(name) for name in paths if name.endswith(MESH_SUFFIXES)}
    shared_landmarks: dict[str, list[tuple[epath.Path, Landmarks]]] = {}
    output_names = read_manifest(directory)  # the table of `register` goes stale when its user corrects a landmark
    for name, path in paths.items():
        is_shared = (name in TABLE_NAMES or name.endswith(".tps")) and os.path.splitext(name)[0] not in mesh_stems
        if is_shared and path.name not in output_names:
            specimens = read_landmark_file(path)
            if not mesh_stems.intersection(map(_get_stem, specimens)):
                logger.warning(f"skipped {path}: none of its specimens has the name of a mesh beside it")
            for specimen, landmarks in specimens.items():
                shared_landmarks.setdefault(_get_stem(specimen), []).append((path, landmarks))
    return _Directory(paths, shared_landmarks)


def _are_landmarks_equal(first: Landmarks, second: Landmarks) -> bool:
    """Allows for the rounding of a text format, and for a format without a space to be in either."""
    if first.positions.shape != second.positions.shape:
        return False
    tolerance = 1e-3 * np.abs(np.nan_to_num(first.positions)).max()
    return any(
        np.allclose(first.convert_to(space).positions, second.convert_to(space).positions, 0, tolerance, equal_nan=True)
        for space in ("LPS", "RAS")
    )


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()


def _get_stem(specimen: str) -> str:
    """Returns the folded stem of a specimen's name, which may be the path of its mesh."""
    name = _fold_name(specimen).replace("\\", "/").rpartition("/")[2]
    return os.path.splitext(name)[0] if name.endswith(MESH_SUFFIXES) else name
