"""CSV and TSV files in which users' names stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from etils import epath

from meshmae_preprocess.filesystem import write_atomically

FAILURES_FILE = "failures.tsv"
FAILURES_HEADER = ("file", "cause")
FORMULA_PREFIX = re.compile(r"\s*[=+@-]")
NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[+-]\d+)?")


def encode_table(rows: Iterable[Sequence[str]], file_name: str) -> bytes:
    """Returns `rows` as TSV if `file_name` ends in .tsv, and as CSV otherwise."""
    text = io.StringIO()
    writer = csv.writer(text, dialect=_get_dialect(file_name), lineterminator="\n")
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def decode_table(data: bytes, file_name: str) -> list[list[str]]:
    """Returns the rows that `encode_table` wrote. Their cells stay escaped, and encode to the same bytes."""
    return list(csv.reader(io.StringIO(data.decode(), newline=""), dialect=_get_dialect(file_name)))


def write_table(path: epath.Path, rows: Iterable[Sequence[str]]) -> None:
    write_atomically(path, encode_table(rows, path.name))


def write_failures(directory: epath.Path, failures: dict[str, str]) -> None:
    write_table(directory / FAILURES_FILE, [FAILURES_HEADER, *failures.items()])


def _get_dialect(file_name: str) -> str:
    return "excel-tab" if file_name.endswith(".tsv") else "excel"


def _escape_formula(cell: str) -> str:
    """Prefixes an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if FORMULA_PREFIX.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell) else cell
