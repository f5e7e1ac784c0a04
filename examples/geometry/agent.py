"""The model sees a figure, may run Python on what it reads there, and then answers."""

import re
import sys
from pathlib import Path

from instar.agents import Env, Result, StepEnvRunner
from instar.sandbox import Sandbox

sys.path.append(str(Path(__file__).parents[1] / "maths"))
from grader import is_correct

SANDBOX = Sandbox(output=500)


class Geometry(Env):
    async def step(self, state: dict) -> Result:
        reply = state["action_message"]["content"]
        if code := re.search(r"```python\s(.*?)```", reply, re.DOTALL):
            outcome = await SANDBOX.run(code[1].strip())
            return Result(
                observation=[{"role": "user", "content": f"Output: {outcome.output.strip()}"}], terminated=False
            )
        return Result(reward=float(await is_correct(reply, state["label"])))


AgentRunner = StepEnvRunner(Geometry)
