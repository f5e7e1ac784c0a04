"""Generation over the bus: choosing a server, streaming its tokens back, and retrying.

A request makes two hops, and both run the code in this file. The client of a hop has a `Dispatcher`, which chooses
the server and retries. The server has a `Responder`, which does neither: it only streams tokens back.

    agent pool                      router                      engine
    Dispatcher ──Generate──► Responder, Dispatcher ──Generate──► Responder
               ◄──Tokens────                       ◄──Tokens────

So the pool chooses the router, and the router chooses the engine. (The trainer, for its checks and a teacher's scores,
has a `Dispatcher` that reaches engines directly.) A fault is handled by the nearest client that is still alive:

    An engine dies or falls silent    The router retries on another engine. The pool notices nothing.
    A router dies or falls silent     The pool retries on another router.
    An engine answers with an error   The router retries. When it gives up, the pool gets the error and retries
                                      likewise, so the episode fails after ATTEMPTS * ATTEMPTS errors.
    No server is up                   The client waits for one, for up to SERVER_WAIT_SECONDS.

A retry goes on from the tokens already received. A draw depends only on the seed and the position, so a retry does
not change the reply. An engine that gets a request again first sends what it had sampled for it, and which was lost
on the way. `Dispatcher.stream` is the retry loop, and `_LoadBalancer.choose` is the routing rule.
"""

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

# Choosing a server
SERVER_WAIT_SECONDS = 600.0
_NAMED_SERVER_WAIT_SECONDS = 2.0
_OVERLOAD_FACTOR = 2
_OVERLOAD_SLACK = 32  # requests; below this, a warm prefix cache is worth more than an even load

# Retrying. Both limits count attempts in a row that brought no token.
ATTEMPTS = 4  # attempts that the server answered with an error
LOSSES = 16  # failed attempts of any kind, including those whose server was lost
KEEPALIVE_SECONDS = 2.0
SILENT_BEATS = 10  # heartbeat intervals without a chunk or a keepalive, after which an attempt counts as lost

# Serving
CHUNK_SECONDS = 2.0  # the most work that a lost engine costs a request. A router's work grows with the messages.
STREAM_SECONDS = 0.25  # replaces CHUNK_SECONDS while an agent reads along
MAX_OPEN_REQUESTS = 65536
_LATE_REQUEST_SECONDS = 0.2  # for requests that were sent before their client heard that the server is draining


class GenerationError(InstarError):
    """No server could finish a request."""


class ServerLost(GenerationError):
    """The server, or the connection to it, failed. The request itself may be sound."""


class Dispatcher:
    """The client's end of a hop: sends requests to the services of one role, and retries when a server fails.

    The actor must watch that role's heartbeats, and pass its incoming messages to `receive`.
    """

    def __init__(self, actor: Actor, role: Role) -> None:
        self._actor = actor
        self._role = role
        self._balancer = _LoadBalancer()
        self._attempts: dict[str, _Attempt] = {}  # the open ones, by request id
        self._watcher: asyncio.Task[None] | None = None
        self._sent = actor.counter("requests_sent", "Generation requests sent, by server", "to")
        self._retried = actor.counter("requests_retried", "Generation requests moved to another attempt")

    async def generate(
        self, request: Generate, only: str | None = None, on_tokens: Callable[[Tokens], object] | None = None
    ) -> Tokens:
        """Returns the whole reply that `stream` yields. `on_tokens` is called with each chunk as it arrives."""
        reply = Tokens(request.request_id, request.sampled)
        async with contextlib.aclosing(self.stream(request, only)) as chunks:
            async for chunk in chunks:
                reply.extend(chunk)
                if on_tokens:
                    on_tokens(chunk)
        _check_experts(request, reply)
        if request.sampling.cuts and not request.forced and len(reply.supports) != len(reply.token_ids):
            raise GenerationError("an engine did not return the support of every token")
        return reply

    async def stream(self, request: Generate, only: str | None = None) -> AsyncGenerator[Tokens, None]:
        """Yields the reply's chunks, from as many attempts as it takes. `only` is the id of the one server to use.

        Raises GenerationError when no server comes up in time, or too many attempts in a row fail.
        """
        progress = _Progress()
        while True:
            servers = await self._wait_for_servers(request, only)
            remainder = progress.remainder(request, reply_to=self._actor.id)
            server = self._balancer.choose(servers, remainder, avoid=progress.servers_to_avoid)
            try:
                async with contextlib.aclosing(self._attempt(server, remainder)) as chunks:
                    async for chunk in chunks:
                        progress.add_chunk(chunk)
                        yield msgspec.structs.replace(chunk, request_id=request.request_id)
                return
            except GenerationError as error:
                progress.add_failure(server.id, error)
                if progress.is_hopeless:
                    raise
                self._retried.inc()

    def receive(self, message: Message) -> None:
        """Takes a server's `Tokens` and `Working`, and ignores any other message."""
        if isinstance(message, Tokens):
            if attempt := self._attempts.get(message.request_id):
                attempt.silent_beats = 0
                attempt.chunks.put_nowait(message)
        elif isinstance(message, Working):
            for request_id in message.request_ids:
                if attempt := self._attempts.get(request_id):
                    attempt.silent_beats = 0

    async def _wait_for_servers(self, request: Generate, only: str | None) -> list[Heartbeat]:
        """Returns the servers that can serve the request, as soon as there is any."""

        def able_servers() -> list[Heartbeat]:
            servers = self._actor.roster.up(self._role)
            return [server for server in servers if only in (None, server.id) and _can_serve(server, request)]

        timeout = SERVER_WAIT_SECONDS if only is None else _NAMED_SERVER_WAIT_SECONDS
        try:
            return await self._actor.roster.wait_for(able_servers, timeout)
        except TimeoutError:
            raise GenerationError(f"no {only or self._role} could serve version {request.min_version}") from None

    async def _attempt(self, server: Heartbeat, request: Generate) -> AsyncGenerator[Tokens, None]:
        """Sends the request to one server and yields its chunks. Closing the generator cancels the request there."""
        if self._watcher is None:
            self._watcher = self._actor.spawn(self._watch_for_losses())
        attempt = _Attempt(server)
        self._attempts[request.request_id] = attempt
        self._balancer.load[server.id] += 1
        self._sent.labels(server.id).inc()
        next_offset = request.sampled
        finished = False
        try:
            await self._actor.send(server.id, request)
            while not finished:
                chunk = await attempt.chunks.get()
                if chunk is None:
                    raise ServerLost(f"{server.id} went silent")
                if chunk.error is not None:
                    raise GenerationError(chunk.error)
                if chunk.offset != next_offset:
                    raise ServerLost(f"tokens from {server.id} were lost on the way")
                next_offset += len(chunk.token_ids)
                finished = chunk.finish is not None
                yield chunk
        finally:
            del self._attempts[request.request_id]
            self._balancer.load[server.id] -= 1
            if not finished and self._actor.bus.connected:
                await self._actor.send(server.id, Cancel(request.request_id))

    async def _watch_for_losses(self) -> None:
        """Ends each attempt whose server is dead or silent. One timer serves all, since most of them only wait."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            connected = self._actor.bus.connected
            for attempt in self._attempts.values():
                if connected:  # while we are cut off, silence says nothing about the server
                    attempt.silent_beats += 1
                is_lost = attempt.silent_beats > SILENT_BEATS or not self._actor.roster.alive(attempt.server)
                if is_lost and attempt.chunks.empty():
                    attempt.chunks.put_nowait(None)


class _LoadBalancer:
    """The routing rule. It counts only its own client's requests, so clients need no shared state."""

    def __init__(self) -> None:
        self.load: Counter[str] = Counter()  # open attempts, by server id
        self._last_server: OrderedDict[str, str] = OrderedDict()  # by affinity key, least recently used first

    def choose(self, servers: list[Heartbeat], request: Generate, avoid: list[str]) -> Heartbeat:
        """Returns the server that last had this affinity key, for its prefix cache, or else the least loaded.

        A key leaves a server that is far busier than another. Servers in `avoid` are used only if there is no other.
        A retry goes back to its engine, which a new router knows only from the request.
        """
        affinity = request.affinity
        candidates = {server.id: server for server in servers if server.id not in avoid}
        if not candidates:
            candidates = {server.id: server for server in servers}
        least_loaded = min(candidates, key=lambda server_id: self.load[server_id])
        load_limit = _OVERLOAD_FACTOR * self.load[least_loaded] + _OVERLOAD_SLACK

        chosen = self._last_server.pop(affinity, None)
        if request.engine in candidates:
            chosen = request.engine
        elif chosen not in candidates or self.load[chosen] > load_limit:
            chosen = least_loaded
        if affinity:
            self._last_server[affinity] = chosen
            if len(self._last_server) > MAX_OPEN_REQUESTS:
                self._last_server.popitem(last=False)
        return candidates[chosen]


@dataclass
class _Progress:
    """What a request's attempts have brought so far, and how they have failed since the last chunk."""

    token_ids: list[int] = field(default_factory=list)
    expert_rows: int = 0
    engine: str = ""  # that has sampled the last chunk
    failed_servers: list[str] = field(default_factory=list)  # an id for each failed attempt
    errors: int = 0  # how many of those attempts the server answered with an error

    def add_chunk(self, chunk: Tokens) -> None:
        self.token_ids += chunk.token_ids
        self.engine = chunk.engine
        if chunk.experts is not None:
            self.expert_rows += len(chunk.experts)
        self.failed_servers = []
        self.errors = 0

    def add_failure(self, server_id: str, error: GenerationError) -> None:
        self.failed_servers.append(server_id)
        if not isinstance(error, ServerLost):
            self.errors += 1

    @property
    def servers_to_avoid(self) -> list[str]:
        """One loss is likely the bus's. A server that is still up then has the tokens that were lost."""
        return self.failed_servers if self.errors or len(self.failed_servers) > 1 else []

    @property
    def is_hopeless(self) -> bool:
        return self.errors == ATTEMPTS or len(self.failed_servers) == LOSSES

    def remainder(self, request: Generate, reply_to: str) -> Generate:
        """Returns a request for the rest of the reply. Its new id keeps an earlier attempt's late chunks out."""
        rest = request.after(self.token_ids, self.expert_rows)
        engine = self.engine or request.engine
        return msgspec.structs.replace(rest, request_id=uuid.uuid4().hex, reply_to=reply_to, engine=engine)


@dataclass
class _Attempt:
    """A request that is open at one server."""

    server: Heartbeat
    # None means that the server is lost. The request's max_tokens bounds the queue.
    chunks: asyncio.Queue[Tokens | None] = field(default_factory=asyncio.Queue)
    silent_beats: int = 0


def _can_serve(server: Heartbeat, request: Generate) -> bool:
    engine = server.engine
    if engine is None:  # a router takes any request
        return True
    return engine.frozen == request.frozen and engine.version is not None and engine.version >= request.min_version


def _check_experts(request: Generate, reply: Tokens) -> None:
    """Raises GenerationError if the request asked for experts, and the reply's are missing or cannot be real."""
    if request.experts_from is None:
        return
    inputs = len(request.token_ids) + len(reply.token_ids) - 1  # the last token is never an input
    if reply.experts is None or len(reply.experts) != inputs - request.experts_from:
        raise GenerationError("an engine did not return the experts of every input")
    in_order = np.sort(reply.experts, axis=-1)
    if (np.diff(in_order, axis=-1) == 0).any():  # such as a capture buffer left at zero
        raise GenerationError("an engine returned the same expert twice for one token and layer")


@dataclass(frozen=True)
class _OpenRequest:
    client_id: str
    task: asyncio.Task[None]


class Responder:
    """The server's end of a hop: runs `generate` for each request, and sends its chunks back to the client.

    With `coalesce`, chunks are joined into few messages. The actor must pass its incoming messages to `receive`.
    """

    def __init__(
        self, actor: Actor, generate: Callable[[Generate], AsyncGenerator[Tokens, None]], coalesce: bool
    ) -> None:
        self._actor = actor
        self._generate = generate
        self._coalesce = coalesce
        self._open: dict[str, _OpenRequest] = {}  # by request id
        self._keepalives: asyncio.Task[None] | None = None
        self._requests = actor.counter("requests", "Generation requests ended, by outcome", "outcome")
        self._tokens = actor.counter("generated_tokens", "Sampled tokens sent back")
        self._seconds = actor.histogram("request_seconds", "Time from a request's arrival to its last token")
        actor.gauge("open_requests", "Generation requests in hand").set_function(lambda: len(self._open))

    @property
    def busy(self) -> bool:
        """Whether any request is open."""
        return bool(self._open)

    def receive(self, message: Message) -> None:
        """Takes a client's `Generate` and `Cancel`, and ignores any other message."""
        if isinstance(message, Generate) and message.reply_to and message.request_id not in self._open:
            task = self._actor.spawn(self._respond(message))
            self._open[message.request_id] = _OpenRequest(message.reply_to, task)
            task.add_done_callback(lambda _: self._open.pop(message.request_id))
            if self._keepalives is None:
                self._keepalives = self._actor.spawn(self._send_keepalives())
        elif isinstance(message, Cancel) and message.request_id in self._open:
            self._open[message.request_id].task.cancel()

    async def drain(self) -> None:
        """Returns when the open requests, and any that were still on their way, have ended."""
        await asyncio.sleep(_LATE_REQUEST_SECONDS)
        while self._open:
            await asyncio.wait([request.task for request in self._open.values()])

    async def _respond(self, request: Generate) -> None:
        """Serves one request. An InstarError goes to the client as the last chunk, and the client may retry."""
        interval = self._send_interval(request)
        unsent = Tokens(request.request_id, request.sampled)
        started = time.monotonic()
        last_sent = started
        outcome = "cancelled"
        try:
            if len(self._open) > MAX_OPEN_REQUESTS:
                raise InstarError(f"{self._actor.id} has too many open requests")
            async with contextlib.aclosing(self._generate(request)) as chunks:
                async for chunk in chunks:
                    unsent.extend(chunk)
                    if unsent.finish or time.monotonic() - last_sent >= interval:
                        await self._actor.send(request.reply_to, unsent)
                        self._tokens.inc(len(unsent.token_ids))
                        unsent = Tokens(request.request_id, unsent.offset + len(unsent.token_ids))
                        last_sent = time.monotonic()
            outcome = "finished"
            self._seconds.observe(time.monotonic() - started)
        except InstarError as error:
            outcome = "failed"
            await self._actor.send(request.reply_to, Tokens(request.request_id, unsent.offset, error=str(error)))
        finally:
            self._requests.labels(outcome).inc()

    def _send_interval(self, request: Generate) -> float:
        """Returns the seconds for which chunks are collected into one message."""
        if not self._coalesce:
            return 0.0
        return STREAM_SECONDS if request.streams else CHUNK_SECONDS

    async def _send_keepalives(self) -> None:
        """Tells each client which of its requests are open, so that it does not take a long wait for a loss."""
        while True:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            by_client = defaultdict(list)
            for request_id, request in self._open.items():
                by_client[request.client_id].append(request_id)
            for client_id, request_ids in by_client.items():
                await self._actor.send(client_id, Working(request_ids))
