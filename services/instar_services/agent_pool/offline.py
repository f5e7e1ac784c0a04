"""What it takes to play episodes in this process, with no bus. `instar try` and `instar regrade` do that."""

import asyncio
import copy
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

import instar
from instar.agents.journal.replay import Journal
from instar.agents.runner import Rollout
from instar.records.decoding import load_tokenizer
from instar.sampling.supports import pack_support
from instar.tokens.token_tree import Context
from instar_protocol.errors import InstarError
from instar_protocol.messages import JournalEntry, Sampling, Task, Tokens
from instar_services.agent_pool.link import STOP_SECONDS
from instar_services.agent_pool.loading import Kit
from instar_services.agent_pool.playing import AskModel, make_rollout
from instar_services.config import Config

T = TypeVar("T")


def run_agents(work: Coroutine[Any, Any, T], kit: Kit) -> T:
    """Runs the work on a new event loop. `asyncio.run` would wait at its end for any thread that an agent hangs in."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(kit.threads, "agent"))
    playing = loop.create_task(work)
    try:
        return loop.run_until_complete(playing)
    finally:
        if playing.cancel():  # after Ctrl-C, environments get a moment to close
            loop.run_until_complete(asyncio.wait([playing], timeout=STOP_SECONDS))
        loop.close()


def require_same_tokenizer(kit: Kit, config: Config, folder: Path) -> None:
    """Raises InstarError unless the ids that the run in `folder` has recorded mean the same to this config's model."""
    if kit.chat.tokenizer.get_vocab() != load_tokenizer(folder).get_vocab():
        raise InstarError(f"{config.model.name} has another tokenizer than the recorded run")


def task_of_record(record: instar.Record, config: Config) -> Task:
    """Returns the task that a recorded group would have had under this config."""
    group = record.group
    return Task(
        group.task_id,
        group.purpose,
        group.prompt,
        samples=len(group.episodes) + len(group.failed),
        sampling=config.rollout.sampling().checked(),
        max_length=config.rollout.max_length,
        seed=0,
        min_version=record.step.trained_version if record.step else group.eval_step or 0,
        eval_step=group.eval_step,
    )


def index_of(episode_id: str) -> int:
    """Returns an episode's index in its task, which all its players share."""
    return int(episode_id.partition("/")[0].rpartition("-")[2])


def usable_entries(entries: list[JournalEntry], rerun: bool) -> list[JournalEntry]:
    """Returns copies of the entries that today's code may be given. With `rerun`, those are only the replies."""
    # Of an Env's snapshots only the one from `reset` is used, since `step` is where it gives its rewards.
    kept = [entry for entry in entries if entry.kind != "step" or entry.occurrence == 0]
    if rerun:
        kept = [entry for entry in kept if entry.reply]
    return [msgspec.structs.replace(entry, reply=copy.copy(entry.reply)) for entry in kept]


def offline_rollout(kit: Kit, task: Task, index: int, journal: Journal, ask_model: AskModel) -> Rollout:
    """Works like `make_rollout`, for replies that may have been recorded or scripted."""
    rollout = make_rollout(kit, task, index, journal, ask_model)

    async def generate(context: Context, sampling: Sampling, **options: Any) -> Tokens:
        reply = await rollout.generate(context, sampling, **options)
        if sampling.cuts:  # a segment must have supports, though nothing will read these
            reply.supports = [pack_support([token]) for token in reply.token_ids]
        return reply

    return replace(rollout, generate=generate)
