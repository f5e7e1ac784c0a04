"""A model that can call a calculator, over as many turns as it likes."""

import operator
import re

from instar.agents import Env, Result, StepEnvRunner

OPERATIONS = {"multiply": operator.mul, "add": operator.add}


def calculate(name: str, arguments: dict) -> str:
    """Returns what the tool `name` gives for the integers `a` and `b`."""
    a = arguments.get("a")
    b = arguments.get("b")
    if name not in OPERATIONS or not isinstance(a, int) or not isinstance(b, int):
        return "There is no such tool or argument."
    return str(OPERATIONS[name](a, b))


def answer(call: dict) -> dict:
    """Returns the message that answers one of the model's tool calls."""
    function = call["function"]
    return {"role": "tool", "name": function["name"], "content": calculate(function["name"], function["arguments"])}


class Calculator(Env):
    """Answers tool calls. The first reply without any ends the episode, and its last integer must be the label."""

    async def step(self, state: dict) -> Result:
        message = state["action_message"]
        calls = message.get("tool_calls")
        if calls:
            return Result(observation=[answer(call) for call in calls], terminated=False)
        integers = re.findall(r"\d+", message["content"].replace(",", ""))
        correct = bool(integers) and integers[-1] == state["label"]
        return Result(reward=float(correct))


AgentRunner = StepEnvRunner(Calculator)
