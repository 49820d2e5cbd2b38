"""Finds a task's class by the name that configs and checkpoints store."""

import functools
import importlib
import importlib.metadata
import pkgutil

from meshmae_jax import tasks
from meshmae_jax.tasks.base import TASK_TYPES, Task
from meshmae_preprocess.errors import InputError

ENTRY_POINT_GROUP = "meshmae_jax.tasks"


def find_task_type(name: str) -> type[Task]:
    """Returns the built-in task, already defined subclass or installed entry point of that name."""
    _import_builtin_tasks()
    if name not in TASK_TYPES:
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
            entry_point.load()
    if name not in TASK_TYPES:
        raise InputError(
            f"task must be one of {', '.join(sorted(TASK_TYPES))}, not {name!r}; import the module that defines it, "
            f"or install that module with an entry point in the group {ENTRY_POINT_GROUP}"
        )
    return TASK_TYPES[name]


@functools.cache
def _import_builtin_tasks() -> None:
    for module in pkgutil.iter_modules(tasks.__path__):
        importlib.import_module(f"{tasks.__name__}.{module.name}")
