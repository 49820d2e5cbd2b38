"""Shortens the first run after installation: spare workers compile the kernels that the first mesh reaches last.

Numba's disk cache passes them on. Each function here calls one step with the argument types that remeshing uses.
"""

from collections.abc import Callable, Sequence

import numpy as np

from meshmae_preprocess.geometry.kernels import needs_compilation
from meshmae_preprocess.geometry.mesh import Mesh
from meshmae_preprocess.geometry.simplify import allocate_history, simplify_mesh
from meshmae_preprocess.remesh.fitting import build_adjacency, fit_to_samples, smooth_foldovers
from meshmae_preprocess.remesh.parameterization import undo_collapses
from meshmae_preprocess.worker_pool import WorkerPool

NO_INDICES, NO_POINTS = np.empty(0, np.int32), np.empty((0, 3))


def start_precompilation(pool: WorkerPool) -> None:
    """Returns at once, and leaves one worker free for the first mesh."""
    if needs_compilation(smooth_foldovers):  # the last kernel of a remeshing
        task_count = min(pool.worker_count - 1, len(STEPS))
        for index in range(task_count):
            pool.submit(compile_steps, STEPS[index::task_count])


def compile_steps(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()


def _make_tetrahedron() -> Mesh:
    return Mesh(np.eye(4, 3), np.array([[0, 1, 2], [0, 3, 1], [1, 3, 2], [2, 3, 0]], np.int32))


def _compile_parameterization() -> None:
    undo_collapses(allocate_history(0), 0, NO_INDICES, NO_POINTS)


def _compile_simplification() -> None:
    simplify_mesh(_make_tetrahedron(), 2)


def _compile_fitting() -> None:
    mesh = _make_tetrahedron()
    adjacency = build_adjacency(mesh)
    fit_to_samples(mesh.vertices, adjacency, NO_POINTS, NO_POINTS, NO_INDICES)
    smooth_foldovers(mesh.vertices, adjacency)


STEPS = (_compile_parameterization, _compile_simplification, _compile_fitting)
