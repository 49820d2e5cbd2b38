"""A user's CSV, TSV or xlsx table with a row for each mesh, joined to the meshes' files."""

import collections
import os
import re
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from meshmae_preprocess.attributes.label_columns import is_missing
from meshmae_preprocess.attributes.table_keys import KeyColumn, find_key_column, fold_column_name, fold_text, get_cell
from meshmae_preprocess.attributes.table_numbers import find_decimal_separators, is_missing_number, parse_number
from meshmae_preprocess.attributes.table_sheets import Cell, format_cell, format_column_letter, read_sheets
from meshmae_preprocess.errors import InputError, escape_filename, format_count

MAX_LISTED_ITEMS = 10
MAX_LISTED_COLUMNS = 50

_BRACKETED_SUFFIX = re.compile(r"\s*[(\[][^(\[]*[)\]]$")  # a unit, or the letter of a repeated column
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0")


class Table:
    """The cells of a table, in the order of the files that `read_table` received.

    Attributes:
        path: The table's file.
        key_column: The name of the column that names the files.
        columns: The names of all columns. An unnamed or repeated one includes its letter, as in "mass (column D)".
        row_numbers: Each file's row as a spreadsheet numbers it, or 0 if it has none.
        unmatched_files: The files without a row.
        unmatched_rows: The row number and key of each row that names no file.
    """

    def __init__(self, path: epath.Path, key: KeyColumn, files: Sequence[str]) -> None:
        if key.header_index is None:
            raise InputError(f"no header above row {min(key.matches) + 1}; add a row that names the columns")
        self.path = path
        self._sheet = key.sheet
        self._data_rows = key.sheet.rows[key.header_index + 1 :]
        _check_row_lengths(key, key.header_index)
        self._column_indices = _name_columns(key, key.header_index)
        self.columns = tuple(self._column_indices)
        self.key_column = next(name for name, index in self._column_indices.items() if index == key.column_index)
        self.row_numbers = _assign_rows(key, files)
        self.unmatched_files = tuple(file for file, row in zip(files, self.row_numbers, strict=True) if not row)
        self.unmatched_rows = tuple(
            (row_index + 1, key.get_text(row_index))
            for row_index, row in enumerate(self._data_rows, key.header_index + 1)
            if row_index not in key.matches and any(cell != "" for cell in row)
        )

    def describe(self) -> list[str]:
        """Returns lines that tell the user the key column, and which rows and files are unmatched."""
        sheet = f" of sheet {self._sheet.name!r}" if self._sheet.name else ""
        matched_count, file_count = np.count_nonzero(self.row_numbers), len(self.row_numbers)
        lines = [
            f"{self.path}: column {self.key_column!r}{sheet} names {matched_count:,} of "
            + format_count(file_count, "mesh", "meshes")
        ]
        if self.unmatched_rows:
            rows = [f"row {number} ({key!r})" for number, key in self.unmatched_rows]
            lines.append(f"{format_count(len(rows), 'row')} without a mesh: {_format_list(rows)}")
        if files := list(map(escape_filename, self.unmatched_files)):
            lines.append(f"{format_count(len(files), 'mesh', 'meshes')} without a row: {_format_list(files)}")
        return lines

    def has_column(self, name: str) -> bool:
        return bool(self._match_columns(name))

    def find_columns(self, text: str) -> tuple[str, ...]:
        """Returns the exact names of the columns in the comma-separated `text`. A name may contain commas itself."""
        parts, names = text.split(","), []
        while parts:
            count = next((count for count in range(len(parts), 1, -1) if self.has_column(",".join(parts[:count]))), 1)
            name, parts = ",".join(parts[:count]), parts[count:]
            if name.strip():
                names.append(self._find_column(name))
        return tuple(dict.fromkeys(names))

    def get_texts(self, column: str, ignore_case: bool = False) -> list[str]:
        """Returns each file's cell, or "" if it is empty, a marker such as NA, or the file has no row.

        Args:
            column: A column's name.
            ignore_case: Whether to return lower case. Otherwise two spellings of one value raise an InputError,
                since "Male" and "male" are one class, but the genotypes "Aa" and "aa" are two.
        """
        texts = ["" if is_missing(text) else text for text in map(format_cell, self._get_cells(column))]
        texts = [match[1] if (match := _WHOLE_NUMBER.fullmatch(text)) else text for text in texts]
        folded_texts = [fold_text(text).rstrip(".") or text for text in texts]
        if ignore_case:
            return folded_texts
        first_indices: dict[str, int] = {}
        for index, folded_text in enumerate(folded_texts):
            first_index = first_indices.setdefault(folded_text, index)
            if texts[first_index] != texts[index]:
                cause = f"but row {self.row_numbers[first_index]} has {texts[first_index]!r}"
                raise self._make_error(column, index, f"{cause}; spell them identically, or give them distinct names")
        return texts

    def get_numbers(self, column: str) -> Float[np.ndarray, " files"]:
        """Returns each file's number, or NaN if its cell is empty, a marker such as NA, or the file has no row."""
        numbers = np.full(len(self.row_numbers), np.nan)
        separators = None
        for index, cell in enumerate(self._get_cells(column)):
            if is_missing_number(cell):
                continue
            values = parse_number(cell)
            if not values:
                raise self._make_error(column, index, "which is not a finite number")
            if len(set(values.values())) > 1:
                separators = separators or self._find_decimal_separators(column)
                # A program that writes 1.234 between commas means a decimal point.
                decimals = separators | ({"."} if self._sheet.delimiter == "," and "." in str(cell) else set())
                if len(decimals) != 1:
                    cause = "which can be {:g} or {:g}".format(*sorted(values.values(), key=abs))
                    raise self._make_error(column, index, f"{cause}; save the table as xlsx, or add a decimal digit")
                values = {decimal: values[decimal] for decimal in decimals}
            numbers[index] = next(iter(values.values()))
        return numbers

    def is_numeric(self, column: str) -> bool:
        """Returns whether most of the files' values are numbers. `get_numbers` rejects any other as a typing error."""
        cells = [cell for cell in self._get_cells(column) if not is_missing_number(cell)]
        return 2 * sum(bool(parse_number(cell)) for cell in cells) > len(cells)

    def _match_columns(self, name: str) -> list[str]:
        if name.strip() in self.columns:
            return [name.strip()]
        folded_name = fold_column_name(name)
        return [column for column in self.columns if fold_column_name(column) == folded_name] or [
            column for column in self.columns if fold_column_name(_BRACKETED_SUFFIX.sub("", column)) == folded_name
        ]

    def _find_column(self, name: str) -> str:
        matches = self._match_columns(name)
        if len(matches) == 1:
            return matches[0]
        columns = _format_list(list(map(repr, matches or self.columns)), MAX_LISTED_COLUMNS)
        if matches:
            raise InputError(f"{self.path}: the column name {name.strip()!r} is ambiguous; use one of {columns}")
        raise InputError(f"{self.path} has no column {name.strip()!r}; its columns are {columns}")

    def _get_cells(self, column: str) -> list[Cell]:
        index = self._column_indices[self._find_column(column)]
        return [get_cell(self._sheet.rows[number - 1], index) if number else "" for number in self.row_numbers.tolist()]

    def _find_decimal_separators(self, column: str) -> set[str]:
        """Returns the separators of the unambiguous numbers in `column` or, if it has none, in the other columns."""

        def find_separators(name: str) -> set[str]:
            return find_decimal_separators(get_cell(row, self._column_indices[name]) for row in self._data_rows)

        other_columns = (name for name in self.columns if name != self.key_column)
        return find_separators(self._find_column(column)) or set().union(*map(find_separators, other_columns))

    def _make_error(self, column: str, file_index: int, cause: str) -> InputError:
        text = format_cell(self._get_cells(column)[file_index])
        location = f"row {self.row_numbers[file_index]} of column {self._find_column(column)!r}"
        return InputError(f"{self.path}: {location} has {text[:80]!r}, {cause}")


def read_table(path: str | os.PathLike, files: Sequence[str]) -> Table:
    """Reads the table at `path`, and matches its rows to `files`, the meshes' relative paths with their suffixes.

    Raises:
        InputError: If the file is unreadable, no column names the files, or a key is ambiguous.
    """
    table_path = epath.Path(path)
    try:
        return Table(table_path, find_key_column(read_sheets(table_path), files), files)
    except InputError as error:
        raise InputError(f"{table_path}: {error}") from error


def _check_row_lengths(key: KeyColumn, header_index: int) -> None:
    """Rejects a row in which an unquoted delimiter has shifted the cells."""
    header_length = len(key.sheet.rows[header_index])
    for row_index in key.matches:
        row = key.sheet.rows[row_index]
        if any(cell != "" for cell in row[header_length:]):
            raise InputError(
                f"row {row_index + 1} ({key.get_text(row_index)!r}) has {len(row)} cells, but the header in row "
                f"{header_index + 1} has {header_length}; quote each value that contains {key.sheet.delimiter!r}"
            )


def _name_columns(key: KeyColumn, header_index: int) -> dict[str, int]:
    """Returns the index of each column that has a header or a value, by its unique name."""
    headers = [" ".join(format_cell(cell).split()) for cell in key.sheet.rows[header_index]]
    counts = collections.Counter(headers)
    indices = {}
    for index, header in enumerate(headers):
        letter = f"column {format_column_letter(index)}"
        if header:
            indices[header if counts[header] == 1 else f"{header} ({letter})"] = index
        elif any(get_cell(key.sheet.rows[row_index], index) != "" for row_index in key.matches):
            indices[letter] = index
    return indices


def _assign_rows(key: KeyColumn, files: Sequence[str]) -> Int[np.ndarray, " files"]:
    """Returns each file's row number. An exact copy of a row is ignored."""
    row_numbers = np.zeros(len(files), np.int64)
    for row_index, file_indices in key.matches.items():
        row = f"row {row_index + 1} ({key.get_text(row_index)!r})"
        if len(file_indices) > 1:
            names = _format_list([repr(files[index]) for index in file_indices])
            raise InputError(f"ambiguous key: {row} names {names}; give the path and suffix of one")
        earlier_index = int(row_numbers[file_indices[0]]) - 1
        if earlier_index < 0:
            row_numbers[file_indices[0]] = row_index + 1
        elif key.sheet.rows[earlier_index] != key.sheet.rows[row_index]:
            raise InputError(
                f"ambiguous key: row {earlier_index + 1} ({key.get_text(earlier_index)!r}) and {row} both name "
                f"{files[file_indices[0]]!r}; keep one row for each mesh"
            )
    return row_numbers


def _format_list(items: Sequence[str], max_count: int = MAX_LISTED_ITEMS) -> str:
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")
