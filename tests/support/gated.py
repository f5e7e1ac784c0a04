"""An Env whose episodes a test can hold up and count."""

import asyncio
import threading
from collections import Counter

from instar.agents import Env, Result


def gated_env():
    """Returns a new Env class. Unless its label is "quick", an episode waits until the class's `gate` is set.

    `started` and `closed` count the episodes by label.
    """

    class Gated(Env):
        async def reset(self, state):
            self.label = state["label"]
            self.started[self.label] += 1

        async def step(self, state):
            while self.label != "quick" and not self.gate.is_set():
                await asyncio.sleep(0.02)
            return Result(1)

        async def close(self):
            self.closed[self.label] += 1

    Gated.gate = threading.Event()
    Gated.started = Counter()
    Gated.closed = Counter()
    return Gated
