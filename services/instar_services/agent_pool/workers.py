"""A pool's side: gives episodes to workers, and moves them on when a worker is lost or held up."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import psutil

from instar_protocol.actor import Actor
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError
from instar_protocol.generation import Dispatcher, GenerationError
from instar_protocol.messages import Episode, FailedEpisode, FailReason, Generate, Group, Task, Tokens
from instar_services.agent_pool.link import Ask, Link, Play, Played, Pulse, Ready, Sampled, Stop
from instar_services.agent_pool.worker import PULSE_SECONDS

log = logging.getLogger("instar.agent_pool")

LOAD_SECONDS = 600.0
_SPARE_WORKERS = 8  # at a time, beyond those asked for
_COHORTS = 4
_LOAD_TRIES = 12  # in a row, five seconds apart
_MOVES = 2  # away from a worker that is only held up


class Process(Protocol):
    @property
    def pid(self) -> int | None: ...

    def kill(self) -> None: ...


@dataclass(eq=False)
class _Job:
    number: int
    task: Task
    index: int
    outcome: "asyncio.Future[Episode | FailedEpisode]"
    deadline: float | None = None  # None until a worker has it
    moves: int = 0

    def fail(self, reason: FailReason, error: str) -> None:
        self.outcome.set_result(FailedEpisode(f"{self.task.task_id}-{self.index}", reason, error))


@dataclass(eq=False)
class _Worker:
    jobs: dict[int, _Job] = field(default_factory=dict)
    retired: bool = False  # it ends with its last job
    link: Link | None = None  # once it is ready
    load_error: str = "a worker crashed while it loaded the agent"
    pulse: Pulse = field(default_factory=Pulse)


class Workers:
    def __init__(
        self,
        actor: Actor,
        routers: Dispatcher,
        start: Callable[[socket.socket], Process],
        count: int,
        timeout: float,
        memory: float,
    ) -> None:
        self._actor, self._routers, self._start = actor, routers, start
        self._count, self._timeout, self._memory = count, timeout, memory
        self._patience = max(2.0, timeout / 10)  # with a blocked worker
        self._workers: list[_Worker] = []
        self._room = asyncio.Semaphore(count + _SPARE_WORKERS)
        self._numbers = itertools.count(1)
        self._first_ready = asyncio.Event()
        self._failed_loads = 0
        self._lost = actor.counter("workers_lost", "Workers that crashed, froze or passed their memory")
        self._moved = actor.counter("episodes_moved", "Episodes started again on another worker")

    async def open(self) -> None:
        for _ in range(self._count):
            self._add()
        await self._first_ready.wait()  # a worker that is not ready in time fails the actor

    async def play(self, task: Task, index: int) -> Episode | FailedEpisode:
        job = _Job(next(self._numbers), task, index, asyncio.get_running_loop().create_future())
        self._give(job, self._choose())
        return await asyncio.shield(job.outcome)

    def _choose(self) -> _Worker:
        free = [worker for worker in self._workers if worker.pulse.blocked_seconds < self._patience]
        fit = [worker for worker in free if not worker.retired]
        if len(fit) < self._count and (len(self._workers) < self._count + _SPARE_WORKERS or not free):
            return self._add()
        return min(fit, key=lambda worker: len(worker.jobs), default=free[-1])

    def _add(self, retired: bool = False) -> _Worker:
        self._workers.append(worker := _Worker(retired=retired))
        self._actor.spawn(self._live(worker))
        return worker

    def _give(self, job: _Job, worker: _Worker) -> None:
        worker.jobs[job.number], job.deadline = job, None
        if worker.link:
            job.deadline = time.monotonic() + self._timeout
            worker.link.send(Play(job.number, encode(job.task), job.index))

    async def _live(self, worker: _Worker) -> None:
        async with self._room:
            ours, theirs = socket.socketpair()
            link, process = await Link.over(ours), await asyncio.to_thread(self._start, theirs)
            listening = self._actor.spawn(self._listen(worker, link))
            try:
                cause = await self._watch(worker, process, listening)
            finally:
                process.kill()
                listening.cancel()
                link.close()
                self._workers.remove(worker)
        if worker.link is None:  # none of its episodes has begun
            for job in worker.jobs.values():
                self._give(job, self._choose())
        elif cause:
            self._lose(worker, cause)

    async def _watch(self, worker: _Worker, process: Process, listening: asyncio.Task[None]) -> str | None:
        """Returns how the worker was lost, or None when it has retired."""
        started, pulse, idle = time.monotonic(), worker.pulse, 0
        while not (await asyncio.wait([listening], timeout=PULSE_SECONDS))[0]:
            if worker.link is None:
                if time.monotonic() - started > LOAD_SECONDS:
                    raise InstarError(f"a worker did not load the agent in {LOAD_SECONDS:g} seconds")
                continue
            if _resident_bytes(process.pid) > self._memory:
                return f"passed agent.memory_gb={self._memory / 2**30:g}"
            if worker.pulse is pulse:  # something holds the whole interpreter
                pulse.blocked_seconds += PULSE_SECONDS
            pulse = worker.pulse
            if pulse.blocked_seconds >= self._patience:
                worker.retired = True
                if pulse.number:
                    self._evacuate(worker)
                elif len(worker.jobs) > 1:
                    return "froze"
            if not (self._actor.roster.serving("router") and self._actor.roster.serving("engine")):
                for job in worker.jobs.values():  # an outage is no fault of theirs
                    job.deadline = job.deadline and job.deadline + PULSE_SECONDS
            self._end_overdue(worker)
            idle = idle + 1 if worker.retired and not worker.jobs else 0
            if idle > 4:  # by now a cancelled episode has closed, if it ever will
                return None
        if worker.link is None:
            self._failed_loads += 1
            if not self._first_ready.is_set() or self._failed_loads == _LOAD_TRIES:
                raise InstarError(worker.load_error)
            log.warning("%s\nIt will be tried again.", worker.load_error)
            await asyncio.sleep(5)
        return "crashed"

    def _end_overdue(self, worker: _Worker) -> None:
        assert worker.link
        for job in [job for job in worker.jobs.values() if job.deadline and job.deadline < time.monotonic()]:
            where = f". An `async def` blocks its worker at:\n{worker.pulse.stack}" if worker.pulse.stack else ""
            worker.jobs.pop(job.number).fail("timeout", f"an episode passed agent.timeout={self._timeout:g}{where}")
            worker.link.send(Stop(job.number))
            worker.retired = True  # a thread cannot be stopped, so the process must go

    def _evacuate(self, worker: _Worker) -> None:
        """Leaves the worker to the episode that blocks it, which may yet finish in time."""
        assert worker.link
        for job in [job for job in worker.jobs.values() if job.number != worker.pulse.number and job.moves < _MOVES]:
            worker.link.send(Stop(job.number))
            job.moves += 1
            self._moved.inc()
            self._give(worker.jobs.pop(job.number), self._choose())

    def _lose(self, worker: _Worker, cause: str) -> None:
        """Nobody can tell which episode did it. So they start again in smaller cohorts, until that one is alone."""
        jobs = list(worker.jobs.values())
        self._lost.inc()
        log.info("a worker %s, with %d episodes", cause, len(jobs))
        if len(jobs) == 1:
            jobs[0].fail("worker_lost", f"the agent's process {cause}")
            return
        cohorts = [self._add(retired=True) for _ in jobs[:_COHORTS]]
        for job, cohort in zip(jobs, itertools.cycle(cohorts)):
            self._moved.inc()
            self._give(job, cohort)

    async def _listen(self, worker: _Worker, link: Link) -> None:
        requests: dict[int, asyncio.Task[None]] = {}
        try:
            while note := await link.receive():
                if isinstance(note, Ready):
                    if note.error:
                        worker.load_error = note.error
                        return
                    worker.link, worker.pulse, self._failed_loads = link, Pulse(), 0
                    self._first_ready.set()
                    for job in list(worker.jobs.values()):
                        self._give(job, worker)
                elif isinstance(note, Pulse) and worker.link:
                    worker.pulse = note
                elif isinstance(note, Played) and note.number in worker.jobs:
                    group = decode(note.group)
                    assert isinstance(group, Group)
                    worker.jobs.pop(note.number).outcome.set_result((group.episodes or group.failed)[0])
                elif isinstance(note, Ask):
                    request = requests[note.number] = self._actor.spawn(self._generate(link, note))
                    request.add_done_callback(lambda _, number=note.number: requests.pop(number))  # type: ignore[misc]
                elif isinstance(note, Stop) and note.number in requests:
                    requests[note.number].cancel()
        finally:
            for request in requests.values():
                request.cancel()

    async def _generate(self, link: Link, ask: Ask) -> None:
        def forward(chunk: Tokens) -> None:
            link.send(Sampled(ask.number, encode(chunk)))

        request = decode(ask.request)
        assert isinstance(request, Generate)
        try:
            reply = await self._routers.generate(request, on_tokens=forward if request.streams else None)
        except GenerationError as error:
            reply = Tokens(request.request_id, 0, error=str(error))
        link.send(Sampled(ask.number, encode(reply), whole=True))


def _resident_bytes(pid: int | None) -> int:
    with contextlib.suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss) if pid else 0
    return 0
