"""The pool's side of its workers: gives them episodes, and replaces a worker that fails.

- An episode that passes its timeout fails. Its worker is retired: it gets no new episode, and ends with its last.
- If an episode blocks its worker, the worker is retired, and its other episodes go on elsewhere.
- If a worker crashes, freezes or passes its memory limit, its episodes go on from their journals, split among new
  workers. That repeats until the culprit is alone. It fails when it has lost two workers with no turn in between.
- Only such a worker is killed at once. Any other is stopped by the end of its link, and may close its environments.
"""

import asyncio
import itertools
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from instar.agents.transcript import Outcome, Side
from instar_protocol.actor import Actor
from instar_protocol.errors import InstarError
from instar_protocol.generation import Dispatcher
from instar_protocol.messages import Task
from instar_services.agent_pool.jobs import Job
from instar_services.agent_pool.journals import TaskJournal
from instar_services.agent_pool.link import (
    NO_EPISODE,
    PULSE_SECONDS,
    STOP_SECONDS,
    CancelRequest,
    EpisodeEnded,
    Link,
    Pulse,
    Ready,
    Record,
    Request,
    StopEpisode,
)
from instar_services.agent_pool.loading import LOAD_SECONDS
from instar_services.agent_pool.process import Process
from instar_services.agent_pool.requests import WorkerRequests

log = logging.getLogger("instar.agent_pool")

_GIB = 2**30
_SPARE_WORKERS = 8  # how many can run at a time beyond `agent.workers`
_SPLIT_WORKERS = 4  # among which a lost worker's episodes are split
_MAX_FAILED_LOADS = 12  # in a row
_LOAD_RETRY_SECONDS = 5
_MAX_MOVES = 2  # of one episode, away from workers that are only blocked
_BLOCKS_PER_TIMEOUT = 10  # a worker counts as blocked after a tenth of `agent.timeout`
_MIN_BLOCKED_SECONDS = 2.0
_IDLE_PULSES = 4  # that a retired worker lives on, as a last resort for new episodes
_EXIT_SECONDS = STOP_SECONDS + 1  # from the end of its link, after which a worker is killed
_EXIT_POLL_SECONDS = 0.02


StartWorker = Callable[[socket.socket], Process]  # is given the worker's end of the link


@dataclass(eq=False)
class _Worker:
    """What the pool knows of one worker."""

    jobs: dict[int, Job] = field(default_factory=dict)  # by number
    retired: bool = False  # it gets new episodes only as a last resort, and ends with its last job
    link: Link | None = None  # None until it has loaded the agent
    load_error: str = "a worker crashed while it loaded the agent"
    pulse: Pulse = field(default_factory=Pulse)  # the latest


class Workers:
    """Keeps `count` workers available, and plays episodes on them.

    `timeout` is the limit in seconds for one episode, and `memory_bytes` the limit for one worker.
    """

    def __init__(
        self,
        actor: Actor,
        routers: Dispatcher,
        start_worker: StartWorker,
        count: int,
        timeout: float,
        memory_bytes: float,
    ) -> None:
        self.scores_groups = False  # whether any reward function takes a group, as the workers have said
        self._actor = actor
        self._routers = routers
        self._start_worker = start_worker
        self._count = count
        self._max_count = count + _SPARE_WORKERS
        self._timeout = timeout
        self._memory_bytes = memory_bytes
        self._blocked_after_seconds = max(_MIN_BLOCKED_SECONDS, timeout / _BLOCKS_PER_TIMEOUT)
        self._workers: list[_Worker] = []
        self._process_slots = asyncio.Semaphore(self._max_count)
        self._exits: set[asyncio.Task[None]] = set()  # waits for the processes whose links have ended
        self._job_numbers = itertools.count(1)
        self._first_ready = asyncio.Event()
        self._failed_loads = 0  # in a row
        self._lost = actor.counter("workers_lost", "Workers that crashed, froze or passed their memory")
        self._moved = actor.counter("episodes_moved", "Episodes started again on another worker")

    async def start(self) -> None:
        """Starts the workers, and returns when the first is ready. One that does not load in time ends the actor."""
        for _ in range(self._count):
            self._add_worker()
        await self._first_ready.wait()

    async def play(
        self, task: Task, index: int, journal: TaskJournal | None, to_score: list[Side] | None = None
    ) -> Outcome:
        """Returns the outcome of the episode at this index of the task, on however many workers it had to start.

        With `to_score`, it calls the reward functions on that group instead. Cancelling this call cancels the work.
        """
        job = Job(next(self._job_numbers), task, index, asyncio.get_running_loop().create_future(), to_score, journal)
        self._assign(job, self._choose_worker())
        try:
            return await asyncio.shield(job.outcome)  # a cancelled future could not be given its result later
        except asyncio.CancelledError:
            self._withdraw(job)
            raise
        finally:
            for orphan in job.orphans.values():
                orphan.cancel()

    async def close(self) -> None:
        """Waits until the workers' processes have ended. The actor must have cancelled its tasks."""
        await asyncio.gather(*self._exits)

    # Placing episodes

    def _choose_worker(self) -> _Worker:
        """Returns a new worker if too few are healthy and there is room, and else the one with the fewest episodes."""
        unblocked = [worker for worker in self._workers if not self._is_blocked(worker)]
        healthy = [worker for worker in unblocked if not worker.retired]
        has_room = len(self._workers) < self._max_count
        if not unblocked or (len(healthy) < self._count and has_room):
            return self._add_worker()
        if not healthy:
            return unblocked[-1]  # the newest of the retired workers
        return min(healthy, key=lambda worker: len(worker.jobs))

    def _is_blocked(self, worker: _Worker) -> bool:
        return worker.pulse.blocked_seconds >= self._blocked_after_seconds

    def _add_worker(self, retired: bool = False) -> _Worker:
        worker = _Worker(retired=retired)
        self._workers.append(worker)
        self._actor.spawn(self._run_worker(worker))
        return worker

    def _assign(self, job: Job, worker: _Worker) -> None:
        """Gives a job to a worker. If the worker is still loading, `_on_ready` sends the job later."""
        worker.jobs[job.number] = job
        job.deadline = None
        if worker.link:
            job.deadline = time.monotonic() + self._timeout
            worker.link.send(job.message())

    def _withdraw(self, job: Job) -> None:
        for worker in self._workers:
            if worker.jobs.pop(job.number, None) and worker.link:
                worker.link.send(StopEpisode(job.number))

    # Supervising a worker

    async def _run_worker(self, worker: _Worker) -> None:
        """Starts the worker's process, watches it until it ends, and finds new workers for its episodes."""
        async with self._process_slots:
            our_end, worker_end = socket.socketpair()
            link = await Link.over(our_end)
            process = await asyncio.to_thread(self._start_worker, worker_end)
            listener = self._actor.spawn(self._listen(worker, link))
            fault = None
            try:
                fault = await self._watch(worker, process, listener)
            finally:
                listener.cancel()
                link.close()
                self._workers.remove(worker)
                if fault or worker.link is None:
                    process.kill()
                else:
                    exiting = self._await_exit(process)
            if not fault:
                await asyncio.shield(exiting)  # the process keeps its slot until it has gone
        if worker.link is None:  # it never became ready, so none of its episodes has begun
            for job in worker.jobs.values():
                self._assign(job, self._choose_worker())
        elif fault:
            self._isolate_culprit(worker, fault)

    def _await_exit(self, process: Process) -> asyncio.Task[None]:
        """Returns a task that lets the process end by itself, or else kills it. It outlives the actor's own tasks."""
        exiting = asyncio.create_task(_kill_unless_it_exits(process))
        self._exits.add(exiting)
        exiting.add_done_callback(self._exits.discard)
        return exiting

    async def _watch(self, worker: _Worker, process: Process, listener: asyncio.Task[None]) -> str | None:
        """Checks the worker until it must end. Returns its fault, such as "crashed", or None if it has retired."""
        started = time.monotonic()
        last_pulse = worker.pulse
        idle_pulses = 0
        while idle_pulses <= _IDLE_PULSES:
            await asyncio.wait([listener], timeout=PULSE_SECONDS)
            if listener.done():
                if worker.link is None:
                    await self._on_failed_load(worker)
                return "crashed"
            if worker.link is None:
                if time.monotonic() - started > LOAD_SECONDS:
                    raise InstarError(f"a worker did not load the agent in {LOAD_SECONDS:g} seconds")
                continue
            if _resident_bytes(process.pid) > self._memory_bytes:
                return f"passed agent.memory_gb={self._memory_bytes / _GIB:g}"

            if worker.pulse is last_pulse:  # no new pulse came, so something holds the worker's whole interpreter
                worker.pulse.blocked_seconds += PULSE_SECONDS
            last_pulse = worker.pulse
            if self._is_blocked(worker):
                worker.retired = True
                if worker.pulse.blocking_episode != NO_EPISODE:
                    self._move_bystanders(worker)
                elif len(worker.jobs) > 1:
                    return "froze"

            self._extend_deadlines_in_outage(worker)
            self._fail_overdue_jobs(worker)
            is_idle = worker.retired and not worker.jobs
            idle_pulses = idle_pulses + 1 if is_idle else 0
        return None

    async def _on_failed_load(self, worker: _Worker) -> None:
        """Waits before the next try. Raises InstarError if the agent has never loaded, or keeps failing to load."""
        self._failed_loads += 1
        if not self._first_ready.is_set() or self._failed_loads == _MAX_FAILED_LOADS:
            raise InstarError(worker.load_error)
        log.warning("%s\nIt will be tried again.", worker.load_error)
        if not any(other.link for other in self._workers):
            self._actor.problem = "no worker can load the agent"
        await asyncio.sleep(_LOAD_RETRY_SECONDS)

    def _extend_deadlines_in_outage(self, worker: _Worker) -> None:
        """Stops the episodes' clocks while there is no router or no engine, which is no fault of theirs."""
        roster = self._actor.roster
        if roster.serving("router") and roster.serving("engine"):
            return
        for job in worker.jobs.values():
            if job.deadline is not None:
                job.deadline += PULSE_SECONDS

    def _fail_overdue_jobs(self, worker: _Worker) -> None:
        assert worker.link
        now = time.monotonic()
        overdue = [job for job in worker.jobs.values() if job.deadline is not None and job.deadline < now]
        for job in overdue:
            work = "an episode" if job.to_score is None else "a group's reward functions"
            error = f"{work} passed agent.timeout={self._timeout:g}"
            if worker.pulse.stack:
                error += f". An `async def` blocks its worker at:\n{worker.pulse.stack}"
            del worker.jobs[job.number]
            job.fail("timeout", error)
            worker.link.send(StopEpisode(job.number))
            worker.retired = True  # the agent may be stuck in a thread, which only the process's end can stop

    def _move_bystanders(self, worker: _Worker) -> None:
        """Leaves the worker to the episode that blocks it, which may yet finish in time."""
        assert worker.link
        for job in list(worker.jobs.values()):
            if job.number == worker.pulse.blocking_episode or job.moves >= _MAX_MOVES:
                continue
            worker.link.send(StopEpisode(job.number))
            del worker.jobs[job.number]
            job.moves += 1
            self._moved.inc()
            self._assign(job, self._choose_worker())

    def _isolate_culprit(self, worker: _Worker, fault: str) -> None:
        """Splits a lost worker's episodes among new workers, since any could be to blame, or fails the culprit."""
        jobs = list(worker.jobs.values())
        self._lost.inc()
        log.info("a worker %s, with %d episodes", fault, len(jobs))
        if len(jobs) == 1 and not jobs[0].survives_lone_loss():
            jobs[0].fail("worker_lost", f"the agent's process {fault}")
            return
        new_workers = [self._add_worker(retired=True) for _ in range(min(len(jobs), _SPLIT_WORKERS))]
        for job, new_worker in zip(jobs, itertools.cycle(new_workers)):
            self._moved.inc()
            self._assign(job, new_worker)

    # A worker's messages

    async def _listen(self, worker: _Worker, link: Link) -> None:
        """Handles the worker's messages, and returns when its link closes or it fails to load the agent."""
        requests = WorkerRequests(self._actor, self._routers, link, worker.jobs)
        try:
            while message := await link.receive():
                if isinstance(message, Ready):
                    if message.error:
                        worker.load_error = message.error
                        return
                    self.scores_groups = message.scores_groups
                    self._on_ready(worker, link)
                elif isinstance(message, Pulse) and worker.link:
                    worker.pulse = message
                elif isinstance(message, EpisodeEnded) and message.episode_number in worker.jobs:
                    worker.jobs.pop(message.episode_number).end(message.sides)
                elif isinstance(message, Request):
                    requests.generate(message)
                elif isinstance(message, Record):
                    requests.record(message)
                elif isinstance(message, CancelRequest):
                    requests.cancel(message.request_number)
        finally:
            requests.close()

    def _on_ready(self, worker: _Worker, link: Link) -> None:
        worker.link = link
        worker.pulse = Pulse()
        self._failed_loads = 0
        self._actor.problem = ""
        self._first_ready.set()
        for job in list(worker.jobs.values()):
            self._assign(job, worker)


async def _kill_unless_it_exits(process: Process) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    try:
        while process.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(_EXIT_POLL_SECONDS)
    finally:
        process.kill()


def _resident_bytes(pid: int | None) -> int:
    """Returns the memory that a process uses, or 0 if that is not known."""
    if not pid:
        return 0
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
