import os
from pathlib import Path

import pytest

from meshmae_jax.inference.file_cache import stream_cached
from meshmae_preprocess.errors import InputError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in "abc":
        Path(name).write_text(name)


def run_cached(paths, key="model"):
    """Returns the outcomes, and the paths that were not in the cache."""
    computed_paths = []

    def read_files(new_paths):
        computed_paths.extend(new_paths)
        return (Path(path).read_bytes() or "empty file" for path in new_paths)

    return list(stream_cached(key, paths, read_files)), computed_paths


def test_cache_computes_only_new_changed_and_failed_files():
    Path("empty").touch()
    assert run_cached(["a", "b", "empty"]) == ([b"a", b"b", "empty file"], ["a", "b", "empty"])
    status = os.stat("b")
    Path("new").write_text("B")
    os.utime("new", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace("new", "b")  # the same size and modification time
    assert run_cached(["c", "./a", "b", "empty"]) == ([b"c", b"a", b"B", "empty file"], ["c", "b", "empty"])
    assert run_cached(["a"], key="other model") == ([b"a"], ["a"])


def test_cache_keeps_the_values_before_an_interruption():
    stream = stream_cached("model", ["a", "b"], lambda paths: (path.encode() for path in paths))
    next(stream)
    stream.close()
    assert run_cached(["a", "b"])[1] == ["b"]


def test_corrupt_cache_is_named():
    run_cached(["a"])
    [database] = Path("cache").rglob("*.sqlite")
    database.write_text("no database" * 100)
    with pytest.raises(InputError, match=f"{database.name}.*delete it"):
        run_cached(["a"])


def test_unusable_cache_directory_only_costs_time(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "a")
    assert run_cached(["b"]) == run_cached(["b"]) == ([b"b"], ["b"])
