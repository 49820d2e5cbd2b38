"""Raw triangle meshes to MeshMAE patches in TFDS shards. Never imports JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshmae_preprocess.geometry.mesh import Mesh
    from meshmae_preprocess.io import read_mesh, write_mesh

__all__ = ["Mesh", "read_mesh", "write_mesh"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for Numba.
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("meshmae_preprocess.io"), name)
