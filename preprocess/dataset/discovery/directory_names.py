"""The directory names that have a conventional meaning."""

import functools
import re
from typing import NamedTuple

from meshmae_preprocess.dataset.discovery.listing import fold_name
from meshmae_preprocess.io import MESH_SUFFIXES

SPLITS = ("train", "validation", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# These name a split only beside a training split.
SECONDARY_SPLIT_WORDS = {"dev": "validation", "eval": "validation", "evaluation": "validation", "holdout": "test"}
# These group files without saying what the meshes are.
CONTAINER_WORDS = frozenset(
    (
        *("all", "data", "dataset", "files", "list", "mesh", "meshes", "model", "models", "samples", "scan", "scans"),
        *("set", "shapes", "split", *(suffix[1:] for suffix in MESH_SUFFIXES)),
    )
)
LABELLED_WORDS = frozenset(("labelled", "labeled", "annotated", "withlabels"))
UNLABELLED_WORDS = frozenset(
    ("unlabelled", "unlabeled", "unannotated", "unclassified", "nolabel", "nolabels", "notlabelled", "withoutlabels")
)
ORIGINAL_WORDS = frozenset(("raw", "orig", "original", "originals"))

_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=\d)")
_FUSED_SPLIT_NAME = re.compile(rf"^({'|'.join(SPLIT_WORDS)})(?=(?:set|data|list)$)", re.IGNORECASE)


class SplitName(NamedTuple):
    """The reading of a name such as `train`, `Test-Data` or `chair_val` as a split."""

    split: str
    remainder: str  # the words besides the split, containers and numbers
    needs_train_sibling: bool


def split_words(name: str) -> list[str]:
    """Splits a name at punctuation, capital letters and digits, and folds the letter case."""
    return [fold_name(word) for word in _WORD_BOUNDARY.split(_FUSED_SPLIT_NAME.sub(r"\1 ", name)) if word]


@functools.lru_cache(2**12)
def get_keyword(name: str) -> str:
    """Returns a name without punctuation and container words, such as "raw" for `Raw_Meshes`, or "" for `meshes`."""
    return "".join(word for word in split_words(name) or [name] if word not in CONTAINER_WORDS)


@functools.lru_cache(2**12)
def parse_split_name(name: str) -> SplitName | None:
    """Returns the split that `name` would denote, or None if it does not contain exactly one split word."""
    words = split_words(name)
    split_indices = [index for index, word in enumerate(words) if word in SPLIT_WORDS or word in SECONDARY_SPLIT_WORDS]
    if len(split_indices) != 1:
        return None
    split_word = words.pop(split_indices[0])
    other_words = [word for word in words if word not in CONTAINER_WORDS]
    remainder = "" if all(map(str.isdecimal, other_words)) else "_".join(other_words)
    needs_train_sibling = bool(other_words) or split_word in SECONDARY_SPLIT_WORDS
    return SplitName((SPLIT_WORDS | SECONDARY_SPLIT_WORDS)[split_word], remainder, needs_train_sibling)
