"""Reads the log on a run's bus: the stream of trajectories."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Coroutine, Sequence
from datetime import datetime
from threading import Thread
from typing import Any, TypeVar

import nats.errors
import nats.js.errors
from nats.js.api import StreamState
from nats.js.kv import KeyValue

from instar.records.logs import Entry
from instar_protocol.access import BusAddress
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError, describe
from instar_protocol.messages import Heartbeat, Message

log = logging.getLogger("instar.records")
T = TypeVar("T")

_SILENT_SECONDS = 60.0  # without a trainer's heartbeat, after which a run counts as over
_CLOSE_SECONDS = 10


class BusLog:
    """A `Log` whose positions are the stream's sequence numbers.

    It asks for one message at a time, so the server keeps nothing for it. The bus client runs on a thread of its
    own, and the methods block.
    """

    def __init__(self, address: BusAddress) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="subscriber", daemon=True)
        self._thread.start()
        self._bus = Bus(address)
        self._stream = self._bus.subjects.store("trajectories")
        self._created: datetime | None = None  # when the stream that our positions count in was made
        self._checked_breaks = 0  # the bus's `breaks` when that was last checked
        self._cursors: KeyValue | None = None  # the named subscribers' store, while it is open
        self._live_until = time.monotonic() + _SILENT_SECONDS
        self._final_position = math.inf  # that of the last message, once the trainer has left
        try:
            self._call(self._connect())
        except BaseException:
            self.close()
            raise

    def read(self, position: int) -> Entry | None:
        """Retries while the bus is away, for as long as a run may be silent."""
        fetch = functools.partial(self._fetch, position)
        return self._call(self._bus.insist(fetch, "be read", _SILENT_SECONDS))

    def last_positions(self, count: int) -> Sequence[int]:
        """Leaves out the messages that the stream has evicted."""
        state = self._call(self._stream_state())
        end = state.last_seq + 1
        return range(max(state.first_seq, end - count), end + 1)

    def cuts(self) -> list[int]:
        """Returns none, since a stream is never cut back."""
        return []

    def is_live(self) -> bool:
        """Returns false once the trainer has said that it is leaving, or has been silent for long."""
        return time.monotonic() < self._live_until

    def load_cursor(self, name: str) -> bytes | None:
        """Reads from the run's store of subscribers, which it creates if need be."""
        return self._call(self._load_cursor(name))

    def save_cursor(self, name: str, cursor: bytes) -> None:
        """Ignores a failure, whose only effect is that a few records come again."""
        if self._bus.connected:
            with contextlib.suppress(InstarError):
                self._call(self._save_cursor(name, cursor))

    def close(self) -> None:
        """Closes the connection, and ends the thread."""
        self._call(self._bus.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSE_SECONDS)
        self._loop.close()

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` on the client's thread and waits for it. Each of the client's calls has a timeout of its own."""
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except (TimeoutError, nats.errors.Error) as error:
            raise InstarError(f"the bus cannot be read: {describe(error)}") from None

    async def _connect(self) -> None:
        await self._bus.connect()
        try:
            self._created = (await self._bus.jetstream.stream_info(self._stream)).created
        except nats.js.errors.NotFoundError:
            raise InstarError(f"the bus has no run named {self._bus.subjects.run!r}") from None
        await self._bus.subscribe(self._bus.subjects.heartbeats("trainer"), self._on_heartbeat)

    async def _fetch(self, position: int) -> Entry | None:
        if not self._bus.connected:
            if position > self._final_position:
                return None
            raise ConnectionError("it has gone before all was read. The run's folder has the rest")
        if await self._is_stream_new():
            log.warning(
                "the bus has lost its store, with any messages that were not read here; the run's folder has them"
            )
            return Entry(None, 1)
        sequence = max(position, 1)  # a stream counts from 1
        try:
            stored = await self._bus.jetstream.get_msg(self._stream, sequence)
            return Entry(await self._bus.unpack_or_count(stored.data or b""), sequence + 1)
        except nats.js.errors.NotFoundError:
            state = await self._stream_state()
        if state.first_seq <= sequence:
            return None
        log.warning("the stream has evicted messages that were not read here; the run's folder has them all")
        return Entry(None, state.first_seq)

    async def _is_stream_new(self) -> bool:
        """Returns true once if the server has come back with an empty store, where positions start at 1 again."""
        breaks = self._bus.breaks
        if breaks == self._checked_breaks:
            return False
        self._cursors = None
        try:
            created = (await self._bus.jetstream.stream_info(self._stream)).created
        except nats.js.errors.NotFoundError:
            raise ConnectionError("it has lost its store. The run's folder has the rest") from None
        self._checked_breaks = breaks
        is_new = created != self._created
        self._created = created
        return is_new

    async def _open_cursors(self) -> KeyValue:
        if self._cursors is None:
            self._cursors = await self._bus.jetstream.create_key_value(bucket=self._bus.subjects.store("subscribers"))
        return self._cursors

    async def _load_cursor(self, name: str) -> bytes | None:
        cursors = await self._open_cursors()
        try:
            return (await cursors.get(name)).value
        except nats.js.errors.KeyNotFoundError:
            return None

    async def _save_cursor(self, name: str, cursor: bytes) -> None:
        if self._bus.breaks == self._checked_breaks:  # or the position may be one in a store that is gone
            cursors = await self._open_cursors()
            await cursors.put(name, cursor)

    async def _on_heartbeat(self, heartbeat: Message, _: str) -> None:
        if not isinstance(heartbeat, Heartbeat):
            return
        self._final_position = math.inf
        if heartbeat.state == "draining":  # a private bus ends soon after its trainer, so ask now where the log ends
            with contextlib.suppress(TimeoutError, nats.errors.Error):
                self._final_position = (await self._stream_state()).last_seq
            self._live_until = time.monotonic()
        else:
            self._live_until = time.monotonic() + _SILENT_SECONDS

    async def _stream_state(self) -> StreamState:
        return (await self._bus.jetstream.stream_info(self._stream)).state
