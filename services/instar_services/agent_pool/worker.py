"""A worker: plays the episodes that its pool sends, and asks the pool for each reply of the model.

A worker has two event loops. The agents run on the main thread's loop, which a user's code can block. The link to the
pool has a loop on another thread, so it can still tell the pool which episode is blocking.

The end of the link is the order to stop, whether the pool has closed it or has died. The worker then cancels its
episodes, and gives them STOP_SECONDS to close their environments.
"""

import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from instar.agents.journal.replay import Journal
from instar.agents.runner import Rollout, outcome_of
from instar.agents.transcript import Outcome
from instar.records.terminal import escape_output
from instar_protocol.actor import GARBAGE_THRESHOLD
from instar_protocol.codec import decode, encode
from instar_protocol.errors import describe
from instar_protocol.messages import FailedEpisode, Generate, JournalEntry, JournalRecord, Task, Tokens
from instar_services.agent_pool.link import (
    NO_EPISODE,
    PULSE_SECONDS,
    STOP_SECONDS,
    CancelRequest,
    EpisodeEnded,
    Link,
    PackedSides,
    PlayEpisode,
    Pulse,
    Ready,
    Record,
    Recorded,
    Reply,
    Request,
    ScoreGroup,
    StopEpisode,
)
from instar_services.agent_pool.loading import Kit
from instar_services.agent_pool.playing import OnTokens, make_rollout, play_episode, score_group
from instar_services.launch import logs

log = logging.getLogger("instar.agent_pool")
T = TypeVar("T")

_FIRST_TO_KILL = "1000"  # the highest oom_score_adj
_TICK_SLACK_SECONDS = 2 * PULSE_SECONDS  # a loop whose last tick is no older does not count as blocked
_STACK_FRAMES = 3
_CANCEL_SECONDS = 2  # for cancelled tasks to end
_NO_REPLY = Tokens("none", offset=0, error="the worker is stopping")

# An episode's task, and each task that its agent starts, inherits the episode's number through this variable.
_episode_number = contextvars.ContextVar("episode", default=NO_EPISODE)


@dataclass(frozen=True)
class _OpenRequest:
    whole_reply: asyncio.Future[Tokens]
    on_tokens: OnTokens


@dataclass
class _OpenEpisode:
    task: asyncio.Task[None]
    rollout: Rollout
    was_stopped: bool = False

    def stop(self) -> None:
        """Cancels the episode, unless it is cleaning up already."""
        if not self.was_stopped and not self.rollout.closing.is_set():
            self.task.cancel()
        self.was_stopped = True


def work_as_process(end: socket.socket, load: Callable[[], Kit]) -> None:
    """Runs a worker as this process's one job, and exits once the link has ended and the episodes have closed."""
    _set_up_output()
    _leave_signals_to_pool()
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should kill a worker and not the trainer
        Path("/proc/self/oom_score_adj").write_text(_FIRST_TO_KILL)
    end.set_inheritable(False)  # or a program that an agent starts would keep the link open after a crash
    gc.set_threshold(GARBAGE_THRESHOLD)
    Worker(end, load, on_end=functools.partial(os._exit, 0)).run()


def _set_up_output() -> None:
    """Keeps agents' prints plain text, and logs Instar's warnings in the form that the launcher shows."""
    escape_output()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(logs.FORMAT))
    ours = logging.getLogger("instar")  # the root logger is left to the agent
    ours.addHandler(handler)
    ours.propagate = False


def _leave_signals_to_pool() -> None:
    """Ignores SIGINT and SIGTERM. A terminal or Slurm sends them to every process, and the pool decides when to stop.

    The processes that an agent starts must still obey them. They would inherit SIG_IGN, and a fork inherits a handler.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        usual_handler = signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, usual_handler))


class Worker:
    """Serves the pool at the other end of the socket `end`.

    Make it and call `run` on the thread that is to run the agents. `on_end` is called when the link has closed, and
    the episodes have ended or have had their time.
    """

    def __init__(self, end: socket.socket, load: Callable[[], Kit], on_end: Callable[[], None]) -> None:
        self._end = end
        self._load = load
        self._on_end = on_end
        self._agent_loop = asyncio.new_event_loop()
        self._link_loop = asyncio.new_event_loop()
        self._agent_thread = threading.get_ident()
        self._last_tick = time.monotonic()  # when the agents' loop was last seen to run
        self._episodes: dict[int, _OpenEpisode] = {}  # by number
        self._episode_of_task: weakref.WeakKeyDictionary[asyncio.Task[Any], int] = weakref.WeakKeyDictionary()
        self._requests: dict[int, _OpenRequest] = {}  # by number
        self._records: dict[int, asyncio.Event] = {}  # by request number, each set when the pool has the record
        self._request_numbers = itertools.count(1)
        self._is_stopping = False

    # On the agents' thread

    def run(self) -> None:
        """Loads the agent, tells the pool whether that worked, and plays episodes until the link closes."""
        asyncio.set_event_loop(self._agent_loop)
        self._link = self._link_loop.run_until_complete(Link.over(self._end))
        link_thread = threading.Thread(
            target=self._link_loop.run_until_complete, args=[self._listen()], name="link", daemon=True
        )
        link_thread.start()
        try:
            self._kit = self._load()
            self._agent_loop.set_default_executor(ThreadPoolExecutor(self._kit.threads, "agent"))
            ready = Ready(scores_groups=self._kit.rewards.scores_groups)
        except Exception as error:
            ready = Ready(error=describe(error))
        self._agent_loop.set_task_factory(self._create_task)
        self._link_loop.call_soon_threadsafe(self._link.send, ready)
        self._agent_loop.call_soon(self._tick)
        self._agent_loop.run_forever()
        self._agent_loop.run_until_complete(_cancel_other_tasks())

    def _start_episode(self, message: PlayEpisode | ScoreGroup) -> None:
        number = message.episode_number
        task = decode(message.task)
        assert isinstance(task, Task)
        rollout = self._make_rollout(message, task)
        _episode_number.set(number)  # the next line copies the context
        playing = self._agent_loop.create_task(self._report(message, rollout))
        self._episodes[number] = _OpenEpisode(playing, rollout)
        playing.add_done_callback(lambda _: self._episodes.pop(number))

    def _stop_episode(self, number: int) -> None:
        if episode := self._episodes.get(number):
            episode.stop()

    async def _stop_all_episodes(self) -> None:
        """Returns once all episodes have closed, and their plain `def` methods have returned."""
        for episode in self._episodes.values():
            episode.stop()
        if self._episodes:
            await asyncio.wait([episode.task for episode in self._episodes.values()])
        await self._agent_loop.shutdown_default_executor()

    async def _report(self, message: PlayEpisode | ScoreGroup, rollout: Rollout) -> None:
        """Does what the pool has asked, and sends it the outcome however that ends."""
        outcome: Outcome = FailedEpisode(rollout.episode_id, "agent_error", "the agent was cancelled")
        try:
            if isinstance(message, ScoreGroup):
                sides = message.sides.unpack()
                assert isinstance(sides, list)
                outcome = await outcome_of(score_group(self._kit, rollout, sides), rollout)
            else:
                outcome = await outcome_of(play_episode(self._kit, rollout), rollout)
        finally:
            ended = EpisodeEnded(message.episode_number, PackedSides.of(outcome))
            self._link_loop.call_soon_threadsafe(self._link.send, ended)

    def _make_rollout(self, message: PlayEpisode | ScoreGroup, task: Task) -> Rollout:
        """Returns a rollout whose requests, and whose journal's new entries, go to the pool."""
        earlier = message.journal
        decoded = map(decode, earlier.records if earlier else [])
        records = [record for record in decoded if isinstance(record, JournalRecord)]
        session_id = records[-1].session_id if records else f"{task.task_id}-{message.index}"

        def as_record(entry: JournalEntry) -> JournalRecord | None:
            return JournalRecord(message.index, earlier.setup, entry, session_id=session_id) if earlier else None

        async def store(entry: JournalEntry) -> None:
            if record := as_record(entry):
                await self._on_link_loop(self._record(message.episode_number, encode(record)))

        async def ask_model(request: Generate, entry: JournalEntry, on_tokens: OnTokens) -> Tokens:
            asking = self._ask_pool(message.episode_number, request, as_record(entry), on_tokens)
            return await self._on_link_loop(asking)

        shared = task.prompt.fork if isinstance(message, PlayEpisode) else []
        journal = Journal([record.entry for record in records if record.entry], shared, store, session_id)
        return make_rollout(self._kit, task, message.index, journal, ask_model)

    async def _on_link_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._link_loop))

    def _create_task(self, loop: asyncio.AbstractEventLoop, work: Any, /, **settings: Any) -> asyncio.Task[Any]:
        """Makes each task of the agents' loop, and notes its episode where the link's thread can look it up."""
        task = asyncio.Task(work, loop=loop, **settings)
        self._episode_of_task[task] = _episode_number.get()
        return task

    def _tick(self) -> None:
        self._last_tick = time.monotonic()
        self._agent_loop.call_later(PULSE_SECONDS, self._tick)

    # On the link's thread

    async def _listen(self) -> None:
        """Handles the pool's messages until the link closes, and then stops the episodes and both loops."""
        pulses = asyncio.create_task(self._send_pulses())
        has_played = False
        while message := await self._link.receive():
            if isinstance(message, PlayEpisode | ScoreGroup):
                has_played = True
                self._agent_loop.call_soon_threadsafe(self._start_episode, message)
            elif isinstance(message, StopEpisode):
                self._agent_loop.call_soon_threadsafe(self._stop_episode, message.episode_number)
            elif isinstance(message, Reply):
                self._take_reply(message)
            elif isinstance(message, Recorded) and message.request_number in self._records:
                self._records[message.request_number].set()
        pulses.cancel()
        if has_played:  # otherwise the agent may still be loading, and its loop would not answer
            await self._wind_down()
        self._on_end()
        self._agent_loop.call_soon_threadsafe(self._agent_loop.stop)
        await _cancel_other_tasks()

    async def _wind_down(self) -> None:
        """Gives the episodes STOP_SECONDS to end. This loop keeps the time, since an agent may block the other."""
        self._is_stopping = True
        stopping = asyncio.run_coroutine_threadsafe(self._stop_all_episodes(), self._agent_loop)
        for request in self._requests.values():  # an agent that has caught its cancellation would wait for ever
            if not request.whole_reply.done():
                request.whole_reply.set_result(_NO_REPLY)
        for recorded in self._records.values():
            recorded.set()
        await asyncio.wait([asyncio.wrap_future(stopping)], timeout=STOP_SECONDS)
        if self._episodes:
            log.warning("a worker has run out of time to stop: %d of its episodes had not closed", len(self._episodes))

    async def _ask_pool(
        self, episode_number: int, request: Generate, record: JournalRecord | None, on_tokens: OnTokens
    ) -> Tokens:
        """Returns the whole reply to a request, which the pool sends on to a router."""
        if self._is_stopping:
            return _NO_REPLY
        number = next(self._request_numbers)
        whole_reply = self._link_loop.create_future()
        self._requests[number] = _OpenRequest(whole_reply, on_tokens)
        self._link.send(Request(number, episode_number, encode(request), record))
        try:
            return await whole_reply
        except asyncio.CancelledError:
            self._link.send(CancelRequest(number))
            raise
        finally:
            del self._requests[number]

    async def _record(self, episode_number: int, record: bytes) -> None:
        """Returns once the pool has dealt with the record. The pool bounds that wait."""
        if self._is_stopping:
            return
        number = next(self._request_numbers)
        self._records[number] = asyncio.Event()
        self._link.send(Record(number, episode_number, record))
        try:
            await self._records[number].wait()
        finally:
            del self._records[number]

    def _take_reply(self, message: Reply) -> None:
        request = self._requests.get(message.request_number)
        if request is None:  # it was cancelled
            return
        answer = decode(message.tokens)
        tokens = answer.entry.reply if isinstance(answer, JournalRecord) and answer.entry else answer
        assert isinstance(tokens, Tokens)
        if message.whole and not request.whole_reply.done():
            request.whole_reply.set_result(tokens)
        elif request.on_tokens:
            request.on_tokens(tokens)

    async def _send_pulses(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            self._link.send(self._inspect_agent_loop())

    def _inspect_agent_loop(self) -> Pulse:
        """Returns for how long the agents' loop has been blocked, and if possible, by which episode and where."""
        blocked_seconds = time.monotonic() - self._last_tick - _TICK_SLACK_SECONDS
        if blocked_seconds <= 0:
            return Pulse()
        task = asyncio.current_task(self._agent_loop)
        if task is None:
            return Pulse(blocked_seconds)
        frame = sys._current_frames()[self._agent_thread]
        stack = "".join(traceback.format_stack(frame, limit=_STACK_FRAMES)).rstrip()
        return Pulse(blocked_seconds, self._episode_of_task.get(task, NO_EPISODE), stack)


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    if others:
        await asyncio.wait(others, timeout=_CANCEL_SECONDS)
