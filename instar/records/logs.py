"""The two places where a run's groups and steps lie in order: its folder, and the stream on its bus."""

import asyncio
import contextlib
import fcntl
import logging
import math
import os
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from pathlib import Path
from threading import Thread
from typing import Any, Protocol, TypeVar

import nats.errors
import nats.js.errors

from instar.records import run_files
from instar_protocol.access import BusAddress
from instar_protocol.bus import Bus
from instar_protocol.codec import decode
from instar_protocol.errors import InstarError, MalformedMessage, describe
from instar_protocol.messages import Heartbeat, Message

log = logging.getLogger("instar.records")
T = TypeVar("T")

_SILENT_SECONDS = 60.0  # without a trainer, after which a run on a bus counts as over


class Log(Protocol):
    def read(self, position: int) -> tuple[Message | None, int] | None:
        """The message there, if it is readable, and the next position. None at the end."""

    def last_positions(self, count: int) -> Sequence[int]:
        """Those of the last so many messages, and then that of the end."""

    def cuts(self) -> list[int]:
        """Each position to which a resuming run has cut it back."""

    def is_live(self) -> bool: ...

    def load(self, name: str) -> bytes | None: ...

    def save(self, name: str, value: bytes) -> None: ...

    def close(self) -> None: ...


class FolderLog:
    """A position is an offset in the trajectory file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / run_files.TRAJECTORIES
        if not any((folder / name).exists() for name in (run_files.TRAJECTORIES, run_files.METRICS, run_files.CONFIG)):
            raise InstarError(f"{folder} is not a run's folder: it has no {run_files.TRAJECTORIES}")

    def read(self, position: int) -> tuple[Message | None, int] | None:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            if end := run_files.record_end(file, position):
                try:
                    return decode(file.read(end - file.tell())), end
                except MalformedMessage as error:
                    raise MalformedMessage(f"{self._path}, byte {position}: {error}") from None
        return None

    def last_positions(self, count: int) -> Sequence[int]:
        positions = deque([0], count + 1)
        with contextlib.suppress(FileNotFoundError), self._path.open("rb", buffering=0) as file:
            while end := run_files.record_end(file, positions[-1]):
                positions.append(end)
        return list(positions)

    def cuts(self) -> list[int]:
        try:
            return [*map(int, (self._folder / run_files.CUTS).read_text().split("\n")[:-1])]
        except FileNotFoundError:
            return []

    def is_live(self) -> bool:
        for name in ("run.lock", "trainer.lock"):
            with contextlib.suppress(FileNotFoundError), (self._folder / name).open() as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
        return False

    def load(self, name: str) -> bytes | None:
        path = self._folder / "subscribers" / f"{name}.json"
        return path.read_bytes() if path.exists() else None

    def save(self, name: str, value: bytes) -> None:
        os.makedirs(self._folder / "subscribers", exist_ok=True)
        run_files.replace_file(self._folder / "subscribers" / f"{name}.json", value)

    def close(self) -> None:
        pass


class BusLog:
    """A position is a sequence number. It asks for one message at a time, so the server keeps nothing for it."""

    def __init__(self, address: BusAddress) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="subscriber", daemon=True)
        self._thread.start()
        self._bus, self._over_at = Bus(address), time.monotonic() + _SILENT_SECONDS
        self._stream, self._bucket = (self._bus.subjects.store(name) for name in ("trajectories", "subscribers"))
        self._store: Any = None
        self._last = math.inf  # the position of the last message, once the trainer has left
        try:
            self._call(self._open())
        except BaseException:
            self.close()
            raise

    def read(self, position: int) -> tuple[Message | None, int] | None:
        async def fetch() -> tuple[Message | None, int] | None:
            if not self._bus.connected:
                if position > self._last:
                    return None
                raise ConnectionError("it has gone before all was read. The run's folder has the rest")
            try:
                stored = await self._bus.jetstream.get_msg(self._stream, max(position, 1))
                return await self._bus.unpack_or_count(stored.data or b""), max(position, 1) + 1
            except nats.js.errors.NotFoundError:
                state = (await self._bus.jetstream.stream_info(self._stream)).state
            if state.first_seq <= max(position, 1):
                return None
            log.warning("the stream has evicted messages that were not read here; the run's folder has them all")
            return None, state.first_seq

        return self._call(self._bus.insist(fetch, "be read", _SILENT_SECONDS))

    def last_positions(self, count: int) -> Sequence[int]:
        state = self._call(self._bus.jetstream.stream_info(self._stream)).state
        return range(max(state.first_seq, state.last_seq + 1 - count), state.last_seq + 2)

    def cuts(self) -> list[int]:
        return []

    def is_live(self) -> bool:
        return time.monotonic() < self._over_at

    def load(self, name: str) -> bytes | None:
        async def get() -> bytes | None:
            self._store = await self._bus.jetstream.create_key_value(bucket=self._bucket)
            with contextlib.suppress(nats.js.errors.KeyNotFoundError):
                return (await self._store.get(name)).value
            return None

        return self._call(get())

    def save(self, name: str, value: bytes) -> None:
        with contextlib.suppress(InstarError):  # then a few records come again
            if self._bus.connected:
                self._call(self._store.put(name, value))

    def close(self) -> None:
        self._call(self._bus.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(10)
        self._loop.close()

    async def _open(self) -> None:
        await self._bus.connect()
        try:
            await self._bus.jetstream.stream_info(self._stream)
        except nats.js.errors.NotFoundError:
            raise InstarError(f"the bus has no run named {self._bus.subjects.run!r}") from None
        await self._bus.subscribe(self._bus.subjects.heartbeats("trainer"), self._hear)

    async def _hear(self, beat: Message, _: str) -> None:
        if isinstance(beat, Heartbeat):
            self._last, left = math.inf, beat.state == "draining"
            if left:  # a private bus ends soon after
                with contextlib.suppress(TimeoutError, nats.errors.Error):
                    self._last = (await self._bus.jetstream.stream_info(self._stream)).state.last_seq
            self._over_at = time.monotonic() + (0 if left else _SILENT_SECONDS)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Each of these has a timeout of its own."""
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except (TimeoutError, nats.errors.Error) as error:
            raise InstarError(f"the bus cannot be read: {describe(error)}") from None
