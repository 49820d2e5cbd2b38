"""Finds a table's key column and header row, from the cells that name mesh files."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshmae_preprocess.attributes.table_numbers import parse_number
from meshmae_preprocess.attributes.table_sheets import Cell, Sheet, format_cell, format_column_letter
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import MESH_SUFFIXES, UNSUPPORTED_SUFFIXES

type Components = tuple[str, ...]

MAX_HEADER_ROWS = 50
MIN_CANDIDATE_FRACTION = 0.25  # of the files that the best column matches
MIN_TIE_FRACTION = 0.9

_FILE_HEADER = re.compile(r"(?:mesh|scan|model|stl|ply|obj)?(?:file|path|mesh)(?:name|path)?s?")
_ID_HEADER = re.compile(r".*(?:id|name)|key|specimen|sample|scan|model|part|subject|patient|case")
_INTEGER = re.compile(r"0*(\d+?)(?:[.,]0{1,2})?", re.ASCII)


class KeyColumn(NamedTuple):
    """A column in which some cells name files."""

    sheet: Sheet
    column_index: int
    matches: dict[int, list[int]]  # the indices of the files that each row names, by row index
    header_index: int | None

    @property
    def name(self) -> str:
        return "" if self.header_index is None else self.get_text(self.header_index)

    @property
    def file_count(self) -> int:
        return len({file_index for file_indices in self.matches.values() for file_index in file_indices})

    def get_text(self, row_index: int) -> str:
        return format_cell(get_cell(self.sheet.rows[row_index], self.column_index))


class FileIndex:
    """Finds files by the trailing components of their paths, with the most exact spelling that matches any."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files = [unicodedata.normalize("NFC", file) for file in files]
        self._by_path: dict[Components, list[int]] = collections.defaultdict(list)
        self._by_directory: dict[Components, list[int]] = collections.defaultdict(list)
        self._depths = []
        for index, file in enumerate(files):
            path = _fold_path(os.path.splitext(file)[0])
            self._depths.append(len(path))
            for start in range(len(path)):
                self._by_path[path[start:]].append(index)
                for end in range(start + 1, len(path)):
                    self._by_directory[path[start:end]].append(index)

    def find_files(self, text: str) -> list[int]:
        """Returns the indices of the files that a cell names. More than one means that it is ambiguous."""
        text = text.strip("'\"").replace("\\", "/")
        stem, suffix = os.path.splitext(text)
        matches = self._find_by_path(_fold_path(text))
        if suffix.lower() in MESH_SUFFIXES or suffix.lower() in UNSUPPORTED_SUFFIXES:
            matches = self._find_by_path(_fold_path(stem)) or matches
        else:
            stem, suffix = text, ""
        if not matches:  # One directory for each specimen, as in `patient7/scan.stl`.
            matches = self._by_directory.get(_fold_path(text), [])
            return matches if len(matches) == 1 else []
        for transform in (str.lower, str) if len(matches) > 1 else ():
            for part, expected in ((1, suffix), (0, stem.rpartition("/")[2])):
                parts = [os.path.splitext(os.path.basename(self._files[index]))[part] for index in matches]
                pairs = zip(matches, parts, strict=True)
                matches = [index for index, actual in pairs if transform(actual) == transform(expected)] or matches
        # A whole relative path is more exact than the end of a longer one.
        return [index for index in matches if suffix and self._files[index] == text] or matches

    def _find_by_path(self, path: Components) -> list[int]:
        if matches := self._by_path.get(path):
            return matches
        for start in range(1, len(path)):  # The cell may be absolute, or relative to a directory above the root.
            matches = [
                index for index in self._by_path.get(path[start:], ()) if self._depths[index] == len(path) - start
            ]
            if matches:
                return matches
        return []


def get_cell(row: Sequence[Cell], column_index: int) -> Cell:
    return row[column_index] if column_index < len(row) else ""


def fold_text(text: str) -> str:
    """Returns `text` without the differences of letter case, character width and white space."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold_column_name(name: str) -> str:
    return re.sub(r"[\s_.-]", "", fold_text(name))


def find_key_column(sheets: Sequence[Sheet], files: Sequence[str]) -> KeyColumn:
    """Returns the column that names `files`, in the first sheet that names the most of them.

    Raises:
        InputError: If there is none, or if two columns are plausible and assign different rows.
    """
    file_index = FileIndex(files)
    best_columns = [
        _select_key_column(candidates) for sheet in sheets if (candidates := list(_list_candidates(sheet, file_index)))
    ]
    if not best_columns:
        rows = [row for sheet in sheets for row in sheet.rows if any(cell != "" for cell in row)]
        last_row = ", ".join(map(format_cell, rows[-1])) if rows else ""
        raise InputError(
            f"no column names the meshes, such as {next(iter(files), '')!r}; "
            + (f"the last row is {last_row[:100]!r}" if len(rows) > 1 else "the table has no rows below its header")
        )
    return max(best_columns, key=lambda column: column.file_count)


def _fold_path(text: str) -> Components:
    """Splits a path, and removes what a spreadsheet or its user changes: letter case and a number's leading zeros."""
    components = (component for component in fold_text(text).split("/") if component not in ("", ".", ".."))
    return tuple(match[1] if (match := _INTEGER.fullmatch(component)) else component for component in components)


def _list_candidates(sheet: Sheet, file_index: FileIndex) -> Iterator[KeyColumn]:
    matches: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
    for row_index, row in enumerate(sheet.rows):
        for column_index, cell in enumerate(row):
            if cell != "" and (file_indices := file_index.find_files(format_cell(cell))):
                matches[column_index][row_index] = file_indices
    for column_index in sorted(matches):
        column = KeyColumn(sheet, column_index, matches[column_index], None)
        yield column._replace(header_index=_find_header(column))


def _select_key_column(candidates: list[KeyColumn]) -> KeyColumn:
    """Chooses among a sheet's columns. If the file names are numbers, a row counter or an age also matches."""
    min_count = MIN_CANDIDATE_FRACTION * max(column.file_count for column in candidates)
    candidates = [column for column in candidates if column.file_count >= min_count]
    for is_preferred in (
        lambda column: not all(parse_number(column.get_text(row_index)) for row_index in column.matches),
        lambda column: _FILE_HEADER.fullmatch(fold_column_name(column.name)),
    ):
        candidates = list(filter(is_preferred, candidates)) or candidates
    # pandas and R write their row counter under an empty header.
    best = max(candidates, key=lambda column: (column.file_count * (1 if column.name else 0.5), _has_id_header(column)))
    for other in candidates:
        is_unique = other.file_count >= MIN_TIE_FRACTION * len(other.matches)
        is_tied = other.name and is_unique and other.file_count >= MIN_TIE_FRACTION * best.file_count
        is_plausible = is_tied or (_has_id_header(other) and not _has_id_header(best))
        row_index = next((row for row, files in other.matches.items() if best.matches.get(row, files) != files), None)
        if is_plausible and row_index is not None:
            first, second = (
                f"{column.name or format_column_letter(column.column_index)!r} ({column.get_text(row_index)!r})"
                for column in (best, other)
            )
            raise InputError(
                f"ambiguous key: in row {row_index + 1}, the columns {first} and {second} name different meshes; "
                "rename the key column to `file`"
            )
    return best


def _has_id_header(column: KeyColumn) -> bool:
    return _ID_HEADER.fullmatch(fold_column_name(column.name)) is not None


def _find_header(column: KeyColumn) -> int | None:
    """Returns the index of the header among the rows above the data, which may also be titles, notes and units."""
    rows = column.sheet.rows
    sample_indices = list(column.matches)[:200]
    data_cells = {pair for row_index in sample_indices for pair in enumerate(rows[row_index]) if pair[1] != ""}
    key_patterns = {re.sub(r"\d+", "0", column.get_text(row_index)) for row_index in sample_indices}
    scores = {}
    for row_index, row in enumerate(rows[: min(sample_indices[0], MAX_HEADER_ROWS)]):
        key = column.get_text(row_index)
        if re.sub(r"\d+", "0", key) in key_patterns or key.lower().endswith(MESH_SUFFIXES):
            break  # the row of a mesh that is not among the files
        if names := {cell for index, cell in enumerate(row) if cell != "" and (index, cell) not in data_cells}:
            folded_key = fold_column_name(key)
            scores[row_index] = (
                len(names) + 2 * bool(_FILE_HEADER.fullmatch(folded_key)),
                sum(not parse_number(name) for name in names),
                bool(_ID_HEADER.fullmatch(folded_key)),
                row_index > 0 and all(cell == "" for cell in rows[row_index - 1]),
            )
    return max(scores, key=scores.__getitem__, default=None)
