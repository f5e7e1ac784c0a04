"""The model writes a function, which runs in a sandbox. Its results are compared out here."""

import re

from instar.agents import Env, Result, StepEnvRunner
from instar.sandbox import Sandbox

SANDBOX = Sandbox(seconds=3)


class Coder(Env):
    async def step(self, state: dict) -> Result:
        reply, row = state["action_message"]["content"], state["row"]
        block = re.search(r"```(?:python)?\n(.*?)(?:```|$)", reply, re.DOTALL)
        # The expected results never enter the sandbox, so no exit or patch in there can pass for them.
        outcome = await SANDBOX.run(f"{block[1] if block else reply}\nprint([{', '.join(row['calls'])}])")
        passed = outcome.ok and outcome.output.splitlines()[-1:] == [state["label"]]
        return Result(reward=float(passed), info={"output": outcome.output[-200:]})


AgentRunner = StepEnvRunner(Coder)
