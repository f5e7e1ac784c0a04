"""The model writes a function, which runs in a sandbox. Its results are compared out here."""

import re

from instar.agents import Env, Result, StepEnvRunner
from instar.sandbox import Sandbox

SANDBOX = Sandbox(seconds=3)
CODE_BLOCK = re.compile(r"```(?:python)?\n(.*?)(?:```|$)", re.DOTALL)  # a reply that was cut off may not close it
STORED_CHARACTERS = 200  # of the program's output


class Coder(Env):
    """Runs the reply's code on the row's `calls`. The label is the list of their right results, as Python prints it."""

    async def step(self, state: dict) -> Result:
        reply = state["action_message"]["content"]
        block = CODE_BLOCK.search(reply)
        code = block.group(1) if block else reply
        calls = ", ".join(state["row"]["calls"])
        # The expected results never enter the sandbox, so no exit or patch in there can pass for them.
        outcome = await SANDBOX.run(f"{code}\nprint([{calls}])")
        lines = outcome.output.splitlines()
        passed = outcome.ok and bool(lines) and lines[-1] == state["label"]
        return Result(reward=float(passed), info={"output": outcome.output[-STORED_CHARACTERS:]})


AgentRunner = StepEnvRunner(Coder)
