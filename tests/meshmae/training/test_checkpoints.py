import errno
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from helpers import DATA
from meshmae_jax.architecture import Architecture
from meshmae_jax.spec import Spec
from meshmae_jax.training.checkpoints import (
    CheckpointStore,
    find_checkpoint,
    list_checkpoints,
    read_params,
    read_spec,
    read_total_steps,
)
from meshmae_preprocess.errors import InputError

SPEC = Spec("pretrain", Architecture(), arrays={"pose": {"axes": np.eye(3)}})
KERNEL = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
TRANSIENT_ERRORS = {
    "Input/output error": OSError(errno.EIO, os.strerror(errno.EIO)),
    "out of memory": MemoryError(),
    "UNAVAILABLE": ValueError("UNAVAILABLE: Error reading gs://bucket/NOT_FOUND: HTTP 503"),
    "No such device": ValueError(f"NOT_FOUND: Failed to open [os_error_code='{errno.ENODEV}']"),
}


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr("meshmae_preprocess.errors.RETRY_DELAYS", (0, 0, 0))


@pytest.fixture(scope="module")
def saved_workdir(tmp_path_factory):
    workdir = epath.Path(tmp_path_factory.mktemp("saved"))
    save_steps(workdir, [3])
    return workdir


def save_steps(workdir, steps):
    with CheckpointStore(workdir, SPEC, total_steps=7) as store:
        for step in steps:
            store.save(step, {"kernel": jnp.asarray(step * KERNEL)}, {"count": jnp.array(step)})


def restore_state(workdir):
    sharding = jnp.zeros(()).sharding
    with CheckpointStore(workdir, SPEC) as store:
        return store.restore(
            {"kernel": jax.ShapeDtypeStruct(KERNEL.shape, jnp.float32, sharding=sharding)},
            {"count": jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding)},
        )


def inject_read_errors(monkeypatch, error, failure_count):
    restore, failures = ocp.PyTreeCheckpointHandler.restore, [error] * failure_count

    def fail_or_restore(*args, **kwargs):
        if failures:
            raise RuntimeError("Encountered an error while reading an array") from failures.pop()
        return restore(*args, **kwargs)

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", fail_or_restore)


@pytest.mark.parametrize("name", ["run [2]", "a*b?", "**", "50%41 #1 a|b {c}"])
def test_store_accepts_special_characters_in_workdir(tmp_path, name):
    workdir = epath.Path(tmp_path) / name / name
    save_steps(workdir, [1, 2, 3])
    assert os.listdir(tmp_path) == [name] and sorted(os.listdir(workdir / "checkpoints")) == ["2", "3"]
    params, optimizer_state = restore_state(workdir)
    np.testing.assert_array_equal(params["kernel"], 3 * KERNEL)
    assert optimizer_state["count"] == 3
    np.testing.assert_array_equal(read_params(workdir / "checkpoints/2")["kernel"], 2 * KERNEL)
    np.testing.assert_array_equal(read_spec(find_checkpoint(workdir)).arrays["pose"]["axes"], np.eye(3))
    if name == "**":  # Orbax itself rejects this path
        workdir = workdir.rename(tmp_path / "renamed")
    restored = ocp.StandardCheckpointer().restore(str(workdir / "checkpoints/3/params"))
    np.testing.assert_array_equal(restored["kernel"], 3 * KERNEL)


def test_kept_checkpoints_survive_a_change_of_keep_every(tmp_path):
    workdir = epath.Path(tmp_path)
    for keep_every, steps in ((2, (2, 3, 4)), (0, (5, 6, 7))):
        with CheckpointStore(workdir, SPEC, total_steps=7, keep_every=keep_every) as store:
            for step in steps:
                store.save(step, {"weight": jnp.ones(2)})
    assert [checkpoint.name for checkpoint in list_checkpoints(workdir)] == ["2", "4", "6", "7"]


def test_read_total_steps_is_none_only_for_earlier_formats(saved_workdir):
    assert read_total_steps(find_checkpoint(saved_workdir)) == 7
    assert read_total_steps(find_checkpoint(epath.Path(DATA / "format_1/run"))) is None


@pytest.mark.parametrize("cause", TRANSIENT_ERRORS)
def test_reading_retries_transient_error(saved_workdir, monkeypatch, cause):
    inject_read_errors(monkeypatch, TRANSIENT_ERRORS[cause], 2)
    np.testing.assert_array_equal(restore_state(saved_workdir)[0]["kernel"], 3 * KERNEL)
    inject_read_errors(monkeypatch, TRANSIENT_ERRORS[cause], 2)
    np.testing.assert_array_equal(read_params(find_checkpoint(saved_workdir))["kernel"], 3 * KERNEL)


@pytest.mark.parametrize("cause", TRANSIENT_ERRORS)
def test_restore_reports_persistent_error_without_claiming_corruption(saved_workdir, monkeypatch, cause):
    inject_read_errors(monkeypatch, TRANSIENT_ERRORS[cause], 100)
    with pytest.raises(InputError, match=f"^cannot read the checkpoint .*{cause}") as raised:
        restore_state(saved_workdir)
    assert "delete" not in str(raised.value)


def test_restore_reports_error_of_operating_system_from_tensorstore(saved_workdir, tmp_path):
    workdir = shutil.copytree(saved_workdir, tmp_path / "run")
    manifest = workdir / "checkpoints/3/params/manifest.ocdbt"
    manifest.unlink()
    manifest.symlink_to(manifest)
    with pytest.raises(InputError, match=f"^cannot read the checkpoint .*{os.strerror(errno.ELOOP)}$"):
        restore_state(epath.Path(workdir))


@pytest.mark.parametrize(
    ("corrupt_file", "cause"), [(lambda path: os.truncate(path, 100), "a file is truncated"), (os.remove, ".*")]
)
def test_restore_reports_corruption(saved_workdir, tmp_path, corrupt_file, cause):
    workdir = shutil.copytree(saved_workdir, tmp_path / "run")
    files = [path for path in (workdir / "checkpoints/3/params").rglob("*") if path.is_file()]
    corrupt_file(max(files, key=os.path.getsize))
    with pytest.raises(InputError, match=f"is corrupt: {cause}; delete it"):
        restore_state(epath.Path(workdir))


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "is corrupt: .* JSON"), (json.dumps({"task": "pretrain"}), "format_version")]
)
def test_read_spec_reports_invalid_file(saved_workdir, tmp_path, text, cause):
    checkpoint = shutil.copytree(saved_workdir / "checkpoints/3", tmp_path / "3")
    (checkpoint / "spec/metadata").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_spec(find_checkpoint(epath.Path(checkpoint)))


def test_read_params_does_not_call_deleted_checkpoint_corrupt(tmp_path):
    with pytest.raises(InputError, match=f"^cannot read the checkpoint .*{os.strerror(errno.ENOENT)}$"):
        read_params(epath.Path(tmp_path / "checkpoints/3"))
