"""The messages between a pool and one of its workers, and the socket pair that carries them.

A field of type `bytes` is a message of the bus, in the encoding of instar_protocol.codec.
"""

import asyncio
import socket
import struct

import msgspec

from instar.agents.transcript import Outcome, Side, Transcript
from instar_protocol.codec import decode, encode
from instar_protocol.messages import FailedEpisode, Group, JournalRecord, Prompt

PULSE_SECONDS = 0.5
STOP_SECONDS = 5  # from the end of its link, for a worker to close its environments and exit
NO_EPISODE = 0  # the numbers of episodes start at 1
_LENGTH = struct.Struct("<Q")  # comes before each message


class LinkMessage(msgspec.Struct, tag=True):
    """The base of the link's messages. The pool numbers the episodes, and each worker numbers its requests."""


class PackedSides(msgspec.Struct):
    """The outcome of an episode, or of scoring a group, as it travels over the link."""

    group: bytes  # a `Group` with each side's episode, or else with the one failure
    transcripts: bytes  # as JSON, which can carry any integer that a model writes into a tool call

    @classmethod
    def of(cls, outcome: Outcome) -> "PackedSides":
        """Packs an outcome."""
        sides = outcome if isinstance(outcome, list) else []
        failed = [outcome] if isinstance(outcome, FailedEpisode) else []
        group = Group("", "train", Prompt(""), [side.episode for side in sides], failed)
        return cls(encode(group), msgspec.json.encode([side.transcript for side in sides]))

    def unpack(self) -> Outcome:
        """Returns the outcome."""
        group = decode(self.group)
        assert isinstance(group, Group)
        if group.failed:
            return group.failed[0]
        transcripts = msgspec.json.decode(self.transcripts, type=list[Transcript])
        return [Side(*pair) for pair in zip(group.episodes, transcripts, strict=True)]


class EarlierRecords(msgspec.Struct):
    """An episode's journal so far. An episode that has none, not even an empty one, records nothing."""

    records: list[bytes]  # each a `JournalRecord`
    setup: int  # for new records


class PlayEpisode(LinkMessage):
    """Pool to worker: play the episode at this `index` of the `Task`."""

    episode_number: int
    task: bytes
    index: int
    journal: EarlierRecords | None = None


class ScoreGroup(LinkMessage):
    """Pool to worker: call the reward functions that take a group. The pool treats this like one more episode."""

    episode_number: int
    task: bytes
    index: int  # beyond those of the task's episodes
    sides: PackedSides
    journal: EarlierRecords | None = None


class StopEpisode(LinkMessage):
    """Pool to worker: cancel this episode."""

    episode_number: int


class Reply(LinkMessage):
    """Pool to worker: `Tokens` for a request. They are the `whole` reply, or a chunk for an agent that streams.

    If the pool has stored the reply, `tokens` is that `JournalRecord`, which saves encoding them again.
    """

    request_number: int
    tokens: bytes
    whole: bool = False


class Recorded(LinkMessage):
    """Pool to worker: the answer to `Record`. The episode may go on."""

    request_number: int


class Ready(LinkMessage):
    """Worker to pool: the agent has loaded, or has failed to load with this `error`."""

    error: str | None = None
    scores_groups: bool = False  # whether any reward function takes a whole group


class Pulse(LinkMessage):
    """Worker to pool, every PULSE_SECONDS: whether the agents' event loop is running freely.

    Attributes:
        blocked_seconds: For how long the loop has been blocked.
        blocking_episode: The number of the episode that blocks the loop, or NO_EPISODE if that is not known.
        stack: Where in the code that episode is.
    """

    blocked_seconds: float = 0.0
    blocking_episode: int = NO_EPISODE
    stack: str = ""


class EpisodeEnded(LinkMessage):
    """Worker to pool: the outcome of a `PlayEpisode` or a `ScoreGroup`."""

    episode_number: int
    sides: PackedSides


class Request(LinkMessage):
    """Worker to pool: send this `Generate` to a router. With a `record`, put the reply into that, and store it."""

    request_number: int
    episode_number: int
    generate: bytes
    record: JournalRecord | None


class CancelRequest(LinkMessage):
    """Worker to pool: this request's reply is no longer wanted."""

    request_number: int


class Record(LinkMessage):
    """Worker to pool: add this `JournalRecord`, which has a result, to the episode's journal."""

    request_number: int
    episode_number: int
    record: bytes


_ToWorker = PlayEpisode | ScoreGroup | StopEpisode | Reply | Recorded
_ToPool = Ready | Pulse | EpisodeEnded | Request | CancelRequest | Record
_decoder = msgspec.msgpack.Decoder(_ToWorker | _ToPool)


class Link:
    """One end of the socket pair."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> "Link":
        """Returns a link over this socket, for use on the running event loop."""
        reader, writer = await asyncio.open_connection(sock=end)
        return cls(reader, writer)

    def send(self, message: LinkMessage) -> None:
        """Queues a message, and never waits. The number of open episodes bounds what can be in the queue."""
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(_LENGTH.pack(len(data)) + data)

    async def receive(self) -> LinkMessage | None:
        """Returns the next message, or None once the other end has gone."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return _decoder.decode(await self._reader.readexactly(length))
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        """Closes the socket at once, and drops what was not yet sent."""
        self._writer.transport.abort()
