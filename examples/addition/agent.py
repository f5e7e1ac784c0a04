"""A single-turn agent: reward 1 if the last integer of the reply is the label."""

import re

from instar.agents import Env, Result, StepEnvRunner


def is_correct(reply: str, label: str) -> bool:
    """Returns whether the last integer in the reply is the label."""
    integers = re.findall(r"[0-9]+", reply)
    return bool(integers) and integers[-1] == label


class Addition(Env):
    """Grades the first reply, which ends the episode."""

    async def step(self, state: dict) -> Result:
        reply = state["action_message"]["content"]
        return Result(reward=float(is_correct(reply, state["label"])))


AgentRunner = StepEnvRunner(Addition)
