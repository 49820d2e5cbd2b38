"""Labelled procedural meshes for the demos, with real defects: open boundaries, intersecting components, handles."""

import os
import pathlib
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Real

from meshmae_preprocess.geometry.mesh import FaceLabels, Mesh
from meshmae_preprocess.io import write_mesh

type Point = tuple[float, float, float] | Float[np.ndarray, "3"]
type Uniform = Callable[[float, float], float]  # draws a number between two bounds

ARM_COUNT = 5  # of a starfish


def revolve_profile(profile: Real[np.ndarray, "points 2"], segment_count: int = 16) -> Mesh:
    """Revolves a polyline of (radius, height) points about the z axis."""
    angles = np.linspace(0, 2 * np.pi, segment_count, endpoint=False) + np.pi / 4
    radii, heights = np.asarray(profile, float).T[..., None]
    vertices = np.stack(np.broadcast_arrays(radii * np.cos(angles), radii * np.sin(angles), heights), axis=-1)
    grid = np.arange(len(profile) * segment_count).reshape(-1, segment_count)
    a, b, c, d = grid[:-1], np.roll(grid[:-1], -1, axis=1), np.roll(grid[1:], -1, axis=1), grid[1:]
    return Mesh(vertices.reshape(-1, 3), np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3).astype(np.int32))


def transform_mesh(mesh: Mesh, centre: Point, size: Point = (1, 1, 1), axes: tuple[int, ...] = (0, 1, 2)) -> Mesh:
    """Permutes the coordinates by `axes`, scales them by `size`, and translates them by `centre`."""
    return Mesh(np.ascontiguousarray(mesh.vertices[:, axes] * size + centre), mesh.faces)


def make_box(centre: Point, size: Point) -> Mesh:
    corner_radius = 0.5**0.5
    profile = np.array([(0, -0.5), (corner_radius, -0.5), (corner_radius, 0.5), (0, 0.5)])
    return transform_mesh(revolve_profile(profile, 4), centre, size)


def make_ellipsoid(centre: Point, radii: Point) -> Mesh:
    return transform_mesh(make_sphere(np.linspace(0, np.pi, 12), 16), centre, radii)


def make_sphere(polar_angles: Float[np.ndarray, " rings"], segment_count: int) -> Mesh:
    return revolve_profile(np.stack([np.sin(polar_angles), -np.cos(polar_angles)], axis=1), segment_count)


def make_torus(major_radius: float, minor_radius: float) -> Mesh:
    angles = np.linspace(0, 2 * np.pi, 11)
    profile = np.stack([major_radius + minor_radius * np.cos(angles), minor_radius * np.sin(angles)], axis=1)
    return revolve_profile(profile, 24)


def concatenate_meshes(meshes: list[Mesh]) -> Mesh:
    vertex_offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]]).tolist()
    faces = [mesh.faces + offset for mesh, offset in zip(meshes, vertex_offsets, strict=True)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(faces))


def _make_table(uniform: Uniform) -> list[Mesh]:
    width, depth, height, leg_width = uniform(1, 2), uniform(0.8, 1.3), uniform(0.6, 1.1), uniform(0.08, 0.16)
    corners = [(x * (width / 2 - leg_width), y * (depth / 2 - leg_width)) for x in (-1, 1) for y in (-1, 1)]
    legs = [make_box((x, y, height / 2), (leg_width, leg_width, height)) for x, y in corners]
    return [make_box((0, 0, height), (width, depth, uniform(0.06, 0.16))), concatenate_meshes(legs)]


def _make_chair(uniform: Uniform) -> list[Mesh]:
    seat, legs = (transform_mesh(part, (0, 0, 0), (0.65, 1, 0.9)) for part in _make_table(uniform))
    half_width, half_depth, _ = seat.vertices.max(axis=0)
    seat_height, back_height = seat.vertices[:, 2].min(), uniform(0.6, 1.2)
    back = make_box((0, half_depth - 0.05, seat_height + back_height / 2), (2 * half_width, 0.1, back_height))
    return [concatenate_meshes([seat, back]), legs]


def _make_mug(uniform: Uniform) -> list[Mesh]:
    height, top_radius, handle_radius = uniform(1.6, 2.8), uniform(0.9, 1.25), uniform(0.45, 0.65)
    profile = np.array([(0, 0), (1, 0), (top_radius, height), (top_radius - 0.12, height), (0.88, 0.15), (0, 0.15)])
    handle_centre = (top_radius + 0.8 * handle_radius, 0, height / 2)
    handle = transform_mesh(make_torus(handle_radius, uniform(0.1, 0.16)), handle_centre, axes=(0, 2, 1))
    return [revolve_profile(profile, 24), handle]


def _make_vase(uniform: Uniform) -> list[Mesh]:
    """Makes a wall of zero thickness that is open at the top, and a base."""
    heights = np.linspace(0, 1, 16)
    amplitude, frequency, phase = uniform(0.1, 0.3), uniform(4, 9), uniform(0, 1)
    radii = 0.5 + amplitude * np.sin(frequency * heights + phase)
    wall = revolve_profile(np.stack([radii, uniform(1.2, 2.4) * heights], axis=1), 24)
    return [wall, revolve_profile(np.array([(0, 0), (radii[0], 0)]), 24)]


def _make_lamp(uniform: Uniform) -> list[Mesh]:
    height, shade_radius, base_radius = uniform(1.5, 2.6), uniform(0.5, 0.9), uniform(0.35, 0.6)
    shade_bottom, shade_top_radius = height - uniform(0.5, 0.9), shade_radius * uniform(0.3, 0.7)
    shade_profile = np.array([(shade_radius, shade_bottom), (shade_top_radius, height), (0, height)])
    stand_profile = np.array([(0, 0), (base_radius, 0), (base_radius, 0.1), (0.09, 0.2), (0.09, height), (0, height)])
    return [revolve_profile(shade_profile, 24), revolve_profile(stand_profile)]


def _make_planet(uniform: Uniform) -> list[Mesh]:
    """Makes an ellipsoid, and a ring that does not touch it."""
    body = make_ellipsoid((0, 0, 0), (1, 1, uniform(0.7, 1.2)))
    return [body, make_torus(uniform(1.5, 2.1), uniform(0.12, 0.25))]


def _make_dumbbell(uniform: Uniform) -> list[Mesh]:
    half_length, bar_width = uniform(1, 1.8), uniform(0.2, 0.4)
    weights = [
        make_ellipsoid((side * half_length, 0, 0), (uniform(0.3, 0.6), uniform(0.5, 0.8), uniform(0.5, 0.8)))
        for side in (-1, 1)
    ]
    return [concatenate_meshes(weights), make_box((0, 0, 0), (2 * half_length, bar_width, bar_width))]


def _make_bench(uniform: Uniform) -> list[Mesh]:
    """Makes a table with two rails between its legs, which raise its genus."""
    top, legs = _make_table(uniform)
    half_width, half_depth, height = legs.vertices.max(axis=0)
    rail_width = uniform(0.07, 0.1)
    rail_y, rail_size = half_depth - rail_width / 2, (2 * half_width, rail_width, rail_width)
    rails = [make_box((0, side * rail_y, height * uniform(0.2, 0.5)), rail_size) for side in (-1, 1)]
    return [top, concatenate_meshes([legs, *rails])]


# For each class, a function that returns a random shape's two parts.
SHAPES = {
    "bench": _make_bench,
    "chair": _make_chair,
    "dumbbell": _make_dumbbell,
    "lamp": _make_lamp,
    "mug": _make_mug,
    "planet": _make_planet,
    "table": _make_table,
    "vase": _make_vase,
}


def make_shape(class_name: str, rng: np.random.Generator) -> tuple[Mesh, FaceLabels]:
    """Returns a random mesh of a class in SHAPES, in random units, and each face's part label, 1 or 2."""
    parts = SHAPES[class_name](rng.uniform)
    mesh = concatenate_meshes(parts)
    vertices = mesh.vertices * rng.uniform(0.85, 1.15, 3) * 10 ** rng.uniform(-1, 2)
    return Mesh(vertices, mesh.faces), np.repeat([1, 2], [len(part.faces) for part in parts])


def write_shapes(directory: str | os.PathLike[str], train: int, test: int, with_parts: bool = False) -> None:
    """Writes `train` and `test` meshes of each class to `<class>/{train,test}/`, with .seg files if `with_parts`."""
    for class_index, class_name in enumerate(SHAPES):
        for index in range(train + test):
            mesh, labels = make_shape(class_name, np.random.default_rng([class_index, index]))
            path = pathlib.Path(directory, class_name, "train" if index < train else "test", f"{class_name}_{index:03}")
            path.parent.mkdir(parents=True, exist_ok=True)
            write_mesh(path.with_suffix(".ply" if index % 2 else ".obj"), mesh)
            if with_parts:
                np.savetxt(path.with_suffix(".seg"), labels, "%d")


def make_starfish(rng: np.random.Generator, rings: int = 24) -> Mesh:
    """Returns a deformed sphere of `rings` rings of vertices, which alone decide its faces.

    Its arms have a random length, and each a random curvature, which no linear shape model fits.
    """
    sphere = make_sphere(np.linspace(0.03, np.pi - 0.03, rings), ARM_COUNT * (rings // 2))
    x, y, z = sphere.vertices.T
    azimuth, radius = np.arctan2(y, x) - np.pi / 4, np.hypot(x, y)
    arm_index = np.rint(azimuth * (ARM_COUNT / 2) / np.pi).astype(int) % ARM_COUNT
    arm_profile = np.cos(ARM_COUNT / 2 * azimuth) ** 4
    arc_length = radius**3 * arm_profile * rng.uniform(1.3, 2)
    curvature = rng.uniform(-1.2, 1.2, ARM_COUNT)[arm_index]
    # The end of a circular arc, written with sinc so that it also holds at zero curvature.
    arc_angle = curvature * arc_length
    arc_radial = arc_length * np.sinc(arc_angle / np.pi)
    arc_height = curvature * arc_length**2 / 2 * np.sinc(arc_angle / 2 / np.pi) ** 2
    normal_offset = 0.35 * z
    new_radius = 0.7 * radius + arc_radial - normal_offset * np.sin(arc_angle)
    height = arc_height + normal_offset * np.cos(arc_angle)
    return Mesh(25 * np.column_stack([new_radius * x / radius, new_radius * y / radius, height]), sphere.faces)


def write_starfish(directory: str | os.PathLike[str], train: int, test: int, rings: int = 24) -> None:
    """Writes `train` and `test` registered meshes, in millimetres, to `{train,test}/`."""
    for index in range(train + test):
        path = pathlib.Path(directory, "train" if index < train else "test", f"starfish_{index:03}.ply")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_mesh(path, make_starfish(np.random.default_rng(index), rings))
