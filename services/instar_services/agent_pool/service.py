"""The agent pool: takes tasks, has its workers play their episodes, and publishes each group."""

import asyncio
import functools
import logging
import multiprocessing
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import get_args

from instar.agents import Env, Result, StepEnvRunner
from instar.agents.runner import Runner, load_runner
from instar.tokens.chat import ChatFormat
from instar_protocol.actor import Actor, Placement
from instar_protocol.bus import ACK_WAIT, Delivery
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.generation import Dispatcher
from instar_protocol.messages import Episode, FailedEpisode, FailReason, Group, Message, StopReason, Task
from instar_services.agent_pool.worker import Kit, work_as_process
from instar_services.agent_pool.workers import LOAD_SECONDS, Process, Workers
from instar_services.config import AgentConfig, Config

log = logging.getLogger("instar.agent_pool")


class AgentPool(Actor):
    role = "agent-pool"
    watches = ("router", "engine")

    def __init__(
        self, placement: Placement, start_worker: Callable[[socket.socket], Process], settings: AgentConfig
    ) -> None:
        super().__init__(placement)
        self._concurrency = settings.concurrency
        self._routers = Dispatcher(self, "router")
        memory = settings.memory_gb * 2**30
        self._workers = Workers(self, self._routers, start_worker, settings.workers, settings.timeout, memory)
        self._groups: dict[asyncio.Task[None], int] = {}  # in progress, with their episode counts
        self._episodes = self.counter("episodes", "Episodes ended, by stop reason or failure", "outcome")
        for outcome in (*get_args(StopReason), *get_args(FailReason)):  # or Prometheus would miss each first one
            self._episodes.labels(outcome)
        self._seconds = self.histogram("episode_seconds", "Time for one episode")
        self.gauge("open_episodes", "Episodes of the groups in progress").set_function(self._open_episodes)

    async def start(self) -> None:
        await self._workers.open()
        self._intake = self.spawn(self._take_tasks())

    def receive(self, message: Message) -> None:
        self._routers.receive(message)

    async def drain(self) -> None:
        self._intake.cancel()
        if self._groups:
            await asyncio.wait(self._groups)

    def _open_episodes(self) -> int:
        return sum(episodes for group, episodes in self._groups.items() if not group.done())

    async def _take_tasks(self) -> None:
        async for task, delivery in self.bus.consume("tasks", "agent-pools"):
            if not isinstance(task, Task):
                await delivery.ack()
                continue
            group = self.spawn(self._run_group(task, delivery))
            self._groups[group] = task.samples
            group.add_done_callback(self._groups.pop)
            while self._open_episodes() >= self._concurrency:
                await asyncio.wait([g for g in self._groups if not g.done()], return_when=asyncio.FIRST_COMPLETED)

    async def _run_group(self, task: Task, delivery: Delivery) -> None:
        holding = self.spawn(self._hold(delivery))
        try:
            results = await asyncio.gather(*(self._run_episode(task, index) for index in range(task.samples)))
            episodes = [result for result in results if isinstance(result, Episode)]
            failed = [result for result in results if isinstance(result, FailedEpisode)]
            group = Group(task.task_id, task.purpose, task.prompt, episodes, failed, task.eval_step)
            try:
                await self.bus.append("trajectories", group, task.task_id)
            except MalformedMessage as error:  # too large to send
                group.failed = [FailedEpisode(r.episode_id, "agent_error", str(error)) for r in results]
                group.episodes = []
                await self.bus.append("trajectories", group, task.task_id)
            await delivery.ack()
        except asyncio.CancelledError:
            await delivery.give_back()  # another pool can start on it at once
            raise
        finally:
            holding.cancel()

    async def _hold(self, delivery: Delivery) -> None:
        """Keeps the server from giving the task to another pool."""
        while True:
            await asyncio.sleep(ACK_WAIT / 3)
            await delivery.hold()

    async def _run_episode(self, task: Task, index: int) -> Episode | FailedEpisode:
        started, outcome = time.monotonic(), await self._workers.play(task, index)
        if isinstance(outcome, FailedEpisode):
            log.info("%s failed: %s", outcome.episode_id, outcome.error)
        self._episodes.labels(outcome.stop_reason if isinstance(outcome, Episode) else outcome.reason).inc()
        self._seconds.observe(time.monotonic() - started)
        return outcome


class _OneReply(Env):
    """For distillation, which needs no agent."""

    async def step(self, state: object) -> Result:
        return Result()


def load_kit(config: Config) -> Kit:
    agent = config.agent
    runners = _load_runners(config)
    return Kit(
        runners[agent.path] if agent.path else StepEnvRunner(_OneReply),
        ChatFormat.load(**config.model.chat_settings),
        ChatFormat.load(**config.for_frozen().model.chat_settings) if config.frozen.model else None,
        agent.max_turns,
        agent.raw_replies,
        agent.image_sources,
        agent.concurrency,
        {name: runners[path] for name, path in config.data.agents().items()},
    )


def _load_runners(config: Config) -> dict[str, Runner]:
    return {path: load_runner(Path(path), f"instar_agent{n or ''}") for n, path in enumerate(config.agent_paths)}


def build(placement: Placement, config: Config, job: str = "train") -> AgentPool:
    _try_agents(config)
    # Workers fork from a process that has made the slow imports, so a new one is there in a moment.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "instar_services.preload"])

    def start_worker(end: socket.socket) -> Process:
        with end:
            process = context.Process(target=work_as_process, args=(end, functools.partial(load_kit, config)))
            process.start()
        return process

    return AgentPool(placement, start_worker, config.agent)


def _try_agents(config: Config) -> None:
    """Finds a broken file before any model loads, and keeps the user's code out of this process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_report_load, args=(config, theirs))
    path = " and ".join(config.agent_paths)
    process.start()
    theirs.close()
    try:
        problem = ours.recv() if ours.poll(LOAD_SECONDS) else f"importing {path} took over {LOAD_SECONDS:g} seconds"
    except EOFError:
        problem = f"importing {path} crashed its process"
    process.kill()
    if problem:
        raise InstarError(problem)


def _report_load(config: Config, pipe: Connection) -> None:
    try:
        _load_runners(config)
        pipe.send(None)
    except InstarError as error:
        pipe.send(str(error))
