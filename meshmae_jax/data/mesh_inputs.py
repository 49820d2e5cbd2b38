"""The inputs that have one value for a whole mesh: its absolute size, and columns of a table."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from meshmae_jax.data.measurements import MEASUREMENT_COUNT, compute_measurements
from meshmae_jax.spec import NUMBERS, POSITIVE_NUMBERS, Spec
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError

SIZE_INPUT = "absolute_size"  # in `data.inputs`
MAX_CATEGORIES = 100
MIN_MEASUREMENT_STD = 0.02  # of a logarithm; remeshing alone changes one by about half of this


def describe_column(name: str, values: Sequence[float | str]) -> str | list[str]:
    """Returns the entry of `Spec.input_columns` for a column with these cells."""
    present = {value for value in values if not _is_missing(value)}
    if not present:
        raise InputError(f"the column {name!r} in data.inputs is empty for every mesh")
    if not isinstance(values[0], str):
        return POSITIVE_NUMBERS if min(map(float, present)) > 0 else NUMBERS
    if len(present) > MAX_CATEGORIES:
        raise InputError(f"the column {name!r} in data.inputs has {len(present):,} categories; the limit is 100")
    return sorted(map(str, present))


def add_mesh_input_statistics(spec: Spec, examples: Sequence[Example]) -> Spec:
    values = np.ma.masked_invalid([_compute_channels(example, spec) for example in examples])
    mean, std = values.mean(axis=0).filled(0), values.std(axis=0).filled(0)
    if spec.uses_size:
        std[:MEASUREMENT_COUNT] = np.maximum(std[:MEASUREMENT_COUNT], MIN_MEASUREMENT_STD)
    std = np.where(std > 1e-12 * np.abs(mean), std, 1)
    return dataclasses.replace(spec, mesh_input_mean=tuple(mean.tolist()), mesh_input_std=tuple(std.tolist()))


def compute_mesh_inputs(example: Example, spec: Spec) -> Float[np.ndarray, " inputs"]:
    """Returns the standardized inputs. A missing value becomes the training mean."""
    return np.nan_to_num((_compute_channels(example, spec) - spec.mesh_input_mean) / spec.mesh_input_std)


def encode_columns(cells: Mapping[str, float | str], spec: Spec) -> list[float]:
    """Returns the channels of `spec.input_columns`: a number, also its logarithm, or a one-hot category."""
    channels: list[float] = []
    for name, kind in spec.input_columns.items():
        value: Any = cells.get(name)
        if isinstance(kind, list):
            if not _is_missing(value) and str(value) not in kind:
                raise InputError(f"its {name} is {value!r}, and the training meshes have only {', '.join(kind)}")
            channels += [np.nan if _is_missing(value) else float(str(value) == category) for category in kind]
        else:
            number = np.nan if _is_missing(value) else float(value)
            channels.append(number)
            if kind == POSITIVE_NUMBERS:
                channels.append(np.log(number) if number > 0 else np.nan)
    return channels


def _compute_channels(example: Example, spec: Spec) -> Float[np.ndarray, " inputs"]:
    measurements = compute_measurements(example, spec.model.frame) if spec.uses_size else ()
    return np.array([*measurements, *encode_columns(example.get("columns", {}), spec)])


def _is_missing(value: float | str | None) -> bool:
    return value is None or value == "" or value != value
