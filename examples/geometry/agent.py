"""The model sees a figure, may run Python on what it reads there, and then answers."""

import re
import sys
from pathlib import Path

from instar.agents import Env, Result, StepEnvRunner
from instar.sandbox import Sandbox

sys.path.append(str(Path(__file__).parents[1] / "maths"))
from grader import is_correct

SANDBOX = Sandbox(output=500)
CODE_BLOCK = re.compile(r"```python\s(.*?)```", re.DOTALL)


class Geometry(Env):
    """Runs a reply's code and shows the model the output. A reply without code is the answer."""

    async def step(self, state: dict) -> Result:
        reply = state["action_message"]["content"]
        block = CODE_BLOCK.search(reply)
        if block:
            outcome = await SANDBOX.run(block.group(1).strip())
            output = {"role": "user", "content": f"Output: {outcome.output.strip()}"}
            return Result(observation=[output], terminated=False)
        correct = await is_correct(reply, state["label"])
        return Result(reward=float(correct))


AgentRunner = StepEnvRunner(Geometry)
