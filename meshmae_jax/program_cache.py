"""Caches traced programs on disk. JAX's own cache saves only compilation, and tracing takes as long as the imports.

A key cannot notice that a program has replaced one of the library's functions, so only the commands enable this cache.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import pathlib
from collections.abc import Callable
from typing import Any

import jax
from etils import epath

import meshmae_preprocess
from meshmae_preprocess.filesystem import is_bucket, write_atomically

TRACED_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_is_enabled = False


def enable_program_cache() -> None:
    global _is_enabled
    _is_enabled = True


def trace_once(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    """Returns an equivalent function, for use inside `jax.jit` or `jax.eval_shape`, that is traced once per machine.

    Args:
        function: A function of array trees that returns arrays in dictionaries, lists and plain tuples.
        key: Describes all that `function` depends on, apart from its arguments and the installed code. If it is empty,
            nothing is cached.
    """
    directory = jax.config.values["jax_compilation_cache_dir"]
    # Several devices need their shardings exported too, and cuDNN's kernels cannot be exported.
    is_supported = jax.device_count() == 1 and jax.default_backend() == "cpu"
    if not (_is_enabled and key and directory and is_supported) or is_bucket(epath.Path(directory)):
        return function

    def call_exported(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        description = repr((key, structure, shapes, sorted(jax.config.values.items()), _describe_installed_code()))
        path = epath.Path(directory) / f"traced-{hashlib.sha256(description.encode()).hexdigest()}"
        with contextlib.suppress(OSError):
            return jax.export.deserialize(bytearray(path.read_bytes())).call(*leaves)
        flat_function = jax.jit(lambda *values: function(*jax.tree.unflatten(structure, values)))
        serialized = jax.export.export(flat_function)(*shapes).serialize()
        with contextlib.suppress(OSError):
            write_atomically(path, bytes(serialized))
        # The first call compiles the very program that later calls read, so that those hit JAX's cache.
        return jax.export.deserialize(serialized).call(*leaves)

    return call_exported


@functools.cache
def _describe_installed_code() -> list[object]:
    roots = pathlib.Path(__file__).parent, pathlib.Path(meshmae_preprocess.__file__).parent
    sources = [path.read_bytes() for root in roots for path in sorted(root.rglob("*.py"))]
    return [hashlib.sha256(b"".join(sources)).hexdigest(), *map(importlib.metadata.version, TRACED_LIBRARIES)]
