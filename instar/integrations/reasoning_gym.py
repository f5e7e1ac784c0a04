"""reasoning-gym: a seed makes a question, and the library scores the one reply."""

from typing import Any

import reasoning_gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import extract_answer

from instar.agents import Env, Result, StepEnvRunner
from instar.agents.runner import Runner
from instar.integrations.common import OwnRandomness, check_known, opening, task_of
from instar_protocol.errors import InstarError


class _Question:
    """One generated question, with the data set that can score its answers."""

    def __init__(self, name: str, seed: int, args: dict[str, Any]) -> None:
        system_prompt = args.pop("system_prompt", None)
        if "seed" in args or "size" in args:
            raise InstarError("env_args takes no seed or size: set run.seed and data.seeds")
        with OwnRandomness(seed).active():
            self.dataset = reasoning_gym.create_dataset(name, seed=seed, **args)
            self.entry = self.dataset[0]
        self.messages = opening(system_prompt, self.entry["question"])

    def score(self, reply: str) -> float:
        """Scores the text in the reply's last <answer> tags, or else the whole reply."""
        tagged = extract_answer(reply)
        return self.dataset.score_answer(reply.strip() if tagged is None else tagged, self.entry)


def make_runner(name: str, args: dict[str, Any]) -> Runner:
    """Returns the runner of the data set `name`, after making one question as a check of `args`."""
    check_known(name, DATASETS)
    _Question(name, 0, dict(args))

    class ReasoningGym(Env):
        def reset(self, state: dict[str, Any]) -> dict[str, Any]:
            self.question = _Question(name, *task_of(state["row"], args))
            return {"observation": self.question.messages}

        def step(self, state: dict[str, Any]) -> Result:
            reward = self.question.score(state["action_message"]["content"] or "")
            return Result(reward, info={"solved": reward >= 1, "answer": self.question.entry["answer"]})

    return StepEnvRunner(ReasoningGym)
