"""Writes an answer to the client: as server-sent events, or else whole at the end."""

from typing import Any

import msgspec
from aiohttp import web

from instar.agents.chat.calls import Answer, ApiAdapter, ApiError, Event
from instar.tokens.replies import Piece

_JSON_TYPE = "application/json"
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class Output:
    """One answer on its way out, in the form of the request's API.

    The end takes two steps, `encode_end` and `send_end`, so that the caller can record the reply between them.
    """

    def __init__(self, request: web.Request, adapter: ApiAdapter) -> None:
        self._request = request
        self._adapter = adapter
        self._streams = adapter.call.stream
        self._stream = web.StreamResponse(headers=_STREAM_HEADERS)

    async def begin(self, answer_id: str, prompt_tokens: int) -> None:
        """Starts the answer. A stream's headers and first events go out now."""
        events = self._adapter.begin(answer_id, prompt_tokens)
        if self._streams:
            await self._stream.prepare(self._request)
            await self._stream.write(_encode_events(events))

    async def send_pieces(self, pieces: list[Piece]) -> None:
        """Streams more text or reasoning."""
        if pieces:
            await self._stream.write(_encode_events(self._piece_events(pieces)))

    def encode_end(self, answer: Answer, unsent: list[Piece]) -> bytes:
        """Returns all that is left to send. Raises ConnectionError if the client has hung up."""
        transport = self._request.transport
        if transport is None or transport.is_closing():
            raise ConnectionError
        if not self._streams:
            return msgspec.json.encode(self._adapter.response_body(answer))
        events = self._piece_events(unsent)
        events += self._adapter.end_events(answer)
        return _encode_events(events)

    async def send_end(self, data: bytes) -> web.StreamResponse:
        """Sends what `encode_end` made, and returns the response for aiohttp."""
        if not self._streams:
            return web.Response(body=data, content_type=_JSON_TYPE)
        await self._stream.write_eof(data)
        return self._stream

    async def send_error(self, error: ApiError) -> web.StreamResponse:
        """Ends a stream with an error event. Without a stream no status has gone out yet, so it raises the error."""
        if not self._streams:
            raise error
        return await self.send_end(_encode_event(self._adapter.error_event(error)))

    def _piece_events(self, pieces: list[Piece]) -> list[Event]:
        events = []
        for piece in pieces:
            events += self._adapter.piece_events(piece)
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
