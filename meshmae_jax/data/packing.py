"""Packs meshes into rows of one length, so that one compiled program processes every batch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from meshmae_jax.data.mesh_inputs import compute_mesh_inputs
from meshmae_jax.data.source import SHAPE_FIELDS
from meshmae_jax.spec import Spec
from meshmae_jax.types import NO_LABEL, PADDING, Batch
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Indices
from meshmae_preprocess.patches import FACES_PER_PATCH, VERTICES_PER_PATCH

# What a model reads.
GEOMETRY_FIELDS = ("vertices", "vertex_ids", "as_stored", "origin", "scale", "face_attributes", *SHAPE_FIELDS)
MAX_STANDARDIZED_INPUT = 6.0
LENGTH_MULTIPLE = 8
RELATIVE_LENGTH_RANGE = (1 / 1.1, 4)  # the mean row lengths to try, relative to the largest mesh
ATTENTION_BREAK_EVEN_LENGTH = 1500  # the row length at which attention costs as much as the rest of a block
MIN_FILL_RATIO = 0.97  # a layout with more padding is penalized
MAX_CANDIDATE_LAYOUTS = 64


class Layout(NamedTuple):
    """The shape of a packed batch. Each distinct layout needs its own compilation.

    Attributes:
        rows: The number of rows.
        length: The number of patches in a row, including padding. It must be at least the patch count of the row's
            meshes together.
        slots: The maximum number of meshes in a row, which is the size of a batch's `segments` axis.
    """

    rows: int
    length: int
    slots: int


def count_columns(patch_count: int, spec: Spec) -> int:
    """Returns the number of columns that a mesh occupies in its row."""
    return max(patch_count, spec.model.pad_to)


def choose_layout(sizes: Indices, row_multiple: int) -> tuple[Layout, Indices]:
    """Returns the cheapest layout for meshes of these sizes, and the row of each mesh.

    Short rows make attention cheaper, and long rows need less padding. The row count is a multiple of `row_multiple`.
    """
    total_size = sizes.sum()
    min_length, max_length = (ratio * sizes.max() for ratio in RELATIVE_LENGTH_RANGE)
    row_counts = np.geomspace(total_size / max_length, min(len(sizes), total_size / min_length), MAX_CANDIDATE_LAYOUTS)
    row_counts = np.unique(np.ceil(row_counts / row_multiple).astype(int) * row_multiple)

    candidates = []
    for row_count in row_counts.tolist():
        row_indices = _assign_rows(sizes, row_count)
        length = math.ceil(np.bincount(row_indices, sizes).max() / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        layout = Layout(row_count, length, int(np.bincount(row_indices).max()))
        excess_padding = max(0.0, MIN_FILL_RATIO - total_size / (row_count * length))
        cost = row_count * length * (1 + length / ATTENTION_BREAK_EVEN_LENGTH) * (1 + excess_padding)
        candidates.append((cost, layout, row_indices))
    _, layout, row_indices = min(candidates, key=lambda candidate: candidate[0])
    return layout, row_indices


def _assign_rows(sizes: Indices, row_count: int) -> Indices:
    """Returns a row for each mesh, such that the longest row is short."""
    row_lengths, row_indices = np.zeros(row_count, int), np.empty(len(sizes), int)
    for index in np.argsort(-sizes, kind="stable"):  # greedily, the largest mesh into the shortest row
        row_indices[index] = row_lengths.argmin()
        row_lengths[row_indices[index]] += sizes[index]

    for _ in sizes:  # local search: swap a mesh of the longest row with a smaller mesh of another row
        longest_row = row_lengths.argmax()
        candidates = np.flatnonzero(row_indices == longest_row)
        differences = sizes[candidates, None] - sizes  # for each candidate and each partner
        swapped_lengths = np.maximum(row_lengths[longest_row] - differences, row_lengths[row_indices] + differences)
        if swapped_lengths.min() >= row_lengths[longest_row]:
            break
        candidate, partner = np.unravel_index(swapped_lengths.argmin(), swapped_lengths.shape)
        partner_row = row_indices[partner]
        row_lengths[longest_row] -= differences[candidate, partner]
        row_lengths[partner_row] += differences[candidate, partner]
        row_indices[candidates[candidate]], row_indices[partner] = partner_row, longest_row
    return row_indices


def pack(
    rows: Sequence[Sequence[Example]],
    layout: Layout,
    spec: Spec,
    with_face_labels: bool = False,
    target_width: int = 0,
) -> Batch:
    """Copies meshes into one batch of NumPy arrays.

    The meshes of a row occupy consecutive columns from column 0, in the given order, and mesh `i` is segment `i`.

    Args:
        rows: The examples of each row. An example is a dataset record, with `vertices` (patches, 45, 3) and
            `vertex_ids` (patches, 45), plus an integer `id` of at least 0 that seeds its masking and augmentation.
            It may have a class index `label`. For a model with `data.inputs`, it has `face_attributes`, a dictionary
            with an array (patches, 64, channels) for each of them. Rows of `layout` beyond `len(rows)` stay empty.
        layout: The shape of the batch.
        spec: The spec of the model that receives the batch.
        with_face_labels: Whether to fill `Batch.face_labels`, with the index in `spec.classes` of each example's
            `face_labels` (patches, 64). A value that is not in `spec.classes` becomes NO_LABEL. For a regression,
            `Batch.face_targets` is filled instead, from `face_attributes`.
        target_width: If not 0, each example's `target` (target_width,) goes into `Batch.targets`.

    Returns:
        A `Batch` whose per-patch fields have the shape (layout.rows, layout.length, ...), and whose per-mesh fields
        have the shape (layout.rows, layout.slots, ...).

    Raises:
        InputError: If the meshes do not fit in `layout`.
    """
    _check_capacity(rows, layout, spec)
    patch_shape, mesh_shape = (layout.rows, layout.length), (layout.rows, layout.slots)
    padding_vertex_id = layout.length * VERTICES_PER_PATCH - 1  # no mesh uses it in a row that has padding
    input_count, mesh_input_count = len(spec.input_mean), len(spec.mesh_input_mean)
    face_target_count = len(spec.target_names) * with_face_labels
    with_face_labels &= not face_target_count
    arrays: dict[str, Any] = {
        "vertices": np.zeros((*patch_shape, VERTICES_PER_PATCH, 3), np.float32),
        "vertex_ids": np.full((*patch_shape, VERTICES_PER_PATCH), padding_vertex_id, np.int32),
        "segments": np.full(patch_shape, PADDING, np.int32),
        "patch_index": np.full(patch_shape, PADDING, np.int32),
        "example_ids": np.full(mesh_shape, PADDING, np.int32),
        "labels": np.full(mesh_shape, NO_LABEL, np.int32),
        "face_labels": np.full((*patch_shape, FACES_PER_PATCH), NO_LABEL, np.int32) if with_face_labels else None,
        "targets": np.zeros((*mesh_shape, target_width), np.float32) if target_width else None,
        "face_inputs": np.zeros((*patch_shape, FACES_PER_PATCH, input_count), np.float32) if input_count else None,
    }
    if mesh_input_count:
        arrays["mesh_inputs"] = np.zeros((*mesh_shape, mesh_input_count), np.float32)
    if face_target_count:
        arrays["face_targets"] = np.full((*patch_shape, FACES_PER_PATCH, face_target_count), np.nan, np.float32)
    for row, examples in enumerate(rows):
        start = 0
        for segment, example in enumerate(examples):
            patch_count = len(example["vertices"])
            columns, end = slice(start, start + patch_count), start + count_columns(patch_count, spec)
            arrays["vertices"][row, columns] = _get_model_vertices(example, spec)
            arrays["vertex_ids"][row, columns] = example["vertex_ids"] + start * VERTICES_PER_PATCH
            arrays["patch_index"][row, columns] = np.arange(patch_count)
            arrays["segments"][row, start:end] = segment
            arrays["example_ids"][row, segment] = example["id"]
            arrays["labels"][row, segment] = example.get("label", NO_LABEL)
            if with_face_labels:
                arrays["face_labels"][row, columns] = find_class_indices(example["face_labels"], spec.classes)
            if input_count:
                arrays["face_inputs"][row, columns] = _standardize_inputs(example, spec)
            if mesh_input_count:
                arrays["mesh_inputs"][row, segment] = compute_mesh_inputs(example, spec)
            if face_target_count:
                arrays["face_targets"][row, columns] = stack_inputs(example, spec.target_names)
            if target_width:
                arrays["targets"][row, segment] = example["target"]
            start = end
    return Batch(**arrays)


def _check_capacity(rows: Sequence[Sequence[Example]], layout: Layout, spec: Spec) -> None:
    row_lengths = [sum(count_columns(len(example["vertices"]), spec) for example in examples) for examples in rows]
    required = Layout(len(rows), max(row_lengths, default=0), max(map(len, rows), default=0))
    if any(size > capacity for size, capacity in zip(required, layout, strict=True)):
        raise InputError(f"the meshes need at least {required}, and do not fit in {layout}")


def _get_model_vertices(example: Example, spec: Spec) -> np.ndarray:
    """Undoes the record's normalization if imported PyTorch weights expect the file's own coordinates."""
    if spec.model.frame == "reference" and example["as_stored"]:
        return example["vertices"] * example["scale"] + example["origin"]
    return example["vertices"]


def stack_inputs(example: Example, names: Sequence[str]) -> Float[np.ndarray, "patches 64 inputs"]:
    return np.concatenate([example["face_attributes"][name] for name in names], axis=2)


def _standardize_inputs(example: Example, spec: Spec) -> Float[np.ndarray, "patches 64 inputs"]:
    """A missing value becomes the training mean."""
    values = (stack_inputs(example, spec.preprocessing.attribute_names) - spec.input_mean) / spec.input_std
    return np.nan_to_num(values).clip(-MAX_STANDARDIZED_INPUT, MAX_STANDARDIZED_INPUT)


def find_class_indices(values: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
    """Returns the index of each value in the sorted `classes`, or NO_LABEL for a value that is not a class."""
    return np.where(np.isin(values, classes), np.searchsorted(classes, values), NO_LABEL)
