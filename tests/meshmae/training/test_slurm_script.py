"""Runs the batch script of docs/scaling.md with shell functions in place of Slurm's commands."""

import re
import subprocess
from pathlib import Path

import pytest

DOCUMENT = Path(__file__).parents[3] / "docs/scaling.md"


@pytest.mark.parametrize(("status", "expected_output"), [(143, "scontrol requeue 42\n"), (0, ""), (1, "")])
def test_slurm_script_requeues_only_after_sigterm(status, expected_output):
    [script] = re.findall(r"^    #!/bin/bash\n(?:    .*\n)+", DOCUMENT.read_text(), re.MULTILINE)
    mocks = f'SLURM_JOB_ID=42; srun() {{ return {status}; }}; scontrol() {{ echo scontrol "$@"; }}\n'
    result = subprocess.run(["bash", "-c", mocks + script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, expected_output)
