"""The contents of a label file, independent of its format and of the mesh that it describes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level

# Names of a property, array, column or JSON key that is read as labels by default, in order of precedence.
LABEL_NAMES = (
    *("sublabels", "label", "labels", "class", "segment", "seg", "segmentation"),
    *("classification", "classes", "segments", "gt", "groundtruth"),
)
MISSING_VALUE_TOKENS = frozenset(("", "nan", "na", "n/a", "#n/a", "null", "unlabelled", "unlabeled"))
MAX_PART_NAME_LENGTH = 200

_LABEL_NAME_AFFIXES = re.compile(r"^(?:scalar)?(?:per)?(?:face|cell|vertex|point)?(.*?)(?:ids?)?$")
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf)", re.IGNORECASE | re.ASCII)
_FACE_WORD = re.compile(r"(?<![a-z])(?:per)?(?:face|cell|triangle|polygon)")
_VERTEX_WORD = re.compile(r"(?<![a-z])(?:per)?(?:vertex|vertices|point)")


class NotLabelsError(InputError):
    """The file is well-formed but contains other data, such as a note or landmark coordinates."""


class LabelColumn(NamedTuple):
    """One sequence of labels. Without `indices`, it has one value for each face or for each vertex, in order."""

    values: Int[np.ndarray, " rows"]
    valid: Bool[np.ndarray, " rows"]
    names: tuple[str, ...] = ()  # if not empty, `values` are indices into these
    level: Level | None = None  # if the file states it
    indices: Int[np.ndarray, " rows"] | None = None  # the face or vertex of each value
    first_index: int | None = None  # the format's convention for `indices`, if it has one


class LabelFile(NamedTuple):
    """The columns or keys of a file that can be labels."""

    columns: dict[str, LabelColumn]  # the only column of a file without a header has the name ""
    default: str | None  # the column that is read without `--label-source`


def rank_label_name(name: str) -> int | None:
    """Returns the precedence of a name such as `Label` or `scalar_face_labels`, or None for any other name."""
    match = _LABEL_NAME_AFFIXES.match(re.sub(r"[\W_]", "", name.casefold()))
    return LABEL_NAMES.index(match[1]) if match and match[1] in LABEL_NAMES else None


def select_label_name(names: Sequence[str]) -> str | None:
    """Returns the name with the highest precedence among `names`, or None if none of them denotes labels."""
    ranks = {name: rank for name in names if (rank := rank_label_name(name)) is not None}
    return min(ranks, key=ranks.__getitem__, default=None)


def infer_level(name: str) -> Level | None:
    """Returns the level that a name such as `face_id` or `vertex_labels` states."""
    if _FACE_WORD.search(name.casefold()):
        return Level.FACE
    return Level.VERTEX if _VERTEX_WORD.search(name.casefold()) else None


def is_number(token: str) -> bool:
    return _NUMBER.fullmatch(token) is not None


def is_missing(token: str) -> bool:
    return token.casefold() in MISSING_VALUE_TOKENS


def convert_numbers(numbers: Shaped[np.ndarray, " rows"]) -> LabelColumn:
    """Converts numbers of any dtype to integer labels. NaN becomes an invalid value."""
    valid = numbers == numbers
    with np.errstate(invalid="ignore"):
        values = np.where(valid, numbers, 0).astype(np.int64)
        is_inexact = valid & (values != numbers)
    if is_inexact.any():
        is_measurement = 2 * is_inexact.sum() > (valid & (numbers != 0)).sum()
        error_type = NotLabelsError if is_measurement else InputError
        index = is_inexact.argmax()
        raise error_type(f"labels must be integers, but value {index + 1:,} is {numbers[index]}")
    return LabelColumn(values, valid)


def convert_tokens(tokens: Sequence[str]) -> LabelColumn:
    """Converts text cells to labels: integers if most cells are numbers, and part names otherwise."""
    token_ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    row_ids = np.fromiter(map(token_ids.__getitem__, tokens), np.int64, len(tokens))
    distinct_tokens = list(token_ids)
    is_numeric = np.array([is_number(token) for token in distinct_tokens], bool)
    is_present = np.array([not is_missing(token) for token in distinct_tokens], bool)
    is_name = is_present & ~is_numeric

    if is_name[row_ids].sum() > is_numeric[row_ids].sum():
        names = tuple(token for token in distinct_tokens if not is_missing(token))
        if max(map(len, names)) > MAX_PART_NAME_LENGTH:
            raise NotLabelsError(f"a line exceeds the limit of {MAX_PART_NAME_LENGTH} characters for a part name")
        name_indices = np.maximum(np.cumsum(is_present) - 1, 0)
        return LabelColumn(name_indices[row_ids], is_present[row_ids], names)
    if is_name.any():
        index = is_name[row_ids].argmax()
        raise InputError(f"labels must be integers, but value {index + 1:,} is {tokens[index][:40]!r}")

    numbers = np.array([float(token) if is_number(token) else np.nan for token in distinct_tokens])
    column = convert_numbers(numbers[row_ids])
    if (np.abs(numbers) >= 2**53).any():  # float64 would round them
        raise InputError("labels must be integers of less than 2**53 in magnitude")
    return column
