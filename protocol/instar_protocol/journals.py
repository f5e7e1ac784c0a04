"""The journals of a run's tasks, as the bus stores them: one stream, with a subject for each journal.

A large record is cut into pieces, and does not go by reference. So purging a subject leaves nothing behind.
"""

import contextlib
import functools
import secrets
import time
from collections import defaultdict
from collections.abc import Callable

import nats.js.errors
from nats.js.api import RawStreamMsg

from instar_protocol.bus import Bus

_PIECE_HEADER = "Instar-Piece"  # "RECORD NUMBER COUNT", on each piece of a record that has several


class JournalStore:
    """Appends records to journals, and reads them back. A record is an encoded `JournalRecord`."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._stream = bus.subjects.store("journals")

    async def append(self, journal: str, record: bytes) -> None:
        """Stores a record, and retries through an outage. A retry may store it twice."""
        size = self._bus.max_payload // 2  # the server returns a stored message in base64
        starts = range(0, len(record), size)
        record_id = secrets.token_hex(8)
        for number, start in enumerate(starts):
            headers = {_PIECE_HEADER: f"{record_id} {number} {len(starts)}"} if len(starts) > 1 else None
            publish = functools.partial(self._publish, journal, record[start : start + size], headers)
            await self._bus.insist_on_stores(publish, "store a journal")

    async def read(self, journal: str) -> list[bytes]:
        """Returns a journal's records, oldest first. One that its writer left unfinished is not among them."""
        records = []
        pieces = defaultdict[str, dict[int, bytes]](dict)  # by record, and then by number
        position = 1
        while message := await self._bus.insist(functools.partial(self._next, journal, position), "read a journal"):
            assert message.seq is not None
            position = message.seq + 1
            if _PIECE_HEADER not in (message.headers or {}):
                records.append(message.data or b"")
                continue
            assert message.headers
            record_id, number, count = message.headers[_PIECE_HEADER].split()
            pieces[record_id][int(number)] = message.data or b""
            if len(pieces[record_id]) == int(count):
                records.append(b"".join(data for _, data in sorted(pieces.pop(record_id).items())))
        return records

    async def append_quickly(self, journal: str, record: bytes) -> bool:
        """Sends a record with no wait for an answer, so an outage may lose it. Returns whether it was sent."""
        if not self._bus.connected or len(record) > self._bus.max_payload // 2:
            return False
        await self._bus.publish_bytes(self._bus.subjects.journal(journal), record)
        return True

    async def _publish(self, journal: str, data: bytes, headers: dict[str, str] | None) -> None:
        if not self._bus.connected:  # nats-py would keep a copy of each attempt for the next server
            raise ConnectionError("it is not connected")
        await self._bus.jetstream.publish(self._bus.subjects.journal(journal), data, headers=headers)

    async def _next(self, journal: str, position: int) -> RawStreamMsg | None:
        with contextlib.suppress(nats.js.errors.NotFoundError):
            subject = self._bus.subjects.journal(journal)
            return await self._bus.jetstream.get_msg(self._stream, position, subject, next=True)
        return None


class JournalSweeper:
    """Removes the journals that are no longer needed.

    To purge one subject, the server rewrites each block that has it, which takes milliseconds. So the stream is cut
    from its old end, up to the oldest open journal, and only what that leaves for long is purged by subject.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._stream = bus.subjects.store("journals")
        self._created: object = None  # the stream's, which is another after a loss of the store
        self._last_position = 0  # of the stream, at the last sweep
        self._begins_after: dict[str, int] = {}  # by journal, a position before its first record
        self._closed_at: dict[str, float] = {}

    async def sweep(self, is_open: Callable[[str], bool], grace_seconds: float) -> None:
        """Removes at least the journals that have been closed for so long. Raises one of OUTAGE_ERRORS in an outage."""
        jetstream = self._bus.jetstream
        subjects = self._bus.subjects
        last_position = (await jetstream.stream_info(self._stream)).state.last_seq  # before the names, which may grow
        info = await jetstream.stream_info(self._stream, subjects.journal("*"))
        if info.created != self._created:
            self._created = info.created
            self._last_position = 0
            self._begins_after = {}
        names = [subject.rpartition(".")[2] for subject in info.state.subjects or ()]
        now = time.monotonic()
        self._begins_after = {name: self._begins_after.get(name, self._last_position) for name in names}
        self._closed_at = {name: self._closed_at.get(name, now) for name in names if not is_open(name)}
        self._last_position = last_position

        open_after = [position for name, position in self._begins_after.items() if name not in self._closed_at]
        if last_unneeded := min(open_after, default=last_position):
            await jetstream.purge_stream(self._stream, seq=last_unneeded + 1)
        for name, closed_at in self._closed_at.items():
            if now - closed_at >= grace_seconds:
                await jetstream.purge_stream(self._stream, subject=subjects.journal(name))
