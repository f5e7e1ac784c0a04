"""One reply, graded by math-verify."""

from grader import is_correct

from instar.agents import Env, Result, StepEnvRunner


class Maths(Env):
    """Gives reward 1 if the reply's answer has the same value as the label."""

    async def step(self, state: dict) -> Result:
        reply = state["action_message"]["content"]
        correct = await is_correct(reply, state["label"])
        return Result(reward=float(correct))


AgentRunner = StepEnvRunner(Maths)
