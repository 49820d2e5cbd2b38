"""Builds the fields of an example, which is one variant of a mesh as a dictionary of arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.attributes.labels import read_labels, read_subdivnet_labels
from meshmae_preprocess.attributes.transfer import FaceAttributes, LabelTransfer, PatchLabels
from meshmae_preprocess.dataset.discovery import InputFile
from meshmae_preprocess.geometry.mesh import MeshFile, compute_bounds
from meshmae_preprocess.patches import FACES_PER_PATCH, Patches, detect_subdivision_patches
from meshmae_preprocess.settings import Settings, count_channels

type Example = dict[str, Any]
NO_LABELS = PatchLabels(np.empty((0, FACES_PER_PATCH), np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0))


def make_geometry_example(patches: Patches, as_stored: bool) -> Example:
    """Normalizes `patches` to the unit box, as the reference code does. `vertices * scale + origin` inverts that."""
    origin, upper_corner = compute_bounds(patches.vertices)
    scale = (upper_corner - origin).max()
    return {
        "vertices": ((patches.vertices - origin) / scale).take(patches.vertex_ids, axis=0),
        "vertex_ids": patches.vertex_ids,
        "origin": origin,
        "scale": np.array([scale]),
        "as_stored": as_stored,
    }


class VariantAnnotator:
    """Reads and checks the labels of a file, and transfers them and its attributes to each of its variants."""

    def __init__(self, input_file: InputFile, mesh_file: MeshFile, settings: Settings) -> None:
        label_paths, spec = input_file.label_paths, input_file.label_spec
        self.labels, self._settings = read_labels(mesh_file, label_paths, spec), settings
        stored = detect_subdivision_patches(mesh_file.mesh)
        self._stored_labels = None
        if self.labels and stored:
            self._stored_labels = read_subdivnet_labels(label_paths, len(stored.vertex_ids), spec)
        self._transfer = LabelTransfer(mesh_file, stored is not None) if self.labels or settings.attributes else None

    def compute_labels(self, patches: Patches) -> PatchLabels:
        if self._stored_labels or self.labels is None or self._transfer is None:
            return self._stored_labels or NO_LABELS
        return self._transfer.transfer_labels(self.labels.values, patches, votes=self._settings.whole_surface)

    def compute_fields(self, patches: Patches) -> Example:
        """Returns a record's label fields and its `face_attributes`."""
        names, attributes = self._settings.attribute_names, np.empty(0, np.float32)
        if names and self._transfer:
            attributes = np.concatenate([*self._transfer.transfer_attributes(names, patches).values()], axis=2)
        return self.compute_labels(patches)._asdict() | {"face_attributes": attributes}


def split_attributes(values: Float[np.ndarray, " values"], names: Sequence[str]) -> FaceAttributes:
    """Converts a record's `face_attributes` to an array for each of the dataset's attribute `names`."""
    if not names:
        return {}
    ends = np.cumsum([count_channels(name) for name in names])
    return dict(zip(names, np.split(values.reshape(-1, FACES_PER_PATCH, ends[-1]), ends[:-1], axis=2), strict=True))


def get_face_classes(example: Example, input_file: InputFile) -> list[int]:
    """Returns the sorted label values of `example`, without the value of unlabelled faces."""
    values = np.union1d(example["original_labels"], example["face_labels"])
    return values[values != input_file.label_spec.unlabelled_value].tolist()
