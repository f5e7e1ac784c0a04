"""The launcher's link to other Slurm nodes, over loopback and with no Slurm."""

import signal
import subprocess
import sys

import pytest

from cluster import wait_until
from instar import InstarError
from instar_services.config import load_config
from instar_services.launch import exit_codes
from instar_services.launch.plan import Service
from instar_services.launch.processes import Children
from instar_services.launch.run_folder import claim
from instar_services.launch.slurm import Allocation

# A node whose services are the shell scripts in their SCRIPT.
NODE = """
import json, pathlib, sys
from instar_services.launch import slurm_node

def start_script(children, folder, service, environment, host):
    return children.spawn(service.id, ["/bin/sh", "-c", environment["SCRIPT"]], {})

slurm_node.start_service = start_script
slurm_node.serve_node(pathlib.Path(sys.argv[1]), json.loads(sys.argv[2]))
"""


@pytest.fixture
def nodes(tmp_path):
    """The allocation's second node, and a lent one."""
    started = [subprocess.Popen([sys.executable, "-c", NODE, tmp_path / "run", index]) for index in ("1", "null")]
    yield started
    for node in started:
        node.kill()
        node.wait()


def test_other_nodes_report_exit_codes_pass_on_signals_and_leave(tmp_path, nodes, monkeypatch):
    own_node, lent_node = nodes
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    (tmp_path / "run.toml").write_text(
        "run.dir = 'run'\nmodel = {name = 'm', device = 'cpu'}\nagent.path = 'a.py'\ndata.train = 'd.csv'\n"
    )
    config = load_config(tmp_path / "run.toml")
    allocation = Allocation("127.0.0.1")
    router = Service("router", "router-0", node=1)
    with claim(config), Children(tmp_path / "logs") as children, allocation.opened(config, children):
        own_node.terminate()  # which must leave the run's own node working
        assert allocation.start(router, {"SCRIPT": f"exit {exit_codes.EXPLAINED}"}).wait(60) == exit_codes.EXPLAINED

        process = allocation.start(router, {"SCRIPT": "exec sleep 600"})
        wait_until(lambda: process.poll() is None and process.pid, 60)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM

        (guest,) = wait_until(allocation.guests, 60)
        assert (guest.id, guest.node) == ("engine-node2-0", 2)
        lent_node.terminate()
        wait_until(lambda: not allocation.guests(), 60)
        with pytest.raises(InstarError, match="has left"):
            allocation.start(guest, {})
    assert own_node.wait(60) == lent_node.wait(60) == 0
