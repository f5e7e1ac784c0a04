"""A worker's side: agents on its main thread, and the link to its pool on another."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import os
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from instar.agents.runner import EpisodeError, Rollout, Runner, play
from instar.tokens.chat import ChatFormat
from instar.tokens.token_tree import Context
from instar_protocol.actor import GARBAGE_THRESHOLD
from instar_protocol.codec import decode, encode
from instar_protocol.errors import describe
from instar_protocol.messages import Episode, FailedEpisode, Generate, Group, Prompt, Sampling, Task, Tokens
from instar_protocol.seeds import derive_seed
from instar_services.agent_pool.link import Ask, Link, Play, Played, Pulse, Ready, Sampled, Stop

PULSE_SECONDS = 0.5
_episode = contextvars.ContextVar("episode", default=0)
OnTokens = Callable[[Tokens], object] | None


@dataclass(frozen=True)
class Kit:
    """What a worker plays with."""

    runner: Runner
    chat: ChatFormat
    frozen_chat: ChatFormat | None
    max_turns: int
    raw_replies: bool
    image_sources: list[str]
    threads: int
    runners: dict[str, Runner] = field(default_factory=dict)  # of the sources that have their own


def work_as_process(end: socket.socket, load: Callable[[], Kit]) -> None:
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should take us and not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    end.set_inheritable(False)
    gc.set_threshold(GARBAGE_THRESHOLD)
    Worker(end, load, lambda: os._exit(0)).run()


class Worker:
    def __init__(self, end: socket.socket, load: Callable[[], Kit], on_end: Callable[[], None]) -> None:
        self._end, self._load, self._on_end = end, load, on_end
        self._agents, self._io = asyncio.new_event_loop(), asyncio.new_event_loop()
        self._thread = threading.get_ident()
        self._playing: dict[int, Future[Any]] = {}
        self._owners: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # task to episode
        self._asked: dict[int, tuple[asyncio.Future[Tokens], OnTokens]] = {}
        self._numbers = itertools.count(1)
        self._last_turn = time.monotonic()  # of the agents' loop

    def run(self) -> None:
        asyncio.set_event_loop(self._agents)
        self._link = self._io.run_until_complete(Link.over(self._end))
        threading.Thread(target=self._io.run_until_complete, args=[self._listen()], name="link", daemon=True).start()
        try:
            self._kit = self._load()
            self._agents.set_default_executor(ThreadPoolExecutor(self._kit.threads, "agent"))
            ready = Ready()
        except Exception as error:
            ready = Ready(error=describe(error))
        self._agents.set_task_factory(self._owned_task)
        self._io.call_soon_threadsafe(self._link.send, ready)
        self._agents.call_soon(self._turn)
        self._agents.run_forever()
        self._agents.run_until_complete(_cancel_others())

    def _owned_task(self, loop: asyncio.AbstractEventLoop, work: Any, /, **settings: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=loop, **settings)
        self._owners[task] = _episode.get()
        return task

    def _turn(self) -> None:
        self._last_turn = time.monotonic()
        self._agents.call_later(PULSE_SECONDS, self._turn)

    # On the link's thread

    async def _listen(self) -> None:
        pulse = asyncio.create_task(self._pulse())
        while note := await self._link.receive():
            if isinstance(note, Play):
                _episode.set(note.number)
                playing = self._playing[note.number] = asyncio.run_coroutine_threadsafe(self._play(note), self._agents)
                playing.add_done_callback(lambda _, number=note.number: self._playing.pop(number))  # type: ignore[misc]
            elif isinstance(note, Stop) and (running := self._playing.get(note.number)):
                running.cancel()
            elif isinstance(note, Sampled) and note.number in self._asked:
                (answer, on_tokens), tokens = self._asked[note.number], decode(note.tokens)
                assert isinstance(tokens, Tokens)
                if note.whole and not answer.done():
                    answer.set_result(tokens)
                elif on_tokens:
                    on_tokens(tokens)
        self._on_end()
        pulse.cancel()
        self._agents.call_soon_threadsafe(self._agents.stop)
        await _cancel_others()

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            pulse = Pulse(blocked_seconds=max(0, time.monotonic() - self._last_turn - 2 * PULSE_SECONDS))
            if pulse.blocked_seconds and (task := asyncio.current_task(self._agents)):
                pulse.number = self._owners.get(task, 0)
                pulse.stack = "".join(traceback.format_stack(sys._current_frames()[self._thread], limit=3)).rstrip()
            self._link.send(pulse)

    async def _ask(self, request: Generate, on_tokens: OnTokens) -> Tokens:
        number, answer = next(self._numbers), self._io.create_future()
        self._asked[number] = answer, on_tokens
        self._link.send(Ask(number, encode(request)))
        try:
            return await answer
        except asyncio.CancelledError:
            self._link.send(Stop(number))
            raise
        finally:
            del self._asked[number]

    # On the agents' thread

    async def _play(self, order: Play) -> None:
        task, kit = decode(order.task), self._kit
        assert isinstance(task, Task)
        episode_id, calls = f"{task.task_id}-{order.index}", itertools.count()

        async def generate(
            context: Context, sampling: Sampling, *, on_tokens: OnTokens = None, seed: int | None = None, frozen: bool
        ) -> Tokens:
            call = next(calls)
            request = Generate(
                f"{episode_id}-{call}",
                context.token_ids(),
                sampling,
                seed=derive_seed(task.seed, order.index, call if seed is None else seed),
                min_version=0 if frozen else task.min_version,
                affinity=task.task_id,
                images=context.images(),
                experts_from=context.routed if task.wants_experts and not frozen else None,
                frozen=frozen,
                streams=on_tokens is not None,
            )
            reply = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._ask(request, on_tokens), self._io))
            if reply.error is not None:
                raise EpisodeError("engine_error", reply.error)
            return reply

        policy, frozen = (functools.partial(generate, frozen=flag) for flag in (False, True))
        rollout = Rollout(episode_id, task, kit.chat, kit.max_turns, policy, kit.raw_replies, kit.image_sources)
        if kit.frozen_chat:
            rollout = replace(rollout, frozen=replace(rollout, chat=kit.frozen_chat, generate=frozen))
        outcome: Episode | FailedEpisode = FailedEpisode(episode_id, "agent_error", "the agent was cancelled")
        try:
            outcome = await play(kit.runners.get(task.prompt.source, kit.runner), rollout)
        finally:
            episodes, failed = ([outcome], []) if isinstance(outcome, Episode) else ([], [outcome])
            group = encode(Group(task.task_id, task.purpose, Prompt(""), episodes, failed))
            self._io.call_soon_threadsafe(self._link.send, Played(order.number, group))


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    if others:
        await asyncio.wait(others, timeout=2)
