"""The output files for a predicted attribute. They depend on its level and kind, and never on the task."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from jaxtyping import Float
from PIL import Image

from meshmae_jax.inference.attribute_writer import AttributeWriter, encode_array, encode_lines, format_flags, get_labels
from meshmae_jax.inference.label_writer import FaceCategoryWriter
from meshmae_jax.visualization.colors import apply_colormap, make_position_colors
from meshmae_jax.visualization.figures import Panel, make_colored_scene, render_errors, render_grid
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level, Mesh, MeshFile
from meshmae_preprocess.io.write import encode_mesh

INTERVAL_SUFFIXES = ("", "_lower", "_upper")
ERROR_SCALE = 0.25  # where the error colors end, as a fraction of the training coordinates' standard deviation


class MeshCategoryWriter(AttributeWriter):
    description = "a class for each mesh"
    table_name = "predictions.csv"

    @property
    def columns(self) -> tuple[str, ...]:
        return "label", "probability", *self.flag_columns

    def format_row(self, file: MeshFile | None, attribute: Attribute) -> list[str]:
        probability = "" if attribute.confidence is None else f"{attribute.confidence.item():.6f}"
        return [str(get_labels(attribute).item()), probability, *format_flags(attribute)]


class MeshNumberWriter(AttributeWriter):
    description = "numbers for each mesh"
    table_name = "predictions.csv"

    @property
    def columns(self) -> tuple[str, ...]:
        suffixes = INTERVAL_SUFFIXES if self._spec.target_names else ("",)
        return *(name + suffix for name in self._column_names for suffix in suffixes), *self.flag_columns

    def format_row(self, file: MeshFile | None, attribute: Attribute) -> list[str]:
        values = (
            attribute.values if attribute.interval is None else np.stack([attribute.values, *attribute.interval], -1)
        )
        return [*map(str, values.ravel()), *format_flags(attribute)]  # NumPy prints the shortest exact decimal.


class ElementNumberWriter(AttributeWriter):
    description = "numbers for each face or vertex"
    data_suffixes: ClassVar[tuple[str, ...]] = (".npy",)

    def _encode_data(self, file: MeshFile, attribute: Attribute) -> Iterator[bytes]:
        yield encode_array(file.insert_omitted(attribute.values) if attribute.level == Level.FACE else attribute.values)


class VertexNumberWriter(ElementNumberWriter):
    """A regression's values also return as arrays of a PLY, with their intervals, and as means in a table."""

    data_suffixes = (".npy", ".ply")
    table_name = "predictions.csv"

    @property
    def columns(self) -> tuple[str, ...]:
        return *(f"{name}_mean" for name in self._column_names), *self.flag_columns

    def format_row(self, file: MeshFile | None, attribute: Attribute) -> list[str]:
        return [*map(str, attribute.values.mean(axis=0)), *format_flags(attribute)]

    def _encode_data(self, file: MeshFile, attribute: Attribute) -> Iterator[bytes]:
        assert attribute.interval is not None
        values = attribute.values
        yield encode_array(values[:, 0] if values.shape[1] == 1 else values)
        arrays = {
            name + suffix: array[:, index].astype(np.float32)
            for index, name in enumerate(self._column_names)
            for suffix, array in zip(INTERVAL_SUFFIXES, (values, *attribute.interval), strict=True)
        }
        colors = apply_colormap((values[:, 0] - values[:, 0].min()) / (np.ptp(values[:, 0]) or 1))
        yield encode_mesh(file.mesh, ".ply", vertex_colors=colors, space=file.space, vertex_arrays=arrays)


class VertexPositionWriter(AttributeWriter):
    """All meshes share one color scale for their errors, so that their images are comparable."""

    description = "a position for each vertex"
    data_suffixes = (".ply",)
    has_image = True
    table_name = "errors.csv"

    @property
    def columns(self) -> tuple[str, ...]:
        return "error_mean", "error_max"

    def format_row(self, file: MeshFile | None, attribute: Attribute) -> list[str]:
        assert file is not None
        errors = self._compute_errors(file, attribute)
        return [f"{errors.mean():.6g}", f"{errors.max():.6g}"]

    def _encode_data(self, file: MeshFile, attribute: Attribute) -> Iterator[bytes]:
        colors = apply_colormap(self._compute_errors(file, attribute) / (ERROR_SCALE * self._spec.position_std))
        yield encode_mesh(Mesh(attribute.values, file.mesh.faces), ".ply", vertex_colors=colors, space=file.space)

    def _render_image(self, file: MeshFile, attribute: Attribute, caption: str, up_axis: str) -> Image.Image:
        predicted, errors = Mesh(attribute.values, file.mesh.faces), self._compute_errors(file, attribute)
        return render_errors(file.mesh, predicted, errors, ERROR_SCALE * self._spec.position_std, up_axis)

    @staticmethod
    def _compute_errors(file: MeshFile, attribute: Attribute) -> Float[np.ndarray, " vertices"]:
        return np.linalg.norm(attribute.values - file.mesh.vertices, axis=1)


class VertexIndexWriter(AttributeWriter):
    description = "a template vertex for each vertex"
    data_suffixes = (".map", ".ply")
    has_image = True

    def _encode_data(self, file: MeshFile, attribute: Attribute) -> Iterator[bytes]:
        yield encode_lines(attribute.values)
        colors = make_position_colors(self._spec.template.vertices)[attribute.values]
        yield encode_mesh(file.mesh, ".ply", vertex_colors=colors, space=file.space)

    def _render_image(self, file: MeshFile, attribute: Attribute, caption: str, up_axis: str) -> Image.Image:
        template = self._spec.template
        colors = make_position_colors(template.vertices)
        # The template is moved and scaled to the input, which may have another position and other units.
        centered = template.vertices - template.vertices.mean(axis=0)
        scale = np.sqrt(file.mesh.vertices.var(axis=0).sum() / centered.var(axis=0).sum())
        template_mesh = Mesh(centered * scale + file.mesh.vertices.mean(axis=0), template.faces)
        panels = [
            Panel("template", make_colored_scene(template_mesh, colors)),
            Panel("matched", make_colored_scene(file.mesh, colors[attribute.values])),
        ]
        return render_grid(panels, up_axis)


WRITER_TYPES: dict[tuple[Level, Kind], type[AttributeWriter]] = {
    (Level.MESH, Kind.CATEGORY): MeshCategoryWriter,
    (Level.MESH, Kind.NUMBER): MeshNumberWriter,
    (Level.FACE, Kind.CATEGORY): FaceCategoryWriter,
    (Level.FACE, Kind.NUMBER): ElementNumberWriter,
    (Level.VERTEX, Kind.NUMBER): ElementNumberWriter,
    (Level.VERTEX, Kind.POSITION): VertexPositionWriter,
    (Level.VERTEX, Kind.VERTEX_INDEX): VertexIndexWriter,
}


def get_writer_type(level: Level, kind: Kind, has_intervals: bool = False) -> type[AttributeWriter]:
    if has_intervals and level == Level.VERTEX:
        return VertexNumberWriter
    if (level, kind) not in WRITER_TYPES:
        raise InputError(f"no output format exists for level={level} and kind={kind}; use meshmae_jax.load in Python")
    return WRITER_TYPES[level, kind]
