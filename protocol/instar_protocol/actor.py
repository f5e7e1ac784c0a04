"""The base of every service: one mailbox, supervised tasks, heartbeats, probes, metrics and drain."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.process_collector import ProcessCollector

from instar_protocol.access import BusAddress
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError, describe
from instar_protocol.messages import Done, EngineState, Failure, Heartbeat, Message, Role
from instar_protocol.roster import HEARTBEAT_SECONDS, Roster
from instar_protocol.subjects import check_name

log = logging.getLogger("instar.actor")

M = TypeVar("M", bound=Message)

MAILBOX_SIZE = 4096
DRAIN_SECONDS = 25.0  # inside Kubernetes' and Slurm's default grace of 30 seconds
CONNECT_SECONDS = 120.0
GARBAGE_THRESHOLD = 50_000  # at Python's 700, the collector keeps walking through thousands of open requests
_SECONDS_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


@dataclass(frozen=True)
class Placement:
    """Where a service lives: its bus, its name there, and the address at which others reach it."""

    bus: BusAddress
    id: str
    host: str = "127.0.0.1"
    port: int = 0  # of the HTTP server; 0 takes a free one

    def __post_init__(self) -> None:
        check_name(self.id, "the service id")


class Actor:
    """Subclasses override the hooks. All of them run on the loop that holds the bus, so none may block.

    An exception in a hook or a spawned task ends the actor with that exception, for its supervisor to
    act on. The exception of `answer` goes to the asker instead.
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
        self._mailbox: asyncio.Queue[tuple[Message, str]] = asyncio.Queue(MAILBOX_SIZE)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()
        self._crash: BaseException | None = None
        self._started = time.time()
        self._metrics_url = ""

        ProcessCollector(registry=self.registry)
        self._received = cache(self.counter("messages_received", "Messages taken from the mailbox", "type").labels)
        self.gauge("mailbox_depth", "Messages waiting in the mailbox").set_function(self._mailbox.qsize)
        self.gauge("malformed_messages", "Messages set aside unread").set_function(lambda: self.bus.malformed)

    # Hooks

    async def start(self) -> None:
        """Loads what the service needs. Probes and heartbeats already run; the mailbox waits."""

    def receive(self, message: Message) -> None:
        """Handles a one-way message. Longer work goes to `spawn`."""
        log.warning("%s ignored a %s", self.id, type(message).__name__)

    async def answer(self, request: Message) -> Message:
        """Handles a request, in a task of its own."""
        raise InstarError(f"{self.id} does not answer {type(request).__name__}")

    async def drain(self) -> None:
        """Finishes the work in hand. It is cancelled after DRAIN_SECONDS."""

    async def close(self) -> None:
        """Frees what `start` took, however the actor ends."""

    def ready(self) -> bool:
        return self.state == "up" and self.bus.connected

    def engine_state(self) -> EngineState | None:
        return None

    # For subclasses

    async def send(self, service_id: str, message: Message) -> None:
        await self.bus.publish(self.bus.subjects.mailbox(service_id), message)

    async def ask(self, service: Heartbeat, request: Message, answer: type[M], timeout: float) -> M:
        """A request that ends as soon as its service is known to be gone."""
        asking = asyncio.ensure_future(self.bus.request(service.id, request, answer, timeout))
        try:
            while not (await asyncio.wait([asking], timeout=HEARTBEAT_SECONDS))[0]:
                if not self.roster.alive(service):
                    raise ConnectionError(f"{service.id} went silent")
            return asking.result()
        finally:
            asking.cancel()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def beat(self) -> None:
        """Sends a heartbeat now, for a change that others should not hear of a second late."""
        process = socket.gethostname(), os.getpid(), self._started
        beat = Heartbeat(self.role, self.id, *process, self._metrics_url, self.state, self.engine_state())
        if self.bus.connected:
            await self.bus.publish(self.bus.subjects.heartbeats(self.role), beat)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"instar_{name}", meaning, labels, registry=self.registry)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"instar_{name}", meaning, labels, registry=self.registry)

    def histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"instar_{name}", meaning, buckets=_SECONDS_BUCKETS, registry=self.registry)

    # Life cycle

    def main(self) -> None:
        """Runs this actor as the process's one job, until SIGTERM or SIGINT has drained it."""

        async def until_signal() -> None:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
            await self.run()

        asyncio.run(until_signal())

    def stop(self) -> None:
        self._stopping.set()

    def fail(self, error: BaseException) -> None:
        self._crash = self._crash or error
        self.stop()

    async def run(self) -> None:
        http = await self._serve_http()
        try:
            self.spawn(self._live())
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
                await asyncio.wait(self._tasks, timeout=2)
            await self.close()
            await self.bus.close()
            await http.cleanup()
        if self._crash is not None:
            raise self._crash

    async def _live(self) -> None:
        await self.bus.connect(CONNECT_SECONDS)
        with contextlib.suppress(ConnectionError):
            await self.bus.request(self.id, Done(), Done, timeout=5)
            raise InstarError(f"the run {self.bus.subjects.run!r} already has a live {self.id}")
        await self.bus.declare()
        for role in self.watches:
            await self.bus.subscribe(self.bus.subjects.heartbeats(role), self._hear)
        await self.bus.subscribe(self.bus.subjects.mailbox(self.id), self._post)
        self.spawn(self._keep_beating())
        await self.start()
        self.state = "up"
        await self.beat()
        log.info("%s is up; metrics at %s", self.id, self._metrics_url)
        while True:
            message, reply_subject = await self._mailbox.get()
            self._received(type(message).__name__).inc()
            if reply_subject:
                self.spawn(self._reply(message, reply_subject))
            else:
                self.receive(message)

    async def _post(self, message: Message, reply_subject: str) -> None:
        if isinstance(message, Done) and reply_subject:  # a newcomer asks whether our id is taken
            await self.bus.publish(reply_subject, message)
        else:
            await self._mailbox.put((message, reply_subject))

    async def _hear(self, message: Message, _: str) -> None:
        if isinstance(message, Heartbeat):
            self.roster.hear(message)

    async def _reply(self, request: Message, reply_subject: str) -> None:
        try:
            reply = await self.answer(request)
        except Exception as error:
            log.info("%s failed", type(request).__name__, exc_info=True)
            reply = Failure(f"{self.id}: {describe(error)}")
        await self.bus.publish(reply_subject, reply)

    async def _keep_beating(self) -> None:
        while True:
            await self.beat()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self.bus.connected:
                self.roster.tick()

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    async def _serve_http(self) -> web.AppRunner:
        async def metrics(_: web.Request) -> web.Response:
            return web.Response(body=generate_latest(self.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

        async def healthz(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def readyz(_: web.Request) -> web.Response:
            return web.Response(text="ready\n") if self.ready() else web.Response(status=503, text="not ready\n")

        app = web.Application()
        app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        host, port = self.placement.host, self.placement.port
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise InstarError(f"{self.id} cannot listen on {host}:{port}: {error.strerror}") from None
        self._metrics_url = f"http://{host}:{runner.addresses[0][1]}/metrics"
        return runner
