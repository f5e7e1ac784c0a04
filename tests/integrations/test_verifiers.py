"""verifiers, against the real package."""

import asyncio
import os
import re
from pathlib import Path

import pytest
import verifiers.v1 as vf

from instar import InstarError
from library_envs import play, runner_of

ENV = "verifiers:toy-taskset"
CALL = '<tool_call>{"name": "maths_square", "arguments": {"number": 12}}</tool_call>'

TWO_TURNS = """
import verifiers.v1 as vf
from toy_taskset import SquaresTaskset

__all__ = ["SquaresTaskset", "Twice"]


class Config(vf.EnvConfig):
    solver: vf.AgentConfig = vf.AgentConfig()


class Twice(vf.Env[Config]):
    async def run(self, task, agents):
        async with agents.solver.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("Sure?")
"""


def number_in(prompt):
    return int(re.search(r"Square (\d+)", prompt)[1])


def squared(prompt):
    return str(number_in(prompt) ** 2)


async def test_the_taskset_asks_and_scores(tmp_path):
    runner = runner_of(tmp_path, ENV)
    right, wrong = await asyncio.gather(play(runner, squared, seed=3), play(runner, "wrong", seed=3))
    assert (right.episode.reward, wrong.episode.reward) == (2, 0)
    assert wrong.episode.info == {"right": 0, "length": 5}
    assert right.prompts == wrong.prompts
    assert right.prompts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSquare ")
    assert not [name for name in os.environ if name.startswith("INSTAR_API_KEY")]


async def test_held_out_tasks_are_never_trained_on(tmp_path):
    runner = runner_of(tmp_path, ENV, "agent.env_args = {taskset.count = 5, held_out = 0.4}")

    async def numbers(purpose):
        played = await asyncio.gather(*(play(runner, "1", seed, purpose) for seed in range(5)))
        return {number_in(each.prompts[0]) for each in played}

    training, held_out = await numbers("train"), await numbers("eval")
    assert (len(training), len(held_out), training | held_out) == (3, 2, set(range(5)))


async def test_the_tasks_tools_are_called(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"))
    runner = runner_of(tmp_path, ENV, "agent.env_args.taskset.task.has_tool = true")
    played = await play(runner, lambda prompt: squared(prompt) if "it is 144" in prompt else CALL)
    assert (played.episode.reward, len(played.episode.turns), len(played.episode.segments)) == (2, 2, 1)


async def test_an_environments_own_turns_and_the_turn_limit(tmp_path, monkeypatch):
    (tmp_path / "two_turns.py").write_text(TWO_TURNS)
    monkeypatch.syspath_prepend(tmp_path)
    runner = runner_of(tmp_path, "verifiers:two_turns")
    episode = (await play(runner, lambda prompt: squared(prompt) if "Sure?" in prompt else "hm")).episode
    assert (episode.reward, len(episode.turns), len(episode.segments)) == (2, 2, 1)
    limited = (await play(runner, squared, max_turns=1)).episode
    assert (limited.stop_reason, limited.scored) == ("max_turns", False)


async def test_several_runs_of_the_agent_do_not_train_on_one_reward(tmp_path):
    played = await play(runner_of(tmp_path, ENV, "agent.env_args = {id = 'best-of-n', n = 2}"), squared)
    assert "ran its agent 2 times" in played.error


async def test_a_judge_in_the_tasks_code_has_no_default_service(tmp_path):
    runner = runner_of(tmp_path, ENV)
    assert vf.Judge().config.base_url.startswith("unset:")  # before any call, so that a fault here sends nothing
    assert "scoring" in (await play(runner, "ask a judge")).error


@pytest.mark.parametrize(
    ("env", "args", "message"),
    [
        ("verifiers:absent-taskset", "", "'absent-taskset' not found"),
        (ENV, "taskset.cuont = 3", "cuont"),
        (ENV, "held_out = 1", "held_out=1 must be a share"),
        (ENV, "id = 'user-sim'", "only environments with one"),
        (ENV, "taskset.task.judges = [{id = 'reference'}]", r"taskset.task.judges.0.base_url is a remote service"),
    ],
)
def test_a_mistake_or_a_remote_default_is_named_on_loading(tmp_path, env, args, message):
    with pytest.raises(InstarError, match=message):
        runner_of(tmp_path, env, f"agent.env_args = {{{args}}}")
