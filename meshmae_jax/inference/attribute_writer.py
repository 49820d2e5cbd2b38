"""The base class of the output writers, and the encodings that they share."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from PIL import Image

from meshmae_jax.spec import Spec
from meshmae_jax.visualization.figures import encode_png
from meshmae_preprocess.geometry.mesh import Attribute, MeshFile

type Contents = bytes | Iterator[bytes]
type EncodedFiles = Iterator[tuple[str, Contents]]  # each file's suffix and contents


class AttributeWriter:
    """Encodes one mesh's attribute as files, as a row of a table, or both.

    Args:
        spec: The model's description.
        column_names: The names of a numeric attribute's values.
        up_axis: The vertical axis in images, or None to draw none.
        with_probabilities: Whether to write the probability of every class too.
    """

    description: ClassVar[str]
    data_suffixes: ClassVar[tuple[str, ...]] = ()
    has_image: ClassVar[bool] = False
    table_name: ClassVar[str] = ""
    sort_column: ClassVar[str] = ""  # if not empty, the table's rows ascend in this numeric column

    def __init__(
        self, spec: Spec, column_names: Sequence[str] = (), up_axis: str | None = None, with_probabilities: bool = False
    ) -> None:
        self._spec, self._column_names, self._with_probabilities = spec, tuple(column_names), with_probabilities
        self._up_axis = up_axis if self.has_image else None

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The suffixes of the files that `encode_files` may yield."""
        return (*self.data_suffixes, ".png") if self._up_axis else self.data_suffixes

    @property
    def columns(self) -> tuple[str, ...]:
        """The table's columns after `file`."""
        return self._column_names

    @property
    def flag_columns(self) -> tuple[str, ...]:
        """The columns of `format_flags`."""
        return ("out_of_distribution",) if "distribution" in self._spec.arrays else ()

    def encode_files(self, file: MeshFile, attribute: Attribute, caption: str) -> EncodedFiles:
        for suffix, contents in zip(self.data_suffixes, self._encode_data(file, attribute), strict=True):
            if contents is not None:
                yield suffix, contents
        if self._up_axis:
            yield ".png", encode_png(self._render_image(file, attribute, caption, self._up_axis))

    def format_row(self, file: MeshFile | None, attribute: Attribute) -> list[str]:
        """Returns a cell for each of `columns`."""
        raise NotImplementedError

    def _encode_data(self, file: MeshFile, attribute: Attribute) -> Iterator[Contents | None]:
        """Yields the contents for each of `data_suffixes`, or None for a file that this input does not get."""
        raise NotImplementedError

    def _render_image(self, file: MeshFile, attribute: Attribute, caption: str, up_axis: str) -> Image.Image:
        raise NotImplementedError


def format_flags(attribute: Attribute) -> list[str]:
    return [] if attribute.is_out_of_distribution is None else [str(attribute.is_out_of_distribution).lower()]


def encode_array(values: np.ndarray) -> bytes:
    """Returns the contents of a .npy file."""
    buffer = io.BytesIO()
    np.save(buffer, values, allow_pickle=False)
    return buffer.getvalue()


def encode_face_chunks(file: MeshFile, chunks: Iterable[np.ndarray], width: int) -> Iterator[bytes]:
    """Yields a float32 .npy file piece by piece, from consecutive `chunks` of rows, one row for each polygon."""
    header = io.BytesIO()
    shape = int(file.num_file_polygons), int(width)
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    yield header.getvalue()
    # A face without a triangle repeats its neighbor's row.
    repeat_counts, offset = np.bincount(file.insert_omitted(np.arange(file.num_polygons))), 0
    for chunk in chunks:
        yield np.repeat(chunk, repeat_counts[offset : offset + len(chunk)], axis=0).astype("<f4", copy=False).tobytes()
        offset += len(chunk)


def get_labels(attribute: Attribute) -> np.ndarray:
    """Returns a category's values as the user knows them."""
    return np.asarray(np.array(attribute.names)[attribute.values]) if attribute.names else attribute.values


def encode_lines(values: np.ndarray) -> bytes:
    return ("%s\n" * len(values) % tuple(values.tolist())).encode()
