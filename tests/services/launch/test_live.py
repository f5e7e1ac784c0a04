"""What the launcher and the commands for a live run tell the user, with shell scripts for services."""

import asyncio
import contextlib
import json
import socket
from types import SimpleNamespace

import pytest

from command import instar
from instar_protocol.actor import Actor, Placement
from instar_services.config import load_config
from instar_services.launch import status
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Node
from instar_services.launch.processes import Children
from instar_services.launch.run_folder import claim
from instar_services.launch.scaling import Layout
from instar_services.launch.supervisor import Supervisor

# After SIGTERM it stays for as long as the file "busy" exists.
SERVICE = "trap 'while [ -e busy ]; do sleep 0.1; done; exit' TERM; while :; do sleep 0.1; done"


class ShellMachine(Machine):
    def __init__(self, children, folder, gpus):
        self.nodes = [Node(8, gpus)]
        self.children = children
        self.folder = folder
        self.starts = []

    def start(self, service, environment):
        self.starts.append(service.id)
        return self.children.spawn(service.id, ["/bin/sh", "-c", f"cd {self.folder}; {SERVICE}"], {})


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


async def command(*arguments):
    return await asyncio.to_thread(instar, *arguments)


@pytest.fixture
def live(tmp_path, address, bus, monkeypatch):
    """Supervises a config's services. Of those, only the first pool is an actor, since the launcher waits for it."""
    monkeypatch.setenv("INSTAR_BUS_TOKEN", address.credentials.token)
    (tmp_path / "run.toml").write_text("run.dir = 'run'\nmodel.name = 'm'\nagent.path = 'a.py'\ndata.train = 'd.csv'\n")
    for name in ("a.py", "d.csv"):
        (tmp_path / name).touch()
    folder = tmp_path / "run"

    class Pool(Actor):
        role = "agent-pool"

    @contextlib.asynccontextmanager
    async def supervise(*overrides, gpus=0):
        config = load_config(tmp_path / "run.toml", overrides)
        said = []
        with claim(config), Children(folder / "logs") as children, status.advertise(folder, address, private=False):
            target = ShellMachine(children, folder, gpus)
            supervisor = Supervisor(
                folder=folder,
                address=address,
                children=children,
                target=target,
                display=SimpleNamespace(say=lambda text, style=None: said.append(text)),
                layout=Layout(config, "train", target),
                fixed_memory=False,
                hang_seconds=600,
                may_restart=True,
                outside=None,
            )
            supervising = asyncio.create_task(supervisor.run())
            await until(lambda: target.starts)
            pool = Pool(Placement(address, "agent-pool-0"))
            pools_os = SimpleNamespace(getpid=lambda: children.running[target.starts[0]].pid)
            monkeypatch.setattr("instar_protocol.actor.os", pools_os)
            beating = asyncio.create_task(pool.run())
            try:
                await until(lambda: "trainer" in target.starts)
                yield SimpleNamespace(folder=folder, said=said, starts=target.starts, pool=pool, task=supervising)
            finally:
                pool.stop()
                supervising.cancel()
                await asyncio.gather(supervising, beating, return_exceptions=True)

    return supervise


async def test_a_services_problem_shows_in_status_and_once_in_the_launchers_output(live):
    async with live() as run:
        for seconds in (9, 10):
            run.pool.problem = f"no task for {seconds} seconds\x1b[2J"
            await until(lambda: run.said)
        table, as_json = await asyncio.gather(command("status", run.folder), command("status", run.folder, "--json"))
        assert "unhealthy" in table.stdout and r"agent-pool-0: no task for 10 seconds\x1b[2J" in table.stdout
        rows = [(row["id"], row["state"], row["problem"]) for row in json.loads(as_json.stdout)]
        assert rows == [("bus", "up", ""), ("agent-pool-0", "unhealthy", run.pool.problem)]

        run.pool.problem = ""
        await until(lambda: len(run.said) > 1)
        assert run.said == [
            "warning: agent-pool-0 cannot do its job: no task for 9 seconds\x1b[2J",
            "agent-pool-0 works again",
        ]


async def test_a_scale_that_would_do_nothing_is_refused(live):
    async with live() as run:
        for changes, cause in [("frozen=2 router=2", "no frozen.model"), ("router=2 router=3", "given twice")]:
            result = await command("scale", run.folder, *changes.split())
            assert result.returncode == 1 and cause in result.stderr
        result = await command("scale", run.folder, "frozen=0", "engine=2")
        assert (result.returncode, result.stderr) == (0, "")
        assert run.starts[-2:] == ["trainer", "engine-1"]


async def test_a_scale_to_no_replica_warns_and_the_next_is_answered_while_that_one_leaves(live):
    async with live("engine.replicas=2", "model.device=cuda", gpus=3) as run:
        (run.folder / "busy").touch()
        result = await command("scale", run.folder, "engine=0", "router=0")
        assert result.returncode == 0 and result.stderr.splitlines() == run.said
        assert "warning: with engine=0" in result.stderr and "warning: with router=0" in result.stderr

        run.starts.clear()
        result = await command("scale", run.folder, "router=2", "engine=2")
        assert run.starts == ["router-1"] and "router-0 starts within 30 seconds" in result.stderr
        await command("scale", run.folder, "engine=1")
        (run.folder / "busy").unlink()
        await until(lambda: len(run.starts) == 3)
        await asyncio.sleep(0.5)
        assert sorted(run.starts) == ["engine-0", "router-0", "router-1"]


def test_a_scale_does_not_wait_for_a_launcher_that_was_killed(tmp_path):
    entry = {"url": "nats://127.0.0.1:1", "run": "run", "token": "t", "host": socket.gethostname()}
    (tmp_path / "bus.json").write_text(json.dumps(entry))
    (tmp_path / "run.lock").touch()
    assert "no run is live" in instar("scale", tmp_path, "engine=2").stderr
