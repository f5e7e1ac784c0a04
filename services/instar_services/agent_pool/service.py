"""The agent pool's actor: takes tasks from the queue, and publishes a group for each.

A task can outlive the trainer that sent it, in the queue or in a pool. So a pool asks the live trainer before it starts
a task, and each second while it plays, and cancels a task for which that trainer does not wait.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import multiprocessing
import socket
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

from instar.agents.transcript import Outcome, Side
from instar_protocol.actor import DRAIN_SECONDS, Actor, Placement
from instar_protocol.bus import ACK_WAIT, Delivery
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.generation import Dispatcher
from instar_protocol.messages import (
    Episode,
    FailedEpisode,
    FailReason,
    Group,
    HeldTasks,
    Message,
    StopReason,
    Task,
    VoidTasks,
)
from instar_services.agent_pool.journals import TaskJournal
from instar_services.agent_pool.link import STOP_SECONDS
from instar_services.agent_pool.loading import check_agent_files, load_kit
from instar_services.agent_pool.process import ForkedProcess, Process
from instar_services.agent_pool.rewards import settle_rewards
from instar_services.agent_pool.worker import work_as_process
from instar_services.agent_pool.workers import StartWorker, Workers
from instar_services.config import AgentConfig, Config
from instar_services.config.changes import agent_digest

log = logging.getLogger("instar.agent_pool")

_GIB = 2**30
_RENEWALS_PER_ACK_WAIT = 3
_CONFIRM_SECONDS = 1  # between questions to the trainer about the tasks in hand
_ANSWER_SECONDS = 5  # for its answer
_FINISH_SECONDS = DRAIN_SECONDS - STOP_SECONDS  # for the groups of a pool that leaves. Its workers need the rest.


@dataclass
class _HeldTask:
    """A task that this pool has taken from the queue, and has not yet acknowledged."""

    task: Task
    delivery: Delivery  # the latest, if the server has delivered the task again
    confirmed: asyncio.Event = field(default_factory=asyncio.Event)  # set once the trainer has said that it waits
    episodes: asyncio.Task[list[Episode | FailedEpisode]] = field(init=False)  # cancelled if the task is void


class AgentPool(Actor):
    """Plays tasks on its workers. All pools of a run share one queue, from which each takes tasks while it has room."""

    role = "agent-pool"
    watches = ("trainer", "router", "engine")  # engines only to tell an outage from a slow agent

    def __init__(
        self, placement: Placement, start_worker: StartWorker, settings: AgentConfig, agent_id: int = 0
    ) -> None:
        """`agent_id` is a digest of the agent's code and settings. An episode that had another is scored again."""
        super().__init__(placement)
        self._agent_id = agent_id
        self._concurrency = settings.concurrency
        self._settings = settings
        self._routers = Dispatcher(self, "router")
        self._workers = Workers(
            self,
            self._routers,
            start_worker,
            count=settings.workers,
            timeout=settings.timeout,
            memory_bytes=settings.memory_gb * _GIB,
        )
        self._held: dict[str, _HeldTask] = {}  # by task id
        self._groups: dict[asyncio.Task[None], int] = {}  # those in progress, with their numbers of episodes
        self._episodes = self.counter("episodes", "Episodes ended, by stop reason or failure", "outcome")
        for outcome in (*get_args(StopReason), *get_args(FailReason)):
            self._episodes.labels(outcome)  # starts the series at 0, or Prometheus would miss its first episode
        self._cancelled = self.counter("episodes_cancelled", "Episodes stopped since their task was void or given back")
        self._resumed = self.counter("episodes_resumed", "Episodes taken up from a journal on the bus", "state")
        self._seconds = self.histogram("episode_seconds", "Time for one episode")
        self.gauge("open_episodes", "Episodes of the groups in progress").set_function(self._open_episodes)

    async def start(self) -> None:
        """Starts the workers, and begins to take tasks once the first worker is ready."""
        await self._workers.start()
        self._intake = self.spawn(self._take_tasks())
        self.spawn(self._keep_confirming())

    def receive(self, message: Message) -> None:
        """Takes tokens from routers, and the void tasks of a trainer that leaves."""
        if isinstance(message, VoidTasks):
            self._cancel(message.task_ids)
        else:
            self._routers.receive(message)

    async def drain(self) -> None:
        """Takes no more tasks, and finishes the groups in progress, unless the trainer has gone."""
        self._intake.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FINISH_SECONDS):
                while await self._confirm(list(self._held.values())) and self._groups:
                    await asyncio.wait(self._groups, timeout=_CONFIRM_SECONDS)

    async def close(self) -> None:
        """Lets the workers close the environments of the episodes that were cancelled."""
        await self._workers.close()

    # Holding tasks

    def _open_episodes(self) -> int:
        return sum(episodes for group, episodes in self._groups.items() if not group.done())

    async def _take_tasks(self) -> None:
        """Starts a group for each task, and takes no further task while `agent.concurrency` episodes are open."""
        async for task, delivery in self.bus.consume("tasks", "agent-pools"):
            if not isinstance(task, Task):
                await delivery.ack()
            elif task.task_id in self._held:  # an outage has kept our renewals from the server
                self._held[task.task_id].delivery = delivery
            else:
                self._start_group(_HeldTask(task, delivery))
            while self._open_episodes() >= self._concurrency:
                running = [group for group in self._groups if not group.done()]
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    def _start_group(self, held: _HeldTask) -> None:
        self._held[held.task.task_id] = held
        held.episodes = self.spawn(self._play_episodes(held))
        group = self.spawn(self._run_group(held))
        self._groups[group] = held.task.samples
        group.add_done_callback(self._groups.pop)

    async def _run_group(self, held: _HeldTask) -> None:
        """Acknowledges the task only after its group is stored. If this pool dies first, another gets the task."""
        renewal = self.spawn(self._keep_task(held))
        try:
            await asyncio.wait([held.episodes])
            if not held.episodes.cancelled():
                await self._publish_group(held.task, held.episodes.result())
            await held.delivery.ack()
        except asyncio.CancelledError:
            await held.delivery.give_back()  # another pool can start on the task at once
            raise
        finally:
            renewal.cancel()
            del self._held[held.task.task_id]

    async def _keep_task(self, held: _HeldTask) -> None:
        """Keeps the server from giving the task to another pool."""
        while True:
            await asyncio.sleep(ACK_WAIT / _RENEWALS_PER_ACK_WAIT)
            await held.delivery.hold()

    async def _keep_confirming(self) -> None:
        while True:
            await asyncio.sleep(_CONFIRM_SECONDS)
            await self._confirm(list(self._held.values()))

    async def _confirm(self, tasks: list[_HeldTask]) -> bool:
        """Asks the trainer about these tasks, and cancels the void ones. Returns False if no trainer answers.

        Without an answer nothing is cancelled, since the trainer may only be cut off.
        """
        revocable = [held for held in tasks if held.task.revocable]
        if not revocable:
            return True
        question = HeldTasks([held.task.task_id for held in revocable], self.id)
        for trainer in self.roster.up("trainer"):
            with contextlib.suppress(ConnectionError, InstarError):
                void = await self.ask(trainer, question, VoidTasks, _ANSWER_SECONDS)
                self._cancel(void.task_ids)
                not_ours = {*void.task_ids, *void.elsewhere}
                for held in revocable:
                    if held.task.task_id not in not_ours:
                        held.confirmed.set()
                return True
        return False

    def _cancel(self, task_ids: list[str]) -> None:
        for task_id in task_ids:
            held = self._held.get(task_id)
            if held and held.episodes.cancel():
                log.info("%s is cancelled, since no trainer waits for it", task_id)

    # Playing a task

    async def _play_episodes(self, held: _HeldTask) -> list[Episode | FailedEpisode]:
        task = held.task
        if task.revocable:
            # An earlier loop's task may have the same journal. It must stop writing before that is read.
            await self._confirm([other for other in self._held.values() if other.task.journal == task.journal])
            await held.confirmed.wait()  # until a trainer answers, and no other pool plays the task
        journal = await self._load_journal(task)
        outcomes = await asyncio.gather(*(self._run_episode(task, index, journal) for index in range(task.samples)))

        results: list[Episode | FailedEpisode] = [each for each in outcomes if isinstance(each, FailedEpisode)]
        by_player = defaultdict(list)
        for side in itertools.chain.from_iterable(each for each in outcomes if isinstance(each, list)):
            by_player[side.episode.player].append(side)
        for index, sides in enumerate(by_player.values(), task.samples):
            results += await self._score(task, index, journal, sides)
        return results

    async def _load_journal(self, task: Task) -> TaskJournal | None:
        if not (task.journal and self._settings.journal):
            return None
        journal = TaskJournal(self, task, self._agent_id)
        await journal.load()
        return journal

    async def _score(
        self, task: Task, index: int, journal: TaskJournal | None, sides: list[Side]
    ) -> list[Episode | FailedEpisode]:
        """Returns one player's episodes with their final rewards. `index` seeds any calls that a judge makes."""
        scored = await self._workers.play(task, index, journal, sides) if self._workers.scores_groups else sides
        if isinstance(scored, FailedEpisode):
            log.info("the rewards of %s failed: %s", task.task_id, scored.error)
            return [FailedEpisode(side.episode.episode_id, scored.reason, scored.error) for side in sides]
        return settle_rewards(scored, task, self._settings)

    async def _run_episode(self, task: Task, index: int, journal: TaskJournal | None) -> Outcome:
        if journal and (finished := journal.finished(index)):
            self._resumed.labels("finished").inc()
            return finished
        if journal and journal.records(index):
            self._resumed.labels("under_way").inc()
        started = time.monotonic()
        try:
            outcome = await self._workers.play(task, index, journal)
        except asyncio.CancelledError:
            self._cancelled.inc()
            raise
        if isinstance(outcome, list):
            self._episodes.labels(outcome[0].episode.stop_reason).inc()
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
        assert process.pid
        return ForkedProcess(process.pid)

    return AgentPool(placement, start_worker, config.agent, agent_digest(config))
