"""Gymnasium, against the real package."""

import re

import pytest

from instar import InstarError
from library_envs import CHAT, play, runner_of
from toy_gym import Repeat

ENV = "gymnasium:toy_gym:Repeat-v0"


def right_after_a_miss(prompt):
    return re.search(r"Say (\d+)", prompt)[1] + "\n" if "No" in prompt else "what"


async def test_rewards_add_up_until_the_environment_ends(tmp_path):
    runner = runner_of(tmp_path, ENV, "agent.env_args = {prize = 3, system_prompt = 'Obey.'}")
    closed = Repeat.closed
    played = await play(runner, right_after_a_miss, seed=4)
    assert (played.episode.reward, played.episode.stop_reason, played.episode.info) == (2.75, "done", {"right": True})
    assert f"Obey.<|im_end|>\n<|im_start|>user\n{Repeat().reset(seed=4)[0]}<|im_end|>" in played.prompts[0]
    assert Repeat.closed == closed + 1
    (segment,) = played.episode.segments
    assert segment.token_ids.tolist().count(CHAT.tokenizer.eos_token_id) == 5  # the observation's is only text


async def test_a_time_limit_truncates(tmp_path):
    episode = (await play(runner_of(tmp_path, ENV), "what")).episode
    assert (episode.reward, episode.stop_reason, episode.scored) == (-0.5, "truncated", True)


@pytest.mark.parametrize(
    ("env_id", "message"),
    [("CartPole-v1", "actions must be text"), ("Repeet-v0", "Did you mean"), ("absent:A-v0", "No module named")],
)
def test_a_mistake_is_named_on_loading(tmp_path, env_id, message):
    with pytest.raises(InstarError, match=message):
        runner_of(tmp_path, f"gymnasium:{env_id}")
