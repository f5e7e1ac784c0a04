"""The base of every service: one mailbox, supervised tasks, heartbeats, probes, metrics and drain."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import socket
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.process_collector import ProcessCollector

from instar_protocol.access import BusAddress
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError, describe
from instar_protocol.messages import Done, EngineState, Failure, Heartbeat, Message, Role
from instar_protocol.probes import serve_probes
from instar_protocol.roster import HEARTBEAT_SECONDS, Roster
from instar_protocol.subjects import check_name

log = logging.getLogger("instar.actor")

M = TypeVar("M", bound=Message)

MAILBOX_SIZE = 4096
DRAIN_SECONDS = 25.0  # inside Kubernetes' and Slurm's default grace of 30 seconds
CONNECT_SECONDS = 120.0
GARBAGE_THRESHOLD = 50_000  # at Python's 700, the garbage collector keeps walking through thousands of open requests
_BUS_PATIENCE_SECONDS = 30  # for which the bus may fail, as in a restart, before that is the service's problem
_ID_CHECK_SECONDS = 5  # for a live service with the same id to answer
_CANCEL_SECONDS = 2  # for cancelled tasks to end
_SECONDS_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


@dataclass(frozen=True)
class Placement:
    """Where a service lives.

    Attributes:
        bus: The bus and the run that it joins.
        id: Its name in that run.
        host: The address at which others reach it.
        port: The port of its HTTP server. 0 takes a free port.
    """

    bus: BusAddress
    id: str
    host: str = "127.0.0.1"
    port: int = 0

    def __post_init__(self) -> None:
        check_name(self.id, "the service id")


class Actor:
    """A service on the bus. A subclass sets `role` and overrides the hooks.

    All hooks run on the event loop of the bus's connection, so none may block. An exception in a hook or a spawned
    task ends the actor with that exception, for its supervisor to act on. Only an exception in `answer` does not: it
    goes to the service that asked.

    Attributes:
        role: Which of the five services this is.
        watches: The roles whose heartbeats fill `roster`.
        placement: Where the service lives.
        id: The service's name in the run.
        bus: The connection.
        roster: The live services of the watched roles.
        registry: The Prometheus metrics that /metrics serves.
        state: "starting" until `start` returns, then "up", and "draining" after `stop`.
        problem: Why the service cannot do its job at the moment, or "". Heartbeats carry it, and the probes fail.
            A bus that keeps failing has the same effect.
    """

    role: ClassVar[Role]
    watches: ClassVar[tuple[Role, ...]] = ()

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.id = placement.id
        self.bus = Bus(placement.bus)
        self.roster = Roster()
        self.registry = CollectorRegistry()
        self.state: Literal["starting", "up", "draining"] = "starting"
        self.problem = ""
        self._mailbox: asyncio.Queue[tuple[Message, str]] = asyncio.Queue(MAILBOX_SIZE)  # with each reply subject
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()
        self._crash: BaseException | None = None
        self._started = time.time()
        self._metrics_url = ""
        self._bus_problem = ""  # once it has lasted

        ProcessCollector(registry=self.registry)
        received = self.counter("messages_received", "Messages taken from the mailbox", "type")
        self._received_of_type = functools.cache(received.labels)  # saves a lookup under a lock for each message
        self.gauge("mailbox_depth", "Messages waiting in the mailbox").set_function(self._mailbox.qsize)
        self.gauge("malformed_messages", "Messages set aside unread").set_function(lambda: self.bus.malformed)
        self.gauge("problem", "1 while the service cannot do its job").set_function(lambda: bool(self._any_problem()))

    # Hooks

    async def start(self) -> None:
        """Loads what the service needs. Probes and heartbeats already run, and messages wait in the mailbox."""

    def receive(self, message: Message) -> None:
        """Handles a one-way message. Longer work goes to `spawn`."""
        log.warning("%s ignored a %s", self.id, type(message).__name__)

    async def answer(self, request: Message) -> Message:
        """Returns the reply to a request. Each call runs in a task of its own."""
        raise InstarError(f"{self.id} does not answer {type(request).__name__}")

    async def drain(self) -> None:
        """Finishes the open work before the service stops. It is cancelled after DRAIN_SECONDS."""

    async def close(self) -> None:
        """Frees what `start` took, however the actor ends."""

    def ready(self) -> bool:
        """Returns whether the service can take work, for /readyz."""
        return self.state == "up" and not self.bus.problem and not self._any_problem()

    def engine_state(self) -> EngineState | None:
        """Returns what an engine adds to its heartbeats."""
        return None

    # For subclasses to call

    async def send(self, service_id: str, message: Message) -> None:
        """Sends a one-way message to another service's `receive`. It arrives at most once."""
        await self.bus.publish(self.bus.subjects.mailbox(service_id), message)

    async def ask(self, service: Heartbeat, request: Message, answer: type[M], timeout: float) -> M:
        """Sends a request to another service's `answer`, and returns the reply, which must be of the type `answer`.

        Raises InstarError if the service fails to handle the request. Raises ConnectionError after the timeout, or as
        soon as the roster loses the service.
        """
        reply = asyncio.ensure_future(self.bus.request(service.id, request, answer, timeout))
        try:
            while True:
                await asyncio.wait([reply], timeout=HEARTBEAT_SECONDS)
                if reply.done():
                    return reply.result()
                if not self.roster.alive(service):
                    raise ConnectionError(f"{service.id} went silent")
        finally:
            reply.cancel()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Starts a task that is cancelled when the actor ends, and whose exception ends the actor."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def beat(self) -> None:
        """Sends a heartbeat now, for a change that other services should not hear of a second late."""
        heartbeat = Heartbeat(
            role=self.role,
            id=self.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=self._started,
            metrics_url=self._metrics_url,
            state=self.state,
            engine=self.engine_state(),
            problem=self._any_problem(),
        )
        if self.bus.connected:
            await self.bus.publish(self.bus.subjects.heartbeats(self.role), heartbeat)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        """Returns a new Prometheus counter, which /metrics serves as `instar_<name>_total`."""
        return Counter(f"instar_{name}", meaning, labels, registry=self.registry)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        """Returns a new Prometheus gauge, which /metrics serves as `instar_<name>`."""
        return Gauge(f"instar_{name}", meaning, labels, registry=self.registry)

    def histogram(self, name: str, meaning: str) -> Histogram:
        """Returns a new Prometheus histogram of seconds, which /metrics serves as `instar_<name>`."""
        return Histogram(f"instar_{name}", meaning, buckets=_SECONDS_BUCKETS, registry=self.registry)

    # Life cycle

    def main(self) -> None:
        """Runs this actor as the process's one job, until SIGTERM or SIGINT has drained it."""

        async def run_until_signal() -> None:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
            await self.run()

        asyncio.run(run_until_signal())

    def stop(self) -> None:
        """Makes `run` drain and return."""
        self._stopping.set()

    def fail(self, error: BaseException) -> None:
        """Makes `run` raise this error without draining, unless an earlier error is already ending it."""
        if self._crash is None:
            self._crash = error
        self.stop()

    async def run(self) -> None:
        """Runs the service until `stop` or `fail`, and cleans up after it."""
        http = await self._start_http_server()
        try:
            self.spawn(self._start_and_serve())
            await self._stopping.wait()
            if self._crash is None and self.state == "up":
                self.state = "draining"
                await self.beat()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.drain(), DRAIN_SECONDS)
        finally:
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_CANCEL_SECONDS)
            await self.close()
            await self.bus.close()
            await http.cleanup()
        if self._crash is not None:
            raise self._crash

    async def _start_http_server(self) -> web.AppRunner:
        host = self.placement.host
        try:
            runner = await serve_probes(host, self.placement.port, self.registry, self.ready, self._any_problem)
        except OSError as error:
            raise InstarError(f"{self.id} cannot listen on {host}:{self.placement.port}: {error.strerror}") from None
        bound_port = runner.addresses[0][1]
        self._metrics_url = f"http://{host}:{bound_port}/metrics"
        return runner

    async def _start_and_serve(self) -> None:
        await self._join_bus()
        self.spawn(self._send_heartbeats())
        self.spawn(self._watch_bus())
        await self.start()
        self.state = "up"
        await self.beat()
        log.info("%s is up; metrics at %s", self.id, self._metrics_url)
        while True:
            message, reply_subject = await self._mailbox.get()
            self._received_of_type(type(message).__name__).inc()
            if reply_subject:
                self.spawn(self._send_answer(message, reply_subject))
            else:
                self.receive(message)

    async def _join_bus(self) -> None:
        await self.bus.connect(CONNECT_SECONDS)
        if await self._is_id_taken():
            raise InstarError(f"the run {self.bus.subjects.run!r} already has a live {self.id}")
        await self.bus.declare()
        for role in self.watches:
            await self.bus.subscribe(self.bus.subjects.heartbeats(role), self._on_heartbeat)
        await self.bus.subscribe(self.bus.subjects.mailbox(self.id), self._on_mail)

    async def _is_id_taken(self) -> bool:
        try:
            await self.bus.request(self.id, Done(), Done, timeout=_ID_CHECK_SECONDS)
        except ConnectionError:
            return False
        return True

    async def _on_mail(self, message: Message, reply_subject: str) -> None:
        if isinstance(message, Done) and reply_subject:  # a newcomer's `_is_id_taken`, which cannot wait for `start`
            await self.bus.publish(reply_subject, message)
        else:
            await self._mailbox.put((message, reply_subject))

    async def _on_heartbeat(self, message: Message, _: str) -> None:
        if isinstance(message, Heartbeat):
            self.roster.hear(message)

    async def _send_answer(self, request: Message, reply_subject: str) -> None:
        try:
            reply = await self.answer(request)
        except Exception as error:
            log.info("%s failed", type(request).__name__, exc_info=True)
            reply = Failure(f"{self.id}: {describe(error)}")
        await self.bus.publish(reply_subject, reply)

    async def _send_heartbeats(self) -> None:
        while True:
            await self.beat()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self.bus.connected:  # while we are cut off, silence says nothing about the others
                self.roster.tick()

    async def _watch_bus(self) -> None:
        """Makes a lasting problem of the bus our own, and logs it, since no heartbeat may get through to tell of it."""
        failing_seconds = 0.0
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            problem = self.bus.problem
            failing_seconds = failing_seconds + HEARTBEAT_SECONDS if problem else 0.0
            if failing_seconds < _BUS_PATIENCE_SECONDS:
                problem = ""
            elif not self._bus_problem:
                log.warning("%s has been without a working bus for %g seconds: %s", self.id, failing_seconds, problem)
            self._bus_problem = problem

    def _any_problem(self) -> str:
        return self.problem or self._bus_problem

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        if error := task.exception():
            self.fail(error)
