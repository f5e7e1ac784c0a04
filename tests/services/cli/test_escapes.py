"""What a user sees of a whole run whose agent prints and raises terminal escapes."""

from pathlib import Path

from command import instar

NOISY_AGENT = r"""
import itertools, logging
from instar.agents import Env, Result, StepEnvRunner

print("loading \x1b[2J")
count = itertools.count()

class Game(Env):
    async def step(self, state):
        print("printed \x1b[2J")
        logging.warning("logged \x1b[2J")
        if next(count) % 8 == 0:
            raise ValueError("raised \x1b]0;title\x07")
        return Result(len(state["action_text"]) % 3)

AgentRunner = StepEnvRunner(Game)
"""


def test_an_agents_escapes_stay_text_in_the_output_and_in_every_log(project):
    Path("agent.py").write_text(NOISY_AGENT)
    result = instar("run", "run.toml", "model.device=cpu", "data.eval=", "train.steps=1")
    assert result.returncode == 0, result.stderr
    texts = {path.name: path.read_text() for path in Path("run/logs").iterdir()} | {"output": result.stdout}
    assert [name for name, text in texts.items() if "\x1b" in text] == []
    assert all(rf"{verb} \x1b" in texts["agent-pool-0.log"] for verb in ("loading", "printed", "logged", "raised"))
