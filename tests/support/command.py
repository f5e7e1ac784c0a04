"""Runs the `instar` command as users do, and watches its processes."""

import json
import subprocess
import sys
from pathlib import Path

import psutil

from cluster import wait_until

INSTAR = [sys.executable, "-m", "instar_services"]

THREE_TURNS = """
import asyncio, subprocess
from pathlib import Path
from instar.agents import Env, Result, StepEnvRunner

class Game(Env):
    turn = 0

    async def step(self, state):
        while Path("hold").exists() and Path("run/metrics.jsonl").read_text().count("\\n") > 2:
            await asyncio.sleep(0.05)
        self.turn += 1
        observation = " again " if self.turn == 1 else [{"role": "user", "content": "wrong"}]
        return Result(len(state["action_text"]) % 3, observation, self.turn == 3, info={"turns": self.turn})

class AgentRunner(StepEnvRunner):
    def __init__(self):
        super().__init__(Game)
        self.helper = subprocess.Popen(["sleep", "600"])
"""


def instar(*arguments):
    """Runs the command to its end."""
    return subprocess.run([*INSTAR, *arguments], capture_output=True, text=True, timeout=200)


def lines(path):
    """Returns the rows of a JSONL file, which need not exist yet."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def family_of(launcher, steps):
    """Waits until the run has made so many steps, and returns all of its processes."""
    wait_until(lambda: launcher.poll() is not None or len(lines("run/metrics.jsonl")) > steps, 200)
    assert launcher.poll() is None, launcher.stdout.read()
    return [p for p in psutil.Process(launcher.pid).children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE]


def all_end(processes):
    """Waits until the processes have ended."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(ended, processes)), 20)
