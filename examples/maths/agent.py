"""One reply, graded by math-verify."""

from grader import is_correct

from instar.agents import Env, Result, StepEnvRunner


class Maths(Env):
    async def step(self, state: dict) -> Result:
        return Result(reward=float(await is_correct(state["action_message"]["content"], state["label"])))


AgentRunner = StepEnvRunner(Maths)
