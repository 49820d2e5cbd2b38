import re
from pathlib import Path

import pytest

import meshmae_jax
from meshmae_jax.tasks.base import TASK_TYPES
from meshmae_jax.tasks.classify import Classify
from meshmae_jax.tasks.registry import find_task_type
from meshmae_preprocess.errors import InputError


def test_entry_point_registers_task(tmp_path, monkeypatch):
    source = "from meshmae_jax.tasks.classify import Classify\nclass Species(Classify):\n    name = 'species'\n"
    (tmp_path / "lab_tasks.py").write_text(source)
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "lab-1.dist-info/entry_points.txt").write_text("[meshmae_jax.tasks]\nspecies = lab_tasks:Species\n")
    with pytest.raises(InputError, match="not 'species'"):
        find_task_type("species")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_task_type("species").__name__ == "Species"
    del TASK_TYPES["species"]


def test_builtin_name_cannot_be_redefined():
    with pytest.raises(InputError, match="built-in task"):
        type("Other", (Classify,), {"name": "classify", "__module__": "lab"})


def test_no_module_outside_tasks_compares_task_names():
    comparison = re.compile(r"""(task|task_type\.name|task\.name)\s*(==|!=|in|not in)\s*[("']""")
    package = Path(meshmae_jax.__file__).parent
    paths = [path for path in package.rglob("*.py") if path.parent.name != "tasks"]
    assert len(paths) > 30 and [path.name for path in paths if comparison.search(path.read_text())] == []
