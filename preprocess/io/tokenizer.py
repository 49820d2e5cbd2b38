"""Numba kernels that split text into tokens and parse numbers, for all text formats."""

import math

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from meshmae_preprocess.geometry.kernels import inline_kernel, kernel

type Bytes = UInt8[np.ndarray, " bytes"]
type PerStatement = Int[np.ndarray, " statements"]

NEWLINE, RETURN, SPACE, HASH, BACKSLASH, SLASH, PLUS, MINUS, POINT, ZERO, NINE, OPEN_PARENTHESIS = b"\n\r #\\/+-.09("
LOWER_A, LOWER_D, LOWER_E, LOWER_Z = b"adez"
LOWERCASE_BIT = 0x20
MAX_KEYWORD_LENGTH = 7  # The number of characters that fit in a positive int64.
NAN, INF, INFINITY = (int.from_bytes(token[:MAX_KEYWORD_LENGTH]) for token in (b"nan", b"inf", b"infinity"))
MAX_MANTISSA = 10**17  # One more digit still fits in an int64.
POWERS_OF_TEN = 10.0 ** np.arange(301)


@inline_kernel
def _is_line_break(byte: int) -> bool:
    return byte in (NEWLINE, RETURN)


@inline_kernel
def _is_letter(byte: int) -> bool:
    return LOWER_A <= byte | LOWERCASE_BIT <= LOWER_Z


@inline_kernel
def _encode_keyword(text: Bytes, start: int, end: int) -> int:
    """Packs the token's first characters, in lowercase, into an integer."""
    code = 0
    for offset in range(start, min(end, start + MAX_KEYWORD_LENGTH)):
        code = code << 8 | int(text[offset]) | LOWERCASE_BIT
    return code


@inline_kernel
def _parse_digits(text: Bytes, offset: int, end: int, value: int) -> tuple[int, int, int]:
    """Appends digits to `value` while they fit. Returns it, the number appended, and the offset after all digits."""
    digit_count = 0
    while offset < end and ZERO <= text[offset] <= NINE:
        if value < MAX_MANTISSA:
            value = 10 * value + (text[offset] - ZERO)
            digit_count += 1
        offset += 1
    return value, digit_count, offset


@inline_kernel
def _parse_sign(text: Bytes, offset: int, end: int) -> tuple[int, int]:
    if offset < end and (text[offset] == MINUS or text[offset] == PLUS):
        return (-1 if text[offset] == MINUS else 1), offset + 1
    return 1, offset


@inline_kernel
def _parse_non_finite(text: Bytes, start: int, end: int) -> tuple[float, bool]:
    """Parses `nan`, `nan(ind)`, `inf`, `infinity`, and the `1.#QNAN`, `1.#IND` and `1.#INF` of older Windows."""
    if end - start >= 6 and text[start + 1] == POINT and text[start + 2] == HASH:
        return (math.inf if _encode_keyword(text, start + 3, start + 6) == INF else math.nan), True
    if end - start > 3 and text[start + 3] == OPEN_PARENTHESIS:
        end = start + 3
    keyword = _encode_keyword(text, start, end)
    if keyword in (INF, INFINITY):
        return math.inf, True
    return math.nan, keyword == NAN


@inline_kernel
def _parse_number(text: Bytes, start: int, end: int) -> tuple[float, bool]:
    """Returns the token's value and whether it is a number. A slash ends it, as in the OBJ corner `7/2/5`."""
    sign, digits_start = _parse_sign(text, start, end)
    mantissa, digit_count, offset = _parse_digits(text, digits_start, end, 0)
    exponent = offset - digits_start - digit_count
    if offset < end and text[offset] == POINT:
        mantissa, decimal_count, offset = _parse_digits(text, offset + 1, end, mantissa)
        exponent -= decimal_count
        digit_count += decimal_count
    if offset < end and text[offset] | LOWERCASE_BIT in (LOWER_E, LOWER_D):  # Fortran writes 1.0D+00.
        exponent_sign, offset = _parse_sign(text, offset + 1, end)
        magnitude, exponent_digit_count, offset = _parse_digits(text, offset, end, 0)
        exponent += exponent_sign * magnitude
        digit_count = min(digit_count, exponent_digit_count)
    if digit_count == 0 or (offset < end and text[offset] != SLASH):
        value, is_number = _parse_non_finite(text, digits_start, end)
        return sign * value, is_number
    power_of_ten = POWERS_OF_TEN[abs(exponent)] if abs(exponent) < len(POWERS_OF_TEN) else math.inf
    return sign * (mantissa * power_of_ten if exponent > 0 and mantissa else mantissa / power_of_ten), True


@kernel
def tokenize_statements(
    text: Bytes, offset: int, is_free_format: bool
) -> tuple[PerStatement, PerStatement, PerStatement, Float[np.ndarray, " values"], Bool[np.ndarray, " values"]]:
    """Splits `text[offset:]` into statements, each an optional keyword followed by values.

    A statement is a line without its `#` comment, continued after a trailing backslash. In free format, line breaks
    and `#` have no meaning, and every keyword starts a statement.

    Returns:
      For each statement its encoded keyword or 0, its offset in `text`, and the index of its first value; then the
      values, and a mask of those that are numbers. The other values are NaN.
    """
    max_statements, max_tokens = 1, 1
    for index in range(offset + 1, len(text)):
        starts_token = text[index - 1] <= SPACE and text[index] > SPACE
        max_tokens += starts_token
        if is_free_format:
            max_statements += starts_token and _is_letter(text[index])
        else:
            max_statements += _is_line_break(text[index - 1]) and not _is_line_break(text[index])
    keywords = np.zeros(max_statements, np.int64)
    offsets, value_starts = np.empty_like(keywords), np.empty_like(keywords)
    values, number_mask = np.empty(max_tokens), np.empty(max_tokens, np.bool_)

    num_statements = num_values = 0
    in_statement = is_continued = False
    while offset < len(text):
        if text[offset] <= SPACE:
            if _is_line_break(text[offset]) and not (is_continued or is_free_format):
                in_statement = False
            offset += 1
            continue
        if text[offset] == HASH and not is_free_format:
            while offset < len(text) and not _is_line_break(text[offset]):
                offset += 1
            continue
        end = offset + 1
        while end < len(text) and text[end] > SPACE:
            if text[end] == HASH and text[end - 1] != POINT and not is_free_format:  # `1.#QNAN` is one token.
                break
            end += 1
        is_continued = text[end - 1] == BACKSLASH and end < len(text) and _is_line_break(text[end])
        token_end = end - is_continued

        value, is_number = _parse_number(text, offset, token_end)
        is_keyword = not is_number and _is_letter(text[offset]) and (is_free_format or not in_statement)
        if is_keyword or not in_statement:
            offsets[num_statements], value_starts[num_statements] = offset, num_values
            num_statements += 1
            in_statement = True
        if is_keyword:
            keywords[num_statements - 1] = _encode_keyword(text, offset, token_end)
        elif token_end > offset:
            values[num_values], number_mask[num_values] = value, is_number
            num_values += 1
        offset = end
    return (
        keywords[:num_statements],
        offsets[:num_statements],
        value_starts[:num_statements],
        values[:num_values],
        number_mask[:num_values],
    )


@kernel
def tokenize_numbers(text: Bytes, offset: int, max_count: int) -> tuple[Float[np.ndarray, " values"], int]:
    """Parses up to `max_count` numbers. Stops early at any other token, and also returns the offset reached."""
    values = np.empty(max(0, min(max_count, (len(text) - offset + 1) // 2)))
    count = 0
    while count < len(values):
        while offset < len(text) and text[offset] <= SPACE:
            offset += 1
        end = offset
        while end < len(text) and text[end] > SPACE:
            end += 1
        values[count], is_number = _parse_number(text, offset, end)
        if not is_number:
            break
        count += 1
        offset = end
    return values[:count], offset
