"""Plays one episode, or scores one group, with a journal between the agent and the models."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import replace

import msgspec

from instar.agents.journal.digests import context_key, digest
from instar.agents.journal.replay import Journal
from instar.agents.journal.stored import compact, to_store
from instar.agents.runner import EpisodeError, Rollout
from instar.agents.stopwatch import Stopwatch
from instar.agents.transcript import Side
from instar.tokens.token_tree import Context
from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate, JournalEntry, Sampling, Task, Tokens
from instar_protocol.seeds import derive_seed
from instar_services.agent_pool.loading import Kit

OnTokens = Callable[[Tokens], object] | None
AskModel = Callable[[Generate, JournalEntry, OnTokens], Awaitable[Tokens]]  # the entry is for the reply


def make_rollout(kit: Kit, task: Task, index: int, journal: Journal, ask_model: AskModel) -> Rollout:
    """Returns all that a runner needs for the episode at this index of the task. It asks what the journal lacks."""
    episode_id = f"{task.task_id}-{index}"
    stopwatch = Stopwatch()

    async def generate(
        context: Context, sampling: Sampling, *, on_tokens: OnTokens = None, seed: int | None = None, frozen: bool
    ) -> Tokens:
        token_ids = context.token_ids()
        images = context.images()
        experts_from = context.routed if task.wants_experts and not frozen else None

        async def sample(entry: JournalEntry) -> Tokens:
            request = Generate(
                f"{episode_id}-{entry.call}",
                token_ids,
                sampling,
                seed=derive_seed(task.seed, index, entry.call if seed is None else seed),
                min_version=0 if frozen else task.min_version,
                affinity=task.task_id,
                images=images,
                experts_from=experts_from,
                frozen=frozen,
                streams=on_tokens is not None,
            )
            reply = await stopwatch.time_call(ask_model(request, entry, on_tokens))
            if reply.error is not None:
                raise EpisodeError("engine_error", reply.error)
            return reply

        settings = digest(msgspec.msgpack.encode([sampling, experts_from]))
        return await journal.reply(context_key(token_ids, images, frozen), settings, sample, frozen=frozen)

    rollout = Rollout(
        episode_id,
        task,
        kit.chat,
        kit.max_turns,
        functools.partial(generate, frozen=False),
        raw_replies=kit.raw_replies,
        image_sources=kit.image_sources,
        ignored_settings=kit.ignored_settings,
        journal=journal,
        stopwatch=stopwatch,
    )
    if kit.frozen_chat is None:
        return rollout
    frozen_rollout = replace(rollout, chat=kit.frozen_chat, generate=functools.partial(generate, frozen=True))
    return replace(rollout, frozen=frozen_rollout)


async def play_episode(kit: Kit, rollout: Rollout) -> list[Side]:
    """Plays one episode, and calls the reward functions that take one episode."""
    runner = kit.runners.get(rollout.task.prompt.source, kit.runner)
    sides = await runner.run(rollout)
    if not rollout.journal.has_passed_fork():
        raise InstarError(
            "the episode took another way before its fork. An agent must repeat its calls when it gets the same "
            "replies: use ctx.once or Env.snapshot for all that is random"
        )
    rollout.closing.clear()  # the environment has closed, so the reward functions may be cancelled
    for side in sides:
        await kit.rewards.score_episode(side, rollout)
        if not kit.rewards.scores_groups:  # nothing will read the messages
            side.transcript.opening = []
            side.transcript.completion = []
    for side in sides:
        side.episode.journal = to_store(rollout.journal.own_entries(), side.episode)
        side.episode.seconds = rollout.stopwatch.read()
    return sides


async def score_group(kit: Kit, rollout: Rollout, sides: list[Side]) -> list[Side]:
    """Calls the reward functions that take a group. The first episode keeps any judge's replies, for a regrade."""
    await kit.rewards.score_group(sides, rollout)
    sides[0].episode.journal += compact(rollout.journal.delivered)
    return sides
