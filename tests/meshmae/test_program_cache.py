import dataclasses

import jax
import numpy as np
import pytest

from meshmae_jax import program_cache
from meshmae_jax.tasks.pretrain import Pretrain
from model_helpers import make_small_spec


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU programs are cached")
def test_function_is_traced_again_only_for_another_key_or_shape(monkeypatch, tmp_path):
    monkeypatch.setattr(program_cache, "_is_enabled", True)
    traced_shapes = []

    def double_values(values):
        traced_shapes.append(values.shape)
        return {"doubled": 2 * values}

    for key, size in [("a", 2), ("a", 2), ("a", 3), ("b", 2), ("b", 2)]:
        result = jax.jit(program_cache.trace_once(double_values, f"{tmp_path} {key}"))(np.ones(size, np.float32))
        assert result["doubled"].tolist() == [2] * size
    assert traced_shapes == [(2,), (3,), (2,)]


def test_program_key_covers_fields_and_arrays_and_excludes_users_tasks():
    class OwnTask(Pretrain):
        pass

    task = Pretrain(make_small_spec())
    specs = [dataclasses.replace(task.spec, arrays={"template": {"mean": np.full(3, value)}}) for value in (0, 1)]
    tasks = [task, dataclasses.replace(task, chamfer_weight=1.0), Pretrain(make_small_spec(0.7)), *map(Pretrain, specs)]
    assert len({task.make_program_key("step") for task in tasks}) == len(tasks)
    assert OwnTask(task.spec).make_program_key("step") == ""
