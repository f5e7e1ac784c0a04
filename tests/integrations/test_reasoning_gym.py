"""reasoning-gym, against the real package."""

import asyncio

import numpy as np
import pytest
import reasoning_gym

from instar import InstarError
from library_envs import play, runner_of


@pytest.mark.parametrize("seed", [0, 2_000_000_001])
async def test_the_library_asks_and_scores(tmp_path, seed):
    runner = runner_of(tmp_path, "reasoning-gym:chain_sum", "agent.env_args = {max_terms = 2, system_prompt = 'Add.'}")
    entry = reasoning_gym.create_dataset("chain_sum", seed=seed, max_terms=2)[0]

    plain = await play(runner, f" {entry['answer']}\n", seed)
    tagged = await play(runner, f"Is it 99999? <answer>{entry['answer']}</answer>", seed)
    wrong = await play(runner, "none", seed)
    assert [each.episode.reward for each in (plain, tagged, wrong)] == [1, 1, 0]
    assert [each.episode.info["solved"] for each in (plain, wrong)] == [True, False]
    assert plain.prompts == [
        f"<|im_start|>system\nAdd.<|im_end|>\n<|im_start|>user\n{entry['question']}<|im_end|>\n<|im_start|>assistant\n"
    ]


async def test_a_group_gets_one_question_and_leaves_the_global_generator_alone(tmp_path):
    runner = runner_of(tmp_path, "reasoning-gym:pool_matrix")  # it seeds NumPy's
    before = np.random.get_state()[1].tolist()
    played = await asyncio.gather(*(play(runner, "1", seed) for seed in [1, 2] * 6))
    assert len({each.prompts[0] for each in played[::2]}) == len({each.prompts[0] for each in played[1::2]}) == 1
    assert played[0].prompts != played[1].prompts
    assert np.random.get_state()[1].tolist() == before


async def test_a_rows_arguments_go_over_the_configs(tmp_path):
    runner = runner_of(tmp_path, "reasoning-gym:chain_sum", "agent.env_args = {max_terms = 2, max_digits = 1}")
    played = await play(runner, "1", 3, env_args={"min_terms": 5, "max_terms": 5})
    entry = reasoning_gym.create_dataset("chain_sum", seed=3, min_terms=5, max_terms=5, max_digits=1)[0]
    assert entry["question"] in played.prompts[0]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("chainsum", "", "no 'chainsum'. The closest are chain_sum"),
        ("chain_sum", "terms = 3", "unexpected keyword argument 'terms'"),
        ("chain_sum", "seed = 3", "set run.seed"),
    ],
)
def test_a_mistake_is_named_on_loading(tmp_path, name, args, message):
    with pytest.raises(InstarError, match=message):
        runner_of(tmp_path, f"reasoning-gym:{name}", f"agent.env_args = {{{args}}}")
