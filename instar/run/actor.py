"""The trainer's presence on the bus. It lives on a thread of its own, beside the training loop."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import IO, Any, TypeVar

from instar.records import run_files
from instar_protocol import messages
from instar_protocol.actor import CONNECT_SECONDS, Actor, Placement
from instar_protocol.errors import InstarError
from instar_protocol.generation import Dispatcher, GenerationError
from instar_protocol.messages import Generate, Group, Message, PolicyEvent, Purpose, PushPlan, Role, Task, Tokens

log = logging.getLogger("instar.run")
T = TypeVar("T")

_PATIENCE_SECONDS = 15.0
_TRIM_SECONDS = 5.0


@dataclass(frozen=True)
class PushOutcome:
    """Which engines hold a push's version, and what went wrong for the others."""

    loaded: list[str]
    failed: dict[str, str]
    announced: bool  # by the broadcaster. Heartbeats cannot tell this push from an earlier one of the same version.


class TrainerActor(Actor):
    role = "trainer"
    watches = ("agent-pool", "router", "engine", "broadcaster")

    def __init__(self, placement: Placement, folder: Path, timeout: float, retention: float) -> None:
        super().__init__(placement)
        self.first_version = 0
        self._folder = folder
        self._timeout = timeout
        self._retention = retention
        self._hurry = asyncio.Event()
        self._lock: IO[str] | None = None
        self._outstanding: set[str] = set()
        # Only outstanding tasks enter these, and the loop bounds their number.
        self._finished: dict[Purpose, asyncio.Queue[Group]] = {"train": asyncio.Queue(), "eval": asyncio.Queue()}
        self._last_push: PolicyEvent | None = None
        self._pushed = asyncio.Condition()
        self._engines = Dispatcher(self, "engine")
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._ended: Future[None] = Future()

        self._groups = self.counter("groups_received", "Groups read from the stream", "purpose")
        self._ignored = self.counter("groups_ignored", "Groups that no outstanding task asked for")
        self._steps = self.counter("steps", "Training steps finished")
        self._last_step = self.gauge("last_step", "The last step's line of metrics.jsonl", "name")
        self._phases = self.counter("trainer_seconds", "The steps' time: waiting, pushing or training", "phase")
        self.gauge("groups_ready", "Groups that wait for a step").set_function(lambda: self._finished["train"].qsize())
        self.gauge("tasks_outstanding", "Tasks without a result").set_function(lambda: len(self._outstanding))

    # For the training loop's thread

    def open(self) -> None:
        def live() -> None:
            try:
                self._ended.set_result(asyncio.run(self.run()))
            except BaseException as error:
                self._ended.set_exception(error)

        Thread(target=live, name="bus", daemon=True).start()
        self._result(self._loop, 2 * CONNECT_SECONDS)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs one of the coroutines below, each of which has a timeout of its own."""
        if self._ended.done():
            work.close()
            self._ended.result()
            raise InstarError("this run is closed")
        return self._result(asyncio.run_coroutine_threadsafe(work, self._loop.result()), None)

    def shut_down(self) -> None:
        if not self._ended.done():
            self._loop.result().call_soon_threadsafe(self.stop)
            wait([self._ended], timeout=10)

    def hurry(self) -> None:
        """The run is to save and stop, and the other services may be gone already."""
        self._loop.result().call_soon_threadsafe(self._hurry.set)

    def call_unless_hurried(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Like `call`, but once there is a hurry, gives up after a moment."""

        async def race() -> T | None:
            working, hurry = asyncio.ensure_future(work), asyncio.ensure_future(self._hurry.wait())
            try:
                await asyncio.wait([working, hurry], return_when=asyncio.FIRST_COMPLETED)
                return working.result() if (await asyncio.wait([working], timeout=2))[0] else None
            finally:
                working.cancel()
                hurry.cancel()

        return self.call(race())

    def claim_version(self, version: int) -> None:
        """Before its push, which may reach an engine even if no event ever tells of it."""
        run_files.replace_file(self._folder / run_files.VERSION, str(version))

    def abort(self, error: Exception) -> None:
        """From any thread: the loop's current or next call raises this."""
        if not self._ended.done():
            self._loop.result().call_soon_threadsafe(self.fail, error)

    def _result(self, future: "Future[T]", timeout: float | None) -> T:
        either: list[Future[Any]] = [future, self._ended]
        wait(either, timeout, FIRST_COMPLETED)
        if self._ended.done():
            self._ended.result()
        return future.result(0)

    # On the bus's thread

    async def close(self) -> None:
        if self._lock:
            self._lock.close()

    async def start(self) -> None:
        # A trainer that is only stopped or cut off does not answer on the bus.
        self._lock = run_files.lock(self._folder / "trainer.lock", f"{self._folder} already has a live trainer")
        # An earlier trainer may have used this run's name: its tasks are void, and its versions are taken.
        await self.bus.purge_tasks()
        if isinstance(event := await self.bus.last("policy"), PolicyEvent):
            self.first_version = event.version + 1
        with contextlib.suppress(FileNotFoundError, ValueError):
            self.first_version = max(self.first_version, int((self._folder / run_files.VERSION).read_text()) + 1)
        await self.bus.subscribe(self.bus.subjects.stream("policy"), self._on_policy_event)
        self.spawn(self._read_groups())
        self.spawn(self._trim())
        self.spawn(self._say_who_is_missing())
        self._loop.set_result(asyncio.get_running_loop())

    def receive(self, message: Message) -> None:
        self._engines.receive(message)

    async def wait_for_engines(self, count: int, frozen: bool = False) -> None:
        """One is enough if the others take long, since they may have been scaled away."""
        try:
            await self.roster.wait_for(lambda: self.roster.engines(frozen), self._timeout)
        except TimeoutError:
            raise InstarError(f"no {'frozen ' * frozen}engine came up in {self._timeout:g} seconds") from None
        with contextlib.suppress(TimeoutError):
            await self.roster.wait_for(lambda: len(self.roster.engines(frozen)) >= count, _PATIENCE_SECONDS)

    async def engines(self) -> dict[str, messages.EngineState]:
        return {beat.id: beat.engine for beat in self.roster.engines() if beat.engine}

    async def ask_teacher(self, requests: list[Generate], vocabulary: str) -> list[Tokens]:
        await self.wait_for_engines(1, frozen=True)
        for beat in self.roster.engines(frozen=True):
            if beat.engine and beat.engine.vocabulary != vocabulary:
                raise InstarError(f"{beat.id} cannot teach: its model has another tokenizer than the policy")
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.gather(*map(self._engines.generate, requests))
        except TimeoutError:
            raise InstarError(f"the frozen engines did not score a batch in {self._timeout:g} seconds") from None

    async def record_sizes(self) -> dict[str, int]:
        """Here, where no group can be half written."""
        return run_files.sizes(self._folder)

    async def missing_roles(self) -> list[Role]:
        return [role for role in self.watches if not self.roster.up(role)]

    async def submit(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._outstanding.add(task.task_id)
            await self.bus.append("tasks", task, task.task_id)

    async def void(self, task_ids: list[str]) -> None:
        """Forgets the training tasks in flight, and the groups that they have delivered."""
        self._outstanding.difference_update(task_ids)
        self._finished["train"] = asyncio.Queue()

    async def next_group(self, purpose: Purpose, timeout: float) -> Group | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._finished[purpose].get()
        return None

    async def record_step(self, event: messages.StepEvent, key: str) -> None:
        run_files.append_message(self._folder, event)
        run_files.append_metrics(self._folder, event.metrics)
        self._steps.inc()
        for phase in ("wait", "push", "train"):
            self._phases.labels(phase).inc(event.metrics.get(f"{phase}_seconds") or 0)
        for name, value in event.metrics.items():
            self._last_step.labels(name).set(float("nan") if value is None else value)
        await self.bus.append("trajectories", event, key)

    async def plan_push(self, offer: messages.VersionReady) -> PushPlan:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            for broadcaster in self.roster.up("broadcaster"):
                with contextlib.suppress(ConnectionError):
                    plan = await self.ask(broadcaster, offer, PushPlan, offer.load_seconds + 30)
                    self._pusher = broadcaster
                    return plan
            await asyncio.sleep(0.05)
        raise InstarError(f"no broadcaster answered in {self._timeout:g} seconds")

    async def push_outcome(self, plan: PushPlan) -> PushOutcome:
        """If its event does not come, the engines' heartbeats tell."""
        version, deadline = plan.offer.version, time.monotonic() + plan.offer.load_seconds + 10
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1), self._pushed:
                    await self._pushed.wait_for(lambda: self._last_push and self._last_push.push_id == plan.push_id)
                    assert self._last_push is not None
                    return PushOutcome(self._last_push.loaded, self._last_push.failed, announced=True)
            engines = await self.engines()
            loaded = [name for name in plan.first_ranks if name in engines and engines[name].version == version]
            failed = {name: f"{name} did not report" for name in plan.first_ranks if name not in loaded}
            if not failed or not self.roster.alive(self._pusher) or time.monotonic() > deadline:
                return PushOutcome(loaded, failed, announced=False)

    async def probe(self, engine_ids: list[str], requests: list[Generate]) -> dict[str, list[Tokens]]:
        """Has each engine answer each request. One that has gone since its push is left out, unchecked."""

        async def ask(engine_id: str) -> list[Tokens]:
            try:
                async with asyncio.timeout(self._timeout):
                    return await asyncio.gather(*(self._engines.generate(r, engine_id) for r in requests))
            except (GenerationError, TimeoutError) as error:
                engine = (await self.engines()).get(engine_id)
                if engine is None or engine.version != requests[0].min_version:
                    return []
                raise InstarError(
                    f"{engine_id} cannot sample from its new weights: {str(error) or 'no answer'}"
                ) from None

        replies = await asyncio.gather(*map(ask, engine_ids))
        return {engine_id: answers for engine_id, answers in zip(engine_ids, replies, strict=True) if answers}

    async def _trim(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            await self.bus.trim_trajectories(self._retention, reader="trainer")

    async def _say_who_is_missing(self) -> None:
        said: list[str] = []
        while True:
            await asyncio.sleep(_PATIENCE_SECONDS)
            if (missing := [str(role) for role in self.watches if not self.roster.knows(role)]) and missing != said:
                log.warning("the run %r has no %s", self.bus.subjects.run, " and no ".join(missing))
            said = missing

    async def _on_policy_event(self, message: Message, _: str) -> None:
        if isinstance(message, PolicyEvent):
            async with self._pushed:
                self._last_push = message
                self._pushed.notify_all()

    async def _read_groups(self) -> None:
        async for message, delivery in self.bus.consume("trajectories", "trainer"):
            if isinstance(message, Group) and message.task_id in self._outstanding:
                self._outstanding.remove(message.task_id)
                run_files.append_message(self._folder, message)
                self._finished[message.purpose].put_nowait(message)
                self._groups.labels(message.purpose).inc()
            elif isinstance(message, Group):
                self._ignored.inc()
            await delivery.ack()
