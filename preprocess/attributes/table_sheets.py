"""Reads the cells of a CSV, TSV or spreadsheet file. Libraries determine its encoding, delimiter and format."""

import csv
import datetime
import io
import re
import unicodedata
import zipfile
from typing import NamedTuple

from etils import epath

from meshmae_preprocess.errors import InputError, retry_io
from meshmae_preprocess.io.limits import SizeLimitError, check_decoded_size

type Cell = str | float  # A float is a workbook's numeric cell, which has no decimal separator to interpret.

MAX_TABLE_BYTES = 2**28
MAX_SHEET_CELLS = 20_000_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
DELIMITERS = (",", ";", "\t", "|")
DIALECT_SAMPLE_LINES = 60

_INVISIBLE_CHARACTERS = re.compile("[\u200b\u200e\u200f\ufeff]")


class Sheet(NamedTuple):
    name: str  # "" for a text file
    rows: list[list[Cell]]  # `rows[0]` is row 1 of the spreadsheet; an empty cell is ""
    delimiter: str  # "" for a workbook


def read_sheets(path: epath.Path) -> list[Sheet]:
    """Returns the visible sheets of a workbook, or the one sheet of a text file."""
    if not path.exists() or path.is_dir():
        raise InputError("no such file")
    if (byte_count := path.stat().length) > MAX_TABLE_BYTES:
        raise SizeLimitError(f"{byte_count:,} bytes exceed the limit of {MAX_TABLE_BYTES:,} for a table")
    data = retry_io(path.read_bytes)
    if not data.strip():
        raise InputError("the file is empty")
    return _parse_workbook(data) if path.suffix.lower() in WORKBOOK_SUFFIXES else [_parse_text(data)]


def format_cell(cell: Cell) -> str:
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")


def format_column_letter(index: int) -> str:
    """Returns the spreadsheet's name of the column `index`: A for 0, and AA for 26."""
    return (format_column_letter(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _parse_text(data: bytes) -> Sheet:
    import chardet
    import clevercsv

    encoding = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data))["encoding"]
    if encoding is None:
        raise InputError(
            f"the file has binary data or NUL bytes; a table is CSV, TSV or one of {', '.join(WORKBOOK_SUFFIXES)}"
        )
    text = data.decode(encoding, "backslashreplace").replace("\0", "")
    lines = io.StringIO(text, newline="").readlines()
    sample = "\n".join(line.rstrip("\r\n") for line in lines[:DIALECT_SAMPLE_LINES])
    dialect = clevercsv.Detector().detect(sample, delimiters=DELIMITERS)
    delimiter = dialect.delimiter if dialect and dialect.delimiter else ","
    rows: list[list[Cell]] = []
    try:
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            rows.append([_normalize_text(cell) for cell in row])
    except csv.Error as error:
        raise InputError(f"row {len(rows) + 1} has an unbalanced quotation mark ({error})") from error
    return Sheet("", rows, delimiter)


def _parse_workbook(data: bytes) -> list[Sheet]:
    import python_calamine as calamine

    sheets = []
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            check_decoded_size(sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).filelist), len(data))
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        for metadata in workbook.sheets_metadata:
            if (
                metadata.visible != calamine.SheetVisibleEnum.Visible
                or metadata.typ != calamine.SheetTypeEnum.WorkSheet
            ):
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            if sheet.end and (cell_count := (sheet.end[0] + 1) * (sheet.end[1] + 1)) > MAX_SHEET_CELLS:
                raise SizeLimitError(
                    f"sheet {metadata.name!r} spans {cell_count:,} cells, more than the limit of {MAX_SHEET_CELLS:,}"
                )
            values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            rows = [[_convert_value(getattr(value, "value", value)) for value in row] for row in values]
            # A value that is merged over several rows, such as a specimen's genus, belongs to each of them.
            for (first_row, column), (last_row, _) in sheet.merged_cell_ranges:
                for row in rows[first_row + 1 : last_row + 1]:
                    row[column : column + 1] = rows[first_row][column : column + 1]
            sheets.append(Sheet(metadata.name, rows, ""))
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"not a readable workbook ({error!s:.200})") from error
    return sheets


def _convert_value(value: object) -> Cell:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return float(value)
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else _normalize_text(str(value))


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", text)).strip()
