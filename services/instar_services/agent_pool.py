"""The agent pool: takes tasks, plays their episodes with the user's agent, and publishes each group."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Thread

from nats.aio.msg import Msg

from instar.agents import Env, Result, StepEnvRunner
from instar.agents.runner import EpisodeError, Rollout, Runner, load_runner, play
from instar.engines.dispatch import Dispatcher, GenerationError
from instar.seeds import derive_seed
from instar.tokens.chat import ChatFormat
from instar.tokens.ledger import Context
from instar_protocol.actor import Actor, Placement
from instar_protocol.bus import ACK_WAIT
from instar_protocol.messages import Episode, FailedEpisode, Generate, Group, Message, Sampling, Task, Tokens
from instar_services.config import AgentConfig, Config

log = logging.getLogger("instar.agent_pool")


class AgentPool(Actor):
    role = "agent-pool"
    watches = ("router",)

    def __init__(
        self,
        placement: Placement,
        runner: Runner,
        load_chat: Callable[[], ChatFormat],
        settings: AgentConfig,
        load_frozen_chat: Callable[[], ChatFormat | None] = lambda: None,
    ) -> None:
        super().__init__(placement)
        self._runner = runner
        self._load_chats = lambda: (load_chat(), load_frozen_chat())
        self._settings = settings
        self._routers = Dispatcher(self, "router")
        self._groups: dict[asyncio.Task[None], int] = {}  # in progress, with their episode counts
        # Users' code and tokenization run on this loop, in a thread of its own.
        self._agent_loop = asyncio.new_event_loop()
        self._agent_loop.set_default_executor(ThreadPoolExecutor(settings.concurrency, "agent"))
        self._agent_thread = Thread(target=self._agent_loop.run_forever, name="agents", daemon=True)
        self._episodes = self.counter("episodes", "Episodes ended, by stop reason or failure", "outcome")
        self._seconds = self.histogram("episode_seconds", "Time for one episode")
        self.gauge("open_episodes", "Episodes of the groups in progress").set_function(self._open_episodes)

    async def start(self) -> None:
        self._chat, self._frozen_chat = await asyncio.to_thread(self._load_chats)
        self._agent_thread.start()
        self._intake = self.spawn(self._take_tasks())

    def receive(self, message: Message) -> None:
        if isinstance(message, Tokens):
            self._routers.deliver(message)

    async def drain(self) -> None:
        self._intake.cancel()
        if self._groups:
            await asyncio.wait(self._groups)

    def _open_episodes(self) -> int:
        return sum(episodes for group, episodes in self._groups.items() if not group.done())

    async def _take_tasks(self) -> None:
        async for task, delivery in self.bus.consume("tasks", "agent-pools"):
            if not isinstance(task, Task):
                await delivery.term()
                continue
            group = self.spawn(self._run_group(task, delivery))
            self._groups[group] = task.samples
            group.add_done_callback(self._groups.pop)
            while self._open_episodes() >= self._settings.concurrency:
                await asyncio.wait([g for g in self._groups if not g.done()], return_when=asyncio.FIRST_COMPLETED)

    async def _run_group(self, task: Task, delivery: Msg) -> None:
        holding = self.spawn(self._hold(delivery))
        try:
            results = await asyncio.gather(*(self._run_episode(task, index) for index in range(task.samples)))
            episodes = [result for result in results if isinstance(result, Episode)]
            failed = [result for result in results if isinstance(result, FailedEpisode)]
            group = Group(task.task_id, task.purpose, task.prompt, episodes, failed)
            await self.bus.append("trajectories", group, task.task_id)
            await delivery.ack()
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):
                await delivery.nak()  # another pool can start on it at once
            raise
        finally:
            holding.cancel()

    async def _hold(self, delivery: Msg) -> None:
        """Keeps the server from giving the task to another pool."""
        while True:
            await asyncio.sleep(ACK_WAIT / 3)
            await delivery.in_progress()

    async def _run_episode(self, task: Task, index: int) -> Episode | FailedEpisode:
        episode_id, bus_loop, calls = f"{task.task_id}-{index}", asyncio.get_running_loop(), itertools.count()

        async def generate(
            context: Context,
            sampling: Sampling,
            *,
            on_tokens: Callable[[Tokens], object] | None = None,
            seed: int | None = None,
            frozen: bool = False,
        ) -> Tokens:
            call = next(calls)
            request = Generate(
                f"{episode_id}-{call}",
                context.token_ids(),
                sampling,
                seed=derive_seed(task.seed, index, call if seed is None else seed),
                min_version=0 if frozen else task.min_version,
                frozen=frozen,
                affinity=task.task_id,
                images=context.images(),
                experts_from=context.routed if task.wants_experts and not frozen else None,
            )
            try:
                sampled = self._routers.generate(request, on_tokens=on_tokens)
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(sampled, bus_loop))
            except GenerationError as error:
                raise EpisodeError("engine_error", str(error)) from None

        settings = self._settings
        rollout = Rollout(
            episode_id, task, self._chat, settings.max_turns, generate, settings.raw_replies, settings.image_sources
        )
        if self._frozen_chat:
            frozen = dataclasses.replace(
                rollout, chat=self._frozen_chat, generate=functools.partial(generate, frozen=True)
            )
            rollout = dataclasses.replace(rollout, frozen=frozen)
        playing = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(play(self._runner, rollout), self._agent_loop))
        started = time.monotonic()
        try:
            await asyncio.wait([playing], timeout=self._settings.timeout)  # timed here, as the agent may block
        finally:
            late = playing.cancel()
        outcome: Episode | FailedEpisode
        if late:
            outcome = FailedEpisode(episode_id, "timeout", self._explain_timeout())
        elif playing.cancelled():
            outcome = FailedEpisode(episode_id, "agent_error", "the agent raised asyncio.CancelledError")
        else:
            outcome = playing.result()
        if isinstance(outcome, FailedEpisode):
            log.info("%s failed: %s", episode_id, outcome.error)
        self._episodes.labels(outcome.stop_reason if isinstance(outcome, Episode) else outcome.reason).inc()
        self._seconds.observe(time.monotonic() - started)
        return outcome

    def _explain_timeout(self) -> str:
        message = f"an episode passed agent.timeout={self._settings.timeout:g}"
        frame = sys._current_frames().get(self._agent_thread.ident or 0)
        if frame is None or frame.f_globals.get("__name__") == "selectors":  # the loop is idle, as it should be
            return message
        where = "".join(traceback.format_stack(frame, limit=3)).rstrip()
        return f"{message}. An `async def` that blocks holds up all episodes, and one is at:\n{where}"


class _OneReply(Env):
    """For distillation, which needs no agent."""

    async def step(self, state: object) -> Result:
        return Result()


def build(placement: Placement, config: Config, job: str = "train") -> AgentPool:
    runner = load_runner(Path(config.agent.path)) if config.agent.path else StepEnvRunner(_OneReply)
    return AgentPool(
        placement,
        runner,
        lambda: ChatFormat.load(**config.model.chat_settings),
        config.agent,
        lambda: ChatFormat.load(**config.for_frozen().model.chat_settings) if config.frozen.model else None,
    )
