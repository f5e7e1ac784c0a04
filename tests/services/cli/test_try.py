"""`instar init` and `instar try`, as users run them."""

import subprocess
from pathlib import Path

import pytest

from command import INSTAR, instar
from instar_protocol.errors import InstarError
from instar_services.config import load_config
from instar_services.trying.episodes import play, trial_of_record, trial_of_row
from tasks import groups_of, task_config

ENV = """
import sys
from instar.agents import Env, Result, StepEnvRunner

class Twice(Env):
    turn = 0

    def step(self, state):
        self.turn += 1
        reply = state["action_message"]["content"]
        print("torch is loaded:", "torch" in sys.modules, reply)
        if reply == "stop here":
            breakpoint()
        if reply == "raise":
            raise KeyError("mine")
        return Result(len(reply), [{"role": "user", "content": "again"}], self.turn == 2, info={"turn": self.turn})

AgentRunner = StepEnvRunner(Twice)
"""
CHAT = """
import openai
from instar.agents import ChatAgent, ChatAgentRunner, Result

class Two(ChatAgent):
    def run(self, ctx):
        for name in ("a", "b"):
            player = ctx.player(name)
            client = openai.OpenAI(base_url=player.base_url, api_key=player.api_key, max_retries=0)
            list(client.chat.completions.create(model="policy", messages=ctx.messages, stream=True))
        return Result(rewards={"a": 1, "b": -1})

def length(completions, **rest):
    return [len(each) for each in completions]

AgentRunner = ChatAgentRunner(Two)
"""


@pytest.fixture
def configure(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda code, *overrides: task_config(tmp_path, model_folder, code, "agent.path=task.py", *overrides)


def test_a_new_project_can_be_tried_and_trained_and_is_never_overwritten(tmp_path, model_folder, cluster):
    assert instar("init", tmp_path / "new").returncode == 0
    config = tmp_path / "new" / "task.toml"
    tried = instar("try", config, "--reply", "It is 44.", f"model.name={model_folder}")
    assert "▶ It is 44.<|im_end|>" in tried.stdout and "reward 1.2, score 1.2" in tried.stdout

    cluster.train(load_config(config, [f"model.name={model_folder}", "train.steps=1", "rollout.max_new_tokens=2"]))
    assert (cluster.folder / "best" / "config.json").exists()
    again = instar("init", tmp_path / "new")
    assert again.returncode == 1 and "already has task.toml" in again.stderr


def test_scripted_replies_show_each_turn_and_reach_print_and_the_debugger(configure):
    configure(ENV)
    command = [
        *INSTAR,
        "try",
        "task.toml",
        "agent.path=task.py",
        "--row",
        "1",
        "--reply",
        "stop here",
        "--reply",
        "\x1b[2J",
    ]
    done = subprocess.run(command, input="p state['label'] + 100\nc\n", capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "(Pdb) 101" in done.stdout and "\x1b" not in done.stdout
    assert "torch is loaded: False stop here" in done.stdout
    marked = [line for line in done.stdout.splitlines() if line.startswith("▶")]
    assert marked == ["▶ stop here<|im_end|>", r"▶ \x1b[2J<|im_end|>"]
    for words in (
        "│ what is 1<|im_end|>",
        "│ again",
        "stop token, reward 9",
        "reward 13, score 13, done",
        "info/turn: 2",
    ):
        assert words in done.stdout


def test_a_failure_shows_the_last_reply_and_only_the_users_frames(configure):
    configure(ENV)
    done = instar("try", "task.toml", "agent.path=task.py", "--reply", "raise")
    assert done.returncode == 1 and "▶ raise" in done.stdout and "KeyError: 'mine'" in done.stdout
    assert 'task.py", line 15, in step' in done.stdout and done.stdout.count('File "') == 1


def test_a_script_ends_as_an_engine_would_and_may_run_out(configure):
    config = configure(ENV, "rollout.stop=['!']", "rollout.top_p=0.9")
    trial = trial_of_row(config, "train", None, 0)
    tried = play(trial, config, ["#!#", "#" * 9, "spare"])
    assert [(turn.end - turn.start, turn.finish) for turn in tried.outcomes[0].turns] == [
        (2, "stop_string"),
        (6, "length"),
    ]
    assert tried.unused_replies == 1
    assert "add a --reply" in play(trial, config, ["one"]).outcomes[0].error
    with pytest.raises(InstarError, match="has 2 rows"):
        trial_of_row(config, "train", None, 2)


@pytest.mark.parametrize("replies", [[], ["x", "y"]], ids=["the model", "a script"])
def test_a_chat_agent_with_players_and_a_group_reward(configure, replies):
    config = configure(CHAT, "agent.rewards=['task.py:length']")
    episodes = play(trial_of_row(config, "train", None, 0), config, replies).outcomes
    assert [(each.player, each.reward - each.reward_parts["length"]) for each in episodes] == [("a", 1), ("b", -1)]
    assert all(each.segments[0].logprobs.any() != bool(replies) for each in episodes)


def test_a_recorded_episode_is_played_by_todays_code(configure, cluster):
    config = configure(ENV, f"run.dir={cluster.folder}")
    cluster.train(config)
    recorded = groups_of(cluster)[1].episodes[2]
    Path("task.py").write_text(ENV.replace("Result(len(reply)", "Result(1 + len(reply)"))
    [episode] = play(trial_of_record(config, recorded.episode_id, rerun=False), config, []).outcomes
    assert episode.reward == recorded.reward + 2
    assert episode.segments[0].token_ids.tolist() == recorded.segments[0].token_ids.tolist()
    with pytest.raises(InstarError, match="has no episode train-0-0"):
        trial_of_record(config, "train-0-0", rerun=False)
