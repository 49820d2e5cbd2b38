"""Colors for categories, magnitudes and positions, as uint8 red, green and blue."""

import colorsys
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, UInt8

SURFACE_COLOR, PREDICTION_COLOR = (205, 210, 220), (240, 110, 30)
COLORMAP = np.array([SURFACE_COLOR, (250, 205, 80), (235, 90, 35), (120, 10, 50)])
HUE_STEP = 0.618034  # the golden ratio's fractional part, which spreads any number of hues evenly


def make_palette(count: int) -> UInt8[np.ndarray, "count 3"]:
    """Returns colors that are far apart for a few categories, and still distinct for many."""
    colors: dict[int, None] = {}  # an ordered set of 0xRRGGBB values
    for index in range(count):
        hue = (0.58 + index * HUE_STEP) % 1
        saturation, value = 0.7 - 0.2 * (index // 5 % 3), 0.95 - 0.2 * (index // 8 % 2)
        color = int.from_bytes(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value))
        while color in colors:
            color += 1
        colors[color] = None
    return _unpack_colors(np.array(list(colors), int))


def make_class_colors(classes: Sequence[object]) -> UInt8[np.ndarray, "classes 3"]:
    """Returns a palette, except that labels which were read from colors, as 0xRRGGBB, get those colors."""
    values = np.array(classes)
    if values.dtype.kind == "i" and values.min() >= 0 and 0xFF00 <= values.max() <= 0xFFFFFF:
        return _unpack_colors(values)
    return make_palette(len(classes))


def apply_colormap(fractions: Float[np.ndarray, " n"]) -> UInt8[np.ndarray, "n 3"]:
    """Maps 0 to gray, through yellow, and 1 or more to dark red."""
    stops = np.linspace(0, 1, len(COLORMAP))
    return np.stack([np.interp(fractions, stops, channel) for channel in COLORMAP.T], axis=1).astype(np.uint8)


def make_position_colors(points: Float[np.ndarray, "n 3"]) -> UInt8[np.ndarray, "n 3"]:
    """Maps x, y and z within the bounding box to red, green and blue."""
    fractions = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-30)
    return (40 + 215 * fractions).astype(np.uint8)


def _unpack_colors(packed: Int[np.ndarray, " n"]) -> UInt8[np.ndarray, "n 3"]:
    """Splits 0xRRGGBB values into their channels."""
    return ((packed[:, None] >> [16, 8, 0]) & 0xFF).astype(np.uint8)
