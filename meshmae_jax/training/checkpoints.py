"""Orbax checkpoints: `params`, `optimizer`, the `spec` that describes them, and the spec's arrays."""

import contextlib
import fnmatch
import json
import posixpath
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from etils.epath import gpath

from meshmae_jax.spec import Spec, parse_spec
from meshmae_jax.training.checkpoint_errors import read_with_retries, wrap_save_errors
from meshmae_jax.types import Params
from meshmae_preprocess.errors import InputError, retry_io
from meshmae_preprocess.filesystem import is_bucket

CHECKPOINT_DIRECTORY = "checkpoints"
MAX_CHECKPOINTS = 2  # older ones are deleted, apart from those of `keep_every`


class _LiteralPath(gpath.PosixGPath):
    """A path whose `glob` does not treat the path itself as a pattern, as that of etils does.

    Orbax globs for the files that it has to merge, and would find none under a directory such as `run [2]`.
    """

    def glob(self, pattern: str) -> Iterator[epath.Path]:  # type: ignore[override]
        subdirectory, name_pattern = posixpath.split(pattern)
        with contextlib.suppress(FileNotFoundError):
            yield from (path for path in (self / subdirectory).iterdir() if fnmatch.fnmatch(path.name, name_pattern))


def _make_orbax_path(path: epath.Path) -> epath.Path:
    """Returns `path` as Orbax needs it: absolute, and never interpreted as a pattern."""
    return _LiteralPath(str(path if is_bucket(path) else path.resolve()))


class CheckpointStore:
    """Saves and restores the checkpoints of one run.

    Saving is asynchronous, and a checkpoint becomes visible only when it is complete. Leaving the `with` block waits
    for the last save.

    Args:
        workdir: The run's directory.
        spec: The description that each checkpoint stores.
        total_steps: The step at which the run ends, which each checkpoint also stores.
        keep_every: If not 0, checkpoints at its multiples are never deleted, even if a later process has another value.
    """

    def __init__(self, workdir: epath.Path, spec: Spec, total_steps: int = 0, keep_every: int = 0) -> None:
        self._directory = _make_orbax_path(workdir) / CHECKPOINT_DIRECTORY
        self.spec, self._total_steps = spec, total_steps
        self._kept_steps = {int(checkpoint.name) for checkpoint in list_checkpoints(workdir) if _is_kept(checkpoint)}
        self._kept_steps.update(range(keep_every, total_steps + 1, keep_every) if keep_every else ())
        policies = ocp.checkpoint_managers
        policy = policies.AnyPreservationPolicy(
            [policies.LatestN(MAX_CHECKPOINTS), policies.CustomSteps(sorted(self._kept_steps))]
        )
        options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._directory, options=options)
        self.latest_step: int | None = self._manager.latest_step()

    def __enter__(self) -> "CheckpointStore":
        return self

    def __exit__(self, *_: object) -> None:
        with wrap_save_errors(self._directory):
            self._manager.close()

    def save(self, step: int, params: Params, optimizer_state: object = None) -> None:
        items = {"params": ocp.args.StandardSave(params), "spec": ocp.args.JsonSave(self.spec.to_json())}
        items |= {item: ocp.args.StandardSave(arrays) for item, arrays in self.spec.arrays.items()}
        if optimizer_state is not None:
            # The leaves are stored as a list, so that the names of optax's classes are not part of the format.
            items["optimizer"] = ocp.args.StandardSave(jax.tree.leaves(optimizer_state))
        metadata = {"total_steps": self._total_steps, "is_kept": step in self._kept_steps}
        with wrap_save_errors(self._directory):
            self._manager.save(step, args=ocp.args.Composite(**items), force=True, custom_metadata=metadata)
        self.latest_step = step

    def restore(self, abstract_params: Params, abstract_optimizer_state: object) -> tuple[Params, object]:
        """Restores the latest checkpoint with the arguments' shardings, which may differ from the saved ones."""
        checkpoint = self._directory / str(self.latest_step)

        def restore_item(item: str, abstract_tree: Any) -> Any:
            # Unlike the manager, a handler has no barrier between hosts, so one host can retry on its own.
            handler, args = ocp.StandardCheckpointHandler(), ocp.args.StandardRestore(abstract_tree)
            advice = "delete it to resume from the previous checkpoint"
            return read_with_retries(checkpoint, lambda: handler.restore(checkpoint / item, args=args), advice)

        abstract_leaves, structure = jax.tree.flatten(abstract_optimizer_state)
        params = restore_item("params", abstract_params)
        return params, jax.tree.unflatten(structure, restore_item("optimizer", abstract_leaves))


def list_checkpoints(workdir: epath.Path) -> list[epath.Path]:
    """Returns the directories of the complete checkpoints in `workdir`, by increasing step."""
    directory = _make_orbax_path(workdir) / CHECKPOINT_DIRECTORY
    steps = retry_io(lambda: ocp.utils.checkpoint_steps(directory)) if directory.is_dir() else []
    return [directory / str(step) for step in sorted(steps)]


def find_latest_checkpoint(workdir: epath.Path) -> epath.Path | None:
    """Returns the directory of the latest complete checkpoint in `workdir`, or None if there is none."""
    return next(reversed(list_checkpoints(workdir)), None)


def find_checkpoint(path: epath.Path) -> epath.Path:
    """Returns `path` if it is the directory of one checkpoint, and otherwise the latest checkpoint in that workdir."""
    checkpoint = _make_orbax_path(path) if (path / "spec").exists() else find_latest_checkpoint(path)
    if checkpoint is None:
        raise InputError(f"{path} contains no checkpoint" if path.exists() else f"the workdir {path} does not exist")
    return checkpoint


def read_spec(checkpoint: epath.Path) -> Spec:
    stored_spec = _read_json(checkpoint, "spec/metadata")
    try:
        return parse_spec(stored_spec, lambda item: read_params(checkpoint, item))
    except (KeyError, TypeError) as error:
        raise InputError(f"the checkpoint {checkpoint} has a missing or unknown field in its spec: {error}") from error


def read_total_steps(checkpoint: epath.Path) -> int | None:
    """Returns the step at which the checkpoint's run ends, or None for formats before 4, which do not store it."""
    return _read_json(checkpoint, "_CHECKPOINT_METADATA")["custom_metadata"].get("total_steps")


def _is_kept(checkpoint: epath.Path) -> bool:
    try:
        return _read_json(checkpoint, "_CHECKPOINT_METADATA")["custom_metadata"].get("is_kept", False)
    except InputError:  # deleting it is the only choice that cannot be undone
        return True


def _read_json(checkpoint: epath.Path, name: str) -> dict[str, Any]:
    return read_with_retries(checkpoint, lambda: json.loads((checkpoint / name).read_bytes()))


def read_params(checkpoint: epath.Path, item: str = "params") -> Params:
    """Reads one item of a checkpoint as NumPy arrays, whichever devices wrote it."""
    directory = _make_orbax_path(checkpoint) / item

    def read_item() -> Params:
        handler = ocp.PyTreeCheckpointHandler()
        metadata = handler.metadata(directory).tree
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata)
        return handler.restore(directory, args=ocp.args.PyTreeRestore(restore_args=restore_args))

    return read_with_retries(checkpoint, read_item)


def check_shapes(actual: Params, expected: Params, message: str) -> None:
    """Raises an InputError that starts with `message` unless both trees have the same names and shapes."""
    actual_shapes, expected_shapes = _get_shapes_by_name(actual), _get_shapes_by_name(expected)
    for name in sorted(actual_shapes.keys() | expected_shapes.keys()):
        if actual_shapes.get(name) != expected_shapes.get(name):
            raise InputError(
                f"{message}: {name} is {actual_shapes.get(name, 'missing')}, not {expected_shapes.get(name, 'absent')}"
            )


def _get_shapes_by_name(params: Params) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf.shape for path, leaf in leaves}
