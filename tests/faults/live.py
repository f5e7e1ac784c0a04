"""A live `instar run` on a tiny model, ways to harm it, and the audit of what it leaves."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request

import msgspec
import psutil

from cluster import wait_until
from instar import Mix, read_prompts
from instar.records import run_files
from instar.records.export import export
from instar.tokens.token_tree import check_token_identity
from instar_protocol.access import Credentials
from instar_protocol.codec import decode, encode
from instar_protocol.messages import Group, StepEvent
from instar_services.launch import status
from own_server import change_token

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
# Python imports this into each process of the run. It harms one at an exact moment, when a file asks for that.
TRIPWIRES = """
import os, signal, sys, time
from pathlib import Path

def trip(name, harm=lambda: os.kill(os.getpid(), signal.SIGKILL)):
    try:
        Path(__file__).with_name(name).unlink()
    except FileNotFoundError:
        return
    harm()

if "serve" in sys.orig_argv and "engine" in sys.orig_argv:
    from instar.weights.table import WeightTable
    write = WeightTable.write
    WeightTable.write = lambda *args: (write(*args), trip("mid-push"))
if "serve" in sys.orig_argv and "trainer" in sys.orig_argv:
    import torch.distributed.checkpoint as dcp
    save = dcp.save
    dcp.save = lambda *args, **kwargs: (save(*args, **kwargs), trip("mid-save"))
    from torch.optim.optimizer import register_optimizer_step_post_hook
    register_optimizer_step_post_hook(lambda *_: trip("hang", lambda: time.sleep(9999)))
    from instar.run.lineage import Lineage
    add = Lineage.add
    def add_and_note(lineage, version, fingerprint, folder):
        with Path(__file__).with_name("fingerprints").open("a") as file:
            file.write(f"{version} {fingerprint}\\n")
        add(lineage, version, fingerprint, folder)
    Lineage.add = add_and_note
if "serve" in sys.orig_argv and {"engine", "trainer"} & set(sys.orig_argv):
    from instar.weights import shards
    shards.BUCKET_BYTES = 20_000  # so that a push has a middle
"""
CUT_RECORDS = "cut-records.msgpack"  # in the project: what `LiveRun.harm` has cut off the trajectory file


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


def cut_records(project):
    path = project / CUT_RECORDS
    return [decode(record) for record in msgspec.msgpack.decode(path.read_bytes())] if path.exists() else []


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

    def advance(self, count=2, timeout=300):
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

    def processes(self, name):
        """Returns a service's process, or for "worker" the first pool's workers, which are its grandchildren."""
        if name != "worker":
            return [psutil.Process(self.pid(name))]
        pool = psutil.Process(self.pid("agent-pool-0"))
        return wait_until(lambda: [worker for child in pool.children() for worker in child.children()])

    def harm(self, name, how="kill"):
        """Returns the seconds until the run has made more steps than were under way."""
        if how in ("mid-push", "mid-save", "hang"):
            (self.project / how).touch()
            wait_until(lambda: not (self.project / how).exists(), 120)
        elif how == "-ERR":
            change_token(self.folder / "bus", self.folder / "logs" / "bus.log")
        elif how == "empty-store":
            with self._killed_after(name):
                shutil.rmtree(self.folder / "bus" / "jetstream")
        elif how == "cut-records":
            with self._killed_after(name):
                self._cut_records()
        elif how == "cut-checkpoint":
            with self._killed_after(name):
                os.truncate(next(run_files.checkpoints(self.folder)[-1].glob("*.distcp")), 1000)
        else:
            for process in self.processes(name):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[how])
        return self.advance(3)

    @contextlib.contextmanager
    def _killed_after(self, name):
        """Holds a process still while its files are damaged, and then kills it."""
        wait_until(lambda: len(run_files.checkpoints(self.folder)) >= 2, 120)  # so that one can be spared
        process = psutil.Process(self.pid(name))
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
        process.kill()

    def _cut_records(self):
        """Cuts the trajectory file inside what the latest checkpoint covers, and keeps what is lost for the audit."""
        progress = msgspec.msgpack.decode((run_files.checkpoints(self.folder)[-1] / "run.msgpack").read_bytes())
        path, covered = self.folder / run_files.TRAJECTORIES, progress["sizes"][run_files.TRAJECTORIES]
        os.truncate(path, covered)
        # Only the end is decoded, or in a long run the launcher would kill the trainer as hung before this is done.
        with run_files.open_trajectories(self.folder) as file:
            first_lost = max(position for position in file.positions() if position <= covered - 1000)
        lost = list(run_files.read_messages(self.folder, first_lost))
        os.truncate(path, covered - 1000)
        records = [encode(message) for message in cut_records(self.project) + lost]
        (self.project / CUT_RECORDS).write_bytes(msgspec.msgpack.encode(records))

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
    """Returns the number of steps, if no work was lost or doubled and all tokens are those that were sampled.

    Only the records that a fault has cut off may be missing from the run's folder.
    """
    folder = project / "run"
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    kept = list(run_files.read_messages(folder))
    kept_events = [message for message in kept if isinstance(message, StepEvent)]
    kept_steps = [event.step for event in kept_events]
    assert kept_steps == sorted(set(kept_steps))
    messages = cut_records(project) + kept
    events = {message.step: message for message in messages if isinstance(message, StepEvent)}  # the last of each step
    assert [line["step"] for line in lines] == sorted(events) == [*range(1, len(lines) + 1)]
    assert not any(line["failed_episodes"] for line in lines), "an episode was lost"
    tasks = [task for event in events.values() for task in event.trained]
    assert len(set(tasks)) == len(tasks) == 2 * len(lines)
    groups = {message.task_id: message for message in messages if isinstance(message, Group)}
    check_token_identity(list(groups.values()))

    trained = [groups[task] for task in tasks]
    order = iter(Mix([read_prompts(project / "data.jsonl")]))
    labels = sorted(group.prompt.label for group in trained)
    assert labels == sorted(next(order).label for _ in tasks), "a prompt was skipped, or trained twice"
    assert {len(group.episodes) for group in trained} == {4}

    surviving = {-1, 0}
    for line in lines:  # a resumed trainer publishes its restored weights just before its first step's version
        surviving |= {line["version"] - 1, line["version"]}
    if (project / "fingerprints").exists():  # a trainer that died before its first step has published them too
        fingerprints = {int(version): weights for version, weights in map(str.split, (project / "fingerprints").open())}
        surviving_weights = {fingerprints.get(version) for version in surviving}
        surviving |= {version for version, weights in fingerprints.items() if weights in surviving_weights}
    export(folder, project / "rows.jsonl")
    rows = [row for row in map(json.loads, (project / "rows.jsonl").open()) if row["trained_step"]]
    assert all(set(row["versions"]) <= surviving for row in rows), "a token of rolled-back weights trained"
    whole = {task for event in kept_events for task in event.trained}
    whole &= {message.task_id for message in kept if isinstance(message, Group)}
    episodes = {episode.episode_id for task in whole for episode in groups[task].episodes}
    assert {row["episode_id"] for row in rows} == episodes, "the export lacks a whole record"
    return len(lines)
