import subprocess

import pytest
from PIL import Image

from helpers import SMALL_MODEL, read_result, run_command
from meshmae_jax import cli, demo, main
from meshmae_preprocess import cli as preprocess_cli

MAINS = {"meshmae_jax.cli": cli.main, "meshmae_jax.main": main.main, "meshmae_preprocess.cli": preprocess_cli.main}
SMALL_FLAGS = {
    "pretrain:tiny": [f"--config.model.{name}={value}" for name, value in (SMALL_MODEL | {"depth": 1}).items()],
    "autoencode": ["--config.model.kernel_size=2"],
    "correspond": ["--config.model.variant=static", "--config.model.kernel_size=2"],
}


@pytest.fixture(autouse=True)
def small_demo(monkeypatch):
    """Shrinks the data and the models, and runs the demo's commands in this process."""
    run_process = subprocess.run

    def run_in_process(argv, **options):
        if argv[1:2] != ["-m"] or argv[2] not in MAINS:
            return run_process(argv, **options)
        _, _, module, *arguments = argv
        if arguments[0] == "--config" and arguments[1] in SMALL_FLAGS:
            arguments += [*SMALL_FLAGS[arguments[1]], "--config.optimizer.name=adamw"]
        return subprocess.CompletedProcess(argv, run_command(MAINS[module], *arguments))

    monkeypatch.setattr(subprocess, "run", run_in_process)
    monkeypatch.setattr(demo, "MESHMAE_SIZE", demo.DemoSize(train_count=2, test_count=1, epochs=1))
    monkeypatch.setattr(demo, "SPIRALS_SIZE", demo.DemoSize(train_count=16, test_count=2, epochs=1))


def test_meshmae_demo_runs_twice_and_reports_the_probes_accuracy(tmp_path, capsys):
    for _ in range(2):
        assert run_command(demo.main, tmp_path) == 0
        accuracy = read_result(tmp_path / "probe")["test_accuracy"]
        assert f"accuracy on 8 test meshes: {accuracy:.1%}" in capsys.readouterr().out
    assert Image.open(tmp_path / "pictures/chair_002.png").size == (1200, 428)


def test_spirals_demo_draws_each_image(tmp_path):
    assert run_command(demo.main, "--spirals", tmp_path) == 0
    widths = {path.parent.name: Image.open(path).width for path in tmp_path.glob("pictures/*/*.png")}
    assert widths == {"errors": 1200, "fields": 1600, "interpolation": 2000, "samples": 2400}


def test_demo_rejects_a_directory_with_the_users_meshes(tmp_path):
    (tmp_path / "meshes").mkdir()
    assert "not written by this demo" in run_command(demo.main, tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["meshes"]
