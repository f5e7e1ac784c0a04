"""The tasks for whose groups a trainer waits. It sends a task again if the bus has lost the task or its group."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from instar_protocol.actor import Actor
from instar_protocol.connection import OUTAGE_ERRORS
from instar_protocol.messages import HeldTasks, Task, VoidTasks

log = logging.getLogger("instar.run")

_CHECK_SECONDS = 1.0
_LOST_AFTER_CHECKS = 5  # in which a pool that holds the task can reconnect and say so


@dataclass
class _SentTask:
    task: Task
    number: int | None = None  # in the work queue; None until the bus has stored it
    sendings: int = 0
    missed_checks: int = 0  # in a row, at which neither the queue nor a pool had it
    player: str | None = None  # the one pool that may play it, since two would repeat each other's side effects
    silent_checks: int = 0  # since that pool last said that it holds the task


class OutstandingTasks:
    """A set of task ids, for use on the actor's thread. `reader` is the actor's consumer of trajectories."""

    def __init__(self, actor: Actor, reader: str) -> None:
        self._bus = actor.bus
        self._reader = reader
        self._sent: dict[str, _SentTask] = {}  # by id
        self._idle_seconds = 0.0
        self._last_change = time.monotonic()
        self._resent = actor.counter("tasks_resent", "Tasks sent again, because the bus had lost them or their groups")

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._sent

    def __iter__(self) -> Iterator[str]:
        return iter(self._sent)

    def __len__(self) -> int:
        return len(self._sent)

    async def send(self, task: Task) -> None:
        """Puts the task on the work queue, and waits for its group from now on."""
        self._count_idle_time()
        sent = self._sent.setdefault(task.task_id, _SentTask(task))
        key = f"{task.task_id}-again-{sent.sendings}" if sent.sendings else task.task_id  # or the server would drop it
        sent.sendings += 1
        sent.number = None
        sent.missed_checks = 0
        sent.number = await self._bus.append("tasks", task, key)

    def discard(self, task_id: str) -> None:
        """Waits no longer for this task's group."""
        self._count_idle_time()
        self._sent.pop(task_id, None)

    def take_idle_seconds(self) -> float:
        """Returns for how long no task was outstanding since the last call."""
        self._count_idle_time()
        seconds = self._idle_seconds
        self._idle_seconds = 0.0
        return seconds

    def note_held(self, held: HeldTasks) -> VoidTasks:
        """Notes that a pool holds these tasks, and tells it which of them not to play."""
        answer = VoidTasks([], elsewhere=[])
        for task_id in held.task_ids:
            sent = self._sent.get(task_id)
            if sent is None:
                answer.task_ids.append(task_id)
                continue
            sent.missed_checks = 0
            if sent.player in (None, held.pool) or sent.silent_checks >= _LOST_AFTER_CHECKS:
                sent.player = held.pool
                sent.silent_checks = 0
            else:
                answer.elsewhere.append(task_id)
        return answer

    async def resend_lost(self) -> None:
        """Runs for ever. A task is lost if the queue does not have it, no pool holds it, and no group is unread."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            lost: list[Task] = []
            if self._sent and self._bus.connected:
                with contextlib.suppress(*OUTAGE_ERRORS):  # the reader of groups restores a store that is gone
                    lost = await self._find_lost()
            if lost:
                log.warning("the bus has lost %d tasks or their groups, so these tasks are played again", len(lost))
            for task in lost:
                if task.task_id in self._sent:
                    self._resent.inc()
                    await self.send(task)

    def _count_idle_time(self) -> None:
        now = time.monotonic()
        if not self._sent:
            self._idle_seconds += now - self._last_change
        self._last_change = now

    async def _find_lost(self) -> list[Task]:
        stored = [sent for sent in self._sent.values() if sent.number is not None]
        queued = await self._bus.queued_tasks()
        for sent in stored:
            sent.missed_checks = 0 if sent.number in queued else sent.missed_checks + 1
            sent.silent_checks += 1
        missing = [sent for sent in stored if sent.missed_checks >= _LOST_AFTER_CHECKS]
        if not missing or not await self._bus.has_read_all("trajectories", self._reader):
            return []
        return [sent.task for sent in missing if sent.task.task_id in self._sent and sent.missed_checks]
