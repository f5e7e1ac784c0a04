"""A model that can call a calculator, over as many turns as it likes."""

import operator
import re

from instar.agents import Env, Result, StepEnvRunner

OPERATIONS = {"multiply": operator.mul, "add": operator.add}


def answer(call: dict) -> dict:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    fits = name in OPERATIONS and all(isinstance(arguments.get(key), int) for key in "ab")
    content = str(OPERATIONS[name](arguments["a"], arguments["b"])) if fits else "There is no such tool or argument."
    return {"role": "tool", "name": name, "content": content}


class Calculator(Env):
    async def step(self, state: dict) -> Result:
        message = state["action_message"]
        if calls := message.get("tool_calls"):
            return Result(observation=[answer(call) for call in calls], terminated=False)
        return Result(reward=float(re.findall(r"\d+", message["content"].replace(",", ""))[-1:] == [state["label"]]))


AgentRunner = StepEnvRunner(Calculator)
