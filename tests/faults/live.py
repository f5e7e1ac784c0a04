"""A live `instar run` on a tiny model, ways to harm it, and the audit of what it leaves."""

import asyncio
import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

from cluster import wait_until
from instar import Mix, read_prompts
from instar.records import run_files
from instar.records.export import export
from instar.tokens.token_tree import check_token_identity
from instar_protocol.access import Credentials
from instar_protocol.messages import Group, StepEvent
from instar_services.launch import status

INSTAR = [sys.executable, "-m", "instar_services"]
AGENT = """
import asyncio
from instar.agents import Env, Result, StepEnvRunner

class Game(Env):
    turn = 0

    async def step(self, state):
        self.turn += 1
        await asyncio.sleep(0.3)
        return Result(len(state["action_text"]) % 3, [{"role": "user", "content": "again"}], self.turn == 2)

AgentRunner = StepEnvRunner(Game)
"""
# Python imports this into each process of the run. It kills one at an exact moment, when a file asks for that.
TRIPWIRES = """
import os, signal, sys
from pathlib import Path

def trip(name):
    try:
        Path(__file__).with_name(name).unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)

if "serve" in sys.orig_argv and "engine" in sys.orig_argv:
    from instar.weights.table import WeightTable
    write = WeightTable.write
    WeightTable.write = lambda *args: (write(*args), trip("mid-push"))
if "serve" in sys.orig_argv and "trainer" in sys.orig_argv:
    import torch.distributed.checkpoint as dcp
    save = dcp.save
    dcp.save = lambda *args, **kwargs: (save(*args, **kwargs), trip("mid-save"))
if "serve" in sys.orig_argv and {"engine", "trainer"} & set(sys.orig_argv):
    from instar.weights import shards
    shards.BUCKET_BYTES = 20_000  # so that a push has a middle
"""


def write_project(folder, model, prompts=50_000):
    (folder / "agent.py").write_text(AGENT)
    (folder / "sitecustomize.py").write_text(TRIPWIRES)
    (folder / "data.jsonl").write_text("".join(f'{{"prompt": "is {n}", "label": {n}}}\n' for n in range(prompts)))
    (folder / "run.toml").write_text(
        f"run = {{dir = 'run', hang_timeout = 20}}\nmodel = {{name = '{model}', device = 'cpu'}}\n"
        "agent.path = 'agent.py'\ndata.train = 'data.jsonl'\nengine = {backend = 'builtin', push_timeout = 10}\n"
        "rollout = {groups_per_step = 2, samples_per_prompt = 4, max_new_tokens = 24}\n"
        "train = {steps = 100000, lr = 1e-4, checkpoint_every = 3}\n"
    )


def recorded_steps(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def beats(folder):
    return {beat.id: beat for beat in asyncio.run(status.listen(status.find_bus(folder, Credentials())[0], 1.1))}


def total(folder, name, metric):
    """Of a live service's metric."""
    url = wait_until(lambda: beats(folder).get(name), 120).metrics_url
    lines = urllib.request.urlopen(url, timeout=10).read().decode().splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"instar_{metric}"))


class LiveRun:
    def __init__(self, folder, *overrides):
        self.project, self.folder, self.overrides = folder, folder / "run", overrides
        self.start()

    def start(self, *more):
        paths = os.pathsep.join(filter(None, [str(self.project), os.environ.get("PYTHONPATH")]))
        with (self.project / "launcher.log").open("a") as log:
            command = [*INSTAR, "run", self.project / "run.toml", *self.overrides, *more]
            self.launcher = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": paths})

    @property
    def said(self):
        return "\n".join(
            line for line in (self.project / "launcher.log").read_text().splitlines() if "tokens/s" not in line
        )

    def steps(self):
        return recorded_steps(self.folder)

    def advance(self, count=2, timeout=150):
        """Waits until the run has made so many steps that it never made before. Returns the seconds."""
        started, goal = time.monotonic(), len(self.steps()) + count
        while len(self.steps()) < goal:
            assert self.launcher.poll() is None and time.monotonic() < started + timeout, self.said
            time.sleep(0.2)
        return time.monotonic() - started

    def beats(self):
        return beats(self.folder)

    def pid(self, name):
        if name == "bus":
            return int((self.folder / "bus" / "pid").read_text())
        return wait_until(lambda: (beat := self.beats().get(name)) and beat.state == "up" and beat.pid, 120)

    def harm(self, name, how="kill"):
        """Returns the seconds until the run has made more steps than were under way."""
        if how.startswith("mid-"):
            (self.project / how).touch()
            wait_until(lambda: not (self.project / how).exists(), 120)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid(name), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[how])
        return self.advance(3)

    def finish(self, *overrides):
        """Stops it, and has the same command run it to a near end."""
        self.launcher.terminate()
        assert self.launcher.wait(120) == 128 + signal.SIGTERM
        done = len(self.steps())
        assert run_files.checkpoints(self.folder)[-1].name == f"step-{done}", "SIGTERM must save first"
        self.start(f"train.steps={done + 8}", *overrides)
        assert self.launcher.wait(200) == 0, self.said

    def end(self):
        self.launcher.kill()
        self.launcher.wait(30)


def audit(project):
    """Returns the number of steps, if no work was lost or doubled and all tokens are those that were sampled."""
    folder = project / "run"
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    events = [message for message in run_files.read_messages(folder) if isinstance(message, StepEvent)]
    assert [line["step"] for line in lines] == [event.step for event in events] == [*range(1, len(lines) + 1)]
    assert not any(line["failed_episodes"] for line in lines), "an episode was lost"
    tasks = [task for event in events for task in event.trained]
    assert len(set(tasks)) == len(tasks) == 2 * len(lines)
    check_token_identity([message for message in run_files.read_messages(folder) if isinstance(message, Group)])

    export(folder, project / "rows.jsonl")
    episodes, surviving = collections.defaultdict(set), {-1, 0}
    for line in lines:  # a resumed trainer publishes its restored weights just before its first step's version
        surviving |= {line["version"] - 1, line["version"]}
    for row in map(json.loads, (project / "rows.jsonl").open()):
        if row["trained_step"]:
            episodes[row["label"]].add(row["episode_id"])
            assert set(row["versions"]) <= surviving, "a token of rolled-back weights trained"
    order = iter(Mix([read_prompts(project / "data.jsonl")]))
    assert episodes.keys() == {next(order).label for _ in tasks}, "a prompt was skipped"
    assert {len(ids) for ids in episodes.values()} == {4}, "a prompt trained twice"
    return len(lines)
