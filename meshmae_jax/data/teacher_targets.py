"""The file of an image model's features for each shape of a dataset, which pretraining distills."""

import io
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Array, Float, Int8, Shaped, UInt8

from meshmae_preprocess.errors import InputError, format_count
from meshmae_preprocess.geometry.mesh import Attribute, Indices, Kind, Level

SHAPE_CHANNELS, POINT_CHANNELS, POINT_COUNT = 128, 32, 64
MAX_COORDINATE = 255  # the stored value of the unit box's far side


class TeacherTargets(NamedTuple):
    """Features are principal components, by decreasing variance. Only their direction has a meaning."""

    files: Shaped[np.ndarray, " shapes"]
    shape_features: Int8[np.ndarray, "shapes shape_channels"]
    points: UInt8[np.ndarray, "shapes points 3"]  # on the surface, in the records' unit box
    point_features: Int8[np.ndarray, "shapes points point_channels"]

    def encode(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **self._asdict())
        return buffer.getvalue()

    def make_attribute(self, files: Sequence[str], required_shapes: Indices) -> Attribute:
        """Returns one vector for each of `files`, which `split_targets` decodes. Only `required_shapes` need one."""
        row_by_file = {file: row for row, file in enumerate(self.files.tolist())}
        if missing_files := [files[shape] for shape in required_shapes if files[shape] not in row_by_file]:
            raise InputError(
                f"loss.teacher lacks {format_count(len(missing_files), 'training mesh', 'training meshes')}, such as "
                f"{missing_files[0]}; run `meshmae distill-targets` on data.dir"
            )
        vectors = np.concatenate([array.reshape(len(array), -1) for array in self[1:]], axis=1, dtype=np.int16)
        return Attribute(Level.MESH, Kind.NUMBER, vectors[[row_by_file.get(file, 0) for file in files]])


def split_targets(
    targets: Float[Array, "rows segments channels"],
) -> tuple[Float[Array, "rows segments _"], Float[Array, "rows segments points 3"], Float[Array, "rows segments _ _"]]:
    """Returns the shape features, the points in the unit box, and the point features in a batch's `targets`."""
    shape, point_end = (*targets.shape[:2], POINT_COUNT, -1), SHAPE_CHANNELS + 3 * POINT_COUNT
    points = targets[..., SHAPE_CHANNELS:point_end].reshape(shape) / MAX_COORDINATE
    return targets[..., :SHAPE_CHANNELS], points, targets[..., point_end:].reshape(shape)


def read_teacher_targets(path: epath.Path) -> TeacherTargets:
    try:
        return TeacherTargets(**np.load(io.BytesIO(path.read_bytes())))
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"loss.teacher={path} is not a file from `meshmae distill-targets`") from error
