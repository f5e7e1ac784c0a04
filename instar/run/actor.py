"""The trainer's actor on the bus. It lives on a thread of its own, beside the training loop."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Coroutine, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from threading import Thread
from typing import IO, Any, TypeVar

from prometheus_client import Gauge

from instar.records import run_files
from instar.run.outstanding import OutstandingTasks
from instar_protocol.actor import CONNECT_SECONDS, Actor, Placement
from instar_protocol.connection import OUTAGE_ERRORS
from instar_protocol.errors import InstarError
from instar_protocol.generation import Dispatcher, GenerationError
from instar_protocol.journals import JournalSweeper
from instar_protocol.messages import (
    EngineState,
    Generate,
    Group,
    Heartbeat,
    HeldTasks,
    Message,
    PolicyEvent,
    Purpose,
    PushPlan,
    Role,
    StepEvent,
    Task,
    Tokens,
    VersionReady,
    VoidTasks,
)
from instar_protocol.roster import HEARTBEAT_SECONDS

log = logging.getLogger("instar.run")
T = TypeVar("T")

_READER = "trainer"  # the name of our consumer of trajectories
_PATIENCE_SECONDS = 15.0  # with services that have not come up
_TRIM_SECONDS = 5.0  # between trims of the trajectories stream and of the journals
_JOURNAL_GRACE_SECONDS = 60.0  # for which a closed journal may wait to be removed together with older ones
_TASKS_AT_ONCE = 32  # that wait for the bus to store them
_MAX_OCCUPANCIES = 100_000
_SHUTDOWN_SECONDS = 10.0
_HURRIED_SECONDS = 2.0  # that a call still gets once the run is stopping
_PLAN_RETRY_SECONDS = 0.05
_OUTCOME_POLL_SECONDS = 1.0  # between looks at the heartbeats, while a push's event has not come
# Beyond the time that an offer gives the engines to load it:
_PLAN_GRACE_SECONDS = 30.0
_OUTCOME_GRACE_SECONDS = 10.0


@dataclass(frozen=True)
class PushOutcome:
    """Which engines have a push's version, and what went wrong for the others."""

    loaded: list[str]  # engine ids
    failed: dict[str, str]  # the cause, by engine id
    # Whether the broadcaster said so. If not, this comes from heartbeats, which cannot tell this push from an earlier
    # push of the same version.
    announced: bool


class TrainerActor(Actor):
    """All that the trainer sends and receives on the bus.

    The coroutines run on the actor's thread. The training loop's thread runs one and waits for its result with
    `actor.call(actor.engines())`.
    """

    role = "trainer"
    watches = ("agent-pool", "router", "engine", "broadcaster")

    def __init__(self, placement: Placement, folder: Path, timeout: float, retention: float) -> None:
        """`timeout` bounds each wait for a service, in seconds. The bus keeps `retention` bytes of trajectories."""
        super().__init__(placement)
        self.first_version = 0  # the lowest that no earlier trainer has used; known after `open`
        # The journals of the training tasks that no finished step has taken. None until a step has finished.
        self.open_journals: set[str] | None = None
        self._journals = JournalSweeper(self.bus)
        self._folder = folder
        self._timeout = timeout
        self._retention = retention
        self._hurry = asyncio.Event()
        self._folder_lock: IO[str] | None = None
        self._outstanding = OutstandingTasks(self, _READER)  # those that have no group yet
        # Only groups of outstanding tasks enter these queues, and the loop bounds their number.
        self._finished: dict[Purpose, asyncio.Queue[Group]] = {"train": asyncio.Queue(), "eval": asyncio.Queue()}
        self._occupancies: deque[float] = deque(maxlen=_MAX_OCCUPANCIES)  # the engines' mean in each second
        self._broadcaster: Heartbeat  # the one that planned the latest push
        self._last_push: PolicyEvent | None = None
        self._push_announced = asyncio.Condition()
        self._dispatcher = Dispatcher(self, "engine")
        self._event_loop: Future[asyncio.AbstractEventLoop] = Future()  # done once the actor has started
        self._ended: Future[None] = Future()  # holds the exception that ended the actor, if one did

        self._groups_received = self.counter("groups_received", "Groups read from the stream", "purpose")
        self._groups_ignored = self.counter("groups_ignored", "Groups that no outstanding task asked for")
        self._steps = self.counter("steps", "Training steps finished")
        self._last_step = self.gauge("last_step", "The last step's line of metrics.jsonl", "name")
        self._last_eval = self.gauge("last_eval", "The last evaluation's line of metrics.jsonl", "name")
        self._phase_seconds = self.counter("trainer_seconds", "The steps' time: waiting, pushing or training", "phase")
        self.gauge("groups_ready", "Groups that wait for a step").set_function(lambda: self._finished["train"].qsize())
        self.gauge("tasks_outstanding", "Tasks without a result").set_function(lambda: len(self._outstanding))

    # For the training loop's thread

    def open(self) -> None:
        """Creates the run's folder, starts the actor's thread, and waits until the actor is on the bus."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / run_files.METRICS).touch()
        Thread(target=self._thread_main, name="bus", daemon=True).start()
        self._wait_for(self._event_loop, timeout=2 * CONNECT_SECONDS)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs one of the coroutines below and returns its result. Each coroutine has a timeout of its own."""
        if self._ended.done():
            work.close()
            self._ended.result()  # raises what ended the actor, if that was an exception
            raise InstarError("this run is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._event_loop.result())
        return self._wait_for(future, timeout=None)

    def call_unless_hurried(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Works like `call`, but after `hurry` it waits only a moment, and then returns None."""
        return self.call(self._unless_hurried(work))

    def hurry(self) -> None:
        """Cuts waits short, since the run is to save and stop, and the other services may be gone already."""
        self._event_loop.result().call_soon_threadsafe(self._hurry.set)

    def abort(self, error: Exception) -> None:
        """Makes the loop's current or next `call` raise this error. Any thread may call it."""
        if not self._ended.done():
            self._event_loop.result().call_soon_threadsafe(self.fail, error)

    def shut_down(self) -> None:
        """Leaves the bus, and waits for the actor's thread to end."""
        if not self._ended.done():
            self._event_loop.result().call_soon_threadsafe(self.stop)
            wait([self._ended], timeout=_SHUTDOWN_SECONDS)

    def claim_version(self, version: int) -> None:
        """Marks a version as used. Call it before the push, which may reach an engine even if no event tells of it."""
        run_files.replace_file(self._folder / run_files.VERSION, str(version))

    def _wait_for(self, future: "Future[T]", timeout: float | None) -> T:
        """Returns the future's result, unless the actor crashes first."""
        either: list[Future[Any]] = [future, self._ended]
        wait(either, timeout, FIRST_COMPLETED)
        if future.cancelled():  # by the end of the actor's event loop, whose cause follows in a moment
            wait([self._ended], _SHUTDOWN_SECONDS)
        if self._ended.done():
            self._ended.result()
        return future.result(timeout=0)

    # The actor's life

    def _thread_main(self) -> None:
        try:
            self._ended.set_result(asyncio.run(self.run()))
        except BaseException as error:
            self._ended.set_exception(error)

    async def start(self) -> None:
        """Takes the run over from any earlier trainer, and begins to read groups."""
        # A lock on the folder, since a trainer that is only stopped or cut off does not answer on the bus.
        self._folder_lock = run_files.lock(self._folder / "trainer.lock", f"{self._folder} already has a live trainer")

        # An earlier trainer may have used this run's name: its tasks are void, and its versions are taken.
        await self.bus.purge_tasks()
        last_event = await self.bus.last("policy")
        if isinstance(last_event, PolicyEvent):
            self.first_version = last_event.version + 1
        with contextlib.suppress(FileNotFoundError, ValueError):
            last_claimed = int((self._folder / run_files.VERSION).read_text())
            self.first_version = max(self.first_version, last_claimed + 1)

        await self.bus.subscribe(self.bus.subjects.stream("policy"), self._on_policy_event)
        self.spawn(self._read_groups())
        self.spawn(self._outstanding.resend_lost())
        self.spawn(self._keep_trimming())
        self.spawn(self._watch_occupancy())
        self.spawn(self._warn_of_missing_services())
        self._event_loop.set_result(asyncio.get_running_loop())

    def receive(self, message: Message) -> None:
        """Takes the tokens that engines send for a probe or for the teacher's scores."""
        self._dispatcher.receive(message)

    async def answer(self, request: Message) -> Message:
        """Tells a pool which of its tasks are void: an earlier trainer's or loop's, or those that have a group."""
        if not isinstance(request, HeldTasks):
            return await super().answer(request)
        return self._outstanding.note_held(request)

    async def drain(self) -> None:
        """Has the pools cancel the tasks in flight, since nobody will read their groups. Their journals stay."""
        if task_ids := list(self._outstanding):
            await self.void(task_ids)  # or they would count as lost once the pools have dropped them
            for pool in self.roster.up("agent-pool"):
                await self.send(pool.id, VoidTasks(task_ids))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._sweep_journals(0), _HURRIED_SECONDS)

    async def close(self) -> None:
        """Frees the run's folder for the next trainer."""
        if self._folder_lock:
            self._folder_lock.close()

    async def _unless_hurried(self, work: Coroutine[Any, Any, T]) -> T | None:
        working = asyncio.ensure_future(work)
        hurry = asyncio.ensure_future(self._hurry.wait())
        try:
            await asyncio.wait([working, hurry], return_when=asyncio.FIRST_COMPLETED)
            done, _ = await asyncio.wait([working], timeout=_HURRIED_SECONDS)
            return working.result() if done else None
        finally:
            working.cancel()
            hurry.cancel()

    # The other services

    async def engines(self) -> dict[str, EngineState]:
        """Returns the state of each of the policy's engines that is up, by id."""
        return {beat.id: beat.engine for beat in self.roster.engines() if beat.engine}

    async def wait_for_engines(self, count: int, frozen: bool = False) -> None:
        """Waits for `count` engines. One is enough if the others take long, since they may have been scaled away."""
        try:
            await self.roster.wait_for(lambda: self.roster.engines(frozen), self._timeout)
        except TimeoutError:
            kind = "frozen engine" if frozen else "engine"
            raise InstarError(f"no {kind} came up in {self._timeout:g} seconds") from None
        with contextlib.suppress(TimeoutError):
            await self.roster.wait_for(lambda: len(self.roster.engines(frozen)) >= count, _PATIENCE_SECONDS)

    async def missing_roles(self) -> list[Role]:
        """Returns the kinds of service of which none is up."""
        return [role for role in self.watches if not self.roster.up(role)]

    async def _warn_of_missing_services(self) -> None:
        missing_before: list[str] = []
        while True:
            await asyncio.sleep(_PATIENCE_SECONDS)
            missing = [str(role) for role in self.watches if not self.roster.knows(role)]
            if missing and missing != missing_before:
                log.warning("the run %r has no %s", self.bus.subjects.run, " and no ".join(missing))
            missing_before = missing

    # Tasks, groups and records

    async def submit(self, tasks: list[Task]) -> None:
        """Puts the tasks on the agent pool's work queue."""
        for start in range(0, len(tasks), _TASKS_AT_ONCE):
            await asyncio.gather(*map(self._outstanding.send, tasks[start : start + _TASKS_AT_ONCE]))

    async def void(self, task_ids: list[str]) -> None:
        """Forgets the training tasks in flight, which the pools then cancel, and the groups that they delivered."""
        for task_id in task_ids:
            self._outstanding.discard(task_id)
        self._finished["train"] = asyncio.Queue()

    async def next_groups(self, purpose: Purpose, most: int, timeout: float) -> list[Group]:
        """Waits for a group to finish, and returns up to `most` that have. Returns none if none comes in time."""
        finished = self._finished[purpose]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                first = await finished.get()
            return [first, *(finished.get_nowait() for _ in range(min(most - 1, finished.qsize())))]
        return []

    async def record_step(self, event: StepEvent, key: str) -> None:
        """Writes a finished step to the run's folder, to Prometheus, and to the stream, where `key` must be unique."""
        run_files.append_message(self._folder, event)
        run_files.append_metrics(self._folder, event.metrics)
        self._steps.inc()
        for phase in ("wait", "push", "train"):
            self._phase_seconds.labels(phase).inc(event.metrics.get(f"{phase}_seconds") or 0)
        _show_line(self._last_step, event.metrics)
        await self.bus.append("trajectories", event, key)

    async def record_evaluation(self, line: dict[str, float]) -> None:
        """Writes an evaluation's metrics to the run's folder and to Prometheus."""
        run_files.append_metrics(self._folder, line)
        _show_line(self._last_eval, line)

    async def take_load(self) -> dict[str, float]:
        """Returns the metrics of how much the pools and the engines have had to do since the last call."""
        load = {"idle_seconds": self._outstanding.take_idle_seconds()}
        if self._occupancies:
            load["engine_occupancy"] = fmean(self._occupancies)
            self._occupancies.clear()
        return load

    async def _watch_occupancy(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            engines = (await self.engines()).values()
            if reported := [engine.occupancy for engine in engines if engine.occupancy is not None]:
                self._occupancies.append(fmean(reported))

    async def record_sizes(self) -> dict[str, int]:
        """Returns the size of each record file. It runs on the actor's thread so that no group is half written."""
        return run_files.sizes(self._folder)

    async def _read_groups(self) -> None:
        async for message, delivery in self.bus.consume("trajectories", _READER, prefetch=True):
            if isinstance(message, Group):
                self._accept(message, delivery.body)
            await delivery.ack()

    def _accept(self, group: Group, encoded: bytes) -> None:
        if group.task_id not in self._outstanding:  # its task was voided, or has been answered already
            self._groups_ignored.inc()
            return
        self._outstanding.discard(group.task_id)
        run_files.append_message(self._folder, group, encoded)
        self._finished[group.purpose].put_nowait(group)
        self._groups_received.labels(group.purpose).inc()

    async def _keep_trimming(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            await self.bus.trim_trajectories(self._retention, reader=_READER)
            await self._sweep_journals(_JOURNAL_GRACE_SECONDS)

    async def _sweep_journals(self, grace_seconds: float) -> None:
        """A training group's journal stays until its step has ended, since a resume before then asks for it again."""

        def is_open(name: str) -> bool:
            if name.startswith("train-"):
                return self.open_journals is None or name in self.open_journals
            return name in self._outstanding

        with contextlib.suppress(*OUTAGE_ERRORS):
            await self._journals.sweep(is_open, grace_seconds)

    # Pushes

    async def plan_push(self, offer: VersionReady) -> PushPlan:
        """Offers a version to the broadcaster, and returns its plan of which engines receive it."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            for broadcaster in self.roster.up("broadcaster"):
                with contextlib.suppress(ConnectionError):
                    plan = await self.ask(broadcaster, offer, PushPlan, offer.load_seconds + _PLAN_GRACE_SECONDS)
                    self._broadcaster = broadcaster
                    return plan
            await asyncio.sleep(_PLAN_RETRY_SECONDS)
        raise InstarError(f"no broadcaster answered in {self._timeout:g} seconds")

    async def push_outcome(self, plan: PushPlan) -> PushOutcome:
        """Waits for the broadcaster's event about a push. If that does not come, the engines' heartbeats tell."""
        deadline = time.monotonic() + plan.offer.load_seconds + _OUTCOME_GRACE_SECONDS
        while True:
            if event := await self._event_of_push(plan.push_id):
                return PushOutcome(event.loaded, event.failed, announced=True)
            versions = {engine_id: engine.version for engine_id, engine in (await self.engines()).items()}
            loaded = [engine_id for engine_id in plan.first_ranks if versions.get(engine_id) == plan.offer.version]
            silent = [engine_id for engine_id in plan.first_ranks if engine_id not in loaded]
            if not silent or not self.roster.alive(self._broadcaster) or time.monotonic() > deadline:
                failed = {engine_id: f"{engine_id} did not report" for engine_id in silent}
                return PushOutcome(loaded, failed, announced=False)

    async def _event_of_push(self, push_id: str) -> PolicyEvent | None:
        """Waits a moment for the broadcaster's event about this push."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_OUTCOME_POLL_SECONDS), self._push_announced:
                await self._push_announced.wait_for(lambda: self._last_push and self._last_push.push_id == push_id)
                return self._last_push
        return None

    async def _on_policy_event(self, message: Message, _: str) -> None:
        if isinstance(message, PolicyEvent):
            async with self._push_announced:
                self._last_push = message
                self._push_announced.notify_all()

    # Requests that go straight to engines

    async def probe(self, engine_ids: list[str], requests: list[Generate]) -> dict[str, list[Tokens]]:
        """Returns each engine's reply to each request. An engine that has gone since its push is left out."""
        replies = await asyncio.gather(*(self._probe_engine(engine_id, requests) for engine_id in engine_ids))
        return {engine_id: answers for engine_id, answers in zip(engine_ids, replies, strict=True) if answers}

    async def _probe_engine(self, engine_id: str, requests: list[Generate]) -> list[Tokens]:
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.gather(*(self._dispatcher.generate(request, engine_id) for request in requests))
        except (GenerationError, TimeoutError) as error:
            engine = (await self.engines()).get(engine_id)
            if engine is None or engine.version != requests[0].min_version:
                return []
            cause = str(error) or "no answer"
            raise InstarError(f"{engine_id} cannot sample from its new weights: {cause}") from None

    async def ask_teacher(self, requests: list[Generate], vocabulary: str) -> list[Tokens]:
        """Returns the frozen engines' reply to each request. `vocabulary` is the digest that they must have."""
        await self.wait_for_engines(1, frozen=True)
        for beat in self.roster.engines(frozen=True):
            if beat.engine and beat.engine.vocabulary != vocabulary:
                raise InstarError(f"{beat.id} cannot teach: its model has another tokenizer than the policy")
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.gather(*(self._dispatcher.generate(request) for request in requests))
        except TimeoutError:
            raise InstarError(f"the frozen engines did not score a batch in {self._timeout:g} seconds") from None


def _show_line(gauge: Gauge, line: Mapping[str, float | None]) -> None:
    gauge.clear()  # a name that this line lacks, such as a reason for failures, would keep its old value
    for name, value in line.items():
        gauge.labels(name).set(math.nan if value is None else value)
