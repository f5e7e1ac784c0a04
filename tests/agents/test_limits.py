"""Episodes that a limit ends before their agent gives a reward: from the runners to the trainer's advantages."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
from unittest import mock

import agents
import pytest
import torch
from openai import AsyncOpenAI, BadRequestError, OpenAI

from chats import CALL, END, Talk, assert_trains_once, episode_of, openai_client, user
from instar import InstarError, Policy, Prompt, SamplingParams, algorithms
from instar.agents import ChatAgent, Env, Result
from instar_protocol.messages import Episode, FailedEpisode, Turn
from instar_services.agent_pool.limits import apply_limit_reward
from instar_services.config.schema import TrainConfig
from instar_services.trainer.advantages import estimate_advantages
from loops import metrics_of
from scripted_env import run
from tiny import segment, tiny_model, tiny_tokenizer

TOO_LONG = {"extra_body": {"messages": [user("x" * 5000)]}}
GO_ON = {"observation": "more", "terminated": False}


def library_agent(ctx, **settings):
    """An agent on the OpenAI Agents SDK, which traces nothing."""
    model = agents.OpenAIResponsesModel("m", AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key))
    return agents.Agent("a", model=model, **settings), agents.RunConfig(tracing_disabled=True)


@pytest.mark.parametrize(
    ("caught", "scored"), [(None, False), (Result(), False), (Result(0), True), (Result(-3), True)]
)
async def test_an_episode_with_a_refused_call_is_scored_only_if_the_agent_sets_a_reward(caught, scored):
    async def script(ctx):
        await Talk(ctx, "completions").ask()
        try:
            await Talk(ctx, "completions").ask(**TOO_LONG)
        except BadRequestError:
            if caught is None:
                raise
        return caught

    episode, engine = await episode_of(script, END)
    assert_trains_once(episode, engine.served)
    assert (episode.stop_reason, episode.scored) == ("max_length", scored)
    assert ("prompt is too long" in episode.info.get("error", "")) == (caught is None)


@pytest.mark.parametrize("api", ["completions", "responses", "messages"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("max_length", "stop_reason"), [(4000, "truncated"), (20, "max_length")])
async def test_an_exception_after_a_cut_reply_is_a_limit_and_is_kept(api, stream, max_length, stop_reason):
    async def script(ctx):
        said = await Talk(ctx, api, stream).ask(max_tokens=30)
        return Result(len(json.loads(said.text)))

    episode, engine = await episode_of(script, json.dumps([*range(40)]) + END, max_length=max_length)
    assert_trains_once(episode, engine.served)
    assert (episode.stop_reason, episode.scored) == (stop_reason, False)
    assert "JSONDecodeError" in episode.info["error"] and "json.loads(said.text)" in episode.info["error"]


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param([{}], id="a whole reply"),
        pytest.param([{"max_tokens": 1}, {}], id="a whole reply after a cut one"),
        pytest.param([{}, {"max_tokens": 1, "model": "instar-untrained"}], id="a judge's cut reply"),
        pytest.param([{"max_tokens": 1}, {"model": "instar-untrained"}], id="a judge of a cut reply"),
        pytest.param([{"max_tokens": 1}, {"top_p": 5}], id="a bad request after a cut reply"),
    ],
)
async def test_an_exception_after_anything_else_still_fails_the_episode(calls):
    async def script(ctx):
        for options in calls:
            await Talk(ctx, "completions").ask(**options)
        raise KeyError("bug")

    episode, _ = await episode_of(script, f"123{END}", f"456{END}")
    assert isinstance(episode, FailedEpisode) and episode.reason == "agent_error"


async def test_a_fault_that_no_reply_causes_fails_the_episode_even_after_a_cut_reply(tmp_path):
    async def script(ctx):
        await Talk(ctx, "completions").ask(max_tokens=1)
        return Result(float((tmp_path / "missing").read_text()))

    episode, _ = await episode_of(script, f"123{END}")
    assert episode.reason == "agent_error" and "FileNotFoundError" in episode.error


async def test_a_cut_reply_is_a_limit_even_if_a_parallel_call_ends_after_it():
    async def late():
        await asyncio.sleep(0.3)
        return END

    async def script(ctx):
        both_asked = asyncio.gather(*(Talk(ctx, "completions").ask(max_tokens=2) for _ in range(2)))
        assert sorted(said.finish for said in await both_asked) == ["length", "stop"]
        raise ValueError("a reply was cut")

    episode, engine = await episode_of(script, late, f"123{END}")
    assert_trains_once(episode, engine.served)
    assert not episode.scored


async def test_real_libraries_errors_for_a_cut_reply_and_for_their_own_turn_limit_are_limits():
    async def cut(ctx):
        agent, settings = library_agent(ctx, model_settings=agents.ModelSettings(max_tokens=2))
        await agents.Runner.run(agent, "hi", run_config=settings)

    def parsing(ctx):
        openai_client(ctx).chat.completions.parse(model="m", messages=ctx.messages, max_tokens=2)

    async def looping(ctx):
        def add(a: int) -> int:
            return a

        agent, settings = library_agent(ctx, tools=[agents.function_tool(add)])
        await agents.Runner.run(agent, "hi", max_turns=2, run_config=settings)

    for script, stop_reason, error in [
        (cut, "truncated", "ModelBehaviorError"),
        (parsing, "truncated", "LengthFinishReasonError"),
        (looping, "max_turns", "MaxTurnsExceeded"),
    ]:
        episode, engine = await episode_of(script, CALL + END, CALL + END)
        assert_trains_once(episode, engine.served)
        assert (episode.stop_reason, episode.scored) == (stop_reason, False) and error in episode.info["error"]


async def test_a_program_that_fails_after_a_cut_reply_has_reached_a_limit():
    async def script(ctx):
        await Talk(ctx, "messages").ask(max_tokens=1)
        subprocess.run([sys.executable, "-c", "exit(3)"], env=os.environ, check=True)

    episode, _ = await episode_of(script, f"123{END}")
    assert not episode.scored and "exit status 3" in episode.info["error"]


@pytest.mark.parametrize(
    ("results", "limits", "stop_reason", "scored"),
    [
        ([Result(**GO_ON)] * 2, {"max_turns": 2}, "max_turns", False),
        ([Result(observation="x" * 500, terminated=False)], {"max_length": 100}, "max_length", False),
        ([Result(truncated=True)], {}, "truncated", False),
        ([Result()], {}, "done", True),
        ([Result(0, **GO_ON)] * 2, {"max_turns": 2}, "max_turns", True),  # as in a task in which to last is to win
        ([Result(-0.5, **GO_ON), Result(**GO_ON)], {"max_turns": 2}, "max_turns", True),
    ],
)
async def test_an_env_that_is_cut_short_is_scored_only_if_a_step_set_a_reward(results, limits, stop_reason, scored):
    turns = iter(results)

    class Scripted(Env):
        async def step(self, state):
            return next(turns)

    episode = await run(Scripted, "a", "b", **limits)
    assert (episode.stop_reason, episode.scored) == (stop_reason, scored)


def ended(reward, score=None, scored=True):
    turns = [Turn(0, 1, 2, "stop_token", None), Turn(0, 2, 3, "length", None, reward)]
    score = reward if score is None else score
    segments = [segment([1, 2, 3], [0, 1, 1])]
    return Episode("e", reward, score, "done" if scored else "max_turns", segments, turns, {}, scored)


@pytest.mark.parametrize(
    ("given", "rule", "expected"),
    [([-1, -2], "lowest", -2), ([1, 2], "lowest", 0), ([], "lowest", 0), ([-1, -2], -5, -5), ([], 0.5, 0.5)],
)
def test_the_rule_sets_the_reward_of_the_episode_and_of_its_last_turn(given, rule, expected):
    failed = FailedEpisode("f", "timeout", "slow")
    *others, limited, _ = apply_limit_reward([*map(ended, given), ended(0, scored=False), failed], rule)
    assert [episode.reward for episode in others] == given
    assert (limited.reward, limited.score) == (expected, expected)
    assert [turn.reward for turn in limited.turns] == [0, expected]


def test_a_score_that_the_agent_gave_is_kept():
    _, limited = apply_limit_reward([ended(-1), ended(0, score=7, scored=False)], "lowest")
    assert (limited.reward, limited.score) == (-1, 7)


@pytest.fixture
def run_with(cluster):
    """Starts a run whose episodes get -1, get -2 and overflow, in turn. With the label "all", each overflows."""
    count = itertools.count()
    runs = []

    class Negative(ChatAgent):
        async def run(self, ctx):
            reward = None if ctx.label == "all" else [-1, -2, None][next(count) % 3]
            talk = Talk(ctx, "completions", asynchronous=True)
            await talk.ask(max_tokens=2)
            if reward is None:
                await talk.ask(**TOO_LONG)
            return Result(reward)

    def start(**settings):
        cluster.start(Negative, **settings)
        runs.append(cluster.connect())
        runs[0].publish(Policy.wrap(tiny_model(), tiny_tokenizer()))
        return runs[0]

    yield start
    runs[0].__exit__(KeyboardInterrupt, None, None)


def first_batch(run, prompt):
    return next(run.batches([prompt], groups=1, samples=3, sampling=SamplingParams(2), ahead=0))


@pytest.mark.parametrize(("settings", "expected"), [({}, -2), ({"limit_reward": -7.0}, -7)])
def test_an_overflow_never_has_the_highest_advantage_under_any_estimator(run_with, settings, expected):
    batch = first_batch(run_with(**settings), Prompt("a"))
    (limited,) = [index for index, episode in enumerate(batch.episodes) if episode.stop_reason == "max_length"]
    assert sorted(batch.rewards.tolist()) == [expected, -2, -1] and not batch.episodes[limited].scored

    episode_ids = batch.tokens().episode_ids
    no_values = torch.zeros(len(episode_ids))
    for train, values in [(TrainConfig(), None), (TrainConfig(per_turn=True), None), (TrainConfig(), no_values)]:
        advantages = estimate_advantages(batch, train, algorithms.grpo, values, mock.Mock(), torch.device("cpu"))
        assert advantages.by_token[episode_ids == limited].min() == advantages.by_token.min() < 0


def test_an_evaluation_counts_an_overflow_with_the_same_reward(run_with, cluster):
    run = run_with()
    assert run.evaluate([Prompt("a")], samples=3, sampling=SamplingParams(2)) == pytest.approx(-5 / 3)
    assert run.evaluate([Prompt("a", "all")], samples=3, sampling=SamplingParams(2)) == 0
    assert [line["eval_episodes"] for line in metrics_of(cluster)] == [3, 3]


def test_dropped_episodes_are_counted_and_a_run_with_no_others_says_why(run_with):
    run = run_with(limit_reward="drop")
    with pytest.raises(InstarError, match=r"(?s)3 limit.*limit_reward.*prompt is too long"):
        run.evaluate([Prompt("a", "all")], samples=3, sampling=SamplingParams(2))
    (group,) = first_batch(run, Prompt("a")).groups
    assert sorted(episode.reward for episode in group.episodes) == [-2, -1]
    assert [failure.reason for failure in group.failed] == ["limit"]


async def test_an_outside_judges_outage_after_a_cut_reply_is_no_reward():
    def script(ctx):
        messages = [{"role": "user", "content": "hi"}]
        client = OpenAI(base_url=ctx.base_url, api_key=ctx.api_key, max_retries=0)
        client.chat.completions.create(model=ctx.model_name, messages=messages, max_tokens=1)
        # Our own server stands in for the judge, and refuses this key before the episode hears of the call.
        client.with_options(api_key="wrong").chat.completions.create(model="judge", messages=messages)

    episode, _ = await episode_of(script, "a long reply")
    assert episode.reason == "agent_error" and "AuthenticationError" in episode.error
