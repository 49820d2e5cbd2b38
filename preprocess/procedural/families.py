"""Unlabelled procedural meshes for pretraining: organic forms, open scans, CAD parts and furniture. All are y-up."""

import os
import pathlib
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from meshmae_preprocess.geometry.mesh import Mesh, Points
from meshmae_preprocess.geometry.sampling import compute_face_centroids
from meshmae_preprocess.geometry.topology import remove_unreferenced_vertices
from meshmae_preprocess.io import write_mesh
from meshmae_preprocess.procedural import (
    SHAPES,
    Point,
    concatenate_meshes,
    make_box,
    make_ellipsoid,
    make_shape,
    make_sphere,
    revolve_profile,
    transform_mesh,
)

type Generator = np.random.Generator

WAVE_COUNT = 24


def _convert_to_y_up(mesh: Mesh) -> Mesh:
    return transform_mesh(mesh, (0, 0, 0), axes=(1, 2, 0))


def _sample_noise(points: Points, frequency: float, rng: Generator) -> Float[np.ndarray, " points"]:
    """Returns a smooth random field of unit variance, as a sum of plane waves."""
    phases = points @ rng.normal(0, frequency, (3, WAVE_COUNT)) + rng.uniform(0, 2 * np.pi, WAVE_COUNT)
    return np.cos(phases).sum(axis=1) * np.sqrt(2 / WAVE_COUNT)


def _make_limb(start: Point, direction: Point, length: float, radius: float, bend: float, rng: Generator) -> Mesh:
    """Returns a tapered tube, whose end deviates from `direction` by about `bend` times its length."""
    steps = np.linspace(0, 1, 8)
    radii = radius * (1 - rng.uniform(0.2, 0.6) * steps)
    tube = revolve_profile(np.array([(0, 0), *zip(radii, steps, strict=True), (0, 1 + radius / length / 2)]), 8)
    axis = np.divide(direction, np.linalg.norm(direction))
    first_normal = np.linalg.svd(axis[None])[2][1]
    x, y, z = tube.vertices.T[..., None]
    centre_line = start + length * (z * axis + z**2 * rng.normal(0, bend, 3))
    return Mesh(centre_line + x * first_normal + y * np.cross(axis, first_normal), tube.faces)


def _add_mirror_images(parts: list[Mesh]) -> list[Mesh]:
    return [*parts, *(Mesh(part.vertices * (-1, 1, 1), part.faces[:, ::-1]) for part in parts)]


def _make_blob(rng: Generator) -> Mesh:
    """Makes a closed lumpy surface, like a stone, an organ or a molecule."""
    vertices, faces = make_sphere(np.linspace(0, np.pi, 40), 64)
    coarse, fine = _sample_noise(vertices, rng.uniform(1, 3), rng), _sample_noise(vertices, rng.uniform(4, 9), rng)
    radii = np.exp(rng.uniform(0.05, 0.3) * coarse + rng.uniform(0, 0.06) * fine)
    return Mesh(vertices * radii[:, None] * rng.uniform(0.5, 1.5, 3), faces)


def _make_walker(rng: Generator) -> Mesh:
    """Makes an animal with a horizontal body, a head, a tail and four to eight legs."""
    length, girth, leg_pair_count = rng.uniform(0.7, 1.3), rng.uniform(0.25, 0.5), rng.choice([2, 2, 3, 4])
    spread = rng.uniform(0, 0.2) if leg_pair_count == 2 else rng.uniform(0.8, 3)
    leg_length, leg_radius = rng.uniform(0.6, 1.5), rng.uniform(0.2, 0.35) / leg_pair_count
    legs = [
        _make_limb((0.6 * girth, 0, z * length), (spread, -1, z * spread), leg_length, leg_radius, 0.12, rng)
        for z in np.linspace(-0.65, 0.65, leg_pair_count)
    ]
    shoulder, neck = np.array([0, 0, 0.8 * length]), np.array([0, rng.uniform(0, 0.9), rng.uniform(0.3, 0.6)])
    parts = [
        make_ellipsoid((0, 0, 0), (girth, girth * rng.uniform(0.7, 1.3), length)),
        _make_limb(shoulder, neck, float(np.linalg.norm(neck)), 0.55 * girth, 0, rng),
        make_ellipsoid(shoulder + neck, girth * rng.uniform((0.4, 0.4, 0.6), (0.7, 0.7, 1.1))),
        _make_limb(-shoulder, (0, rng.uniform(-1, 1), -1), rng.uniform(0.3, 1.2), 0.08, 0.15, rng),
    ]
    return concatenate_meshes(parts + _add_mirror_images(legs))


def _make_biped(rng: Generator) -> Mesh:
    """Makes an upright figure, with its arms at a random angle."""
    width, arm_angle = rng.uniform(0.26, 0.42), rng.uniform(-1.35, 0.3)
    arm_direction = np.cos(arm_angle), np.sin(arm_angle), rng.uniform(-0.1, 0.4)
    limbs = [
        _make_limb((0.6 * width, 0.42, 0), arm_direction, rng.uniform(1, 1.35), 0.33 * width, 0.08, rng),
        _make_limb((0.45 * width, -0.3, 0), (rng.uniform(0, 0.3), -1, 0), rng.uniform(1.2, 1.7), width / 2, 0.05, rng),
    ]
    torso = make_ellipsoid((0, 0, 0), (width, 0.65, 0.65 * width))
    head = make_ellipsoid((0, 0.8, 0.03), rng.uniform(0.16, 0.26) * np.array([0.85, 1.15, 1]))
    return concatenate_meshes([torso, head, *_add_mirror_images(limbs)])


def _make_flyer(rng: Generator) -> Mesh:
    """Makes a long body with swept wings or fins, and a tail."""

    def make_wing(root: float, span: float, chord: float, axes: tuple[int, ...] = (0, 1, 2)) -> Mesh:
        vertices, faces = make_box((0.5, 0, 0), (1, 0.04, 1))
        x, y, z = vertices.T
        taper, sweep, dihedral = rng.uniform(0.1, 0.85), rng.uniform(0, 0.9), rng.uniform(-0.05, 0.2)
        wing = np.column_stack([span * x, y + dihedral * span * x, chord * z * (1 - taper * x) - sweep * span * x])
        return transform_mesh(Mesh(wing, faces), (0, 0, root), axes=axes)

    girth = rng.uniform(0.08, 0.22)
    wings = [make_wing(rng.uniform(0, 0.45), rng.uniform(0.5, 1.3), rng.uniform(0.3, 0.8)), make_wing(-0.8, 0.35, 0.25)]
    fin = make_wing(-0.75, rng.uniform(0.2, 0.45), 0.3, axes=(1, 0, 2))
    return concatenate_meshes([make_ellipsoid((0, 0, 0), (girth, girth, 1)), fin, *_add_mirror_images(wings)])


def _make_branches(rng: Generator) -> Mesh:
    """Makes a branching structure, like a coral, a vessel tree or a plant."""
    parts, tips = [], [(np.zeros(3), np.array([0.0, 1.0, 0.0]))]
    radius, spread, length = rng.uniform(0.08, 0.2), rng.uniform(0.3, 0.9), 1.0
    for _ in range(rng.integers(2, 4)):
        parts += [_make_limb(start, direction, length, radius, 0, rng) for start, direction in tips]
        tips = [
            (start + 0.9 * length * direction, branch / np.linalg.norm(branch))
            for start, direction in tips
            for branch in direction + rng.normal(0, spread, (rng.integers(2, 5), 3))
        ]
        radius, length = 0.7 * radius, rng.uniform(0.6, 1.1) * length
    return concatenate_meshes(parts)


def _make_scan(rng: Generator) -> Mesh:
    """Makes one side of a blob, with sensor noise and a ragged boundary."""
    blob = _make_blob(rng)
    centroids = compute_face_centroids(blob)
    heights = centroids[:, 1] + 0.05 * _sample_noise(centroids, 4, rng)
    faces = blob.faces[heights > np.quantile(heights, rng.uniform(0.25, 0.65))]
    return remove_unreferenced_vertices(
        Mesh(blob.vertices + 0.004 * _sample_noise(blob.vertices, 30, rng)[:, None], faces)
    )


def _make_turned_part(rng: Generator) -> Mesh:
    """Makes a stepped shaft, bushing or flange, which may have teeth."""
    step_count, segment_count = rng.integers(1, 6), int(rng.choice([6, 48, 48, 48]))
    radii = rng.uniform(0.35, 1, step_count)
    heights = np.cumsum([0, *rng.uniform(0.1, 1, step_count)]) * 10 ** rng.uniform(-0.7, 0.4)
    bore = rng.choice([0, 1]) * rng.uniform(0.3, 0.8) * radii.min()
    outline = zip(radii.repeat(2), heights.repeat(2)[1:-1], strict=True)
    profile = np.array([(bore, 0), *outline, (bore, heights[-1]), *([(bore, 0)] if bore else [])])
    vertices, faces = revolve_profile(profile, segment_count)
    if segment_count > 6 and rng.random() < 0.4:
        is_tooth = (profile[:, :1] == radii.max()) & (np.arange(segment_count) % 4 < 2)
        vertices[is_tooth.ravel(), :2] *= rng.uniform(1.1, 1.25)
    return _convert_to_y_up(Mesh(vertices, faces))


def _make_milled_part(rng: Generator) -> Mesh:
    """Makes a plate with walls, ribs and bosses."""
    size = rng.uniform((1, 0.08, 0.5), (2, 0.5, 1.5))
    parts = [make_box((0, 0, 0), size)]
    for _ in range(rng.integers(1, 6)):
        feature_size = np.where(rng.random(3) < 0.4, size, rng.uniform(0.08, 0.5, 3))
        feature_size[1] = rng.uniform(0.3, 1)
        centre = (size - feature_size) / 2 * rng.choice([-1, 0, 1], 3)
        centre[1] = feature_size[1] / 2
        radius = feature_size[::2].min() / 2
        profile = np.array([(0, -0.5), (radius, -0.5), (radius, 0.5), (0, 0.5)]) * (1, feature_size[1])
        boss = transform_mesh(_convert_to_y_up(revolve_profile(profile, 24)), centre)
        parts.append(boss if rng.random() < 0.35 else make_box(centre, feature_size))
    return concatenate_meshes(parts)


def _make_furniture(rng: Generator) -> Mesh:
    return _convert_to_y_up(make_shape(str(rng.choice(list(SHAPES))), rng)[0])


FAMILIES: dict[str, Callable[[Generator], Mesh]] = {
    "biped": _make_biped,
    "blob": _make_blob,
    "branches": _make_branches,
    "flyer": _make_flyer,
    "furniture": _make_furniture,
    "milled_part": _make_milled_part,
    "scan": _make_scan,
    "turned_part": _make_turned_part,
    "walker": _make_walker,
}


def write_families(directory: str | os.PathLike[str], count: int) -> None:
    """Writes `count` meshes of each family to `<family>/`. A mesh depends only on its family and its index."""
    for family_index, (family, make_mesh) in enumerate(FAMILIES.items()):
        pathlib.Path(directory, family).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            mesh = make_mesh(np.random.default_rng([family_index, index]))
            write_mesh(pathlib.Path(directory, family, f"{family}{index:04}.ply"), mesh)
