import shutil

import numpy as np
import pytest
from etils import epath

from helpers import SAVED_FILES, read_directory
from meshmae_preprocess import read_mesh
from meshmae_preprocess.cli.export import remesh_files
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh_file
from meshmae_preprocess.settings import Settings
from meshmae_preprocess.worker_pool import WorkerPool


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "meshes/second").mkdir(parents=True)
    shutil.copy(SAVED_FILES / "obj_clean.obj", "meshes/a.obj")
    shutil.copy(SAVED_FILES / "geo_torus.obj", "meshes/second/a.obj")


def remesh(input_path, output_path, variants=1):
    settings = Settings(variants=variants, min_patches=32, max_patches=48)
    with WorkerPool(1, preload="meshmae_preprocess.cli.export") as pool:
        return remesh_files(epath.Path(input_path), epath.Path(output_path), settings, pool)


def list_meshes(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*.obj"))


@pytest.mark.parametrize(
    ("input_path", "output_path"),
    [("meshes", "meshes/second"), ("meshes/a.obj", "meshes/second"), ("meshes/a.obj", "meshes/second/a.obj")],
)
def test_remesh_files_never_replaces_a_users_mesh(input_path, output_path, tmp_path):
    before = read_directory(tmp_path)
    with pytest.raises(InputError, match="overwrite"):
        remesh(input_path, output_path)
    assert read_directory(tmp_path) == before


def test_remesh_files_skips_its_own_outputs_and_removes_stale_variants(tmp_path):
    assert remesh("meshes", "meshes/out", variants=3) == remesh("meshes", "meshes/out", variants=2) == (2, {})
    assert list_meshes(tmp_path / "meshes/out") == ["a-000.obj", "a-001.obj", "second/a-000.obj", "second/a-001.obj"]


def test_remesh_files_keeps_the_result_of_another_input_with_the_same_stem(tmp_path):
    remesh("meshes/a.obj", "out")
    first = read_mesh("out/a.obj")
    remesh("meshes/second", "out")
    assert list_meshes(tmp_path / "out") == ["a-2.obj", "a.obj"]
    np.testing.assert_array_equal(read_mesh("out/a.obj").vertices, first.vertices)


def test_remesh_files_replaces_a_named_file_only_for_the_same_input(tmp_path):
    for name in ("one.obj", "two.obj", "one.obj"):
        assert remesh("meshes/a.obj", f"out/{name}") == (1, {})
    with pytest.raises(InputError, match=r"one\.obj is the result for meshes/a\.obj"):
        remesh("meshes/second/a.obj", "out/one.obj")
    assert list_meshes(tmp_path / "out") == ["one.obj", "two.obj"]


def test_remesh_files_keeps_slicers_coordinate_system(tmp_path):
    (tmp_path / "ras.obj").write_text("# 3D Slicer output. SPACE=RAS\n" + (tmp_path / "meshes/a.obj").read_text())
    remesh("ras.obj", "out")
    remesh("ras.obj", "ras.ply")
    assert read_mesh_file("out/ras.obj").space == read_mesh_file("ras.ply").space == "RAS"
