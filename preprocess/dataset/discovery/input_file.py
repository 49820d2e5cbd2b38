"""The result of discovery for one mesh."""

import functools
import io
from typing import NamedTuple

import numpy as np
from etils import epath

from meshmae_preprocess.attributes.labels import LabelSpec
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.filesystem import is_bucket
from meshmae_preprocess.geometry.mesh import Vertices


class InputFile(NamedTuple):
    """A mesh with its split, class and label source. All fields are plain data."""

    path: str
    name: str  # relative to the directory that was searched
    label_paths: tuple[str, ...] = ()
    split: str = "train"
    class_name: str | None = None
    label_spec: LabelSpec = LabelSpec()
    array_index: int | None = None  # if `path` is an array of shape (meshes, vertices, 3)


def read_vertex_array(input_file: InputFile) -> Vertices:
    """Reads the float64 vertices of the mesh at `input_file.array_index`."""
    return np.array(open_vertex_array(epath.Path(input_file.path))[input_file.array_index], np.float64)


def open_vertex_array(path: epath.Path) -> np.ndarray:
    """Opens a `.npy` file, memory-mapped if it is local."""
    try:
        if is_bucket(path):
            return _download_array(str(path))
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a NumPy array of numbers: {error}") from error


@functools.lru_cache(1)
def _download_array(url: str) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(epath.Path(url).read_bytes()), allow_pickle=False)
