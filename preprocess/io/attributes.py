"""Converts a file's colors, names and numeric arrays to attributes. No value causes an error."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int, Shaped

from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level
from meshmae_preprocess.io.parsed_mesh import NamedAttribute


def make_colors(level: Level, channels: Shaped[np.ndarray, "elements channels"]) -> Attribute:
    """Converts floats in [0, 1], or 8-bit or 16-bit values, to 8-bit colors. A non-finite color is invalid."""
    if channels.dtype == np.uint8:
        return Attribute(level, Kind.COLOR, channels)
    valid = np.isfinite(channels).all(axis=1)
    values = np.where(valid[:, None], channels, 0).astype(np.float32)
    maximum = values.max(initial=0)
    if channels.dtype.kind == "f" and maximum < 2:  # Interpolated colors can overshoot 1.
        values *= 255
    elif maximum > 256:
        values *= 255 / 65535
    colors = np.rint(values.clip(0, 255)).astype(np.uint8)
    return Attribute(level, Kind.COLOR, colors, None if valid.all() else valid)


def make_categories(level: Level, names: Sequence[str], indices: Int[np.ndarray, " elements"]) -> Attribute:
    """Merges equal names and removes unused ones. An element with the index -1 or an empty name is invalid."""
    valid = np.array([*map(bool, names), False])[indices]
    category_of_name: dict[str, int] = {}
    categories = np.zeros(len(names) + 1, np.int32)  # The last entry serves the index -1.
    for index in np.flatnonzero(np.bincount(indices[valid])).tolist():
        categories[index] = category_of_name.setdefault(names[index], len(category_of_name))
    return Attribute(level, Kind.CATEGORY, categories[indices], None if valid.all() else valid, tuple(category_of_name))


def make_numbers(level: Level, values: Shaped[np.ndarray, " elements"]) -> Attribute:
    """Keeps the dtype, in native byte order."""
    return Attribute(level, Kind.NUMBER, values.astype(values.dtype.newbyteorder("="), copy=False))


def cast_parsed_numbers(values: Shaped[np.ndarray, " values"], dtype: np.dtype) -> Shaped[np.ndarray, " values"]:
    """Casts numbers from a text file to their declared dtype, unless an integer dtype cannot represent them."""
    converted = values.astype(dtype)
    return converted if dtype.kind == "f" or np.array_equal(converted, values) else values


def select_elements(attribute: Attribute, indices: Shaped[np.ndarray, " selection"]) -> Attribute:
    """Indexes the values and the validity mask with integers or a boolean mask."""
    valid = None if attribute.valid is None else attribute.valid[indices]
    return attribute._replace(values=attribute.values[indices], valid=valid)


def filter_elements(attribute: Attribute, mask: Bool[np.ndarray, " elements"]) -> Attribute:
    """Keeps the elements where `mask` is true, and only the category names that they use."""
    selected = select_elements(attribute, mask)
    if not selected.names:
        return selected
    indices = selected.values if selected.valid is None else np.where(selected.valid, selected.values, -1)
    return make_categories(selected.level, selected.names, indices)


def assign_unique_names(attributes: Iterable[NamedAttribute]) -> dict[str, Attribute]:
    """Prefixes a repeated name with its level, face attributes first, and removes attributes without any value."""
    result: dict[str, Attribute] = {}
    for name, attribute in sorted(attributes, key=lambda item: item[1].level != Level.FACE):
        if attribute.valid is None or attribute.valid.any():
            unique_name = f"{attribute.level}_{name}" if name in result else name
            result[f"{unique_name}_{len(result)}" if unique_name in result else unique_name] = attribute
    return result
