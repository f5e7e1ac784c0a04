"""`agent.rewards` in each form, and the length penalty, through a real pool, engine and trainer."""

import re

import pyarrow
import pyarrow.parquet
import pytest
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

from chats import END, Engine, chat_format
from instar import Episode, InstarError, Prompt, Turn
from instar.agents import Env, Result, StepEnvRunner, judge
from instar.agents.rewards.functions import RewardFunction
from instar.agents.rewards.scoring import Rewards
from instar.agents.runner import Rollout
from instar.agents.transcript import Side, Transcript
from instar_protocol.messages import Sampling, Task
from instar_services.agent_pool.loading import check_agent_files
from instar_services.agent_pool.rewards import settle_rewards
from instar_services.config import AgentConfig
from instar_services.config.schema import RewardConfig
from loops import rows_of
from tasks import groups_of, task_config
from tiny import tiny_tokenizer


@pytest.fixture
def train(cluster, tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda code, *overrides, **settings: cluster.train(
        task_config(tmp_path, model_folder, code, *overrides, **settings)
    )


def reply_ids(episode):
    turn = episode.turns[-1]
    return episode.segments[turn.segment].token_ids[turn.start : turn.end].tolist()


def text_of(episode):
    return tiny_tokenizer().decode(reply_ids(episode), skip_special_tokens=True)


def test_functions_get_what_they_name_and_add_to_the_agents_reward(cluster, train):
    code = """
from instar.agents import Env, Result, StepEnvRunner

class TwoTurns(Env):
    turns = 0

    def step(self, state):
        self.turns += 1
        seen = {"tokens": state["reply_tokens"], "finish": state["finish_reason"]}
        return Result(50, [{"role": "user", "content": "again"}], self.turns == 2, info=seen)

AgentRunner = StepEnvRunner(TwoTurns)

def length(reply, messages, prompt):
    assert [message["role"] for message in messages] == ["user", "assistant", "user", "assistant"]
    assert (messages[0]["content"], messages[2]["content"], messages[3]["content"]) == (prompt, "again", reply)
    messages.clear()
    return len(reply)

async def rest(messages, label, level, row, reply_tokens, finish_reason, scale, absent=0):
    assert len(messages) == 4 and row["level"] == level == 10 * label
    return scale * (reply_tokens + 0.5 * (finish_reason == "length")) if label else None
"""
    rewards = "agent.rewards=['task.py:length', {function='task.py:rest', weight=-0.5, name='size', args={scale=3}}]"
    (step,) = train(code, "agent.path=task.py", rewards)
    sizes = []
    for group in groups_of(cluster):
        assert len(group.episodes) == 4
        for episode in group.episodes:
            is_cut = episode.turns[-1].finish == "length"
            assert episode.info == {"tokens": len(reply_ids(episode)), "finish": "length" if is_cut else "stop"}
            parts = {"length": len(text_of(episode).strip())}
            if group.prompt.label:
                parts["size"] = 3 * (len(reply_ids(episode)) + 0.5 * is_cut)
                sizes.append(parts["size"])
            assert episode.reward_parts == parts
            assert episode.reward == episode.score == 100 + parts["length"] - 0.5 * parts.get("size", 0)
            assert sum(turn.reward for turn in episode.turns) == episode.reward
    assert step["reward_parts/size"] == pytest.approx(sum(sizes) / 4) and step["info/tokens"] > 1
    assert step["grad_norm"] > 0 and "length" in rows_of(cluster)[0]["reward_parts"]


def test_trls_own_functions_and_factories_run_unchanged(cluster, train):
    code = """
def rank(completions, prompts, level, trainer_state, log_metric, **kwargs):
    assert len(prompts) == len(level) == len(kwargs["completion_ids"]) == 4 and trainer_state.max_steps == 1
    log_metric("level", level[0])
    return [sorted(completions).index(completion) for completion in completions]
"""
    rewards = """agent.rewards=[
        'task.py:rank',
        {function='trl.rewards:get_repetition_penalty_reward', args={ngram_size=1}, name='repeats'},
        {function='trl.rewards:get_soft_overlong_punishment', args={max_completion_len=6, soft_punish_cache=4}}]"""
    (step,) = train(code, rewards, "agent.overlong_buffer=4", "agent.overlong_penalty=0.25")
    for group in groups_of(cluster):
        texts = [text_of(episode) for episode in group.episodes]
        ids = [reply_ids(episode) for episode in group.episodes]
        overlong = get_soft_overlong_punishment(6, 4)(completion_ids=ids)
        expected = {
            "rank": [sorted(texts).index(text) for text in texts],
            "repeats": get_repetition_penalty_reward(1)(completion_ids=ids, completions=texts),
            "get_soft_overlong_punishment": overlong,
            "overlong": overlong,
        }
        assert {name: [episode.reward_parts[name] for episode in group.episodes] for name in expected} == expected
        for episode in group.episodes:
            assert episode.reward == pytest.approx(episode.score + 0.25 * episode.reward_parts["overlong"])
    assert step["info/level"] == 5 and step["grad_norm"] > 0


def test_verls_parquet_file_and_compute_score_need_no_new_code(cluster, train, tmp_path):
    code = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, ground_truth) == ("openai/gsm8k", str(extra_info["index"])) and extra_info["num_turns"] == 2
    return {"score": len(solution_str), "acc": True, "pred": solution_str}
"""
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"what is {index}"}],
            "reward_model": {"style": "rule", "ground_truth": str(index)},
            "extra_info": {"index": index},
        }
        for index in range(2)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "verl.parquet")
    (step,) = train(code, "agent.rewards=['task.py:compute_score']", "data.train=verl.parquet")
    episodes = [episode for group in groups_of(cluster) for episode in group.episodes]
    assert [(each.reward, each.info["pred"]) for each in episodes] == [(len(text_of(e)), text_of(e)) for e in episodes]
    assert (step["episodes"], step["info/acc"]) == (8, 1)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def mine(reply): return {}['key']", r"function mine failed:(?s:.*)task\.py(?s:.*)KeyError"),
        ("def mine(reply): return next(iter([]))", r"function mine failed:(?s:.*)StopIteration"),
        ("def mine(reply): return 'high'", "reward function mine must be one finite number"),
        ("def mine(reply): return float('nan')", "reward function mine must be one finite number"),
        ("def mine(reply, answer): return 1", r"mine failed:\s+it asks for 'answer', but there is only .*level"),
        ("def mine(completions, **rest): return 1.0", "mine must return a list of 4 rewards"),
        ("def mine(completions, **rest): return [1.0]", "mine must return a list of 4 rewards"),
        ("def mine(reply): return None", "every reward function returned None"),
        ("import asyncio\nasync def mine(reply): await asyncio.sleep(99)", r"episode passed agent\.timeout"),
        ("import asyncio\nasync def mine(completions): await asyncio.sleep(99)", r"functions passed agent\.timeout"),
    ],
)
def test_a_function_that_gives_no_reward_fails_its_episodes_and_is_named(train, code, words):
    timeout = 5 if "sleep" in code else 100
    with pytest.raises(InstarError, match=words):
        train(code, "agent.rewards=['task.py:mine']", f"agent.timeout={timeout}")


def test_a_trl_function_may_start_a_loop_of_its_own_behind_a_bare_decorator(train):
    code = """
import asyncio

def run_tests(completions, **rest):
    try:
        return asyncio.run(asyncio.sleep(0, [1.0] * len(completions)))
    except Exception:
        return [0.0] * len(completions)

def timed(*args, **kwargs):
    return run_tests(*args, **kwargs)
"""
    (step,) = train(code, "agent.rewards=[{function='task.py:timed', form='trl'}]")
    assert step["reward"] == 1


def test_only_the_episodes_to_which_no_function_applies_are_left_out(cluster, train):
    code = "def first_half(completions, **rest): return [1.0, -1.0, None, float('nan')]\ndef seen(reply): return 1"
    (step,) = train(code, "agent.rewards=['task.py:first_half', {function='task.py:seen', weight=0}]")
    assert (step["episodes"], step["failed_episodes"]) == (4, 4)
    assert {failure.reason for group in groups_of(cluster) for failure in group.failed} == {"no_reward"}


@pytest.mark.parametrize(
    ("code", "entry", "words"),
    [
        ("", "'task.py:mine'", "has no function mine"),
        ("", "'absent_package:mine'", "No module named 'absent_package'"),
        ("def mine(): return 1", "'task.py:mine'", "asks for nothing"),
        ("def mine(reply): return 1", "{function='task.py:mine', args={scale=2}}", "does not take its args"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(tmp_path, model_folder, monkeypatch, code, entry, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InstarError, match=words):
        check_agent_files(task_config(tmp_path, model_folder, code, f"agent.rewards=[{entry}]"))


def side(reward=0.0, parts=None, scored=True, has_reward=False):
    episode = Episode("e", reward, reward, "done", [], [], scored=scored, reward_parts=parts or {})
    episode.turns = [Turn(0, 1, 2, "stop_token", None, reward)]
    return Side(episode, Transcript([], [], has_reward))


def test_an_episode_that_ends_at_a_limit_never_gains_from_the_reward_that_it_lacks():
    sides = [side(-3, {"f": -1}, has_reward=True), side(0, {"f": -1}, scored=False), side(scored=False)]
    settings = AgentConfig(rewards=[RewardConfig("task.py:f", weight=2)])
    task = Task("t", "train", Prompt("hi"), 3, Sampling(9), 99, 0, 0)
    assert [episode.reward for episode in settle_rewards(sides, task, settings)] == [-5, -5, -5]


class OneReply(Env):
    async def step(self, state):
        return Result()


async def scored_by(function, replies, judge_replies=(), family="smollm2", **args):
    """Plays an episode for each scripted reply, scores them as a group, and returns their rewards and the engine."""
    engine = Engine(chat_format(family), [*replies, *judge_replies])
    prompt = Prompt([{"role": "user", "content": "What is 2 + 2?"}], "four")
    rollout = Rollout("e", Task("t", "train", prompt, len(replies), Sampling(800), 999, 0, 0), engine.chat, 9, engine)
    sides = [side for _ in replies for side in await StepEnvRunner(OneReply).run(rollout)]
    await Rewards([RewardFunction.of("f", function, args)]).score_group(sides, rollout)
    return [side.episode.reward_parts.get("f") for side in sides], engine


async def test_trls_format_reward_sees_the_reasoning_tags():
    rewards, _ = await scored_by(think_format_reward, [f"<think>two and two</think>4{END}", f"4{END}"])
    assert rewards == [1, 0]


class Judge(Engine):
    """After the policy's replies, answers each comparison by a rule."""

    async def __call__(self, context, sampling, **settings):
        if not self.replies:
            question = self.chat.decode(context.token_ids().tolist())
            self.replies.append(self.rule(*re.findall(r"<response .>\nassistant: (.*)\n", question)) + END)
        return await super().__call__(context, sampling, **settings)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda a, b: f"Verdict: A or B? Verdict: **{'A' if a > b else 'B'}**", [0.5, 1, 0]),
        (lambda a, b: "Verdict: A", [0.5, 0.5, 0.5]),
        (lambda a, b: "Both are fine." if "7" in (a, b) else "Verdict: tie", [0.5, None, 0.5]),
    ],
    ids=["a ranking", "a liking for the first place", "no verdict"],
)
async def test_the_judge_ranks_a_group(monkeypatch, rule, expected):
    monkeypatch.setitem(globals(), "Engine", Judge)
    monkeypatch.setattr(Judge, "rule", staticmethod(rule), raising=False)
    rewards, engine = await scored_by(judge, [f"4{END}", f"7{END}", f"1{END}"], show_label=True)
    assert (
        rewards == expected and len(engine.served) == 3 + 6 and "2 + 2" in engine.prompt() and "four" in engine.prompt()
    )


def test_a_batch_whose_replies_are_all_cut_and_masked_makes_no_update(train):
    code = "def rank(completions, **rest): return list(range(len(completions)))"
    settings = ["rollout.max_new_tokens=1", "train.mask_cut_replies=true", "train.kl_coef=0.1"]
    (step,) = train(code, "agent.rewards=['task.py:rank']", *settings)
    assert (step["episodes"], step["grad_norm"], step["skipped"]) == (8, 0, 0)


async def test_the_judge_needs_no_call_for_one_episode_and_has_room_for_long_ones():
    assert (await scored_by(judge, [f"4{END}"]))[0] == [0.5]
    long_replies = [f"{word * 700}{END}" for word in (" yes", " no")]
    rewards, _ = await scored_by(judge, long_replies, [f"Verdict: tie{END}"] * 2)
    assert rewards == [0.5, 0.5]
