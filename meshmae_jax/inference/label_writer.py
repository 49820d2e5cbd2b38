"""The output files of a segmenter."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from meshmae_jax.inference.attribute_writer import (
    AttributeWriter,
    Contents,
    encode_array,
    encode_face_chunks,
    encode_lines,
    format_flags,
    get_labels,
)
from meshmae_jax.visualization.colors import make_class_colors
from meshmae_jax.visualization.figures import Panel, render_grid
from meshmae_jax.visualization.rasterizer import Scene
from meshmae_preprocess.attributes.voting import average_on_vertices, vote_face_labels
from meshmae_preprocess.errors import escape_filename
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Level, MeshFile
from meshmae_preprocess.io.write import encode_mesh, encode_vtp

MIN_CERTAIN_PROBABILITY = 0.7
VTK_SUFFIXES = (".vtp", ".vtk", ".vtu")


class FaceCategoryWriter(AttributeWriter):
    """Returns labels in the forms that the training labels and the input file have, and a confidence for each mesh."""

    description = "a label for each face"
    has_image = True
    table_name = "confidence.csv"
    sort_column = "confidence"

    @property
    def data_suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        levels = ("", ".vertices") if self._spec.has_vertex_labels else ("",)
        kinds = [
            ".seg",
            *[".names.txt"] * bool(self._spec.part_names),
            *[".probabilities.npy"] * self._with_probabilities,
        ]
        return *(level + kind for level in levels for kind in kinds), ".ply", ".vtp"

    @property
    def columns(self) -> tuple[str, ...]:
        return "confidence", "uncertain_faces", *self.flag_columns

    def format_row(self, file: MeshFile | None, attribute: Attribute) -> list[str]:
        assert attribute.confidence is not None
        return [
            f"{attribute.confidence.mean():.6f}",
            str(np.count_nonzero(attribute.confidence < MIN_CERTAIN_PROBABILITY)),
            *format_flags(attribute),
        ]

    def _encode_data(self, file: MeshFile, attribute: Attribute) -> Iterator[Contents | None]:
        class_indices = self._find_class_indices(attribute)
        yield from self._encode_labels(file.insert_omitted(class_indices))
        if self._with_probabilities and attribute.iterate_probabilities:
            yield encode_face_chunks(file, attribute.iterate_probabilities(), len(self._spec.classes))

        classes, arrays = np.array(self._spec.classes), _get_numeric_arrays(file)
        arrays[Level.FACE]["prediction"] = classes[class_indices[file.polygon_of_face]]
        if attribute.confidence is not None:
            arrays[Level.FACE]["confidence"] = attribute.confidence[file.polygon_of_face].astype(np.float32)
        if self._spec.has_vertex_labels:
            vertex_indices = vote_face_labels(class_indices, file)
            arrays[Level.VERTEX]["prediction"] = classes[vertex_indices]
            yield from self._encode_labels(vertex_indices)
            if self._with_probabilities and attribute.iterate_probabilities:
                yield encode_array(average_on_vertices(attribute.iterate_probabilities(), file))

        face_arrays, vertex_arrays = (
            {name: values for name, values in arrays[level].items() if values.ndim == 1}
            for level in (Level.FACE, Level.VERTEX)
        )
        colors = self._make_scene(file, attribute).face_colors
        yield encode_mesh(file.mesh, ".ply", colors, None, file.space, face_arrays, vertex_arrays)
        yield (
            encode_vtp(file.mesh, arrays[Level.FACE], arrays[Level.VERTEX], file.space)
            if file.suffix in VTK_SUFFIXES
            else None
        )

    def _encode_labels(self, class_indices: Indices) -> Iterator[bytes]:
        for names in filter(None, (self._spec.classes, self._spec.part_names)):
            yield encode_lines(np.array([escape_filename(str(name)) for name in names], object)[class_indices])

    def _render_image(self, file: MeshFile, attribute: Attribute, caption: str, up_axis: str) -> Image.Image:
        return render_grid([Panel(caption, self._make_scene(file, attribute))], up_axis)

    def _find_class_indices(self, attribute: Attribute) -> Indices:
        classes = np.array(self._spec.classes)
        class_order = np.argsort(classes)
        return class_order[np.searchsorted(classes, get_labels(attribute), sorter=class_order)]

    def _make_scene(self, file: MeshFile, attribute: Attribute) -> Scene:
        """Colors by the model's classes, so that a label has the same color on every mesh."""
        class_indices = self._find_class_indices(attribute)[file.polygon_of_face]
        return Scene(file.mesh, make_class_colors(self._spec.classes)[class_indices])


def _get_numeric_arrays(file: MeshFile) -> dict[Level, dict[str, np.ndarray]]:
    """Returns the file's own numbers for each triangle and vertex, which its copy keeps."""
    arrays: dict[Level, dict[str, np.ndarray]] = {Level.FACE: {}, Level.VERTEX: {}}
    for name, (level, _, values, valid, names, *_) in file.attributes.items():
        if level in arrays and not names and (valid is None or valid.all() or values.dtype.kind == "f"):
            arrays[level][name] = values[file.polygon_of_face] if level == Level.FACE else values
    return arrays
