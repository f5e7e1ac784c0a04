import pytest

from instar_services.config import load_config

AGENT = """
from instar.agents import Env, Result, StepEnvRunner

class Letters(Env):
    turns = 0

    async def step(self, state):
        text, self.turns = state["action_message"]["content"], self.turns + 1
        return Result(sum(c.isascii() and c.isalpha() for c in text) / (len(text) or 1), "?", self.turns == 2)

AgentRunner = StepEnvRunner(Letters)
"""


@pytest.fixture
def configure(tmp_path, model_folder):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "what is {n}"}}\n' for n in range(4)))
    (tmp_path / "run.toml").write_text(
        f"model = {{name = '{model_folder}', device = 'cpu'}}\nagent.path = 'agent.py'\n"
        "engine.backend = 'builtin'\n"
        "data = {train = 'data.jsonl', eval = 'data.jsonl'}\neval.samples_per_prompt = 16\n"
        "rollout = {groups_per_step = 2, samples_per_prompt = 16, max_new_tokens = 3, ahead = 0}\n"
        "train = {steps = 12, lr = 1e-2}\n"
    )
    return lambda overrides="": load_config(tmp_path / "run.toml", overrides.split())
