"""Groups already remeshed files into shapes.

SubdivNet names the variants of a shape `<shape>-<number>`. Users number different specimens in the same way, so the
surfaces must coincide too.
"""

import collections
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.closest_point import build_aabb_tree, find_closest_points
from meshmae_preprocess.geometry.topology import compute_face_areas
from meshmae_preprocess.patches import FACES_PER_PATCH, PATCH_FACES

PROBE_COUNT = 40
MOMENT_COUNT = 6  # a signature starts with the centroid and the standard deviation along each axis
# Relative to the radius of gyration. The moments reject most pairs quickly, and are all that format 2 stores.
MOMENT_TOLERANCE, FORMAT_2_MOMENT_TOLERANCE = 0.1, 0.05
MIN_CHORD_ERROR = 1e-3  # relative to the radius too; it covers the rounding of coordinates
# The median and the 80th percentile of the distance between two surfaces, in chord errors. With 96 patches or more,
# variants stayed below 0.3 and 1.5, and specimens of one species (skulls, molars, bodies) above 1.6 and 2.7.
DISTANCE_QUANTILES, DISTANCE_TOLERANCES = (0.5, 0.8), (0.4, 2.5)
MAX_COMPARED_SHAPES = 64  # the most recent ones of a family, which keeps the grouping linear

# In standard deviations. Stored signatures depend on these, and NumPy keeps RandomState's stream fixed.
_PROBE_OFFSETS = np.random.RandomState(0).uniform(-1.7, 1.7, (PROBE_COUNT, 3))
_VARIANT_STEM = re.compile(r"(.*)-\d+")


def get_variant_family(stem: str) -> str | None:
    """Returns `<shape>` for the stem `<shape>-<number>`, and None for any other."""
    match = _VARIANT_STEM.fullmatch(stem)
    return match[1] if match else None


def compute_shape_signature(example: Mapping[str, Any]) -> list[float]:
    """Describes the surface of an example by values that do not depend on its triangulation.

    Returns:
        The area-weighted centroid (3) and standard deviations (3) in the file's units. Then, relative to the radius of
        gyration, the chord error (1) and the offsets from the centroid of the surface points that are closest to
        `PROBE_COUNT` probes (3 each).
    """
    vertices = np.asarray(example["vertices"], np.float64)
    corners = vertices[:, PATCH_FACES].reshape(-1, 3)
    faces = np.arange(len(corners), dtype=np.int32).reshape(-1, 3)
    weights = compute_face_areas(corners, faces).repeat(3)
    centroid = np.average(corners, axis=0, weights=weights)
    std = np.sqrt(np.average((corners - centroid) ** 2, axis=0, weights=weights))

    probes = centroid + std * _PROBE_OFFSETS
    closest_points = find_closest_points(build_aabb_tree(corners, faces), probes, np.zeros_like(probes))[0]
    lengths = np.append(_estimate_chord_error(vertices), closest_points - centroid) / np.linalg.norm(std)
    scale = example["scale"]
    return [*(centroid * scale + example["origin"]).tolist(), *(std * scale).tolist(), *lengths.round(4).tolist()]


def _estimate_chord_error(vertices: Float[np.ndarray, "patches 45 3"]) -> float:
    """Returns the mean height of the last subdivision's new vertices above the triangles that it divided.

    The distance between two remeshings of one surface is proportional to this.
    """
    corner_faces, central_faces = np.split(PATCH_FACES, [3 * FACES_PER_PATCH // 4])
    first, second, third = (vertices[:, faces[:, 0]] for faces in np.split(corner_faces, 3))
    area_normals = np.cross(second - first, third - first)
    weighted_heights = np.einsum("pfci,pfi->pfc", vertices[:, central_faces] - first[:, :, None], area_normals)
    return float(np.abs(weighted_heights).mean(axis=2).sum() / np.linalg.norm(area_normals, axis=2).sum())


def group_variants(names: Sequence[str], signatures: Sequence[Sequence[float]]) -> list[str]:
    """Returns, for each file, the name of the first file of the same shape. An empty signature joins no shape."""
    family_shapes: dict[str, list[int]] = collections.defaultdict(list)
    shapes = []
    for index, (name, signature) in enumerate(zip(names, signatures, strict=True)):
        first_index = index
        if signature and (family := get_variant_family(os.path.splitext(name)[0])) is not None:
            recent_shapes = reversed(family_shapes[family][-MAX_COMPARED_SHAPES:])
            first_index = next((i for i in recent_shapes if _is_same_surface(signatures[i], signature)), index)
            if first_index == index:
                family_shapes[family].append(index)
        shapes.append(names[first_index])
    return shapes


def _is_same_surface(first: Sequence[float], second: Sequence[float]) -> bool:
    radius = math.hypot(*first[3:MOMENT_COUNT])
    moment_difference = max(abs(first[index] - second[index]) for index in range(MOMENT_COUNT))
    if min(len(first), len(second)) == MOMENT_COUNT:
        return moment_difference < FORMAT_2_MOMENT_TOLERANCE * radius
    if moment_difference > MOMENT_TOLERANCE * radius:
        return False

    signatures = np.array([first, second])
    centroids, stds = signatures[:, None, :3], signatures[:, None, 3:MOMENT_COUNT]
    offsets = signatures[:, MOMENT_COUNT + 1 :].reshape(2, PROBE_COUNT, 3)
    closest_points = centroids + offsets * np.linalg.norm(stds, axis=2, keepdims=True)
    # The two sets of probes differ slightly. From their midpoints, that changes the distances only to second order.
    probes = np.mean(centroids + stds * _PROBE_OFFSETS, axis=0)
    first_distances, second_distances = np.linalg.norm(closest_points - probes, axis=2)
    quantiles = np.quantile(np.abs(first_distances - second_distances), DISTANCE_QUANTILES)
    chord_error = max(signatures[:, MOMENT_COUNT].mean(), MIN_CHORD_ERROR) * radius
    return bool((quantiles <= np.multiply(DISTANCE_TOLERANCES, chord_error)).all())
