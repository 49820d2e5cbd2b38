"""Array access to the statements of a text file, with errors that quote the line."""

import codecs
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io.parsed_mesh import expand_ranges
from meshmae_preprocess.io.tokenizer import MAX_KEYWORD_LENGTH, tokenize_statements

type Selection = Int[np.ndarray, " selected"]  # Indices of statements.

REST_OF_LINE = re.compile(rb"\S*([^\r\n]*)")


class Statements(NamedTuple):
    """The non-empty lines of a text, each an optional keyword followed by values."""

    text: bytes
    keywords: Int[np.ndarray, " statements"]  # 0 for a statement without a keyword
    offsets: Int[np.ndarray, " statements"]  # into `text`
    value_starts: Int[np.ndarray, " statements"]  # into `values`
    value_counts: Int[np.ndarray, " statements"]
    values: Float[np.ndarray, " values"]
    is_number: Bool[np.ndarray, " values"]  # distinguishes `nan` from a token that does not parse

    def find(self, keyword: bytes) -> Int[np.ndarray, " matches"]:
        """Returns the indices of the statements that start with the lowercase `keyword`, in any letter case."""
        return np.flatnonzero(self.keywords == int.from_bytes(keyword[:MAX_KEYWORD_LENGTH]))

    def get_numbers(self, selection: Selection, counts: Selection, skip: int = 0) -> Float[np.ndarray, " numbers"]:
        """Concatenates `counts[i]` numbers of each selected statement, after its first `skip` values."""
        is_short = self.value_counts[selection] < counts + skip
        if is_short.any():
            index = int(selection[is_short.argmax()])
            raise self.make_error(index, "truncated file" if index == len(self.keywords) - 1 else "too few numbers")
        value_indices = expand_ranges(self.value_starts[selection] + skip, counts)
        is_number = self.is_number[value_indices]
        if not is_number.all():
            raise self.make_value_error(int(value_indices[is_number.argmin()]))
        return self.values[value_indices]

    def get_columns(self, selection: Selection, count: int) -> Float[np.ndarray, "selected columns"]:
        """Returns the first `count` numbers of each selected statement."""
        return self.get_numbers(selection, np.full(len(selection), count)).reshape(-1, count)

    def get_optional_columns(
        self, selection: Selection, count: int, skip: Selection | int
    ) -> Float[np.ndarray, "selected columns"]:
        """Returns `count` values after the first `skip` of each selected statement, or NaNs if it has fewer."""
        columns = np.full((len(selection), count), np.nan)
        is_present = self.value_counts[selection] >= skip + count
        starts = (self.value_starts[selection] + skip)[is_present]
        columns[is_present] = self.values[starts[:, None] + np.arange(count)]
        return columns

    def get_argument(self, index: int) -> str:
        """Returns the text between a statement's keyword and the end of its line."""
        match = REST_OF_LINE.match(self.text, self.offsets[index])
        assert match is not None
        return match[1].decode(errors="backslashreplace").strip()

    def is_numeric(self, index: int) -> bool:
        """Whether the statement exists and consists of numbers only."""
        if index >= len(self.keywords) or self.keywords[index]:
            return False
        return bool(self.is_number[self.value_starts[index] :][: self.value_counts[index]].all())

    def make_value_error(self, value_index: int) -> InputError:
        """Makes the error for a value that is not a number."""
        return self.make_error(int(np.searchsorted(self.value_starts, value_index, side="right")) - 1, "not a number")

    def make_error(self, index: int, cause: str) -> InputError:
        """Makes an error that quotes the statement and its line number."""
        offset = self.offsets[index]
        line = self.text[offset : offset + 80].splitlines()[0].decode(errors="replace")
        if re.search(r"\d,\d", line):
            cause = "decimal commas; export the file again with decimal points"
        line_number = max(self.text.count(b"\n", 0, offset), self.text.count(b"\r", 0, offset)) + 1
        return InputError(f"{cause} (line {line_number}: {line!r})")


def parse_statements(text: bytes, offset: int = 0, is_free_format: bool = False) -> Statements:
    """Tokenizes `text[offset:]`. In free format, every keyword starts a statement and line breaks are ignored."""
    if text.startswith(codecs.BOM_UTF8):
        offset = max(offset, len(codecs.BOM_UTF8))
    keywords, offsets, starts, values, is_number = tokenize_statements(
        np.frombuffer(text, np.uint8), offset, is_free_format
    )
    return Statements(text, keywords, offsets, starts, np.diff(starts, append=len(values)), values, is_number)
