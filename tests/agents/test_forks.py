"""An episode that starts from the middle of another: what it shares, and what of it trains."""

import random

import numpy as np
import pytest

import instar
from instar.agents import ChatAgent, Env, Result
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode
from journaled import attempt, say, trained

TURNS = 4


class Walk(Env):
    """Its turns are worth 1, 2, 3 and 4."""

    turn = 0

    async def step(self, state):
        self.turn += 1
        return Result(self.turn, [{"role": "user", "content": self.hint()}], self.turn == TURNS)

    def hint(self):
        return "on"


class RandomWalk(Walk):
    def hint(self):
        return str(random.random())


class SavedRandomWalk(RandomWalk):
    def snapshot(self):
        return bytes([self.turn])

    def restore(self, data):
        [self.turn] = data


class RandomChat(ChatAgent):
    async def run(self, ctx):
        texts = [str(await ctx.once(random.random))]
        for _ in range(TURNS):
            reply = await say(ctx, *texts)
            advice = await say(ctx, reply, model=ctx.frozen_model)
            texts += [reply, f"{advice} {await ctx.once(random.random)}"]
        return Result(10)


@pytest.mark.parametrize("agent", [Walk, SavedRandomWalk, RandomChat])
@pytest.mark.parametrize("turn", range(TURNS))
async def test_a_fork_samples_and_trains_only_the_turns_after_the_shared_ones(agent, turn):
    parent = (await attempt(agent)).episode
    child = await attempt(agent, prompt=instar.fork(parent, turn), seed=1)

    sampled = [request.token_ids.tolist() for request in child.requests if not request.frozen]
    assert [context for context, *_ in trained(child.episode)] == sampled and len(sampled) == TURNS - turn
    assert sampled[0] == trained(parent)[turn][0]
    assert trained(child.episode)[0][1] != trained(parent)[turn][1]
    assert child.episode.reward == parent.reward == 10


@pytest.mark.parametrize("agent", [Walk, SavedRandomWalk, RandomChat])
async def test_a_fork_can_die_and_be_forked_again(agent):
    prompt = instar.fork((await attempt(agent)).episode, 1)
    first = await attempt(agent, prompt=prompt, seed=1, dies_at=2)
    child = (await attempt(agent, first, prompt=prompt, seed=1)).episode
    grandchild = (await attempt(agent, prompt=instar.fork(child, 2), seed=2)).episode
    assert [context for context, *_ in trained(grandchild)] == [trained(child)[2][0]]


async def test_calls_that_take_the_session_id_build_each_fork_a_world_of_its_own(tmp_path):
    def write(name):
        with (tmp_path / name).open("a") as file:
            file.write("x")

    class Writer(ChatAgent):
        async def run(self, ctx):
            for _ in range(3):
                await say(ctx, str(await ctx.once(random.random)))
                await ctx.once(write, ctx.session_id)
            return Result(len((tmp_path / ctx.session_id).read_text()))

    prompt = instar.fork((await attempt(Writer)).episode, np.int64(2))
    assert [(await attempt(Writer, prompt=prompt, seed=seed)).episode.reward for seed in (1, 2)] == [3, 3]


async def test_a_fork_under_top_p_has_supports_only_for_its_own_turns():
    parent = (await attempt(Walk, top_p=0.9)).episode
    child = (await attempt(Walk, prompt=instar.fork(parent, 3), seed=1, top_p=0.9)).episode
    shaped = [(reply.start, reply.end) for segment in child.segments for reply in segment.shaped]
    assert shaped == [(turn.start, turn.end) for turn in child.turns]


async def test_in_a_game_a_fork_keeps_the_other_players_moves_up_to_there():
    class Game(ChatAgent):
        async def run(self, ctx):
            moves = ""
            for name in "abab":
                moves += await say(ctx.player(name), f"{name} after {moves}")
            return Result(rewards={"a": 1, "b": -1})

    _, b = (await attempt(Game)).episodes
    child = await attempt(Game, prompt=instar.fork(b, 1), seed=1)
    assert (child.episode.player, len(child.requests)) == ("b", 1)
    assert trained(child.episode)[0][0] == trained(b)[1][0]


async def test_an_agent_that_cannot_repeat_the_shared_turns_fails_and_is_told_why():
    parent = (await attempt(RandomWalk)).episode
    assert "use ctx.once or Env.snapshot" in (await attempt(RandomWalk, prompt=instar.fork(parent, 2))).error


@pytest.mark.parametrize("turn", [-1, TURNS, 1.5])
async def test_a_turn_that_the_episode_does_not_have_is_refused(turn):
    with pytest.raises(InstarError, match="has 4 turns, so it forks after 0 to 3"):
        instar.fork((await attempt(Walk)).episode, turn)


async def test_an_episode_of_only_turns_stores_no_journal_and_one_outside_a_group_cannot_fork():
    episode = (await attempt(Walk)).episode
    assert episode.journal == []
    with pytest.raises(InstarError, match="is in no group"):
        instar.fork(Episode("e", 0, 0, "done", episode.segments, episode.turns), 1)
