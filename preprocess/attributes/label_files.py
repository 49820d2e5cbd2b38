"""Reads a label file of any supported format."""

import contextlib
import io
import json
import math
import re
import tokenize
from typing import Any

import numpy as np
from etils import epath

from meshmae_preprocess.attributes.label_columns import (
    LabelColumn,
    LabelFile,
    NotLabelsError,
    convert_numbers,
    convert_tokens,
    infer_level,
    select_label_name,
)
from meshmae_preprocess.attributes.label_text import parse_label_text
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level

EDGE_SUFFIX = ".eseg"
# A file with one of these suffixes must contain labels. One with another suffix may contain any data.
DEDICATED_SUFFIXES = (".seg", EDGE_SUFFIX, ".labels", ".label")
LABEL_SUFFIXES = (*DEDICATED_SUFFIXES, ".txt", ".csv", ".tsv", ".npy", ".json")
SUBDIVNET_KEY = "sub_labels"
MAX_LABEL_FILE_BYTES = 2**30

_JSON_LABEL_KEY = re.compile(rb'"(?:sub_|raw_)?labels"\s*:\s*\[')
_TEETH3DS_KEYS = {"jaw", "id_patient"}


def read_label_file(path: epath.Path) -> LabelFile:
    """Reads the columns of a label file.

    Raises:
        NotLabelsError: If the file contains other data, and its suffix is not reserved for labels.
        InputError: If it contains malformed labels. The message starts with the file's name.
    """
    suffix = path.suffix.lower()
    parse = {".npy": parse_label_array, ".json": parse_label_json}.get(suffix, parse_label_text)
    try:
        if path.stat().length > MAX_LABEL_FILE_BYTES:
            raise NotLabelsError(f"the file exceeds the limit of {MAX_LABEL_FILE_BYTES // 2**30} GiB for labels")
        return parse(path.read_bytes())
    except InputError as error:
        error_type = InputError if suffix in DEDICATED_SUFFIXES else type(error)
        raise error_type(f"{path.name}: {error}") from error


def parse_label_array(data: bytes) -> LabelFile:
    """Parses a `.npy` file with one number or one name for each face or vertex."""
    stream = io.BytesIO(data)
    try:
        version = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        is_vector = len(shape) > 0 and math.prod(shape) == max(shape) > 0
        # Unlike np.load, this allocates nothing for a header that declares more values than the file has.
        array = np.frombuffer(data, dtype, max(shape), stream.tell()) if is_vector else None
        if array is not None and dtype.kind == "U":  # NumPy does not validate code points
            array.astype(dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    except (ValueError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise InputError(f"not a NumPy array of numbers: {' '.join(str(error).split())}") from error
    if array is None or dtype.kind not in "biufU":
        raise NotLabelsError(f"expected one number or name for each face, but the array is {dtype} of shape {shape}")
    return LabelFile({"": convert_tokens(array.tolist()) if dtype.kind == "U" else convert_numbers(array)}, "")


def parse_label_json(data: bytes) -> LabelFile:
    """Parses a list of labels, or an object with such lists, as Teeth3DS and SubdivNet write them."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise (InputError if _JSON_LABEL_KEY.search(data) else NotLabelsError)(f"invalid JSON: {error}") from error
    if not isinstance(document, dict):
        return LabelFile({"": _convert_json_list(document)}, "")

    list_keys = [key for key, value in document.items() if isinstance(value, list)]
    label_key = select_label_name(list_keys)
    file_level = Level.VERTEX if _TEETH3DS_KEYS & document.keys() else None
    columns = {}
    for key in list_keys:
        with contextlib.nullcontext() if key == label_key else contextlib.suppress(InputError):
            level = Level.FACE if key == SUBDIVNET_KEY else infer_level(key) or file_level
            columns[key] = _convert_json_list(document[key])._replace(level=level)
    if not columns:
        raise NotLabelsError("no key has a list of integers or names")
    return LabelFile(columns, label_key)


def _convert_json_list(values: Any) -> LabelColumn:
    if not isinstance(values, list) or not values:
        raise NotLabelsError("expected a list of integers or names")
    if all(isinstance(value, list) and len(value) == 1 for value in values):  # an array of shape (n, 1)
        values = [value for [value] in values]
    value_types = set(map(type, values))
    if value_types & {list, dict}:
        raise NotLabelsError("expected a list of integers or names, but it contains lists or objects")
    if str in value_types:
        return convert_tokens(["" if value is None else str(value).strip() for value in values])
    try:
        return convert_numbers(np.array(values, np.int64 if value_types == {int} else np.float64))
    except OverflowError as error:
        raise InputError("labels must be 64-bit integers") from error
