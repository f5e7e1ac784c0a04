"""The supervisor restarts a process, or does not, by its exit code alone."""

import asyncio
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from instar import InstarError
from instar_services.launch import exit_codes, restarts
from instar_services.launch.logs import ERROR_PREFIX
from instar_services.launch.plan import Service
from instar_services.launch.processes import Children
from instar_services.launch.supervisor import Supervisor

# The real `instar serve`, around a service that does nothing but run the statement in ENDING.
SERVICE = """
import os, sys
from instar import InstarError
from instar_services import cli, serving

serving.serve = lambda *_: exec(os.environ["ENDING"])
cli.main()
"""


@pytest.mark.parametrize(
    ("ending", "flags", "code", "is_explained"),
    [
        ("raise InstarError('no luck')", ["--job", "train"], exit_codes.EXPLAINED, True),
        ("open('absent')", ["--job", "train"], exit_codes.EXPLAINED, True),
        ("raise TimeoutError", ["--job", "train"], exit_codes.FAILED, False),
        ("raise KeyError", ["--job", "train"], exit_codes.FAILED, False),
        (f"sys.exit({exit_codes.EXPLAINED})", ["--job", "train"], exit_codes.LOST, False),  # as a user's loop might
        ("sys.exit(143)", ["--job", "train"], 143, False),
        ("raise InstarError('no luck')", [], exit_codes.FAILED, True),  # as under torchrun or Kubernetes
    ],
)
def test_a_service_exits_with_the_code_for_its_ending(tmp_path, ending, flags, code, is_explained):
    (tmp_path / "run.toml").write_text("model.name = 'm'\nagent.path = 'a.py'\ndata.train = 'd.csv'\n")
    command = [sys.executable, "-c", SERVICE, "serve", "trainer", "run.toml", "bus.url=nats://127.0.0.1:1", *flags]
    environment = os.environ | {"ENDING": ending}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100)
    assert result.returncode == code, result.stderr
    assert result.stderr.count(ERROR_PREFIX) == is_explained


class ShellTarget:
    """Runs a shell script for a service's first life. In any later life, a trainer finishes and the others wait."""

    def __init__(self, children, scripts):
        self.children = children
        self.scripts = scripts
        self.starts = []

    def start(self, service, environment):
        later_life = "exit 0" if service.role == "trainer" else "exec sleep 600"
        script = later_life if service.id in self.starts else self.scripts[service.id]
        self.starts.append(service.id)
        return self.children.spawn(service.id, ["/bin/sh", "-c", script], {})

    def guests(self):
        return []


def supervise(folder, address, scripts):
    """Returns the ids of the services in the order of their starts, once the trainer has finished."""
    services = [Service(name.partition("-")[0], name) for name in scripts]
    with Children(folder / "logs") as children:
        target = ShellTarget(children, {name: f"cd {folder}; {script}" for name, script in scripts.items()})
        supervisor = Supervisor(
            folder=folder,
            address=address,
            children=children,
            target=target,
            display=SimpleNamespace(say=print, show_metrics=print),
            layout=SimpleNamespace(services=services),
            fixed_memory=False,
            hang_seconds=60,
            may_restart=True,
            outside=None,
        )
        asyncio.run(supervisor.run())
    return target.starts


MAKE_A_STEP = f"echo '{json.dumps({'step': 1})}' >> metrics.jsonl"
EXPLAIN = f"echo '{ERROR_PREFIX}no luck'"
AWAIT_ROUTERS_RESTART = "until [ $(grep -c 'new process' logs/router-0.log) = 2 ]; do sleep 0.1; done"


@pytest.mark.parametrize(
    "scripts",
    [
        {"trainer": f"{MAKE_A_STEP}; exit 1"},
        {"trainer": f"{MAKE_A_STEP}; {EXPLAIN}; exit 1"},  # what a log says decides nothing
        {"trainer": "kill -9 $$"},
        {"trainer": f"exit {exit_codes.LOST}"},
        {"router-0": "exit 1", "trainer": AWAIT_ROUTERS_RESTART},
    ],
)
def test_a_failure_that_may_pass_gets_a_restart(tmp_path, address, scripts):
    assert supervise(tmp_path, address, scripts) == [*scripts, next(iter(scripts))]


@pytest.mark.parametrize(
    ("scripts", "problem"),
    [
        ({"trainer": f"{MAKE_A_STEP}; {EXPLAIN}; exit {exit_codes.EXPLAINED}"}, "trainer stopped: no luck"),
        ({"trainer": "echo a bug; exit 1"}, "trainer stopped:\na bug"),  # before the first step
        ({"router-0": f"exit {exit_codes.EXPLAINED}", "trainer": AWAIT_ROUTERS_RESTART}, "router-0 stopped"),
    ],
)
def test_a_failure_that_would_come_again_ends_the_run(tmp_path, address, scripts, problem):
    with pytest.raises(InstarError, match=problem):
        supervise(tmp_path, address, scripts)


def test_of_several_ranks_the_blame_goes_to_a_signal_then_an_explained_error_then_any_failure():
    codes = {"finished": 0, "failed": 1, "also failed": 1, "explained": exit_codes.EXPLAINED, "killed": -9}
    for expected in ("killed", "explained", "failed", "also failed", "finished"):
        assert restarts.likeliest_cause(codes) == expected
        del codes[expected]
