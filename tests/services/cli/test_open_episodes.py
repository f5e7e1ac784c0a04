"""What becomes of the episodes that are under way when a run stops, or its trainer dies."""

import asyncio
import os
import signal
import urllib.request
from pathlib import Path

import psutil
import pytest

from cluster import wait_until
from instar_protocol.access import Credentials
from instar_services.launch import status

pytestmark = pytest.mark.timeout(600)

SIX_TURNS = """
import asyncio, time
from pathlib import Path
from instar.agents import Env, Result, StepEnvRunner

def note(event):
    with open("events", "a") as file:
        print(event, file=file)

class Game(Env):
    turn = 0

    async def reset(self, state):
        note("started")

    async def step(self, state):
        self.turn += 1
        if self.turn == 2:
            note("held")
            while Path("hold").exists():
                await asyncio.sleep(0.05)
        if self.turn == 6:
            note("finished")
        return Result(len(state["action_text"]) % 3, " again ", self.turn == 6)

    async def close(self):
        await asyncio.sleep(2)  # as it takes to stop a container
        note("closed")

AgentRunner = StepEnvRunner(Game)
"""


@pytest.fixture(autouse=True)
def one_group_of_two(project, model_folder):
    (project / "agent.py").write_text(SIX_TURNS)
    (project / "events").touch()
    (project / "run.toml").write_text(
        f"run.dir = 'run'\nmodel.name = '{model_folder}'\nagent.path = 'agent.py'\ndata.train = 'data.jsonl'\n"
        "train.steps = 1\nrollout = {groups_per_step = 1, samples_per_prompt = 2, max_new_tokens = 4}\n"
    )


def count(event):
    return Path("events").read_text().split().count(event)


def wait_for(launcher, event, times, seconds=200):
    wait_until(lambda: count(event) >= times or launcher.poll() is not None, seconds)
    assert launcher.poll() is None, launcher.stdout.read()


def heartbeat_of(service_id):
    address = status.find_bus(Path("run"), Credentials()).address
    return wait_until(lambda: {beat.id: beat for beat in asyncio.run(status.listen(address))}.get(service_id))


def finish(launcher):
    Path("hold").unlink()
    said, _ = launcher.communicate(timeout=200)
    assert launcher.returncode == 0, said


def test_ctrl_c_closes_each_env_and_the_same_command_starts_each_episode_once(start):
    first = start()
    wait_for(first, "held", 2)
    first.send_signal(signal.SIGINT)
    assert first.wait(120) == 128 + signal.SIGINT
    closed = count("closed")

    Path("events").write_text("")
    finish(start())
    assert {"closed": closed, "started": count("started")} == {"closed": 2, "started": 2}


def test_the_episodes_of_a_killed_trainer_are_cancelled_and_sigterm_closes_the_rest(start):
    launcher = start()
    wait_for(launcher, "held", 2)
    os.kill(heartbeat_of("trainer").pid, signal.SIGKILL)
    wait_for(launcher, "held", 4)
    wait_for(launcher, "closed", 2, seconds=20)
    metrics = urllib.request.urlopen(heartbeat_of("agent-pool-0").metrics_url, timeout=10).read().decode()
    assert "\ninstar_episodes_cancelled_total 2.0\n" in metrics

    pool = psutil.Process(heartbeat_of("agent-pool-0").pid)
    os.kill(heartbeat_of("trainer").pid, signal.SIGKILL)  # so that no trainer cancels the second pair
    for process in [launcher, pool, *pool.children(recursive=True)]:  # as Slurm and systemd signal them all
        process.terminate()
    assert launcher.wait(120) == 128 + signal.SIGTERM
    assert (count("started"), count("closed"), count("finished")) == (4, 4, 0)
