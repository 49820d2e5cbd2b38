"""Finds how reflection maps face labels onto each other, and mirrors training examples accordingly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from meshmae_jax.data.packing import find_class_indices
from meshmae_jax.data.pose_descriptors import SAMPLED_FACES, compute_principal_axes, make_surface, sample_faces_by_area
from meshmae_jax.spec import Spec
from meshmae_jax.types import NO_LABEL
from meshmae_preprocess.dataset.examples import Example
from meshmae_preprocess.patches import MIRRORED_FACES, MIRRORED_VERTICES

MAX_MIRRORED_MESHES = 32
MIRROR_SAMPLE_COUNT = 1024  # Faces of each mesh.
MIRROR_NORMAL_WEIGHT = 0.3  # Of a face's normal against its position, in the search for its mirror image.
SYMMETRY_TOLERANCE = 0.03  # How much a plane's mean mirror distance may exceed the best one's, in radii.
MIN_SWAPPED_FRACTION = 0.4  # Of a label's samples, those whose mirror images have one other label.
MIN_SWAPPED_SAMPLES = 20
MIN_COMMON_AXIS_FRACTION = 0.75  # Of the meshes, those whose plane of symmetry is across one axis.


class _Reflections(NamedTuple):
    axes: Int[np.ndarray, " meshes"]  # the coordinate axis that is closest to the normal of each plane of symmetry
    partners: dict[int, int]  # the label of each label's mirror image, where the samples agree on it


def has_left_right_labels(examples: Sequence[Example]) -> bool:
    """Returns whether reflecting each mesh in its plane of symmetry swaps two `face_labels`."""
    return any(label != partner for label, partner in _analyze_reflections(examples).partners.items())


def find_mirror(examples: Sequence[Example], class_count: int, keeps_pose: bool) -> tuple[int, tuple[int, ...]]:
    """Returns an axis to mirror along, and the class index that each class then becomes.

    The second is empty unless the `face_labels` of `examples`, which are class indices, show the image of every class.
    With `keeps_pose`, the meshes must also share their plane of symmetry, so that a mirrored one has their pose.
    """
    axes, partners = _analyze_reflections(examples)
    axis_counts = np.bincount(axes, minlength=3)
    if len(partners) < class_count or (keeps_pose and axis_counts.max() < MIN_COMMON_AXIS_FRACTION * len(axes)):
        return 0, ()
    return int(axis_counts.argmax()), tuple(partners[label] for label in range(class_count))


def mirror_example(example: Example, spec: Spec) -> Example:
    """Reflects a variant in the unit box, and reorders each patch so that its faces still point outwards."""
    vertices, axis = example["vertices"][:, MIRRORED_VERTICES], spec.mirror_axis
    vertices[..., axis] = vertices[..., axis].max() - vertices[..., axis]
    labels = example["face_labels"][:, MIRRORED_FACES]
    class_indices, mirrored_values = (
        find_class_indices(labels, spec.classes),
        np.take(spec.classes, spec.mirrored_classes),
    )
    return example | {
        "vertices": vertices,
        "vertex_ids": example["vertex_ids"][:, MIRRORED_VERTICES],
        "face_labels": np.where(class_indices == NO_LABEL, labels, mirrored_values[class_indices]),
        "face_attributes": {name: values[:, MIRRORED_FACES] for name, values in example["face_attributes"].items()},
    }


def _analyze_reflections(examples: Sequence[Example]) -> _Reflections:
    """Negative labels are unlabelled."""
    labelled = [example for example in examples if np.size(example.get("face_labels", ()))]
    if not labelled:
        return _Reflections(np.empty(0, int), {})
    stride = -(-len(labelled) // MAX_MIRRORED_MESHES)
    axes, samples = zip(*map(_sample_mirrored_labels, labelled[::stride]), strict=True)
    label_pairs = np.concatenate(samples)
    label_pairs = label_pairs[(label_pairs >= 0).all(axis=1)]

    # Counting each pair in both orders makes the test symmetric in the two labels.
    label_pairs = np.concatenate([label_pairs, label_pairs[:, ::-1]])
    labels, label_counts = np.unique(label_pairs[:, 0], return_counts=True)
    pairs, pair_counts = np.unique(label_pairs, axis=0, return_counts=True)
    larger_label_counts = label_counts[np.searchsorted(labels, pairs)].max(axis=1)
    is_frequent = (pair_counts >= MIN_SWAPPED_SAMPLES) & (pair_counts > MIN_SWAPPED_FRACTION * larger_label_counts)
    # A label's most frequent pair comes last, and so replaces any other.
    partners = dict(pairs[is_frequent][np.argsort(pair_counts[is_frequent], kind="stable")].tolist())
    return _Reflections(np.array(axes), {label: image for label, image in partners.items() if partners[image] == label})


def _sample_mirrored_labels(example: Example) -> tuple[int, Int[np.ndarray, "samples 2"]]:
    """Returns the axis across a plane of symmetry, and labels sampled by area, each with the label at its image."""
    from scipy.spatial import KDTree  # slow to import, and inference does not need it

    surface = make_surface(example["vertices"])
    sampled_faces = sample_faces_by_area(surface, MIRROR_SAMPLE_COUNT)
    labels = example["face_labels"][:, SAMPLED_FACES].ravel()[sampled_faces]
    oriented_points = np.stack([surface.points, MIRROR_NORMAL_WEIGHT * surface.normals], axis=1)[sampled_faces]

    plane_normals = np.concatenate([np.eye(3), compute_principal_axes(surface).T])
    reflections = np.eye(3) - 2 * plane_normals[:, :, None] * plane_normals[:, None]
    mirrored_points = (oriented_points @ reflections[:, None]).reshape(len(reflections), -1, 6)
    distances, closest_samples = KDTree(oriented_points.reshape(-1, 6)).query(mirrored_points)

    # A flat shape has several planes of symmetry. The one that changes the most labels separates left from right.
    asymmetries = distances.mean(axis=1)
    planes = np.flatnonzero(asymmetries <= asymmetries.min() + SYMMETRY_TOLERANCE)
    plane = planes[(labels[closest_samples[planes]] != labels).sum(axis=1).argmax()]
    return int(np.abs(plane_normals[plane]).argmax()), np.stack([labels, labels[closest_samples[plane]]], axis=1)
