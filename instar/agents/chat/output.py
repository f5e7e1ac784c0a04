"""Writes an answer to the client: as server-sent events, or else whole at the end."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from instar.agents.chat.calls import Answer, ApiAdapter, ApiError, Event
from instar.tokens.replies import Piece

# Anthropic's SDK gives up on a stream that is silent for 300 seconds. Both SDKs wait 600 for any other answer.
STREAM_KEEP_ALIVE_SECONDS = 5.0
WHOLE_KEEP_ALIVE_SECONDS = 240.0  # late, since the first one fixes the status at 200

_JSON_TYPE = "application/json"
_STREAM_COMMENT = b": waiting\n\n"
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class Output:
    """One answer on its way out, in the form of the request's API.

    The end takes two steps, `encode_end` and `send_end`, so that the caller can record the reply between them.
    """

    def __init__(self, request: web.Request, adapter: ApiAdapter) -> None:
        self._request = request
        self._adapter = adapter
        self._streams = adapter.call.stream
        self._response = web.StreamResponse(headers=_STREAM_HEADERS if self._streams else {"Content-Type": _JSON_TYPE})
        self._has_begun = False

    @property
    def has_sent_status(self) -> bool:
        """Whether the status 200 has gone out. From then on, only `send_error` can report an error."""
        return self._response.prepared

    @contextlib.contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Keeps the client from timing out while the block waits, as for an engine or for the end of a tool call."""
        sending = asyncio.create_task(self._send_keep_alives())
        try:
            yield
        finally:
            sending.cancel()

    async def begin(self, answer_id: str, prompt_tokens: int) -> None:
        """Starts the answer. A stream's headers and first events go out now."""
        events = self._adapter.begin(answer_id, prompt_tokens)
        self._has_begun = True
        if self._streams:
            await self._write(_encode_events(events))

    async def send_pieces(self, pieces: list[Piece], choice: int) -> None:
        """Streams more text or reasoning of one of the call's replies."""
        if pieces:
            await self._write(_encode_events(self._piece_events(pieces, choice)))

    def encode_end(self, answers: list[Answer], unsent: list[list[Piece]]) -> bytes:
        """Returns all that is left to send of each reply. Raises ConnectionError if the client has hung up."""
        transport = self._request.transport
        if transport is None or transport.is_closing():
            raise ConnectionError
        if not self._streams:
            return msgspec.json.encode(self._adapter.response_body(answers))
        events = []
        for choice, pieces in enumerate(unsent):
            events += self._piece_events(pieces, choice)
        events += self._adapter.end_events(answers)
        return _encode_events(events)

    async def send_end(self, data: bytes) -> web.StreamResponse:
        """Sends what `encode_end` made, and returns the response for aiohttp."""
        if not self.has_sent_status:
            return web.Response(body=data, content_type=_JSON_TYPE)
        await self._response.write_eof(data)
        return self._response

    async def send_error(self, error: ApiError) -> web.StreamResponse:
        """Ends an answer whose status has gone out: a stream with an error event, and any other by hanging up."""
        if self._streams:
            return await self.send_end(_encode_event(self._adapter.error_event(error)))
        if transport := self._request.transport:
            transport.abort()  # an SDK would take any whole body for a reply
        return self._response

    async def _send_keep_alives(self) -> None:
        with contextlib.suppress(ConnectionError):  # aiohttp cancels the request whose client has left
            while True:
                await asyncio.sleep(STREAM_KEEP_ALIVE_SECONDS if self._streams else WHOLE_KEEP_ALIVE_SECONDS)
                await self._write(self._encode_keep_alive())

    def _encode_keep_alive(self) -> bytes:
        if not self._streams:
            return b" "  # JSON may start with white space
        if not self._has_begun:
            return _STREAM_COMMENT
        return _encode_event(self._adapter.keep_alive_event())  # a client that times its events skips comments

    async def _write(self, data: bytes) -> None:
        await self._response.prepare(self._request)  # sends the status and headers, the first time
        await self._response.write(data)

    def _piece_events(self, pieces: list[Piece], choice: int) -> list[Event]:
        events = []
        for piece in pieces:
            events += self._adapter.piece_events(piece, choice)
        return events


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    """Returns a response with a JSON body."""
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type=_JSON_TYPE)


def _encode_events(events: list[Event]) -> bytes:
    return b"".join(_encode_event(event) for event in events)


def _encode_event(event: Event) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    data = b"data: " + msgspec.json.encode(event) + b"\n\n"
    if "type" in event:
        return f"event: {event['type']}\n".encode() + data
    return data
