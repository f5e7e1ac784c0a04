"""What the deployment tests share. They run only inside isolated.sh, which `make test-stack` sees to."""

import socket
import subprocess

import pytest


def run(*command, **settings):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=200, **settings)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def succeeds(*command):
    return subprocess.run([*map(str, command)], capture_output=True, timeout=200).returncode == 0


def require_isolation():
    if [name for _, name in socket.if_nameindex() if _is_up(name)] != ["lo"]:
        pytest.fail("these tests must run inside tests/deploy/isolated.sh")


class Daemons:
    def __init__(self, logs):
        require_isolation()
        self.logs, self.processes = logs, []

    def start(self, name, *command, **settings):
        with (self.logs / f"{name}.log").open("a") as log:
            self.processes.append(subprocess.Popen([*map(str, command)], stdout=log, stderr=log, **settings))
        return self.processes[-1]

    def log(self, name):
        return (self.logs / f"{name}.log").read_text()[-4000:]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def _is_up(interface):
    return ",UP" in run("ip", "link", "show", interface).partition(">")[0]
