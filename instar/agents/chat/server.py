"""The loopback HTTP server that agents' SDKs talk to. One serves all episodes of a process."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import os
import resource
import secrets
import socket
import threading
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web

from instar.agents.chat.calls import Answer, ApiError, Event, Wire, openai_error
from instar.agents.chat.completions import Completions
from instar.agents.chat.messages import AnthropicMessages, anthropic_error
from instar.agents.chat.responses import Responses
from instar.agents.chat.session import Session
from instar.agents.runner import Rollout
from instar.tokens.replies import Piece
from instar_protocol.errors import InstarError, describe
from instar_protocol.seeds import derive_seed

log = logging.getLogger("instar.chat")

MAX_REQUEST_BYTES = 64 * 2**20
MAX_NESTING = 100
_HOST = "127.0.0.1"


@dataclass
class _Attempts:
    """Those at one request body. Each gives its answer and its prompt's length, or None if undelivered."""

    last: "asyncio.Future[tuple[Answer, int] | None] | None" = None
    broken: int = 0  # that no retry has followed yet


@dataclass
class _Open:
    session: Session
    attempts: dict[bytes, _Attempts] = field(default_factory=dict)


class ChatServer:
    """It has a thread of its own, so that an agent may call it with a client that blocks."""

    def __init__(self) -> None:
        self._episodes: dict[str, _Open] = {}
        self._loop = asyncio.new_event_loop()
        listener = socket.create_server((_HOST, 0), backlog=4096)
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, name="chat", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._listen(listener), self._loop).result(30)

    @contextlib.asynccontextmanager
    async def session(self, rollout: Rollout) -> AsyncIterator[Session]:
        """Once the block has ended, the session's URL is dead and its history no longer changes."""
        session = Session(rollout)
        self._episodes[session.token] = _Open(session)
        try:
            yield session
        finally:
            await asyncio.shield(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._end(session), self._loop)))

    async def _end(self, session: Session) -> None:
        del self._episodes[session.token]
        for request in session.requests:
            request.cancel()

    async def _listen(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        token, _, route = request.path.removeprefix("/").partition("/v1/")
        anthropic = route.startswith("messages") or "anthropic-version" in request.headers
        try:
            episode, task = self._authorize(request, token), asyncio.current_task()
            assert task is not None
            episode.session.requests.add(task)
            try:
                return await _route(request, route.rstrip("/"), episode)
            finally:
                episode.session.requests.discard(task)
        except ConnectionError:  # nobody is left to tell
            return web.Response(status=499)
        except Exception as error:
            problem = _as_api_error(error)
            body = anthropic_error(problem) if anthropic else openai_error(problem)
            return _json(body, problem.status, {"x-should-retry": "false"})

    def _authorize(self, request: web.Request, token: str) -> _Open:
        if (episode := self._episodes.get(token)) is None:
            raise ApiError("no episode has this URL, or it has ended", status=404)
        keys = (request.headers.get("x-api-key", ""), request.headers.get("authorization", "").removeprefix("Bearer "))
        if not any(key.isascii() and secrets.compare_digest(key, episode.session.key) for key in keys):
            raise ApiError("the API key must be the episode's ctx.api_key", status=401, code="invalid_api_key")
        return episode


@functools.cache
def shared_server() -> ChatServer:
    # Or SDKs would send each call, and its key, to the user's proxy.
    direct = [host for name in ("no_proxy", "NO_PROXY") for host in os.environ.get(name, "").split(",") if host]
    hosts = "*" if "*" in direct else ",".join(dict.fromkeys([*direct, _HOST]))
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = hosts
    with contextlib.suppress(ValueError, OSError):  # each open call takes two sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return ChatServer()


async def _route(request: web.Request, route: str, episode: _Open) -> web.StreamResponse:
    session = episode.session
    wires: dict[str, Callable[[Any], Wire]] = {
        "chat/completions": Completions,
        "responses": lambda body: Responses(body, session.responses),
        "messages": AnthropicMessages,
        "messages/count_tokens": AnthropicMessages,
    }
    if request.method == "GET" and route == "models":
        listing = [_model(name, session) for name in session.models]
        ends = {"first_id": session.models[0], "last_id": session.models[-1]}
        return _json({"object": "list", "data": listing, "has_more": False, **ends})
    if request.method == "GET" and route.startswith("models/"):
        return _json(_model(route.removeprefix("models/"), session))
    if request.method != "POST" or route not in wires:
        raise ApiError(f"there is no route {request.method} /v1/{route:.100}", status=404)
    data = await request.read()
    wire = await asyncio.to_thread(lambda: wires[route](_parse(data)))
    if route == "messages/count_tokens":
        return _json({"input_tokens": (await asyncio.to_thread(session.prepare, wire.call)).context.length})

    digest = hashlib.blake2b(route.encode() + data).digest()
    attempts, output = episode.attempts.setdefault(digest, _Attempts()), _Output(request, wire)
    retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # both SDKs count their attempts there
    # If no attempt broke off on our side, the client has lost an answer that we sent, or are about to send.
    repeats = wire.call.seed is not None or (retry and not attempts.broken)
    if repeats and attempts.last and (earlier := await asyncio.shield(attempts.last)):
        await output.begin(earlier[0].id, earlier[1])
        return await output.end(earlier[0], earlier[0].reply.pieces, lambda: None)
    attempts.broken -= retry and attempts.broken > 0
    attempt = attempts.last = asyncio.get_running_loop().create_future()
    try:
        seed = None if wire.call.seed is None else derive_seed(digest)
        return await _answer(session, output, seed, attempt.set_result)
    finally:
        if not attempt.done():
            attempts.broken += 1
            attempt.set_result(None)


async def _answer(
    session: Session, output: "_Output", seed: int | None, on_delivery: Callable[[tuple[Answer, int]], None]
) -> web.StreamResponse:
    prepared = await asyncio.to_thread(session.prepare, output.wire.call)
    session.admit(prepared)
    answer_id, delivered = uuid.uuid4().hex, False

    def deliver() -> None:
        nonlocal delivered
        delivered = True
        record()
        on_delivery((answer, prepared.context.length))

    try:
        await output.begin(answer_id, prepared.context.length)
        answer, rest, record = await session.sample(prepared, answer_id, seed, output.more)
        return await output.end(answer, rest, deliver)
    except ApiError as error:
        return await output.break_off(error)
    finally:
        if not delivered:
            session.withdraw(prepared)


class _Output:
    """An answer on its way out: as server-sent events, or else whole at the end."""

    def __init__(self, request: web.Request, wire: Wire) -> None:
        self.wire = wire
        self._request = request
        self._stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def begin(self, answer_id: str, prompt_tokens: int) -> None:
        events = self.wire.begin(answer_id, prompt_tokens)
        if self.wire.call.stream:
            await self._stream.prepare(self._request)
            await self._stream.write(_encode(events))

    async def more(self, pieces: list[Piece]) -> None:
        if pieces:
            await self._stream.write(_encode([event for piece in pieces for event in self.wire.more(piece)]))

    async def end(self, answer: Answer, rest: list[Piece], deliver: Callable[[], None]) -> web.StreamResponse:
        """`deliver` runs just before the last write, so the client's next request finds this one."""
        if self._request.transport is None or self._request.transport.is_closing():
            raise ConnectionError
        if not self.wire.call.stream:
            response = _json(self.wire.whole(answer))
            deliver()
            return response
        data = _encode([*(event for piece in rest for event in self.wire.more(piece)), *self.wire.end(answer)])
        deliver()
        await self._stream.write_eof(data)
        return self._stream

    async def break_off(self, error: ApiError) -> web.StreamResponse:
        if not self.wire.call.stream:
            raise error
        await self._stream.write_eof(_encode([self.wire.broke_off(error)]))
        return self._stream


def _parse(data: bytes) -> Any:
    too_deep = ApiError(f"the request is nested more than {MAX_NESTING} levels deep")
    try:
        body = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the request is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    level = [body]
    for _ in range(MAX_NESTING):
        nested = (item for item in level if isinstance(item, dict | list))
        containers = (item.values() if isinstance(item, dict) else item for item in nested)
        level = [item for container in containers for item in container if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return body


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return ApiError(f"the request has more than {MAX_REQUEST_BYTES} bytes", status=413)
    if isinstance(error, InstarError):
        return error if isinstance(error, ApiError) else ApiError(str(error))
    log.error("a request failed", exc_info=error)
    return ApiError(describe(error), status=500)


def _model(name: str, session: Session) -> dict[str, Any]:
    """With the fields of both SDKs' model types."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "instar"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return openai | anthropic | {"max_input_tokens": session.rollout.max_length - 1}


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def _encode(events: list[Event]) -> bytes:
    def one(event: Event) -> bytes:
        if isinstance(event, str):
            return f"data: {event}\n\n".encode()
        name = f"event: {event['type']}\n" if "type" in event else ""
        return name.encode() + b"data: " + msgspec.json.encode(event) + b"\n\n"

    return b"".join(map(one, events))
