"""A single-turn agent: reward 1 if the last integer of the reply is the label."""

import re

from instar.agents import Env, Result, StepEnvRunner


def is_correct(reply: str, label: str) -> bool:
    return re.findall(r"[0-9]+", reply)[-1:] == [label]


class Addition(Env):
    async def step(self, state: dict) -> Result:
        return Result(reward=float(is_correct(state["action_message"]["content"], state["label"])))


AgentRunner = StepEnvRunner(Addition)
