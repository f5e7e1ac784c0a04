"""The prompts that stand for an environment's tasks, and runs that have no other data."""

import itertools
import sys

import pytest

from instar import InstarError, recorded_batches
from instar_services.config.sources import evaluation_prompts, training_prompts
from instar_services.launch.preflight import check_files
from library_envs import config_of, runner_of

SUMS = "reasoning-gym:chain_sum"
SMALL = "rollout = {groups_per_step = 2, samples_per_prompt = 2, max_new_tokens = 4}\neval.seeds = 4\n"


def seeds(prompts, count=1000):
    return [prompt.row["seed"] for prompt in itertools.islice(prompts, count)]


def test_training_seeds_repeat_from_start_to_start_and_are_not_held_out(tmp_path):
    config = config_of(tmp_path, SUMS)
    other = config_of(tmp_path, SUMS, "run.seed = 1")
    training = seeds(training_prompts(config))
    assert training == seeds(training_prompts(config))
    assert len(set(training) - set(seeds(training_prompts(other)))) == 1000
    held_out = seeds(evaluation_prompts(config))
    assert held_out == seeds(evaluation_prompts(other))
    assert len(set(held_out) - set(training)) == 64


def test_a_fixed_number_of_tasks_has_epochs(tmp_path):
    drawn = seeds(training_prompts(config_of(tmp_path, SUMS, "data = {seeds = 5, epochs = 2}\neval.seeds = 0")))
    assert (len(drawn), len(set(drawn)), set(drawn[:5])) == (10, 5, set(drawn[5:]))


def test_rows_choose_seeds_and_arguments(tmp_path):
    (tmp_path / "rows.csv").write_text('seed,env_args\n7,"{""max_terms"": 2}"\n8,\n')
    (tmp_path / "rows.py").write_text("def rows():\n    yield {'seed': 9, 'level': 'hard'}\n")
    config = config_of(tmp_path, SUMS, "data = {train = 'rows.csv', eval = 'rows.py:rows', shuffle = false}")
    check_files(config)
    rows = [prompt.row for prompt in itertools.islice(training_prompts(config), 2)]
    assert [(row["seed"], row["env_args"]) for row in rows] == [(7, {"max_terms": 2}), (8, {})]
    assert [(prompt.row["seed"], prompt.row["level"]) for prompt in evaluation_prompts(config)] == [(9, "hard")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "hi"}', "row 2: .* column 'seed'"),
        ('{"seed": -1}', "row 2: 'seed' must be a whole number"),
        ('{"seed": 1, "env_args": [1]}', "row 2: 'env_args' must be an object"),
    ],
)
def test_a_bad_row_is_named_before_the_run(tmp_path, row, message):
    (tmp_path / "rows.jsonl").write_text(f'{{"seed": 1}}\n{row}\n')
    with pytest.raises(InstarError, match=message):
        check_files(config_of(tmp_path, SUMS, "data.train = 'rows.jsonl'"))


@pytest.mark.parametrize(
    ("env", "text", "message"),
    [
        ("gym:Taxi", "", "expected LIBRARY:ID"),
        ("textarena", "", "expected LIBRARY:ID"),
        (SUMS, "agent.opponent = 'random'", "no effect without a TextArena game"),
        (SUMS, "data.rest_after = 2", "no effect without data.seeds"),
        (SUMS, "eval = {every = 2, seeds = 0}", "eval.every needs"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, env, text, message):
    with pytest.raises(InstarError, match=message):
        config_of(tmp_path, env, text)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "instar.integrations.reasoning_gym", raising=False)
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InstarError, match="needs the package reasoning-gym"):
        runner_of(tmp_path, SUMS)


def test_a_run_needs_only_a_config_and_resumes_at_the_next_seed(tmp_path, cluster, model_folder):
    config = config_of(tmp_path, SUMS, SMALL + "train = {steps = 1, checkpoint_every = 1}", model_folder)
    cluster.train(config)
    config.train.steps = 2
    lines = cluster.train(config)
    assert {line["eval_episodes"] for line in lines if "eval_reward" in line} == {4}
    trained = [group.prompt for batch in recorded_batches(cluster.folder) for group in batch.groups]
    assert sorted(seeds(trained)) == seeds(training_prompts(config), 4)


def test_a_game_trains_by_self_play_and_is_scored_against_the_opponent(tmp_path, cluster, model_folder):
    config = config_of(
        tmp_path, "textarena:IteratedRockPaperScissors-v0-train", SMALL + "train.steps = 1", model_folder
    )
    first_evaluation, step, _ = cluster.train(config)
    assert (step["player_reward/player_0"], step["player_reward/player_1"], step["failed_episodes"]) == (-1, 1, 0)
    assert (first_evaluation["eval_reward"], first_evaluation["eval_episodes"]) == (-1, 4)  # a random model forfeits
