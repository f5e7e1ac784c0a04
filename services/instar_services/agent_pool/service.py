"""The agent pool's actor: takes tasks from the queue, and publishes a group for each."""

import asyncio
import functools
import logging
import multiprocessing
import socket
import time
from typing import get_args

from instar_protocol.actor import Actor, Placement
from instar_protocol.bus import ACK_WAIT, Delivery
from instar_protocol.errors import MalformedMessage
from instar_protocol.generation import Dispatcher
from instar_protocol.messages import Episode, FailedEpisode, FailReason, Group, Message, StopReason, Task
from instar_services.agent_pool.limits import apply_limit_reward
from instar_services.agent_pool.loading import check_agent_files, load_kit
from instar_services.agent_pool.worker import work_as_process
from instar_services.agent_pool.workers import Process, StartWorker, Workers
from instar_services.config import AgentConfig, Config

log = logging.getLogger("instar.agent_pool")

_GIB = 2**30
_RENEWALS_PER_ACK_WAIT = 3


class AgentPool(Actor):
    """Plays tasks on its workers. All pools of a run share one queue, from which each takes tasks while it has room."""

    role = "agent-pool"
    watches = ("router", "engine")  # engines only to tell an outage from a slow agent

    def __init__(self, placement: Placement, start_worker: StartWorker, settings: AgentConfig) -> None:
        super().__init__(placement)
        self._concurrency = settings.concurrency
        self._limit_reward = settings.limit_reward
        self._routers = Dispatcher(self, "router")
        self._workers = Workers(
            self,
            self._routers,
            start_worker,
            count=settings.workers,
            timeout=settings.timeout,
            memory_bytes=settings.memory_gb * _GIB,
        )
        self._groups: dict[asyncio.Task[None], int] = {}  # those in progress, with their numbers of episodes
        self._episodes = self.counter("episodes", "Episodes ended, by stop reason or failure", "outcome")
        for outcome in (*get_args(StopReason), *get_args(FailReason)):
            self._episodes.labels(outcome)  # starts the series at 0, or Prometheus would miss its first episode
        self._seconds = self.histogram("episode_seconds", "Time for one episode")
        self.gauge("open_episodes", "Episodes of the groups in progress").set_function(self._open_episodes)

    async def start(self) -> None:
        """Starts the workers, and begins to take tasks once the first worker is ready."""
        await self._workers.start()
        self._intake = self.spawn(self._take_tasks())

    def receive(self, message: Message) -> None:
        """Takes tokens from routers."""
        self._routers.receive(message)

    async def drain(self) -> None:
        """Takes no more tasks, and finishes the groups in progress."""
        self._intake.cancel()
        if self._groups:
            await asyncio.wait(self._groups)

    def _open_episodes(self) -> int:
        return sum(episodes for group, episodes in self._groups.items() if not group.done())

    async def _take_tasks(self) -> None:
        """Starts a group for each task, and takes no further task while `agent.concurrency` episodes are open."""
        async for task, delivery in self.bus.consume("tasks", "agent-pools"):
            if not isinstance(task, Task):
                await delivery.ack()
                continue
            group = self.spawn(self._run_group(task, delivery))
            self._groups[group] = task.samples
            group.add_done_callback(self._groups.pop)
            while self._open_episodes() >= self._concurrency:
                running = [group for group in self._groups if not group.done()]
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    async def _run_group(self, task: Task, delivery: Delivery) -> None:
        """Acknowledges the task only after its group is stored. If this pool dies first, another gets the task."""
        renewal = self.spawn(self._keep_task(delivery))
        try:
            outcomes = await asyncio.gather(*(self._run_episode(task, index) for index in range(task.samples)))
            await self._publish_group(task, apply_limit_reward(outcomes, self._limit_reward))
            await delivery.ack()
        except asyncio.CancelledError:
            await delivery.give_back()  # another pool can start on the task at once
            raise
        finally:
            renewal.cancel()

    async def _keep_task(self, delivery: Delivery) -> None:
        """Keeps the server from giving the task to another pool."""
        while True:
            await asyncio.sleep(ACK_WAIT / _RENEWALS_PER_ACK_WAIT)
            await delivery.hold()

    async def _run_episode(self, task: Task, index: int) -> Episode | FailedEpisode:
        started = time.monotonic()
        outcome = await self._workers.play(task, index)
        if isinstance(outcome, Episode):
            self._episodes.labels(outcome.stop_reason).inc()
        else:
            log.info("%s failed: %s", outcome.episode_id, outcome.error)
            self._episodes.labels(outcome.reason).inc()
        self._seconds.observe(time.monotonic() - started)
        return outcome

    async def _publish_group(self, task: Task, outcomes: list[Episode | FailedEpisode]) -> None:
        episodes = [outcome for outcome in outcomes if isinstance(outcome, Episode)]
        failed = [outcome for outcome in outcomes if isinstance(outcome, FailedEpisode)]
        group = Group(task.task_id, task.purpose, task.prompt, episodes, failed, task.eval_step)
        try:
            await self.bus.append("trajectories", group, task.task_id)
        except MalformedMessage as error:  # too large to send, so all its episodes fail
            group.episodes = []
            group.failed = [FailedEpisode(outcome.episode_id, "agent_error", str(error)) for outcome in outcomes]
            await self.bus.append("trajectories", group, task.task_id)


def build(placement: Placement, config: Config, job: str = "train") -> AgentPool:
    """Returns the pool for `instar serve`, whose workers are processes. Raises InstarError for a broken agent file."""
    check_agent_files(config)
    # Workers fork from a process that has made the slow imports, so a new worker starts in a moment.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "instar_services.preload"])

    def start_worker(end: socket.socket) -> Process:
        with end:  # the child has its own copy of the socket
            process = context.Process(target=work_as_process, args=(end, functools.partial(load_kit, config)))
            process.start()
        return process

    return AgentPool(placement, start_worker, config.agent)
