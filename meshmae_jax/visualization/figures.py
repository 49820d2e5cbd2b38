"""Captioned renderings of meshes: patches, labels, reconstructions, errors and receptive fields."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw, ImageFont

from meshmae_jax.visualization.colors import PREDICTION_COLOR, SURFACE_COLOR, apply_colormap, make_palette
from meshmae_jax.visualization.rasterizer import Scene, compute_view_rotation, render_scene
from meshmae_preprocess.errors import escape_filename
from meshmae_preprocess.filesystem import write_atomically
from meshmae_preprocess.geometry.mesh import Mesh, Points
from meshmae_preprocess.geometry.topology import compute_face_areas
from meshmae_preprocess.patches import FACES_PER_PATCH, Patches
from meshmae_preprocess.repair.outliers import find_stray_faces
from meshmae_preprocess.template import Template

PANEL_SIZE, CAPTION_HEIGHT, FONT_SIZE = 400, 28, 17  # in pixels
MAX_COLUMNS = 6
THUMBNAIL_SIZE, THUMBNAIL_QUALITY = 144, 70
GALLERY_MARGIN, GALLERY_FONT_SIZE, MAX_CAPTION_LENGTH = 16, 12, 24
FIELD_COLOR_FRACTION = 0.6  # the point of the colormap that marks a receptive field; its center is at 1


class Panel(NamedTuple):
    caption: str
    scene: Scene


def make_plain_scene(mesh: Mesh) -> Scene:
    return Scene(mesh, np.broadcast_to(np.array(SURFACE_COLOR, np.uint8), (len(mesh.faces), 3)))


def make_colored_scene(mesh: Mesh, vertex_colors: UInt8[np.ndarray, "vertices 3"]) -> Scene:
    return Scene(mesh, vertex_colors[mesh.faces].mean(axis=1).astype(np.uint8))


def render_grid(panels: Sequence[Panel], up_axis: str, column_count: int = MAX_COLUMNS) -> Image.Image:
    """Renders `panels` row by row, with one camera that frames the surfaces of all of them."""
    framed_points = np.concatenate([_get_surface_vertices(panel.scene.mesh) for panel in panels])
    column_count = min(column_count, len(panels))
    row_height = CAPTION_HEIGHT + PANEL_SIZE
    image = Image.new("RGB", (PANEL_SIZE * column_count, row_height * math.ceil(len(panels) / column_count)), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)
    for index, (caption, scene) in enumerate(panels):
        row, column = divmod(index, column_count)
        left, top = column * PANEL_SIZE, row * row_height
        image.paste(render_scene(scene, framed_points, PANEL_SIZE, up_axis), (left, top + CAPTION_HEIGHT))
        caption_center = left + PANEL_SIZE // 2, top + CAPTION_HEIGHT // 2
        draw.text(caption_center, escape_filename(caption), "black", font, anchor="mm")
    return image


def render_patches(mesh: Mesh, patches: Patches, up_axis: str) -> Image.Image:
    """Renders `mesh` beside its remeshing, which has one color for each patch."""
    patch_count = len(patches.vertex_ids)
    patch_scene = Scene(patches.mesh, make_palette(patch_count).repeat(FACES_PER_PATCH, axis=0))
    return render_grid(
        [Panel("original", make_plain_scene(mesh)), Panel(f"{patch_count} patches", patch_scene)], up_axis
    )


def render_reconstructions(
    mesh: Mesh, reconstructions: Mapping[float, tuple[Mesh, np.ndarray]], up_axis: str
) -> Image.Image:
    """Renders a row for each mask ratio: `mesh`, its visible patches, and those with the predicted points."""
    panels = []
    for mask_ratio, (visible_mesh, predicted_points) in reconstructions.items():
        visible_scene = make_plain_scene(visible_mesh)
        panels += [
            Panel("original", make_plain_scene(mesh)),
            Panel(f"{mask_ratio:.0%} masked", visible_scene),
            Panel("prediction", visible_scene._replace(points=predicted_points, point_color=PREDICTION_COLOR)),
        ]
    return render_grid(panels, up_axis, column_count=3)


def render_errors(
    original: Mesh, predicted: Mesh, errors: Float[np.ndarray, " vertices"], max_error: float, up_axis: str
) -> Image.Image:
    """Renders both meshes, and then `errors` on a color scale that ends at `max_error`."""
    error_scene = make_colored_scene(predicted, apply_colormap(errors / max_error))
    panels = [
        Panel("original", make_plain_scene(original)),
        Panel("reconstruction", make_plain_scene(predicted)),
        Panel(f"error: mean {errors.mean():.3g}, dark red from {max_error:.3g}", error_scene),
    ]
    return render_grid(panels, up_axis)


def render_receptive_fields(
    mesh: Mesh, template: Template, pooled_lengths: Mapping[str, np.ndarray], up_axis: str
) -> Image.Image:
    """Renders each layer's pooled lengths, and below them the receptive field of the vertex closest to the camera."""
    length_panels, field_panels = [], []
    for layer_name, lengths in pooled_lengths.items():
        level = template.level_sizes.index(len(lengths))
        level_vertices = mesh.vertices
        for pooling in template.poolings[:level]:
            level_vertices = level_vertices[pooling.kept]
        center = np.argmax(level_vertices @ compute_view_rotation(up_axis)[2])
        field = np.zeros(len(lengths))
        field[template.spirals[level][center, : math.ceil(lengths[center])]] = FIELD_COLOR_FRACTION
        field[center] = 1
        relative_lengths = (lengths - 1) / max(lengths.max() - 1, 1e-9)

        length_scene, field_scene = (
            make_colored_scene(mesh, apply_colormap(_unpool_values(values, template, level)))
            for values in (relative_lengths, field)
        )
        caption = f"{layer_name}: {lengths.min():.0f} to {lengths.max():.0f} of {len(lengths)}"
        length_panels.append(Panel(caption, length_scene))
        field_panels.append(Panel(f"a field of {lengths[center]:.0f}", field_scene))
    return render_grid(length_panels + field_panels, up_axis, column_count=len(length_panels))


def encode_thumbnail(mesh: Mesh, up_axis: str) -> bytes:
    """Returns a WebP image of one or two kilobytes."""
    image, buffer = (
        render_scene(make_plain_scene(mesh), _get_surface_vertices(mesh), THUMBNAIL_SIZE, up_axis),
        io.BytesIO(),
    )
    image.save(buffer, "WEBP", quality=THUMBNAIL_QUALITY)
    return buffer.getvalue()


def render_gallery(thumbnails: Sequence[bytes | None], captions: Sequence[Sequence[str]]) -> Image.Image:
    """Arranges `thumbnails` in rows, each above the lines of its caption. A long line keeps its end."""
    column_count = min(MAX_COLUMNS, len(thumbnails))
    width, height = THUMBNAIL_SIZE + GALLERY_MARGIN, THUMBNAIL_SIZE + GALLERY_MARGIN * (1 + max(map(len, captions)))
    image = Image.new("RGB", (width * column_count, height * math.ceil(len(thumbnails) / column_count)), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(GALLERY_FONT_SIZE)
    for index, (thumbnail, lines) in enumerate(zip(thumbnails, captions, strict=True)):
        row, column = divmod(index, column_count)
        left, top = column * width + GALLERY_MARGIN // 2, row * height + GALLERY_MARGIN // 2
        if thumbnail:
            image.paste(Image.open(io.BytesIO(thumbnail)), (left, top))
        for line_index, line in enumerate(map(escape_filename, lines)):
            text = line if len(line) <= MAX_CAPTION_LENGTH else f"...{line[3 - MAX_CAPTION_LENGTH :]}"
            position = left + THUMBNAIL_SIZE // 2, top + THUMBNAIL_SIZE + line_index * GALLERY_MARGIN
            draw.text(position, text, "black", font, anchor="ma")
    return image


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def save_image(path: epath.Path, image: Image.Image) -> None:
    write_atomically(path, encode_png(image))


def _get_surface_vertices(mesh: Mesh) -> Points:
    """Returns the vertices of faces that have an area and are not strays. Other vertices may be distant or NaN."""
    mesh = Mesh(np.ascontiguousarray(mesh.vertices, float), np.ascontiguousarray(mesh.faces, np.int32))
    areas = compute_face_areas(*mesh)
    if not areas.any():
        return mesh.vertices
    is_on_surface = np.zeros(len(mesh.vertices), bool)
    is_on_surface[mesh.faces[(areas > 0) & ~find_stray_faces(mesh, areas)]] = True
    return mesh.vertices[is_on_surface]


def _unpool_values(
    values: Float[np.ndarray, " level_vertices"], template: Template, level: int
) -> Float[np.ndarray, " vertices"]:
    """Interpolates `values` from the vertices of `level` to those of the template."""
    for pooling in reversed(template.poolings[:level]):
        values = np.sum(pooling.weights * values[pooling.corners], axis=1)
    return values
