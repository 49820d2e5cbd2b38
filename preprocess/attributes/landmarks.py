"""A specimen's landmarks, and how they pair with another specimen's."""

import re
from typing import NamedTuple

import numpy as np

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Points

RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])
_NUMBERED_NAME = re.compile(r"(.*?)(\d{1,9})", re.DOTALL)


class Landmarks(NamedTuple):
    """Named points on one specimen.

    Attributes:
        positions: The coordinates (landmarks, 3). A missing landmark's are NaN.
        names: A name for each landmark, which may be empty.
        space: "LPS" or "RAS", or "" if the format has the same coordinates as the mesh.
    """

    positions: Points
    names: tuple[str, ...]
    space: str = ""

    def convert_to(self, mesh_space: str) -> "Landmarks":
        """Returns the landmarks in the coordinates of a mesh. As in 3D Slicer, one that states no space is LPS."""
        space = mesh_space or "LPS"
        positions = self.positions if self.space in ("", space) else self.positions * RAS_TO_LPS
        return Landmarks(positions, self.names, space)

    def get_column_names(self) -> list[str]:
        """Returns the names if they are distinct, and otherwise the numbers from 1."""
        are_distinct = len(set(self.names) - {""}) == len(self.names)
        return list(self.names) if are_distinct else [str(index + 1) for index in range(len(self.names))]


def reorder_landmarks(landmarks: Landmarks, expected_names: tuple[str, ...]) -> Landmarks:
    """Returns `landmarks` in the order of `expected_names`.

    Landmarks pair by name, in any letter case. Automatic names, such as Slicer's `skull_7-12`, pair by their number.
    If one of the sets has no names, or just ascending automatic ones that differ from the other's, they pair in order.

    Raises:
        InputError: If the count or the names differ.
    """
    if len(landmarks.names) != len(expected_names):
        raise InputError(f"it has {len(landmarks.names)} landmarks, and the template {len(expected_names)}")
    actual_keys, expected_keys = _make_keys(landmarks.names), _make_keys(expected_names)
    if len(set(actual_keys)) == len(actual_keys) and set(actual_keys) == set(expected_keys):
        index_of_key = {key: index for index, key in enumerate(actual_keys)}
        return Landmarks(
            landmarks.positions[[index_of_key[key] for key in expected_keys]], expected_names, landmarks.space
        )
    if actual_keys == expected_keys or _are_positional(actual_keys, expected_keys):
        return landmarks._replace(names=expected_names)
    # The first name that the template lacks is more telling than the first that is merely out of order.
    differing = [index for index, key in enumerate(actual_keys) if key != expected_keys[index]]
    known_names = {name.strip().casefold() for name in expected_names}
    index = next(
        (index for index in differing if landmarks.names[index].strip().casefold() not in known_names), differing[0]
    )
    raise InputError(
        f"its landmark {index + 1} is named {landmarks.names[index]!r}, and the template's {expected_names[index]!r}"
    )


def _make_keys(names: tuple[str, ...]) -> list[str] | list[int]:
    """Returns the numbers of automatic names, which are one prefix and a number each, or else the folded names."""
    folded_names = [name.strip().casefold() for name in names]
    matches = [match for name in folded_names if (match := _NUMBERED_NAME.fullmatch(name))]
    is_automatic = len(matches) == len(names) and len({match[1] for match in matches}) == 1
    return [int(match[2]) for match in matches] if is_automatic else folded_names


def _are_positional(first_keys: list[str] | list[int], second_keys: list[str] | list[int]) -> bool:
    if set(first_keys) == {""} or set(second_keys) == {""}:
        return True
    return all(isinstance(keys[0], int) and keys == sorted(keys) for keys in (first_keys, second_keys))
