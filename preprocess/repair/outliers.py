"""Finds the stray faces that would inflate a mesh's bounding box, which sets every length in the remesher.

The body of a mesh is what lies within a sphere around its median, with an empty gap beyond that sphere. The faces
with a vertex beyond the gap are strays if every one of them is

- a sliver from the body to one outlier vertex,
- an isolated triangle or quad of any size, or
- in a detached fragment whose area is negligible for its distance.
"""

import math

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.closest_point import build_aabb_tree, compute_surface_distances
from meshmae_preprocess.geometry.mesh import Mask, Mesh, Values
from meshmae_preprocess.geometry.sampling import sample_faces
from meshmae_preprocess.geometry.topology import find_connected_components, find_first_equal_rows

type Triangles = Float[np.ndarray, "_triangles 3 3"]

MEDIAN_SAMPLE_COUNT = 511
# Distances are from the body's centre, in multiples of its radius.
MIN_FRAGMENT_DISTANCE = 1.25
MIN_OUTLIER_DISTANCE = 2.0  # of a sliver's tip or an isolated triangle, whose areas have no limit
# A sliver's length over its base. An outlier's base is an ordinary edge of the mesh, whereas the base of a modelled
# spike, such as a blade, is usually longer than COARSE_EDGE_RATIO median edges.
MIN_ASPECT_RATIO, MIN_COARSE_ASPECT_RATIO, COARSE_EDGE_RATIO = 20, 100, 2
MAX_ISOLATED_FACES = 3  # in one component, which is then too small to enclose a volume
MAX_OUTLIER_FACE_FRACTION = 0.2  # of all faces, for slivers and isolated triangles together
# Fragments may have this fraction of the body's area, times the square of the factor by which they enlarge the mesh.
FRAGMENT_AREA_FRACTION = 0.002
MAX_FRAGMENT_AREA_FRACTION = 0.1


def find_stray_faces(mesh: Mesh, areas: Values) -> Mask:
    """Marks the stray faces of a mesh whose faces have the given `areas`. Zero-area faces affect no decision."""
    is_stray = np.zeros(len(mesh.faces), bool)
    has_area = areas > 0
    # The median by face count resists a few huge faces, and then the median by area resists a dense fragment.
    for face_weights in (has_area, areas):
        is_candidate = has_area & ~is_stray
        is_outlier = _find_outlier_vertices(mesh, areas * is_candidate, face_weights * is_candidate)
        if is_outlier is not None:
            is_stray |= is_outlier[mesh.faces].any(axis=1)
    return is_stray


def _find_outlier_vertices(mesh: Mesh, areas: Values, face_weights: Values | Mask) -> Mask | None:
    """Marks the vertices beyond the innermost gap that has only strays beyond it, or returns None if none has."""
    sampled_faces, _ = sample_faces(face_weights, MEDIAN_SAMPLE_COUNT)
    sampled_vertices = mesh.faces[sampled_faces].ravel()
    offsets = mesh.vertices - np.median(mesh.vertices[sampled_vertices], axis=0)
    distances = np.sqrt(np.einsum("vd,vd->v", offsets, offsets))

    has_area = areas > 0
    if not has_area.all():
        mesh, areas = Mesh(mesh.vertices, mesh.faces[has_area]), areas[has_area]
    is_referenced = np.zeros(len(distances), bool)
    is_referenced[mesh.faces] = True
    min_radius = np.quantile(distances[sampled_vertices], 0.5, method="lower")
    radii = np.sort(distances[is_referenced & (distances >= min_radius) & (distances > 0)])
    for radius in radii[:-1][radii[1:] > MIN_FRAGMENT_DISTANCE * radii[:-1]]:
        is_beyond = distances > radius
        with np.errstate(over="ignore"):  # an unreferenced vertex may have any coordinates
            scaled = Mesh(offsets / radius, mesh.faces)
        if _are_outer_faces_stray(scaled, areas / radius**2, is_beyond):
            return is_beyond
    return None


def _are_outer_faces_stray(mesh: Mesh, areas: Values, is_beyond: Mask) -> bool:
    """Tests every face with a vertex that `is_beyond` the body, which is scaled to the unit sphere."""
    outer_corner_counts = is_beyond[mesh.faces].sum(axis=1)
    if (outer_corner_counts == 2).any():  # a limb or a pole, whose far end is more than a single vertex
        return False
    attached, detached = (mesh.vertices[mesh.faces[outer_corner_counts == count]] for count in (1, 3))
    max_isolated_count = MAX_OUTLIER_FACE_FRACTION * len(mesh.faces) - len(attached)
    if max_isolated_count < 0 or (len(attached) and not _are_outlier_slivers(attached, areas)):
        return False

    is_isolated = _find_isolated_triangles(detached)
    if is_isolated.sum() > max_isolated_count or _compute_min_distance(detached[is_isolated]) < MIN_OUTLIER_DISTANCE:
        is_isolated[:] = False  # they may be part of the model, such as a floor, so their area counts
    fragment_area = areas[outer_corner_counts == 3][~is_isolated].sum()
    body_area = areas[outer_corner_counts == 0].sum()
    if fragment_area >= MAX_FRAGMENT_AREA_FRACTION * body_area:
        return False
    distance = _compute_min_distance(detached[~is_isolated])
    enlargement = (distance + 1) / 2
    is_negligible = fragment_area <= FRAGMENT_AREA_FRACTION * enlargement * enlargement * body_area
    return bool(distance > MIN_FRAGMENT_DISTANCE and is_negligible)


def _are_outlier_slivers(triangles: Triangles, mesh_areas: Values) -> bool:
    """Tests that every triangle is a sliver with its tip far from the origin."""
    edge_lengths = np.linalg.norm(triangles - np.roll(triangles, 1, axis=1), axis=2)
    bases, lengths = edge_lengths.min(axis=1), edge_lengths.max(axis=1)
    median_edge_length = math.sqrt(4 / math.sqrt(3) * np.median(mesh_areas))  # of an equilateral triangle
    is_coarse = np.median(bases) > COARSE_EDGE_RATIO * median_edge_length
    is_thin = lengths >= (MIN_COARSE_ASPECT_RATIO if is_coarse else MIN_ASPECT_RATIO) * bases
    is_far = np.linalg.norm(triangles, axis=2).max(axis=1) >= MIN_OUTLIER_DISTANCE
    return bool((is_thin & is_far).all())


def _find_isolated_triangles(triangles: Triangles) -> Mask:
    """Marks the triangles in components of at most MAX_ISOLATED_FACES, where equal positions are one vertex."""
    position_bits = triangles.reshape(-1, 3).view(np.int32)
    components = find_connected_components(len(position_bits), find_first_equal_rows(position_bits).reshape(-1, 3))
    return np.bincount(components)[components] <= MAX_ISOLATED_FACES


def _compute_min_distance(triangles: Triangles) -> float:
    """Returns the distance from the origin to the nearest of `triangles`, which is infinite if there are none."""
    if not len(triangles):
        return math.inf
    size = np.abs(triangles).max()  # the tree needs coordinates of about unit size
    faces = np.arange(3 * len(triangles), dtype=np.int32).reshape(-1, 3)
    tree = build_aabb_tree(triangles.reshape(-1, 3) / size, faces)
    return float(size * compute_surface_distances(tree, np.zeros((1, 3)))[0])
