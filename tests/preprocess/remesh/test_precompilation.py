from unittest import mock

import pytest

from geometry_helpers import make_sphere
from meshmae_preprocess.geometry import kernels, simplify
from meshmae_preprocess.remesh import fitting, parameterization, precompilation
from meshmae_preprocess.remesh.remesher import generate_variants
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import WorkerPool


def test_steps_compile_the_signatures_that_remeshing_uses():
    precompilation.compile_steps(precompilation.STEPS)
    next(generate_variants(make_sphere(2), Settings()))
    dispatchers = (
        simplify._run_sweeps,
        parameterization._replay_history,
        fitting.fit_to_samples,
        fitting.smooth_foldovers,
    )
    assert [len(dispatcher.signatures) for dispatcher in dispatchers] == [1, 1, 1, 1]
    assert not kernels.needs_compilation(fitting.smooth_foldovers)


@pytest.mark.parametrize(
    ("worker_count", "is_cached", "expected_sizes"),
    [(1, False, []), (2, False, [3]), (3, False, [2, 1]), (64, False, [1, 1, 1]), (64, True, [])],
)
def test_steps_are_divided_among_spare_workers(monkeypatch, worker_count, is_cached, expected_sizes):
    monkeypatch.setattr(precompilation, "needs_compilation", lambda _: not is_cached)
    pool = mock.Mock(WorkerPool, worker_count=worker_count)
    precompilation.start_precompilation(pool)
    assert [len(call.args[1]) for call in pool.submit.call_args_list] == expected_sizes
