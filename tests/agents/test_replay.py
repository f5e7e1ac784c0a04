"""An episode that is played again from its journal: what it is given, what runs again, and what trains."""

import asyncio
import dataclasses
import errno
import functools
import itertools
import random
import subprocess
import time

import numpy as np
import pytest

from instar.agents import ChatAgent, Env, Result
from instar.agents.journal import values
from instar.agents.journal.once import once
from instar.agents.journal.replay import Journal
from instar.agents.tools.loading import load_tool_runner
from instar_protocol.errors import InstarError
from journaled import CHAT, attempt, say, trained

TURNS = 3


def agent_of(script):
    class Agent(ChatAgent):
        async def run(self, ctx):
            await script(ctx)
            return Result(1)

    return Agent


def worker_agent(effects, **options):
    """Each turn has a reply, and then a side effect whose result is the next message."""

    def work(reply):
        effects.append(reply)  # which a replay therefore finds with other contents
        return f"did {reply}"

    async def script(ctx):
        texts = ["hi"]
        for _ in range(TURNS):
            reply = await say(ctx, *texts, **options)
            texts += [reply, await ctx.once(work, reply)]

    return agent_of(script)


@pytest.mark.parametrize("dies_at", range(2 * TURNS))
@pytest.mark.parametrize("stream", [False, True])
async def test_an_episode_that_dies_anywhere_repeats_only_the_call_that_was_under_way(dies_at, stream):
    whole_effects, effects = [], []
    whole = await attempt(worker_agent(whole_effects, stream=stream), top_p=0.9)
    first = await attempt(worker_agent(effects, stream=stream), dies_at=dies_at, top_p=0.9)
    second = await attempt(worker_agent(effects, stream=stream), first, top_p=0.9)

    assert trained(second.episode) == trained(whole.episode)
    assert [segment.shaped for segment in second.episode.segments] == [each.shaped for each in whole.episode.segments]
    assert len(second.requests) == TURNS - (dies_at + 1) // 2
    under_way = [whole_effects[dies_at // 2]] if dies_at % 2 else []
    assert sorted(effects) == sorted(whole_effects + under_way)


async def test_a_replayed_reply_keeps_the_version_that_sampled_it():
    first = await attempt(worker_agent([]), dies_at=4, version=3)
    second = await attempt(worker_agent([]), first, version=5)
    assert [set(versions) for *_, versions in trained(second.episode)] == [{3}, {3}, {5}]


async def test_a_reply_is_not_used_for_other_settings_or_another_model():
    first = await attempt(agent_of(lambda ctx: say(ctx, "hi")))

    async def other_calls(ctx):
        await say(ctx, "hi", model=ctx.frozen_model)
        await say(ctx, "hi", temperature=0.5)

    second = await attempt(agent_of(other_calls), first)
    assert [request.frozen for request in second.requests] == [True, False]
    assert first.requests[0].seed not in [request.seed for request in second.requests]


async def test_an_agent_that_takes_another_way_samples_and_acts_anew_from_there():
    effects = []

    def agent(second_message):
        async def script(ctx):
            reply = await say(ctx, "hi")
            await ctx.once(effects.append, "before")
            await say(ctx, "hi", reply, second_message)
            await ctx.once(effects.append, "after")  # the same call, in another world

        return agent_of(script)

    first = await attempt(agent("left"))
    second = await attempt(agent("right"), first)
    assert effects == ["before", "after", "after"]
    [request] = second.requests
    assert trained(second.episode)[0] == trained(first.episode)[0]
    assert trained(second.episode)[1][0] == request.token_ids.tolist()
    assert "left" not in CHAT.decode(request.token_ids.tolist())

    third = await attempt(agent("right"), second)  # each way's own result is still there
    assert (third.requests, len(effects)) == ([], 3)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:])
async def test_concurrent_calls_may_come_in_another_order(order):
    effects = []

    def agent(order):
        async def branch(ctx, number):
            await asyncio.sleep(0.05 * order[number])
            reply = await say(ctx, f"part {number}")
            await ctx.once(effects.append, reply)
            await say(ctx, f"part {number}", reply, "more")

        async def script(ctx):
            await asyncio.gather(*(branch(ctx, number) for number in range(3)))

        return agent_of(script)

    first = await attempt(agent((0, 1, 2)))
    second = await attempt(agent(order), first)
    assert (second.requests, len(effects)) == ([], 3)
    assert sorted(trained(second.episode)) == sorted(trained(first.episode))


async def test_equal_calls_each_keep_a_reply_and_a_result_of_their_own():
    seen = []

    async def script(ctx):
        replies = [await say(ctx, "hi", n=3), await say(ctx, "hi")]
        seen.append([replies, await ctx.once(random.random), await ctx.once(random.random)])

    first = await attempt(agent_of(script))
    second = await attempt(agent_of(script), first)
    assert seen[0] == seen[1] and not second.requests
    assert len(set(" ".join(seen[0][0]).split())) == 4 and seen[0][1] != seen[0][2]


# ctx.once


async def replayed(function, /, *args, **kwargs):
    """Returns what a second attempt gets for a call, which must not run again."""
    entries = []

    async def store(entry):
        entries.append(entry)

    await asyncio.gather(once(Journal(store=store), function, *args, **kwargs), return_exceptions=True)
    try:
        return await once(Journal(entries, store=store), function, *args, **kwargs)
    finally:
        assert len([entry for entry in entries if entry.key]) == 1


@pytest.mark.parametrize("value", [None, True, 2**63, -0.0, "é", b"\xff", (1, [2, (3,)]), {1: {"a": ()}}])
async def test_a_plain_result_comes_back_with_its_types(value):
    assert repr(await replayed(lambda: value)) == repr(value)


async def test_once_takes_async_functions_and_keywords():
    async def add(function, *, journal):
        return function + journal

    assert await replayed(add, function=1, journal=2) == 3


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([Point(1)], "holds a test_replay.Point"),
        ({1}, "holds a set"),
        (np.float64(1), "holds a numpy.float64"),
        ({(1, 2): 3}, "tuple as a key"),
        (2**64, "cannot be recorded"),
        ("\ud800", "cannot be recorded"),
        (bytes(values.MAX_RESULT_BYTES), "the limit is 16,777,216"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) and each.isascii() else "",
)
async def test_a_result_that_cannot_be_recorded_fails_its_episode_with_the_cause(value, cause):
    def fetch():
        return value

    failed = await attempt(agent_of(lambda ctx: ctx.once(fetch)))
    assert "the result of fetch cannot be recorded" in failed.error and cause in failed.error


async def test_the_result_of_a_call_in_place_of_a_function_is_named():
    assert "once takes a function" in (await attempt(agent_of(lambda ctx: ctx.once(5)))).error


@pytest.mark.parametrize(
    "error",
    [KeyError("k"), FileNotFoundError(errno.ENOENT, "gone", "a.txt"), subprocess.CalledProcessError(2, ["ls"], b"out")],
)
async def test_an_exception_is_raised_again_without_running_anything(error):
    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        await replayed(fail)
    assert raised.value is not error and (str(raised.value), vars(raised.value)) == (str(error), vars(error))


def test_a_journal_cannot_make_a_replay_call_anything_but_an_exception():
    assert isinstance(values.put_together(["subprocess", "run", [["false"]], {}]), InstarError)


async def test_calls_that_differ_only_in_what_a_lambda_captures_are_told_apart():
    seen = []

    def agent(words):
        async def script(ctx):
            await say(ctx, "hi")
            seen.append([await ctx.once(lambda word=word: word.upper()) for word in words])
            seen.append(await ctx.once(lambda: words[0] * 2))

        return agent_of(script)

    await attempt(agent("ba"), await attempt(agent("ab")))
    assert seen == [["A", "B"], "aa", ["B", "A"], "bb"]


async def test_a_call_that_takes_the_context_still_matches_though_its_urls_are_new():
    seen = []

    async def script(ctx):
        await say(ctx, "hi")
        seen.append(await ctx.once(lambda _: random.random(), ctx))

    await attempt(agent_of(script), await attempt(agent_of(script)))
    assert seen[0] == seen[1]


class Box:
    def __init__(self, name):
        self.name, self.history = name, []

    def run(self):
        self.history.append("run")
        return self.name

    def look(self):
        return random.random()


CALLS = {
    "an argument that the call empties": lambda ctx, name: ctx.once(dict.pop, {"name": name}, "name"),
    "a method of a plain object": lambda ctx, name: ctx.once(Box(name).run),
    "a player": lambda ctx, name: ctx.once(getattr, ctx.player(name), "name"),
}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("dies_at", [2, None])
async def test_calls_that_look_alike_do_not_get_each_others_results(kind, dies_at):
    results = []

    def agent(names):
        async def script(ctx):
            await say(ctx, "hi")
            results.append(await asyncio.gather(*(CALLS[kind](ctx, name) for name in names)))

        return agent_of(script)

    second = await attempt(agent("ba"), await attempt(agent("ab"), dies_at=dies_at))
    assert results[-1] == ["b", "a"] and len(second.records) == 3


async def test_what_an_earlier_call_has_changed_does_not_keep_a_later_one_from_matching():
    async def script(ctx):
        box, log = Box("a"), []
        await say(ctx, "hi")
        for _ in range(2):
            await ctx.once(box.run)
            await ctx.once(box.look)
            await ctx.once(list.append, log, "x")

    first = await attempt(agent_of(script))
    assert (await attempt(agent_of(script), first)).records == first.records


async def test_a_result_is_not_used_after_the_agent_has_done_more_than_before():
    draws = []

    def agent(turns):
        async def script(ctx):
            for turn in range(turns):
                await say(ctx, f"turn {turn}")
            draws.append(await ctx.once(random.random))

        return agent_of(script)

    await attempt(agent(3), await attempt(agent(2)))
    assert draws[0] != draws[1]


async def test_a_branch_that_is_behind_in_the_replay_makes_no_finished_call_run_again():
    runs = []

    async def work(name, seconds):
        runs.append(name)
        await asyncio.sleep(seconds)

    def agent(delays, under_way):
        async def branch(ctx, name):
            await asyncio.sleep(delays[name])
            await ctx.once(under_way if name == "under way" else functools.partial(work, name, 0.01))

        async def script(ctx):
            await say(ctx, "hi")
            await asyncio.gather(*(branch(ctx, name) for name in delays))

        return agent_of(script)

    first = await attempt(agent({"under way": 0, "early": 0, "late": 0.1}, lambda: time.sleep(0.4)), dies_at=3)
    await attempt(agent({"under way": 0, "early": 0.3, "late": 0.1}, lambda: None), first)
    assert runs == ["early", "late"]


# Environments and tools


def game(calls, snapshots):
    class Game(Env):
        async def reset(self, state):
            calls.append("reset")
            self.secret, self.turn = random.random() if snapshots else 0.5, 0
            return {"observation": [{"role": "user", "content": f"secret {self.secret}"}]}

        async def step(self, state):
            self.turn += 1
            calls.append(self.turn)
            observation = [{"role": "user", "content": f"{self.secret} {self.turn}"}]
            return Result(self.turn, observation, self.turn == TURNS, info={"turn": self.turn})

        def close(self):
            calls.append(f"close {getattr(self, 'turn', None)}")

    class Saved(Game):
        def snapshot(self):
            return f"{self.secret} {self.turn}".encode()

        def restore(self, data):
            calls.append("restore")
            self.secret, self.turn = float(data.split()[0]), int(data.split()[1])

    return Saved if snapshots else Game


async def test_without_snapshots_an_env_is_reset_and_stepped_with_the_recorded_replies():
    calls = []
    first = await attempt(game([], snapshots=False), dies_at=2)
    second = await attempt(game(calls, snapshots=False), first)
    assert calls == ["reset", 1, 2, 3, "close 3"] and len(second.requests) == 1
    assert trained(second.episode) == trained((await attempt(game([], snapshots=False))).episode)


@pytest.mark.parametrize(
    ("dies_at", "expected"),
    [(0, ["reset", 1, 2, 3]), (2, ["restore", 1, 2, 3]), (5, ["restore", 3]), (None, ["restore"])],
)
async def test_with_snapshots_an_env_is_restored_once_and_no_recorded_step_runs_again(dies_at, expected):
    calls = []
    first = await attempt(game([], snapshots=True), dies_at=dies_at)
    second = await attempt(game(calls, snapshots=True), first)
    assert calls == [*expected, "close 3"]
    assert len(second.requests) == TURNS - len(first.records) // 2
    assert [turn.reward for turn in second.episode.turns] == [1, 2, 3] and second.episode.info == {"turn": 3}
    text = CHAT.decode(trained(second.episode)[-1][0])
    secret = text.partition("secret ")[2].partition("<")[0]
    assert text.count(secret) == TURNS


@pytest.mark.parametrize("snapshot", [lambda self: {"turn": 0}, lambda self, name: b""])
async def test_an_env_whose_snapshot_has_another_purpose_is_replayed_without_it(snapshot):
    calls = []
    own = type("Own", (game(calls, snapshots=True),), {"snapshot": snapshot})
    first = await attempt(own)
    assert first.episode.reward == (await attempt(own, first)).episode.reward == 6
    assert calls == ["reset", 1, 2, 3, "close 3"] * 2


async def test_an_env_that_dies_in_its_replay_is_restored_before_it_closes():
    calls = []
    first = await attempt(game([], snapshots=True), dies_at=3)
    await attempt(game(calls, snapshots=True), first, dies_at=3)
    assert calls == ["restore", "close 1"]


async def test_a_function_tool_does_not_run_again(tmp_path):
    (tmp_path / "tools.py").write_text(
        "def note(text: str) -> str:\n"
        '    """Notes a text.\n\n    Args:\n        text: The text.\n    """\n'
        f"    with open({str(tmp_path / 'notes')!r}, 'a') as file: file.write(text)\n"
        "    if text == 'b': raise ValueError('no b')\n"
        "    return 'noted'\n"
    )
    calls = [f'<tool_call>\n{{"name": "note", "arguments": {{"text": "{text}"}}}}\n</tool_call>' for text in "ab"]

    def runner():
        return load_tool_runner([f"{tmp_path}/tools.py:note"], CHAT)

    first = await attempt(runner(), dies_at=4, replies=[*calls, "done"])
    second = await attempt(runner(), first, replies=["done"])
    assert (tmp_path / "notes").read_text() == "ab" and len(second.requests) == 1
    assert second.episode.info == {"tool_calls": 2, "tool_errors": 1}
