"""Runs the fenced commands and Python of the README and the docs, on small data and small models."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers import EQUAL_PATCHES, SMALL_MODEL, enable_optimizations, run_command
from meshmae_jax import cli, main, raw_meshes, sweep
from meshmae_jax.config_loading import list_field_names, load_config
from meshmae_preprocess import cli as preprocess_cli
from meshmae_preprocess import read_mesh, write_mesh
from meshmae_preprocess.procedural import write_starfish
from registration_helpers import LANDMARK_NAMES, write_specimen

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
MAINS = {
    "meshmae": cli.main,
    "meshmae-preprocess": preprocess_cli.main,
    "meshmae_jax.main": main.main,
    "meshmae_jax.sweep": sweep.main,
}
SMALL_DATASET = ("--variants", "2", *EQUAL_PATCHES)
# Each group runs in one directory, in this order.
PAGE_GROUPS = [
    ["own-data.md", "probing.md", "preprocessing.md", "configuration.md", "formats.md"],
    ["evaluation.md", "regression.md"],
    ["README.md", "search.md", "builtin.md"],
    ["pretraining.md", "segmentation.md"],
    ["spirals.md"],
    ["registration.md"],
]


def read_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def add_small_model_flags(arguments):
    if arguments[1] in ("patches", "remesh"):
        return [*arguments, *SMALL_DATASET]
    if arguments[0] != "python":
        return arguments
    if "--vary" in arguments:  # test_sweep.py has several settings
        arguments[-1] = arguments[-1].partition(",")[0]
    config_name = arguments[4]
    model = SMALL_MODEL | {"depth": 1} if ":tiny" in config_name else {}
    flags = [f"--config.model.{name}={value}" for name, value in model.items()]
    if config_name == "autoencode":
        flags = ["--config.model.variant=II", "--config.model.kernel_size=2"]
    elif config_name == "correspond":
        flags = ["--config.model.variant=static", "--config.model.kernel_size=2", "--config.controls=false"]
    if not config_name.startswith(("probe", "pca")):
        flags += ["--config.epochs=1", "--config.optimizer.name=adamw"]  # AdamW compiles faster than Muon
    return [*arguments[2:], *flags]


def preprocess_in_process(argv, check):
    arguments = argv[argv.index(raw_meshes.PROGRAM) + 1 :]
    return subprocess.CompletedProcess(argv, run_command(preprocess_cli.main, *arguments, *SMALL_DATASET))


@pytest.mark.parametrize("page_names", PAGE_GROUPS, ids=lambda names: names[0])
def test_code_blocks_run(page_names, meshes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(raw_meshes, "subprocess", SimpleNamespace(run=preprocess_in_process))
    shutil.copytree(meshes, "meshes", ignore=shutil.ignore_patterns("bench", "plane", "table"))  # five classes remain
    shutil.copytree(meshes / "mug/train", "new", ignore=shutil.ignore_patterns("*.seg"))
    write_starfish("registered", 3, 1, rings=8)
    write_mesh("registered/train/a.obj", read_mesh("registered/train/starfish_000.ply"))
    Path("registered/test/starfish_003.ply").rename("registered/test/b.ply")
    stems = sorted(path.stem for path in Path("meshes").rglob("*.seg"))
    Path("results.csv").write_text("part,mass\n" + "".join(f"{stem},{len(stem)}.5\n" for stem in stems))
    Path("specimens.csv").write_text("file,genus,specimen\n" + "".join(f"{s},{s[:-4]},{s}x\n" for s in stems))
    for seed, name in enumerate(("landmarked/a", "scans/b", "scans/c", "scans/d", "fragments/e")):
        write_specimen(Path(f"{name}.ply"), seed, names=LANDMARK_NAMES * (seed == 0))
    for name in page_names:
        blocks, namespace = read_code_blocks(PAGES[name]), {}
        assert blocks
        for language, code in blocks:
            if language == "python":
                exec(code, namespace)
            for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
                arguments = shlex.split(line, comments=True)
                if arguments[0] not in ("make", "pip"):  # these install, which `.ci/run` tests
                    program, *arguments = add_small_model_flags(arguments)
                    assert run_command(MAINS[program], *arguments) == 0, line
    assert list(tmp_path.glob("runs/*/result.json"))


def test_own_task_example_is_short_learns_and_serves_predict(meshes, dataset, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    for name, target in {"meshes": meshes, "dataset": dataset, "runs/pretrain": pretrained}.items():
        Path(name).symlink_to(target)
    [(_, code)], namespace = read_code_blocks(PAGES["own-task.md"]), {"__name__": "lab_script"}
    assert len(code.splitlines()) < 40
    with enable_optimizations():
        exec(code, namespace)
    assert namespace["result"]["train_meshes"] == 18
    assert namespace["result"]["test_mae"] < 0.9  # half the error of the best constant
    assert run_command(cli.main, "predict", "runs/legs", "meshes/table/test", "--out", "legs") == 0
    header, row = Path("legs/predictions.csv").read_text().splitlines()
    assert header == "file,legs,out_of_distribution" and float(row.split(",")[1]) == pytest.approx(
        namespace["legs"][0], abs=1e-3
    )


def test_every_fenced_block_is_run():
    tested = {"own-task.md", *(name for names in PAGE_GROUPS for name in names)}
    blocks = {(name in tested, language) for name, page in PAGES.items() for language, _ in read_code_blocks(page)}
    assert blocks == {(True, "sh"), (True, "python")}


def test_every_link_target_exists():
    links = [(page, link) for page in PAGES.values() for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("configs/*.py")} - {"__init__", "common"}))
def test_every_config_field_is_documented(name):
    text = PAGES["configuration.md"].read_text()
    assert [field for field in (name, *list_field_names(load_config(name))) if f"`{field}`" not in text] == []


@pytest.mark.parametrize("module", ["meshmae_jax.cli", "meshmae_jax.main", "meshmae_preprocess.cli"])
def test_help_imports_no_heavy_library(module):
    code = f"import sys, {module}; sys.exit(bool({{'jax', 'numba', 'numpy'}} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
