from instar.agents import Env, Result, StepEnvRunner


class Game(Env):
    turn = 0

    async def step(self, state):
        self.turn += 1
        return Result(len(state["action_text"]) % 3, [{"role": "user", "content": "again"}], self.turn == 2)


AgentRunner = StepEnvRunner(Game)
