"""Identifies the files that a model wrote, so that they never become training meshes or labels."""

import csv
import os
import re
from collections.abc import Set

import numpy as np
from etils import epath

from meshmae_preprocess.attributes.embedded import COLORS
from meshmae_preprocess.attributes.label_files import read_label_file
from meshmae_preprocess.attributes.labels import convert_attribute
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.output_directory import list_generated_files
from meshmae_preprocess.output_manifest import MANIFEST_FILE

OUTPUTS_TABLE = "outputs.csv"
_RECONSTRUCTION_NAME = re.compile(r"(.*)-(?:original|masked|prediction)(?:-[\d.]+)?\.ply")


def list_predictions(directory: epath.Path, names: Set[str]) -> set[str]:
    """Returns those of the file `names` in `directory` that a model wrote and that the user has not corrected."""
    if MANIFEST_FILE in names:
        return list_generated_files(directory)
    return _list_predictions_without_manifest(directory, names) if OUTPUTS_TABLE in names else set()


def _list_predictions_without_manifest(directory: epath.Path, names: Set[str]) -> set[str]:
    """Handles the output directories of release 0.3.0, in which a table names the stem of each input's outputs."""
    lines = (directory / OUTPUTS_TABLE).read_bytes().decode(errors="replace").splitlines()
    if lines[:1] != ["file,stem"]:
        return set()
    rows = [row for row in csv.reader(lines[1:]) if len(row) == 2]
    stems = {stem.removeprefix("'") for _, stem in rows}
    # An input may lie in the output directory, under the name that an output would have.
    own_parents = ("", ".", directory.resolve().name)
    inputs = (os.path.split(file) for file, _ in rows)
    input_names = {name for parent, name in inputs if os.path.basename(parent) in own_parents}
    table_time = _get_modification_time(directory / OUTPUTS_TABLE)  # the table was written last

    predictions = {name for name in names if (match := _RECONSTRUCTION_NAME.fullmatch(name)) and match[1] in stems}
    for stem in stems:
        mesh_name, labels_name = f"{stem}.ply", f"{stem}.seg"
        outputs = {mesh_name, labels_name} & names
        times = {name: _get_modification_time(directory / name) for name in outputs}
        is_colored = len(outputs) == 2 and _has_face_colors(directory / mesh_name)
        if not is_colored and (mesh_name in input_names or {f"{stem}.png", f"{stem}.npy"} & names):
            continue  # the row describes an image or embeddings, and these files are the user's
        corrected = {name for name in outputs if times[name] > table_time}
        if is_colored and corrected:  # copying a directory also changes the times
            is_unmodified = _do_colors_match_labels(directory / mesh_name, directory / labels_name)
            corrected = set() if is_unmodified else {max(corrected, key=times.__getitem__)}
        predictions |= outputs - corrected
    return predictions


def _get_modification_time(path: epath.Path) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else path.stat().mtime


def _has_face_colors(path: epath.Path) -> bool:
    with path.open("rb") as stream:
        return b"vertex_indices\nproperty uchar red" in stream.read(1024)


def _do_colors_match_labels(mesh_path: epath.Path, labels_path: epath.Path) -> bool:
    """Returns whether the labels and the face colors divide the mesh into the same parts."""
    try:
        colors = convert_attribute(read_mesh_file(mesh_path).attributes[COLORS]).values
        labels = read_label_file(labels_path).columns[""].values
    except (InputError, KeyError):
        return False
    if len(labels) != len(colors):  # the labels are of polygons, and the colors of their triangles
        labels, colors = (values[np.diff(values, prepend=values[0] - 1) != 0] for values in (labels, colors))
    if len(labels) != len(colors):
        return False
    pair_count = len(np.unique(np.stack([labels, colors], axis=1), axis=0))
    return pair_count == len(np.unique(labels)) == len(np.unique(colors))
