"""The loopback HTTP server that agents' SDKs talk to. One server serves all episodes of a process."""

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
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web

from instar.agents.chat.anthropic_messages import MessagesAdapter, anthropic_error
from instar.agents.chat.calls import ApiAdapter, ApiError, Call
from instar.agents.chat.openai_common import openai_error
from instar.agents.chat.openai_completions import CompletionsAdapter
from instar.agents.chat.openai_responses import ResponsesAdapter
from instar.agents.chat.output import Output, json_response
from instar.agents.chat.retries import Attempt
from instar.agents.chat.session import Session
from instar.agents.runner import Rollout
from instar_protocol.errors import InstarError, describe
from instar_protocol.seeds import derive_seed

log = logging.getLogger("instar.chat")

MAX_REQUEST_BYTES = 64 * 2**20
MAX_NESTING = 100  # levels of a request's JSON

_HOST = "127.0.0.1"
_BACKLOG = 4096  # all of a worker's episodes may connect at once
_START_SECONDS = 30
_POST_ROUTES = ("chat/completions", "responses", "messages", "messages/count_tokens")
_RETRY_COUNT_HEADER = "x-stainless-retry-count"  # both SDKs count their attempts there
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for that


class ChatServer:
    """Serves OpenAI's and Anthropic's APIs at `url`/TOKEN/v1/, where each episode has a token of its own.

    The server has its own thread and event loop, so that an agent may call it with a client that blocks.
    """

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}  # by token
        self._players_lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        listener = socket.create_server((_HOST, 0), backlog=_BACKLOG)
        _, port = listener.getsockname()
        self.url = f"http://{_HOST}:{port}"
        threading.Thread(target=self._loop.run_forever, name="chat", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._listen(listener), self._loop).result(_START_SECONDS)

    @contextlib.asynccontextmanager
    async def session(self, rollout: Rollout, *, plays: bool = False) -> AsyncIterator[Session]:
        """Serves an episode's agent if `plays`, and else a reward function.

        Once the block has ended, the session's URL is dead and its history no longer changes.
        """
        session = Session(rollout, plays)
        self._sessions[session.token] = session
        try:
            yield session
        finally:
            ending = asyncio.run_coroutine_threadsafe(self._end(session), self._loop)
            await asyncio.shield(asyncio.wrap_future(ending))

    def add_player(self, episode: Session, name: str, model: str | None) -> Session:
        """Returns the session of one of an episode's players, and opens it if it is new. Any thread may call."""
        with self._players_lock:
            if episode.token not in self._sessions:
                raise InstarError("ctx.player() came after its episode had ended")
            if name not in episode.players:
                episode.players[name] = Session(episode.rollout, episode.plays, model, episode)
                self._sessions[episode.players[name].token] = episode.players[name]
            return episode.players[name]

    async def _end(self, episode: Session) -> None:
        with self._players_lock:
            for session in (episode, *episode.players.values()):
                del self._sessions[session.token]
                for request in session.requests:
                    request.cancel()

    async def _listen(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        """Handles any request, and writes any error in the form that the client's SDK reads."""
        token, _, route = request.path.removeprefix("/").partition("/v1/")
        try:
            session = self._authorize(request, token)
            task = asyncio.current_task()
            assert task is not None
            session.requests.add(task)
            try:
                return await _route(request, route.rstrip("/"), session)
            finally:
                session.requests.discard(task)
        except ConnectionError:  # nobody is left to tell
            return web.Response(status=_CLIENT_CLOSED_REQUEST)
        except Exception as error:
            api_error = _as_api_error(error)
            is_anthropic = route.startswith("messages") or "anthropic-version" in request.headers
            body = anthropic_error(api_error) if is_anthropic else openai_error(api_error)
            return json_response(body, api_error.status, {"x-should-retry": "false"})

    def _authorize(self, request: web.Request, token: str) -> Session:
        """Returns the session of the URL's token, if the request has that session's key."""
        session = self._sessions.get(token)
        if session is None:
            raise ApiError("no episode has this URL, or it has ended", status=404)
        anthropic_key = request.headers.get("x-api-key", "")
        openai_key = request.headers.get("authorization", "").removeprefix("Bearer ")
        for key in (anthropic_key, openai_key):
            if key.isascii() and secrets.compare_digest(key, session.key):  # compare_digest raises on other text
                return session
        raise ApiError("the API key must be the episode's ctx.api_key", status=401, code="invalid_api_key")


@functools.cache
def shared_server() -> ChatServer:
    """Returns this process's server. The first call starts it."""
    _exempt_from_proxies()
    with contextlib.suppress(ValueError, OSError):  # each open call takes two sockets
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return ChatServer()


def _exempt_from_proxies() -> None:
    """Keeps SDKs from sending each call, and its key, to the user's proxy."""
    names = ("no_proxy", "NO_PROXY")
    hosts = []
    for name in names:
        hosts += os.environ.get(name, "").split(",")
    hosts.append(_HOST)
    distinct = [host for host in dict.fromkeys(hosts) if host]
    for name in names:
        os.environ[name] = "*" if "*" in distinct else ",".join(distinct)


async def _route(request: web.Request, route: str, session: Session) -> web.StreamResponse:
    """Answers a request for a route below /v1/."""
    if request.method == "GET" and route == "models":
        return json_response(_describe_models(session))
    if request.method == "GET" and route.startswith("models/"):
        return json_response(_describe_model(route.removeprefix("models/"), session))
    if request.method != "POST" or route not in _POST_ROUTES:
        raise ApiError(f"there is no route {request.method} /v1/{route:.100}", status=404)

    session.note_request()
    data = await request.read()
    adapter = await asyncio.to_thread(_read_request, route, data, session)
    session.override(adapter.call)
    if route == "messages/count_tokens":
        prepared = await asyncio.to_thread(session.prepare, adapter.call)
        return json_response({"input_tokens": prepared.context.length})

    output = Output(request, adapter)
    digest = hashlib.blake2b(route.encode() + data).digest()
    is_retry = request.headers.get(_RETRY_COUNT_HEADER, "0") != "0"
    try:
        return await _repeat_or_answer(session, adapter.call, digest, is_retry, output)
    except Exception as error:
        if isinstance(error, ConnectionError) or not output.has_sent_status:
            raise
        return await output.send_error(_as_api_error(error))


async def _repeat_or_answer(
    session: Session, call: Call, digest: bytes, is_retry: bool, output: Output
) -> web.StreamResponse:
    """Sends an earlier answer again if the request with this digest must get that, and else a new one."""
    attempts = session.attempts[digest]
    has_seed = call.seed is not None
    with output.keep_alive():
        earlier = await attempts.answer_to_repeat(is_retry=is_retry, has_seed=has_seed)
    if earlier is not None:
        await output.begin(earlier[0].id, earlier[0].prompt_tokens)
        session.note_delivery(call, earlier)
        return await output.send_end(output.encode_end(earlier, [answer.reply.pieces for answer in earlier]))
    with attempts.new_attempt(is_retry=is_retry) as attempt:
        seed = derive_seed(digest) if has_seed else None
        return await _answer(session, call, seed, output, attempt)


async def _answer(
    session: Session, call: Call, seed: int | None, output: Output, attempt: Attempt
) -> web.StreamResponse:
    """Samples the replies and sends them. They enter the token tree only if the client is still there at the end."""
    prepared = await asyncio.to_thread(session.prepare, call)
    session.admit(prepared)
    answer_id = uuid.uuid4().hex
    delivered = False
    try:
        await output.begin(answer_id, prepared.context.length)
        with output.keep_alive():
            sampled = await session.sample(prepared, answer_id, seed, output)
        answers = [each.answer for each in sampled]
        last_bytes = output.encode_end(answers, [each.unsent for each in sampled])
        # The replies are recorded before the last write, so that the client's next request finds them.
        delivered = True
        session.record(prepared, sampled)
        session.note_delivery(call, answers)
        attempt.set_result(answers)
        return await output.send_end(last_bytes)
    finally:
        if not delivered:
            session.withdraw(prepared)


def _read_request(route: str, data: bytes, session: Session) -> ApiAdapter:
    """Returns the adapter of the route's API, with the request read into its `call`."""
    body = _parse_json(data)
    if route == "chat/completions":
        return CompletionsAdapter(body)
    if route == "responses":
        return ResponsesAdapter(body, session.responses)
    return MessagesAdapter(body)


def _parse_json(data: bytes) -> Any:
    too_deep = ApiError(f"the request is nested more than {MAX_NESTING} levels deep")
    try:
        body = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the request is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None

    level = [body]
    for _ in range(MAX_NESTING):
        level = _containers_in(level)
        if not level:
            return body
    raise too_deep


def _containers_in(values: list[Any]) -> list[Any]:
    """Returns the dicts and lists that lie one level down in these JSON values."""
    children: list[Any] = []
    for value in values:
        if isinstance(value, dict):
            children += value.values()
        elif isinstance(value, list):
            children += value
    return [child for child in children if isinstance(child, dict | list)]


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InstarError):
        return ApiError(str(error))
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return ApiError(f"the request has more than {MAX_REQUEST_BYTES} bytes", status=413)
    log.error("a request failed", exc_info=error)
    return ApiError(describe(error), status=500)


def _describe_models(session: Session) -> dict[str, Any]:
    """Returns the list of models, with the fields of both SDKs' pages."""
    return {
        "object": "list",
        "data": [_describe_model(name, session) for name in session.models],
        "has_more": False,
        "first_id": session.models[0],
        "last_id": session.models[-1],
    }


def _describe_model(name: str, session: Session) -> dict[str, Any]:
    """Returns a model's entry, with the fields of both SDKs' model types."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "instar"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return openai | anthropic | {"max_input_tokens": session.rollout.max_length - 1}
