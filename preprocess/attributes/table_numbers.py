"""Parses a table's numbers, with either decimal separator."""

import math
import re
import unicodedata
from collections.abc import Iterable

from meshmae_preprocess.attributes.label_columns import is_missing
from meshmae_preprocess.attributes.table_sheets import Cell

# These mean "no value" among numbers only: among texts, "-" and "none" can be classes.
MISSING_NUMBER_TOKENS = frozenset(("-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", ".", "none", "n.a.", "n.d.", "nd"))

_GROUP_SEPARATORS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?P<group>[{group}{_GROUP_SEPARATORS}])\d{{3}}(?:(?P=group)\d{{3}})*)"
        rf"(?:[{decimal}]\d*)?(?<![-+])(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for decimal, group in (".,", ",.")
}


def is_missing_number(cell: Cell) -> bool:
    return isinstance(cell, str) and (is_missing(cell) or cell.casefold() in MISSING_NUMBER_TOKENS)


def parse_number(cell: Cell) -> dict[str, float]:
    """Returns the finite value of `cell` for each decimal separator with which it is a number."""
    if not isinstance(cell, str):
        return dict.fromkeys(_NUMBER_PATTERNS, cell)
    # NFKC converts full-width digits and no-break spaces, but would also turn 10² into 102.
    if any(unicodedata.category(character) == "No" for character in cell):
        return {}
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    values = {}
    for decimal, pattern in _NUMBER_PATTERNS.items():
        if match := pattern.fullmatch(text):
            try:
                value = float(text.replace(match["group"] or " ", "").replace(decimal, "."))
            except ValueError:  # no digits
                continue
            if math.isfinite(value):
                values[decimal] = value
    return values


def find_decimal_separators(cells: Iterable[Cell]) -> set[str]:
    """Returns the decimal separators that the unambiguous numbers of a column have, or none for a column of text."""
    parsed_cells = [parse_number(cell) for cell in set(cells) if not is_missing_number(cell)]
    if 2 * sum(map(bool, parsed_cells)) < len(parsed_cells):
        return set()
    return {decimal for values in parsed_cells if len(values) == 1 for decimal in values}
