"""Runs a training command in separate processes."""

import os
import socket
import subprocess
import time

from helpers import make_train_command

PRETRAIN_FIELDS = {"epochs": 20, "checkpoint_every": 10, "model__depth": 1, "optimizer__name": "muon"}
ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}  # bitwise equal parameters need deterministic sums


class HostProcesses:
    """The processes of one command, one for each host."""

    def __init__(self, command, host_count):
        commands = [command]
        if host_count > 1:
            with socket.create_server(("127.0.0.1", 0)) as server:
                command = [*command, f"--coordinator=127.0.0.1:{server.getsockname()[1]}", f"--num_hosts={host_count}"]
            commands = [[*command, f"--host_id={host_id}"] for host_id in range(host_count)]
        self.processes = [
            subprocess.Popen(argv, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE, text=True) for argv in commands
        ]

    def send_signal_when(self, condition, signal_number):
        while self.processes[0].poll() is None and not condition():
            time.sleep(0.005)
        for process in self.processes:
            process.send_signal(signal_number)
        return self

    def wait(self, expected_status=0):
        """Returns the standard error of host 0."""
        try:
            outputs = [process.communicate(timeout=600)[1] for process in self.processes]
        finally:
            for process in self.processes:
                process.kill()
        assert {process.returncode for process in self.processes} == {expected_status}, outputs
        return outputs[0]


class TrainingJob(HostProcesses):
    """A training command. `prefix` is a command that runs each of its processes."""

    def __init__(self, dataset, workdir, host_count=1, task="pretrain", prefix=(), **fields):
        fields = PRETRAIN_FIELDS | fields if task == "pretrain" else fields
        super().__init__([*prefix, *make_train_command(task, dataset, workdir, **fields)], host_count)
        self.workdir = workdir

    def send_signal_at_step(self, step, signal_number):
        return self.send_signal_when(lambda: count_logged_steps(self.workdir) >= step, signal_number)


def count_logged_steps(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0
