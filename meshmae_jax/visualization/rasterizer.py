"""A small z-buffer renderer, so that images need no display and no graphics driver."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from meshmae_preprocess.geometry.kernels import kernel
from meshmae_preprocess.geometry.mesh import Faces, Mesh, Points, Vertices, compute_bounds

type FrameBuffer = Float[np.ndarray, "size size 4"]  # red, green, blue and depth

SUPERSAMPLING = 2
FILL_FRACTION = 0.9  # of the image's side that the framed points span
POINT_RADIUS = 0.0035  # as a fraction of the image's side
CAMERA_AZIMUTH, CAMERA_ELEVATION = math.radians(-55), math.radians(25)
LIGHT_DIRECTION = np.array([-0.35, -0.55, 0.76])  # in screen axes
AMBIENT_INTENSITY = 0.45


class Scene(NamedTuple):
    """A mesh with a color for each face, and optionally a point cloud of one color."""

    mesh: Mesh
    face_colors: UInt8[np.ndarray, "faces 3"]
    points: Points = np.empty((0, 3))
    point_color: tuple[int, int, int] = (0, 0, 0)


class View(NamedTuple):
    """A rendering. Its depths and screen coordinates are in the pixels of the supersampled buffer."""

    image: Image.Image
    depth: Float[np.ndarray, "size size"]  # greater is closer to the camera
    project: Callable[[Points], Points]  # to right, down and depth


def render_scene(scene: Scene, framed_points: Points, size: int, up_axis: str) -> Image.Image:
    """Renders an orthographic three-quarter view of `size` x `size` pixels that just contains `framed_points`."""
    return render_view(scene, framed_points, size, compute_view_rotation(up_axis)).image


def render_view(scene: Scene, framed_points: Points, size: int, rotation: Float[np.ndarray, "3 3"]) -> View:
    """Like `render_scene`, for any `rotation` from `compute_view_rotation`."""
    buffer_size = size * SUPERSAMPLING
    low, high = compute_bounds(framed_points @ rotation.T)
    pixels_per_unit = FILL_FRACTION * buffer_size / max((high - low)[:2].max(), 1e-300)

    def project(points: Points) -> Points:
        return (points @ rotation.T - (low + high) / 2) * pixels_per_unit + buffer_size / 2

    vertices, points = project(scene.mesh.vertices), project(scene.points)
    faces = np.ascontiguousarray(scene.mesh.faces, np.int32)
    frame_buffer = np.tile([255.0, 255.0, 255.0, -np.inf], (buffer_size, buffer_size, 1))
    _draw_faces(frame_buffer, vertices, faces, scene.face_colors * _compute_intensities(vertices, faces)[:, None])
    if len(points):
        _draw_points(frame_buffer, points, np.array(scene.point_color, float), max(1.0, POINT_RADIUS * buffer_size))
    image = Image.fromarray(frame_buffer[..., :3].astype(np.uint8)).reduce(SUPERSAMPLING)
    return View(image, frame_buffer[..., 3], project)


def compute_view_rotation(
    up_axis: str, azimuth: float = CAMERA_AZIMUTH, elevation: float = CAMERA_ELEVATION
) -> Float[np.ndarray, "3 3"]:
    """Returns the screen axes as rows: right, down, and towards the camera. `up_axis` is "x", "y" or "z"."""
    cos_azimuth, sin_azimuth = math.cos(azimuth), math.sin(azimuth)
    cos_elevation, sin_elevation = math.cos(elevation), math.sin(elevation)
    to_camera = np.array([cos_azimuth * cos_elevation, sin_azimuth * cos_elevation, sin_elevation])
    right = np.array([-sin_azimuth, cos_azimuth, 0.0])
    z_up_rotation = np.stack([right, np.cross(right, to_camera), to_camera])
    return np.roll(z_up_rotation, "zxy".index(up_axis), axis=1)


def _compute_intensities(vertices: Vertices, faces: Faces) -> Float[np.ndarray, " faces"]:
    """Returns two-sided Lambertian shading, so that the winding of a face does not matter."""
    first_corners = vertices[faces[:, 0]]
    normals = np.cross(vertices[faces[:, 1]] - first_corners, vertices[faces[:, 2]] - first_corners)
    cosines = np.abs(normals @ LIGHT_DIRECTION) / np.maximum(np.linalg.norm(normals, axis=1), 1e-30)
    return AMBIENT_INTENSITY + (1 - AMBIENT_INTENSITY) * cosines


@kernel
def _draw_faces(
    frame_buffer: FrameBuffer, vertices: Vertices, faces: Faces, colors: Float[np.ndarray, "faces 3"]
) -> None:
    size = len(frame_buffer)
    for face in range(len(faces)):
        ax, ay, az = vertices[faces[face, 0]]
        bx, by, bz = vertices[faces[face, 1]]
        cx, cy, cz = vertices[faces[face, 2]]
        double_area = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)
        for y in range(max(0, math.ceil(min(ay, by, cy))), min(size, int(max(ay, by, cy)) + 1)):
            for x in range(max(0, math.ceil(min(ax, bx, cx))), min(size, int(max(ax, bx, cx)) + 1)):
                # These are the pixel's barycentric coordinates.
                weight_a = ((bx - x) * (cy - y) - (by - y) * (cx - x)) / double_area
                weight_b = ((cx - x) * (ay - y) - (cy - y) * (ax - x)) / double_area
                weight_c = 1 - weight_a - weight_b
                depth = weight_a * az + weight_b * bz + weight_c * cz
                if weight_a >= 0 and weight_b >= 0 and weight_c >= 0 and depth > frame_buffer[y, x, 3]:
                    frame_buffer[y, x, 0], frame_buffer[y, x, 1], frame_buffer[y, x, 2] = colors[face]
                    frame_buffer[y, x, 3] = depth


@kernel
def _draw_points(frame_buffer: FrameBuffer, points: Points, color: Float[np.ndarray, "3"], radius: float) -> None:
    """Draws discs that darken with distance, which shows a point cloud's shape."""
    size = len(frame_buffer)
    for px, py, pz in points:
        intensity = min(1.0, max(0.35, 0.3 + 0.8 * pz / size))
        for y in range(max(0, math.ceil(py - radius)), min(size, int(py + radius) + 1)):
            for x in range(max(0, math.ceil(px - radius)), min(size, int(px + radius) + 1)):
                if (x - px) ** 2 + (y - py) ** 2 <= radius**2 and pz + radius > frame_buffer[y, x, 3]:
                    for channel in range(3):
                        frame_buffer[y, x, channel] = intensity * color[channel]
                    frame_buffer[y, x, 3] = pz + radius
