"""Generation over the bus. The agent pool reaches routers this way, and a router reaches engines."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from instar_protocol.actor import Actor
from instar_protocol.errors import InstarError
from instar_protocol.messages import Cancel, Generate, Heartbeat, Message, Role, Tokens, Working
from instar_protocol.roster import HEARTBEAT_SECONDS

ATTEMPTS = 4  # in a row that end in an error, with no token
LOSSES = 16  # the same for those whose server is lost
KEEPALIVE_SECONDS = 2.0
SILENT_BEATS = 10  # without a chunk or a keepalive, after which a request counts as lost
SERVER_WAIT_SECONDS = 600.0
CHUNK_SECONDS = 2.0  # what a lost engine can cost a request. Messages, not tokens, are a router's work.
STREAM_SECONDS = 0.25
MAX_OPEN_REQUESTS = 65536
_OVERLOAD_SLACK = 32  # requests; below this, a warm prefix cache is worth more than an even load


class GenerationError(InstarError):
    """No server could finish a request."""


class ServerLost(GenerationError):
    """The server, or the way to it, failed. The request itself may be sound."""


@dataclass
class _Attempt:
    server: Heartbeat
    chunks: asyncio.Queue[Tokens | None] = field(default_factory=asyncio.Queue)  # max_tokens bounds it; None is a loss
    silence: int = 0


class Dispatcher:
    """Sends requests to the services of one role, and moves a request on when its server fails."""

    def __init__(self, actor: Actor, role: Role) -> None:
        self._actor = actor
        self._role = role
        self._open: dict[str, _Attempt] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._load: Counter[str] = Counter()
        self._homes: OrderedDict[str, str] = OrderedDict()  # affinity key to server, oldest first
        self._sent = actor.counter("requests_sent", "Generation requests sent, by server", "to")
        self._retried = actor.counter("requests_retried", "Generation requests moved to another attempt")

    def receive(self, message: Message) -> None:
        if isinstance(message, Tokens) and (attempt := self._open.get(message.request_id)):
            attempt.silence = 0
            attempt.chunks.put_nowait(message)
        elif isinstance(message, Working):
            for attempt in filter(None, map(self._open.get, message.request_ids)):
                attempt.silence = 0

    async def generate(
        self, request: Generate, only: str | None = None, on_tokens: Callable[[Tokens], object] | None = None
    ) -> Tokens:
        """The whole reply, from any server or from the one named."""
        reply = Tokens(request.request_id, request.sampled)
        async with contextlib.aclosing(self.stream(request, only)) as chunks:
            async for chunk in chunks:
                reply.extend(chunk)
                if on_tokens:
                    on_tokens(chunk)
        if request.experts_from is not None:
            _check_routes(reply, len(request.token_ids) + len(reply.token_ids) - 1 - request.experts_from)
        return reply

    async def stream(self, request: Generate, only: str | None = None) -> AsyncGenerator[Tokens, None]:
        received: list[int] = []
        routed = 0
        failed: list[str] = []
        errors = 0
        while True:
            server = await self._choose(request, only, avoid=failed)
            attempt = msgspec.structs.replace(
                request,
                request_id=uuid.uuid4().hex,
                reply_to=self._actor.id,
                token_ids=np.concatenate([request.token_ids, np.array(received, np.int32)]),
                sampled=request.sampled + len(received),
                experts_from=None if request.experts_from is None else request.experts_from + routed,
            )
            try:
                async with contextlib.aclosing(stream := self._attempt(server, attempt)):
                    async for chunk in stream:
                        received += chunk.token_ids
                        routed += 0 if chunk.experts is None else len(chunk.experts)
                        failed, errors = [], 0
                        yield msgspec.structs.replace(chunk, request_id=request.request_id)
                return
            except GenerationError as error:
                failed.append(server.id)
                errors += not isinstance(error, ServerLost)
                if errors == ATTEMPTS or len(failed) == LOSSES:
                    raise
                self._retried.inc()

    async def _attempt(self, server: Heartbeat, request: Generate) -> AsyncGenerator[Tokens, None]:
        attempt = self._open[request.request_id] = _Attempt(server)
        self._watcher = self._watcher or self._actor.spawn(self._watch())
        self._load[server.id] += 1
        self._sent.labels(server.id).inc()
        offset, finished = request.sampled, False
        try:
            await self._actor.send(server.id, request)
            while not finished:
                if (chunk := await attempt.chunks.get()) is None:
                    raise ServerLost(f"{server.id} went silent")
                if chunk.error is not None:
                    raise GenerationError(chunk.error)
                if chunk.offset != offset:
                    raise ServerLost(f"tokens from {server.id} were lost on the way")
                offset, finished = offset + len(chunk.token_ids), chunk.finish is not None
                yield chunk
        finally:
            del self._open[request.request_id]
            self._load[server.id] -= 1
            if not finished and self._actor.bus.connected:
                await self._actor.send(server.id, Cancel(request.request_id))

    async def _watch(self) -> None:
        """One timer for all, since most of a large run's requests are waiting at any moment."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            connected, alive = self._actor.bus.connected, self._actor.roster.alive
            for attempt in self._open.values():
                attempt.silence += connected
                if (attempt.silence > SILENT_BEATS or not alive(attempt.server)) and attempt.chunks.empty():
                    attempt.chunks.put_nowait(None)

    async def _choose(self, request: Generate, only: str | None, avoid: list[str]) -> Heartbeat:
        def able() -> list[Heartbeat]:
            up = self._actor.roster.up(self._role)
            return [s for s in up if only in (None, s.id) and _can_serve(s, request)]

        try:
            servers = await self._actor.roster.wait_for(able, SERVER_WAIT_SECONDS if only is None else 2)
        except TimeoutError:
            raise GenerationError(f"no {only or self._role} could serve version {request.min_version}") from None
        choices = {server.id: server for server in [s for s in servers if s.id not in avoid] or servers}
        idlest = min(choices, key=self._load.__getitem__)
        home = self._homes.pop(request.affinity, None)
        if home not in choices or self._load[home] > 2 * self._load[idlest] + _OVERLOAD_SLACK:
            home = idlest
        if request.affinity:
            self._homes[request.affinity] = home
            if len(self._homes) > MAX_OPEN_REQUESTS:
                self._homes.popitem(last=False)
        return choices[home]


def _check_routes(reply: Tokens, inputs: int) -> None:
    if reply.experts is None or len(reply.experts) != inputs:
        raise GenerationError("an engine did not return the experts of every input")
    if (np.diff(np.sort(reply.experts, -1), axis=-1) == 0).any():  # such as a capture buffer left at zero
        raise GenerationError("an engine returned the same expert twice for one token and layer")


def _can_serve(server: Heartbeat, request: Generate) -> bool:
    if (engine := server.engine) is None:  # a router
        return True
    return engine.frozen == request.frozen and engine.version is not None and engine.version >= request.min_version


class Responder:
    """The other end: streams each request's tokens back, in few messages."""

    def __init__(
        self, actor: Actor, generate: Callable[[Generate], AsyncGenerator[Tokens, None]], coalesce: bool
    ) -> None:
        self._actor = actor
        self._generate = generate
        self._coalesce = coalesce
        self._open: dict[str, tuple[str, asyncio.Task[None]]] = {}  # who asked, and the work on it
        self._keeper: asyncio.Task[None] | None = None
        self._requests = actor.counter("requests", "Generation requests ended, by outcome", "outcome")
        self._tokens = actor.counter("generated_tokens", "Sampled tokens sent back")
        self._seconds = actor.histogram("request_seconds", "Time from a request's arrival to its last token")
        actor.gauge("open_requests", "Generation requests in hand").set_function(lambda: len(self._open))

    def receive(self, message: Message) -> None:
        if isinstance(message, Generate) and message.reply_to and message.request_id not in self._open:
            self._open[message.request_id] = message.reply_to, (task := self._actor.spawn(self._respond(message)))
            task.add_done_callback(lambda _: self._open.pop(message.request_id))
            self._keeper = self._keeper or self._actor.spawn(self._keep_alive())
        elif isinstance(message, Cancel) and message.request_id in self._open:
            self._open[message.request_id][1].cancel()

    @property
    def busy(self) -> bool:
        return bool(self._open)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            by_asker = defaultdict(list)
            for request_id, (asker, _) in self._open.items():
                by_asker[asker].append(request_id)
            for asker, request_ids in by_asker.items():
                await self._actor.send(asker, Working(request_ids))

    async def drain(self) -> None:
        while self._open:
            await asyncio.wait([task for _, task in self._open.values()])

    async def _respond(self, request: Generate) -> None:
        pending = Tokens(request.request_id, request.sampled)
        started = sent = time.monotonic()
        outcome, interval = "cancelled", self._coalesce * (STREAM_SECONDS if request.streams else CHUNK_SECONDS)
        try:
            if len(self._open) > MAX_OPEN_REQUESTS:
                raise InstarError(f"{self._actor.id} has too many open requests")
            async with contextlib.aclosing(self._generate(request)) as chunks:
                async for chunk in chunks:
                    pending.extend(chunk)
                    if pending.finish or time.monotonic() - sent >= interval:
                        await self._actor.send(request.reply_to, pending)
                        self._tokens.inc(len(pending.token_ids))
                        pending = Tokens(request.request_id, pending.offset + len(pending.token_ids))
                        sent = time.monotonic()
            outcome = "finished"
            self._seconds.observe(time.monotonic() - started)
        except InstarError as error:
            outcome = "failed"
            await self._actor.send(request.reply_to, Tokens(request.request_id, pending.offset, error=str(error)))
        finally:
            self._requests.labels(outcome).inc()
