"""A verifiers taskset. Its tool's server runs this module."""

import verifiers.v1 as vf

__all__ = ["SquaresTaskset"]


class Squarer(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "maths"

    @vf.tool
    def square(self, number: int) -> str:
        """Squares a number."""
        return f"it is {number * number}"


class SquareData(vf.TaskData):
    answer: str


class SquareConfig(vf.TaskConfig):
    has_tool: bool = False


class SquareTask(vf.Task[SquareData, vf.State, SquareConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Squarer(vf.ToolsetConfig())] if config.has_tool else []

    @vf.reward(weight=2.0)
    async def right(self, trace):
        if trace.last_reply == "ask a judge":
            await vf.Judge().complete("Is it right?")
        return float(trace.last_reply == self.data.answer)

    @vf.metric
    async def length(self, trace):
        return len(trace.last_reply)


class SquaresConfig(vf.TasksetConfig):
    count: int = 20
    task: SquareConfig = SquareConfig()


class SquaresTaskset(vf.Taskset[SquareTask, SquaresConfig]):
    def load(self):
        for number in range(self.config.count):
            data = SquareData(prompt=f"Square {number}", system_prompt="Be brief.", answer=str(number * number))
            yield SquareTask(data, self.config.task)


if __name__ == "__main__":
    Squarer.run()
