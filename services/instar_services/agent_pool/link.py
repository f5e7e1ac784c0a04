"""What a pool and one of its workers say to each other, over a socket pair."""

import asyncio
import socket
import struct

import msgspec

_LENGTH = struct.Struct("<Q")


class Note(msgspec.Struct, tag=True):
    number: int = 0  # of the episode, or of the request


class Ready(Note):
    error: str | None = None


class Pulse(Note):
    """`number` is the episode that holds the agents' loop, or 0 if that is not known."""

    blocked_seconds: float = 0.0
    stack: str = ""


class Play(Note):
    task: bytes = b""
    index: int = 0


class Played(Note):
    group: bytes = b""  # with just this episode


class Ask(Note):
    request: bytes = b""


class Sampled(Note):
    tokens: bytes = b""
    whole: bool = False


class Stop(Note):
    """From the pool it ends an episode, and from the worker a request."""


class Link:
    _decoder = msgspec.msgpack.Decoder(Ready | Pulse | Play | Played | Ask | Sampled | Stop)

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, note: Note) -> None:
        """The open episodes bound what can be waiting here."""
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(note)
            self._writer.write(_LENGTH.pack(len(data)) + data)

    async def receive(self) -> Note | None:
        """None once the other end has gone."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()
