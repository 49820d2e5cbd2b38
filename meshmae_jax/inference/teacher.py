"""Computes distillation targets: DINOv2's features of each shape's renderings. Only this module needs PyTorch."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int8
from tqdm import tqdm

from meshmae_jax.data.source import DataSource
from meshmae_jax.data.teacher_targets import MAX_COORDINATE, POINT_CHANNELS, POINT_COUNT, SHAPE_CHANNELS, TeacherTargets
from meshmae_jax.visualization.figures import make_plain_scene
from meshmae_jax.visualization.rasterizer import compute_view_rotation, render_view
from meshmae_preprocess.errors import InputError, format_error
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.geometry.sampling import interpolate_positions, sample_faces
from meshmae_preprocess.geometry.topology import compute_face_areas
from meshmae_preprocess.patches import PATCH_FACES, VERTICES_PER_PATCH
from meshmae_preprocess.settings import Settings

TEACHER_NAME = "facebook/dinov2-small"
IMAGE_SIZE = 112  # 8 x 8 tokens
CAMERA_ANGLES = ((-55, 25), (35, -12), (145, 35), (235, 8))  # azimuth and elevation, in degrees
PIXEL_MEAN, PIXEL_STD = 0.45, 0.225
VISIBILITY_TOLERANCE = 3  # in pixels of depth
OCCLUDED_WEIGHT = 0.01  # so that a point which no camera sees takes the features of what occludes it
PCA_SHAPE_COUNT = 512  # the point features of this many shapes are in memory at full width

# From images (views, size, size, 3) in [0, 1] to tokens (views, 1 + grid * grid, width), with the class token first.
type ImageEncoder = Callable[[np.ndarray], np.ndarray]


class _ShapeFeatures(NamedTuple):
    features: Float[np.ndarray, " width"]
    points: Float[np.ndarray, "points 3"]
    point_features: Float[np.ndarray, "points width"]


def load_image_encoder(name: str = TEACHER_NAME) -> ImageEncoder:
    """Loads `name`, which is a local directory or a model that the Hugging Face client downloads and caches."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise InputError("distill-targets needs PyTorch and Transformers: install meshmae-jax[distill]") from error
    try:
        model = transformers.Dinov2Model.from_pretrained(name, use_safetensors=True).eval()
    except OSError as error:
        raise InputError(f"cannot load the teacher {name}: {format_error(error)}") from error

    @torch.inference_mode()
    def encode_images(images: np.ndarray) -> np.ndarray:
        pixels = torch.tensor((images - PIXEL_MEAN) / PIXEL_STD, dtype=torch.float32).permute(0, 3, 1, 2)
        return model(pixels).last_hidden_state.numpy()

    return encode_images


def compute_teacher_targets(source: DataSource, encode_images: ImageEncoder, up_axis: str) -> TeacherTargets:
    """Renders the first variant of each shape, so that the teacher sees the surface that the encoder receives."""
    files = source.shapes.files
    if not all(isinstance(metadata.settings, Settings) for metadata in source.metadata):
        raise InputError("distill-targets needs a dataset from `meshmae-preprocess patches`")
    if (most_common := collections.Counter(files).most_common(1)[0])[1] > 1:
        raise InputError(f"two datasets have a mesh named {most_common[0]}; rename one of them")
    # In a random order, the first shapes are a sample on which to fit the projection of the point features.
    order = np.random.default_rng(0).permutation(len(files))
    shapes = (
        _compute_shape_features(_read_mesh(source, shape), encode_images, up_axis)
        for shape in tqdm(order.tolist(), unit="mesh", disable=None, leave=False)
    )
    sample = [next(shapes) for _ in order[:PCA_SHAPE_COUNT]]
    compress = _fit_compression(np.concatenate([shape.point_features for shape in sample]), POINT_CHANNELS)
    rows = [
        (shape.features, np.rint(MAX_COORDINATE * shape.points).astype(np.uint8), compress(shape.point_features))
        for group in (sample, shapes)
        for shape in group
    ]
    features, points, point_features = (np.array(column)[np.argsort(order)] for column in zip(*rows, strict=True))
    return TeacherTargets(np.array(files), _fit_compression(features, SHAPE_CHANNELS)(features), points, point_features)


def _read_mesh(source: DataSource, shape: int) -> Mesh:
    vertices = source.read(source.get_records(shape)[0], ["vertices"])["vertices"]
    faces = PATCH_FACES + VERTICES_PER_PATCH * np.arange(len(vertices))[:, None, None]
    return Mesh(vertices.reshape(-1, 3).astype(float), faces.reshape(-1, 3).astype(np.int32))


def _compute_shape_features(mesh: Mesh, encode_images: ImageEncoder, up_axis: str) -> _ShapeFeatures:
    """A point's features are the mean of the tokens that contain it, over the views in which it is visible."""
    points = interpolate_positions(mesh, *sample_faces(compute_face_areas(*mesh), POINT_COUNT))
    rotations = [compute_view_rotation(up_axis, *map(math.radians, angles)) for angles in CAMERA_ANGLES]
    views = [render_view(make_plain_scene(mesh), mesh.vertices, IMAGE_SIZE, rotation) for rotation in rotations]
    tokens = encode_images(np.array([view.image for view in views]) / 255)
    tokens = tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)
    grid_size = math.isqrt(tokens.shape[1] - 1)
    weights, point_tokens = [], []
    for view, view_tokens in zip(views, tokens, strict=True):
        x, y, depth = view.project(points).T
        is_visible = depth > view.depth[np.rint(y).astype(int), np.rint(x).astype(int)] - VISIBILITY_TOLERANCE
        column, row = (np.array([x, y]) * grid_size / len(view.depth)).astype(int)
        weights.append(np.where(is_visible, 1, OCCLUDED_WEIGHT))
        point_tokens.append(view_tokens[1 + row * grid_size + column])
    point_features = np.einsum("vp,vpc->pc", weights / np.sum(weights, axis=0), point_tokens)
    return _ShapeFeatures(tokens[:, 0].mean(axis=0), points.clip(0, 1), point_features)


def _fit_compression(sample: Float[np.ndarray, "rows width"], channel_count: int) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from features to their first principal components, scaled to the range of int8."""
    mean = sample.mean(axis=0)
    components = np.linalg.eigh((sample - mean).T @ (sample - mean))[1][:, ::-1][:, :channel_count]

    def compress(features: Float[np.ndarray, "n width"]) -> Int8[np.ndarray, "n channels"]:
        projected = (features - mean) @ components
        return np.rint(127 * projected / (np.abs(projected).max(axis=1, keepdims=True) + 1e-30)).astype(np.int8)

    return compress
