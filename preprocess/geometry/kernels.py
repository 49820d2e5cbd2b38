"""The Numba decorators, and arithmetic on 3-vectors, which are tuples so that they stay in registers."""

import contextlib
import functools
import gc
import hashlib
import inspect
import math
import pathlib
import sys
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core import event, types

from meshmae_preprocess.errors import logger
from meshmae_preprocess.geometry.mesh import Faces, Points, Vertices

type Vec = tuple[float, float, float]
TINY = 1e-300  # added to a denominator that may be zero

_kernel_module_names: set[str] = set()


class _CompilationNotice(event.Listener):
    """Explains the delay of the first call. Numba sends this event only on a cache miss."""

    has_logged = False

    def on_start(self, event: event.Event) -> None:
        if not self.has_logged and event.data["dispatcher"].py_func.__module__.startswith("meshmae_"):
            self.has_logged = True
            logger.warning("compiling the geometry kernels; this takes up to a minute, and the result is cached")

    def on_end(self, event: event.Event) -> None:
        pass


class _GarbageCollectionPause(event.Listener):
    """The compiler allocates millions of objects, and scanning them while it runs would be wasted."""

    depth, was_enabled = 0, False  # compilations nest, and Numba's global lock serializes them

    def on_start(self, event: event.Event) -> None:
        if not self.depth:
            self.was_enabled = gc.isenabled()
            gc.disable()
        self.depth += 1

    def on_end(self, event: event.Event) -> None:
        self.depth -= 1
        if not self.depth and self.was_enabled:
            gc.enable()


event.register("numba:compile", _CompilationNotice())
event.register("numba:compile", _GarbageCollectionPause())


@functools.cache
def _compute_module_digest(module_name: str) -> str:
    """Hashes what Numba can compile into a module's kernels: its source, its numbers and the kernels it imports."""
    module = sys.modules[module_name]
    namespace = vars(module)
    numbers = {name: value for name, value in namespace.items() if isinstance(value, int | float)}
    defining_modules = {
        value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        for value in namespace.values()
    }
    dependencies = sorted((_kernel_module_names & defining_modules) - {module_name})
    source = pathlib.Path(inspect.getfile(module)).read_bytes()
    key = repr((source, numbers, [_compute_module_digest(dependency) for dependency in dependencies]))
    return hashlib.sha256(key.encode()).hexdigest()[:8]


def _make_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles `function` lazily, without any wrapper that a run-time type checker has put around it."""
    _kernel_module_names.add(function.__module__)
    options["no_cfunc_wrapper"] = True  # no C code calls a kernel, and the wrapper takes time to compile
    return numba.njit(inspect.unwrap(function), error_model="numpy", **options)


def kernel[Function: Callable[..., Any]](function: Function, counts_references: bool = True) -> Function:
    """Compiles a function on first use and caches it on disk. It releases the GIL."""
    dispatcher = _make_dispatcher(function, nogil=True, _nrt=counts_references)
    # Numba names a cache after the function, and invalidates it only when the function's own file changes.
    dispatcher.py_func.__qualname__ += f"_{_compute_module_digest(function.__module__)}"
    with contextlib.suppress(RuntimeError):  # neither the package's directory nor the home directory is writable
        dispatcher.enable_caching()
    return cast(Function, dispatcher)


def in_place_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `kernel`, for a function that neither allocates nor returns an array, and so needs no reference counts."""
    return kernel(function, counts_references=False)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles a helper into the kernels that call it. It has no reference counting, so it cannot allocate."""
    dispatcher = _make_dispatcher(function, _nrt=False, no_cpython_wrapper=True, forceinline=True)
    # Numba would compile the helper again for an int32 argument, and for each integer literal.
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: get_call_template([*map(_widen_integer, args)], kwargs)
    return cast(Function, dispatcher)


def needs_compilation(dispatcher: Any) -> bool:
    """Tests whether a kernel has a cache directory, and is not in it yet."""
    directory = dispatcher.stats.cache_path
    return bool(directory) and not any(pathlib.Path(directory).glob(f"*.{dispatcher.py_func.__qualname__}-*"))


def _widen_integer(argument_type: types.Type) -> types.Type:
    return types.int64 if types.unliteral(argument_type) in (types.int32, types.int64) else argument_type


@inline_kernel
def as_unsigned(index: int) -> int:
    """Returns a non-negative 32-bit `index`, so that LLVM omits its code for negative indices and dividends."""
    return index & 0xFFFFFFFF


@inline_kernel
def get_row(points: Points, index: int) -> Vec:
    index = as_unsigned(index)
    return points[index, 0], points[index, 1], points[index, 2]


@inline_kernel
def set_row(points: Points, index: int, value: Vec) -> None:
    index = as_unsigned(index)
    points[index, 0], points[index, 1], points[index, 2] = value


@inline_kernel
def get_triangle(vertices: Vertices, faces: Faces, face: int) -> tuple[Vec, Vec, Vec]:
    face = as_unsigned(face)
    return get_row(vertices, faces[face, 0]), get_row(vertices, faces[face, 1]), get_row(vertices, faces[face, 2])


@inline_kernel
def add(a: Vec, b: Vec) -> Vec:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@inline_kernel
def sub(a: Vec, b: Vec) -> Vec:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inline_kernel
def scale(a: Vec, factor: float) -> Vec:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inline_kernel
def dot(a: Vec, b: Vec) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline_kernel
def cross(a: Vec, b: Vec) -> Vec:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline_kernel
def norm(a: Vec) -> float:
    return math.sqrt(dot(a, a))


@inline_kernel
def normalize(a: Vec) -> Vec:
    return scale(a, 1.0 / (norm(a) + TINY))


@inline_kernel
def compute_squared_distance(a: Vec, b: Vec) -> float:
    offset = sub(a, b)
    return dot(offset, offset)


@inline_kernel
def compute_area_normal(a: Vec, b: Vec, c: Vec) -> Vec:
    """Returns the normal of the triangle abc, with a length of twice its area."""
    return cross(sub(b, a), sub(c, a))


@inline_kernel
def find_closest_on_segment(point: Vec, start: Vec, end: Vec) -> Vec:
    direction = sub(end, start)
    parameter = dot(sub(point, start), direction) / (dot(direction, direction) + TINY)
    return add(start, scale(direction, min(1.0, max(0.0, parameter))))


@inline_kernel
def find_closest_on_triangle(point: Vec, a: Vec, b: Vec, c: Vec) -> Vec:
    """Returns the projection of `point` if that is inside the triangle, or else the closest point of an edge."""
    normal = compute_area_normal(a, b, c)
    closest, min_squared_distance = a, math.inf
    for start, end in ((a, b), (b, c), (c, a)):
        is_outside_edge = dot(compute_area_normal(start, end, point), normal) <= 0.0
        if is_outside_edge:
            candidate = find_closest_on_segment(point, start, end)
            squared_distance = compute_squared_distance(point, candidate)
            if squared_distance < min_squared_distance:
                closest, min_squared_distance = candidate, squared_distance
    if min_squared_distance < math.inf:
        return closest
    return sub(point, scale(normal, dot(sub(point, a), normal) / dot(normal, normal)))
