"""`instar regrade` plays changed agents and rewards against a run's records, and needs no model for that."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from instar_protocol.errors import InstarError
from instar_services.agent_pool.regrade import regrade
from instar_services.config import load_config
from manual import CLI
from tasks import groups_of, task_config

GOLDEN = Path(__file__).parents[1] / "golden"
REWARD = 'len(state["action_text"]) % 3'
CHAT = """
import random
from pathlib import Path
from openai import AsyncOpenAI
from instar.agents import ChatAgent, ChatAgentRunner, Result

def roll():
    with Path(__file__).with_name("rolls").open("a") as file:
        file.write("x")
    return random.random()

class Agent(ChatAgent):
    async def run(self, ctx):
        async def say(player, text):
            async with AsyncOpenAI(base_url=player.base_url, api_key=player.api_key) as client:
                messages = [{"role": "user", "content": text}]
                answer = await client.chat.completions.create(model=player_model(player), messages=messages)
            return answer.choices[0].message.content or ""

        def player_model(player):
            return ctx.untrained_model if player is ctx else "policy"

        number = await ctx.once(roll)
        first = await say(ctx.player("a"), f"{number}")
        second = await say(ctx.player("b"), first)
        verdict = await say(ctx, first + second)
        return Result(rewards={"a": number + len(verdict), "b": len(second)})

AgentRunner = ChatAgentRunner(Agent)

def rank(completions):
    return list(range(len(completions)))
"""


@pytest.fixture
def folder(request, tmp_path):
    shutil.copytree(GOLDEN / getattr(request, "param", "format-1"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model" / "model.safetensors").unlink()
    return tmp_path / "run"


def regraded(folder, old, new, *overrides):
    agent = folder.parent / "agent.py"
    assert old in agent.read_text()
    agent.write_text(agent.read_text().replace(old, new))
    return regrade(folder, load_config(folder / "config.toml", overrides, trains=False))


@pytest.mark.parametrize("folder", ["format-1", "format-2"], indirect=True)
def test_an_unchanged_agent_gets_each_recorded_reward_and_the_run_is_left_as_it_was(folder, capsys):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    CLI.main(["regrade", str(folder), "--out", str(folder.parent / "new.jsonl")], standalone_mode=False)
    rows = [json.loads(line) for line in (folder.parent / "new.jsonl").open()]
    exported = [json.loads(line) for line in (folder.parent / "rows.jsonl").open()]
    assert {row["episode_id"]: row["new_reward"] for row in rows} == {
        row["episode_id"]: row["reward"] for row in exported
    }
    said = capsys.readouterr().out
    assert "0 rewards changed" in said and "0 groups changed their order" in said and "0 episodes diverged" in said
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_shifted_reward_changes_each_episode_and_no_order(folder):
    rows = regraded(folder, REWARD, f"{REWARD} + 1")
    assert all(row.new_reward == row.old_reward + 2 and row.changed and not row.order_changed for row in rows)


def test_a_reversed_reward_changes_the_order_of_each_group_that_had_one(folder):
    rows = regraded(folder, REWARD, f"-({REWARD})")
    unequal = {
        row.task_id
        for row in rows
        for other in rows
        if row.task_id == other.task_id and row.old_reward != other.old_reward
    }
    assert unequal and {row.task_id for row in rows if row.order_changed} == unequal


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"again"', '"once more"', "call 2 has a context with no recorded reply"),
        ("self.turn == 2", "self.turn == 3", "call 3 has a context with no recorded reply"),
        ("self.turn == 2", "True", "it now has 1 of its 2 turns"),
    ],
)
def test_an_agent_that_takes_another_way_has_diverged(folder, old, new, problem):
    rows = regraded(folder, old, new)
    assert all(row.diverged and problem in row.problem for row in rows)


def test_an_agent_that_raises_has_failed_and_not_diverged(folder):
    rows = regraded(folder, REWARD, "1 / 0")
    assert all(row.new_reward is None and not row.diverged and "ZeroDivisionError" in row.problem for row in rows)


def test_a_new_reward_function_comes_from_the_command_line(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    Path("bonus.py").write_text("def bonus(reply):\n    return 0.5\n")
    arguments = ["regrade", "run", "run/config.toml", 'agent.rewards=["bonus.py:bonus"]', "--out=new.parquet"]
    CLI.main(arguments, standalone_mode=False)
    assert {row["new_reward"] - row["old_reward"] for row in pyarrow.parquet.read_table("new.parquet").to_pylist()} == {
        0.5
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["."], "has no recorded episodes"),
        (["run", "--out=a.csv"], "must end in"),
        (["run", "--out=run/metrics.jsonl"], "own"),
    ],
)
def test_bad_arguments_are_named(folder, monkeypatch, arguments, cause):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(InstarError, match=cause):
        CLI.main(["regrade", *arguments], standalone_mode=False)


def test_players_untrained_replies_and_recorded_results_are_all_replayed(cluster, tmp_path, model_folder):
    settings = [f"agent.path={tmp_path}/task.py", f'agent.rewards=["{tmp_path}/task.py:rank"]', "rollout.top_p=0.9"]
    config = task_config(tmp_path, model_folder, CHAT, *settings)
    cluster.train(config)
    rolls = (tmp_path / "rolls").read_text()

    rows = regrade(cluster.folder, config)
    episodes = [episode for group in groups_of(cluster) for episode in group.episodes]
    assert [row.new_reward for row in rows] == [episode.reward for episode in episodes] and len(rows) == 16
    assert (tmp_path / "rolls").read_text() == rolls
    assert all(row.diverged for row in regrade(cluster.folder, config, rerun=True))


SECRET = """
import random
from instar.agents import Env, Result, StepEnvRunner

class Secret(Env):
    def reset(self, state):
        self.secret = random.random()

    def step(self, state):
        return Result(self.secret)

    def snapshot(self):
        return repr(self.secret).encode()

    def restore(self, data):
        self.secret = float(data)

AgentRunner = StepEnvRunner(Secret)

def rank_all_but_one(completions, label):
    return [None if index == label[0] == 0 else index for index in range(len(completions))]
"""


def test_an_env_with_snapshots_keeps_the_secret_that_its_reset_drew(cluster, tmp_path, model_folder):
    config = task_config(tmp_path, model_folder, SECRET, f"agent.path={tmp_path}/task.py")
    cluster.train(config)
    assert all(row.new_reward == row.old_reward for row in regrade(cluster.folder, config))
    assert all(row.changed for row in regrade(cluster.folder, config, rerun=True))


def test_a_group_that_lacks_an_episode_is_not_ranked_again(cluster, tmp_path, model_folder):
    config = task_config(tmp_path, model_folder, SECRET, f'agent.rewards=["{tmp_path}/task.py:rank_all_but_one"]')
    cluster.train(config)
    rows = regrade(cluster.folder, config)
    assert not any(row.changed for row in rows)
    assert sorted("lacks an episode" in row.problem for row in rows) == [False] * 4 + [True] * 3
