import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from etils import epath

from helpers import read_directory
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.output_directory import OutputDirectory, list_generated_files
from meshmae_preprocess.output_manifest import MANIFEST_FILE, resolve_input_path


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("batch1/scan.obj", "batch2/scan.obj", "batch2/SCAN.stl", "batch2/scan-2.obj"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)


def write_results(*paths, directory="out", command="predict", model="A", suffixes=(".seg",)):
    inputs = {resolve_input_path(path): path for path in paths}
    with OutputDirectory(epath.Path(directory), command, model) as output:
        output.declare_inputs(inputs)
        stems = output.reserve_stems(inputs, [epath.Path(path).stem for path in paths], suffixes)
        output.reject_shadowing({".obj", ".ply", ".seg", ".txt"})
        for path, stem in zip(paths, stems, strict=True):
            for suffix in suffixes:
                output.write(stem + suffix, f"{model} {path}".encode())
    return stems


def read_outputs(directory):
    return {name: data.decode() for name, data in read_directory(directory).items() if name != MANIFEST_FILE}


def test_output_directory_replaces_its_own_output_for_any_spelling_of_the_input(tmp_path):
    (tmp_path / "link").symlink_to("batch1")
    for path in ("batch1/scan.obj", "link/scan.obj", f"{tmp_path}/batch2/../batch1/scan.obj"):
        write_results(path)
        assert read_outputs(tmp_path / "out") == {"scan.seg": f"A {path}"}


def test_reserve_stems_keeps_each_inputs_stem_across_calls(tmp_path):
    assert write_results("batch1/scan.obj") == ["scan"]
    assert write_results("batch2/scan.obj", "batch2/SCAN.stl", "batch2/scan-2.obj") == ["scan-3", "SCAN-4", "scan-2"]
    assert write_results("batch2/scan.obj", "batch1/scan.obj") == ["scan-3", "scan"]
    assert (tmp_path / "out/scan.seg").read_text() == "A batch1/scan.obj"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scan.seg", "not a recorded output"),
        ("scan.png", "not a recorded output"),
        ("scan.obj", "would appear to belong to out/scan.obj"),
        ("Scan.txt", "would appear to belong to out/Scan.txt"),
    ],
)
def test_output_directory_never_replaces_or_shadows_a_users_file(name, message, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(InputError, match=message):
        write_results("batch2/scan-2.obj", "batch1/scan.obj", suffixes=(".seg", ".png"))
    assert os.listdir("out") == [name] and (tmp_path / "out" / name).read_text() == "mine"


def test_output_directory_keeps_a_dangling_link(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/scan.seg").symlink_to(tmp_path / "unmounted/scan.seg")
    with pytest.raises(InputError, match="not a recorded output"):
        write_results("batch1/scan.obj")


def test_reserve_stems_rejects_a_name_that_is_too_long_before_any_write():
    with pytest.raises(OSError, match="too long"):
        write_results("batch1/scan.obj", "x" * 250 + ".obj", suffixes=("-original.ply",))
    assert os.listdir("out") == []


def test_output_directory_treats_a_modified_output_as_the_users(tmp_path):
    write_results("batch1/scan.obj", suffixes=(".seg", ".ply"))
    assert list_generated_files(epath.Path("out")) == {"scan.seg", "scan.ply"}
    (tmp_path / "out/scan.seg").write_text("B batch1/scan.obj")
    assert list_generated_files(epath.Path("out")) == {"scan.ply"}
    with pytest.raises(InputError, match="was modified"):
        write_results("batch1/scan.obj")
    write_results("batch1/scan.obj", suffixes=(".png",))
    assert read_outputs(tmp_path / "out") == {"scan.seg": "B batch1/scan.obj", "scan.png": "A batch1/scan.obj"}


def test_write_rejects_a_file_that_appeared_after_the_reservation(tmp_path):
    with OutputDirectory(epath.Path("out"), "sample") as output:
        output.reserve_result("a", ["a.ply"], {})
        (tmp_path / "out/a.ply").write_text("mine")
        with pytest.raises(InputError, match="not a recorded output"):
            output.write("a.ply", b"new")
    assert read_outputs(tmp_path / "out") == {"a.ply": "mine"}


def test_list_generated_files_omits_outputs_without_a_model():
    write_results("batch1/scan.obj", command="remesh", model="", suffixes=(".obj",))
    assert list_generated_files(epath.Path("out")) == list_generated_files(epath.Path("batch1")) == set()


def test_output_directory_belongs_to_one_command_until_its_outputs_are_deleted(tmp_path):
    write_results("batch1/scan.obj")
    with pytest.raises(InputError, match="outputs of `predict`, and this is `embed`"):
        write_results("batch1/scan.obj", command="embed", suffixes=(".npy",))
    (tmp_path / "out/scan.seg").unlink()
    assert write_results("batch2/scan.obj", command="embed", suffixes=(".npy",)) == ["scan"]


def test_output_directory_replaces_another_models_results_only_as_a_whole(tmp_path):
    write_results("batch1/scan.obj", "batch2/scan.obj", suffixes=(".seg", ".png"))
    with pytest.raises(InputError, match=r"another model's results for 1 input .* batch2/scan.obj"):
        write_results("batch1/scan.obj", model="B")
    write_results("batch2/scan.obj", "batch1/scan.obj", model="B")
    assert read_outputs(tmp_path / "out") == {"scan.seg": "B batch1/scan.obj", "scan-2.seg": "B batch2/scan.obj"}


def test_output_directory_excludes_a_concurrent_command():
    with OutputDirectory(epath.Path("out"), "predict"), pytest.raises(InputError, match="in use"):
        write_results("batch1/scan.obj")


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_output_directory_follows_inputs_that_moved_with_it(transfer, tmp_path):
    shutil.copytree("batch1", "project/meshes")
    write_results("project/meshes/scan.obj", directory="project/out")
    transfer("project", "other")
    assert write_results("other/meshes/scan.obj", directory="other/out") == ["scan"]


def test_output_directory_moved_alone_keeps_its_inputs():
    write_results("batch1/scan.obj", directory="batch1/out")
    shutil.move("batch1/out", "batch2/out")
    assert write_results("batch2/scan.obj", "batch1/scan.obj", directory="batch2/out") == ["scan-2", "scan"]


KILLED_COMMAND = """
import os, signal
from etils import epath
from meshmae_preprocess.output_directory import OutputDirectory

def generate_chunks():
    yield bytes(2**16)
    os.kill(os.getpid(), signal.SIGKILL)

with OutputDirectory(epath.Path("out"), "predict", "A") as output:
    output.reserve_result("scan", ["scan.seg", "scan.npy"], {os.path.realpath("batch1/scan.obj"): "scan.obj"})
    output.write("scan.seg", b"second")
    output.write("scan.npy", generate_chunks())
"""


def test_output_directory_accepts_the_state_that_a_killed_command_leaves(tmp_path):
    write_results("batch1/scan.obj")
    assert subprocess.run([sys.executable, "-c", KILLED_COMMAND]).returncode == -signal.SIGKILL
    assert list_generated_files(epath.Path("out")) == {"scan.seg"} and not (tmp_path / "out/scan.npy").exists()
    write_results("batch1/scan.obj", suffixes=(".seg", ".npy"))
    assert read_outputs(tmp_path / "out") == dict.fromkeys(("scan.seg", "scan.npy"), "A batch1/scan.obj")


def test_read_manifest_ignores_names_outside_the_directory(tmp_path):
    write_results("batch1/scan.obj")
    stored = json.loads((tmp_path / "out" / MANIFEST_FILE).read_text())
    stored["files"]["../copy.seg"] = stored["files"]["scan.seg"]
    (tmp_path / "out" / MANIFEST_FILE).write_text(json.dumps(stored))
    shutil.copy("out/scan.seg", "copy.seg")
    write_results("batch1/scan.obj")
    assert (tmp_path / "copy.seg").exists()
