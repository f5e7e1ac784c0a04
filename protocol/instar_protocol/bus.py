"""One connection to NATS that sends and receives a run's messages, whatever their size."""

import asyncio
import contextlib
import io
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.object_store import ObjectStore

from instar_protocol.access import BusAddress
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError, MalformedMessage, describe
from instar_protocol.messages import Failure, Message, Reference
from instar_protocol.subjects import Stream, Subjects

log = logging.getLogger("instar.bus")
M = TypeVar("M", bound=Message)
T = TypeVar("T")

TIMEOUT = 10.0
OUTAGE_SECONDS = 600.0  # that a write to a stream outlasts
ACK_WAIT = 15.0
MAX_QUEUED_TASKS = 1_000_000
MAX_MESSAGE_BYTES = 2**31
_MAX_POLICY_EVENTS = 10_000
_HEADER_ROOM = 1024  # the server counts headers against the payload limit; the client's check does not
_TRANSIT_TTL = 600.0
_AWAY = (TimeoutError, OSError, nats.errors.Error)  # what a server that is down, or only just back, can cause
_BUCKETS: dict[Stream, str] = {"tasks": "queued", "trajectories": "stored", "policy": "stored"}


@dataclass(frozen=True)
class Delivery:
    """A word that is lost on the way does no harm: the message just comes again."""

    bus: "Bus"
    stream: Stream
    raw: Msg

    async def ack(self) -> None:
        with contextlib.suppress(*_AWAY):
            await self.raw.ack()
            if self.stream == "tasks":  # a work queue keeps nothing
                await self.bus.delete_object(self.raw.data)

    async def hold(self) -> None:
        with contextlib.suppress(*_AWAY):
            await self.raw.in_progress()

    async def give_back(self) -> None:
        with contextlib.suppress(*_AWAY):
            await self.raw.nak()


class Bus:
    def __init__(self, address: BusAddress) -> None:
        self.subjects = Subjects(address.run)
        self.malformed = 0
        self._address = address
        self._client = Client()
        self.jetstream = self._client.jetstream(timeout=TIMEOUT)
        self._last_error: Exception | None = None

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    async def connect(self, timeout: float = TIMEOUT) -> None:
        """Waits for the server, which may start later, and then reconnects for as long as we live."""
        url, options = self._address.url, self._address.credentials.options()
        try:
            async with asyncio.timeout(timeout):
                await self._client.connect(
                    url,
                    error_cb=self._on_error,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=1,
                    ping_interval=20,  # finds a connection that died without a word
                    **options,
                )
        except _AWAY as error:
            cause = describe(self._last_error or error)
            if isinstance(self._last_error, ConnectionResetError | BrokenPipeError):  # it can overtake the refusal
                cause += ". Authorization may have failed"
            raise InstarError(f"cannot connect to the bus at {url.rpartition('@')[2]}: {cause}") from None

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        log.info("bus: %s", describe(error))

    async def close(self) -> None:
        with contextlib.suppress(*_AWAY):
            await asyncio.wait_for(self._client.close(), 2)

    async def declare(self) -> None:
        """Creates the run's streams and buckets. Every service does, so that any may start first."""
        names, add = self.subjects, self.jetstream.add_stream

        async def create() -> None:
            await add(
                name=names.store("tasks"),
                subjects=[names.stream("tasks")],
                retention=api.RetentionPolicy.WORK_QUEUE,
                max_msgs=MAX_QUEUED_TASKS,
                discard=api.DiscardPolicy.NEW,
            )
            await add(name=names.store("trajectories"), subjects=[names.stream("trajectories")])
            await add(name=names.store("policy"), subjects=[names.stream("policy")], max_msgs=_MAX_POLICY_EVENTS)
            for bucket in ("stored", "queued", "transit"):
                await self.jetstream.create_object_store(names.store(bucket), ttl=_TRANSIT_TTL * (bucket == "transit"))

        await self.insist(create, "set up its streams (does nats-server run with --jetstream?)", 3 * TIMEOUT)

    # Direct messages: at most once

    async def publish(self, subject: str, message: Message) -> None:
        with contextlib.suppress(*_AWAY):
            await self._client.publish(subject, await self._pack(message, "transit"))

    async def request(self, service_id: str, message: Message, answer: type[M], timeout: float = TIMEOUT) -> M:
        try:
            data = await self._pack(message, "transit")
            raw = await self._client.request(self.subjects.mailbox(service_id), data, timeout)
            reply = await self._unpack(raw.data)
        except _AWAY:
            raise ConnectionError(f"{service_id} did not answer {type(message).__name__}") from None
        if isinstance(reply, Failure):
            raise InstarError(reply.error)
        if not isinstance(reply, answer):
            raise MalformedMessage(f"{service_id} answered {type(reply).__name__}, not {answer.__name__}")
        return reply

    async def subscribe(self, subject: str, handle: Callable[[Message, str], Awaitable[None]]) -> None:
        """Calls handle(message, reply subject) for each message, one at a time and in order."""

        async def on_message(raw: Msg) -> None:
            if message := await self.unpack_or_count(raw.data):
                await handle(message, raw.reply)

        await self._client.subscribe(subject, cb=on_message)
        with contextlib.suppress(*_AWAY):  # the client subscribes again when it reconnects
            await self._client.flush(int(TIMEOUT))

    # Streams: at least once

    async def append(self, stream: Stream, message: Message, key: str) -> None:
        """Stores a message. An attempt that timed out may have been stored: `key` makes repeats harmless."""
        data = await self.insist(lambda: self._pack(message, _BUCKETS[stream]), "store a large message")
        subject, headers = self.subjects.stream(stream), {"Nats-Msg-Id": key}
        ack = await self.insist(lambda: self.jetstream.publish(subject, data, headers=headers), "store a message")
        with contextlib.suppress(*_AWAY):
            if ack.duplicate and (await self.jetstream.get_msg(ack.stream, ack.seq)).data != data:
                await self.delete_object(data)  # another writer's was stored, so nothing refers to ours

    async def consume(self, stream: Stream, consumer: str) -> AsyncIterator[tuple[Message, Delivery]]:
        """Yields each message with the handle that acknowledges it, and fetches none ahead of need.

        Readers that give the same consumer name share its messages and its position.
        """
        place = self.subjects.stream(stream), consumer, self.subjects.store(stream)
        settings = api.ConsumerConfig(ack_wait=ACK_WAIT, max_ack_pending=MAX_QUEUED_TASKS, max_waiting=65536)
        subscription = await self.insist(lambda: self.jetstream.pull_subscribe(*place, settings), "be read")
        while True:
            try:
                (raw,) = await subscription.fetch(1, timeout=2)
                message = await self.unpack_or_count(raw.data)
            except TimeoutError:
                continue
            except _AWAY as error:
                await self._on_error(error)
                await asyncio.sleep(0.5)
                continue
            if message:
                yield message, Delivery(self, stream, raw)
            else:
                await Delivery(self, stream, raw).ack()

    async def last(self, stream: Stream) -> Message | None:
        async def read() -> Message | None:
            try:
                raw = await self.jetstream.get_last_msg(self.subjects.store(stream), self.subjects.stream(stream))
            except nats.js.errors.NotFoundError:
                return None
            return await self.unpack_or_count(raw.data or b"")

        return await self.insist(read, "be read")

    async def purge_tasks(self) -> None:
        for name in (self.subjects.store("tasks"), f"OBJ_{self.subjects.store('queued')}"):
            await self.insist(lambda name=name: self.jetstream.purge_stream(name), "drop old tasks")  # type: ignore[misc]

    async def trim_trajectories(self, limit: float, reader: str) -> None:
        """Drops the oldest until `limit` bytes are left, but none that the consumer `reader` has yet to ack."""
        name, jetstream = self.subjects.store("trajectories"), self.jetstream
        with contextlib.suppress(*_AWAY):
            floor = (await jetstream.consumer_info(name, reader)).ack_floor
            while True:
                state = (await jetstream.stream_info(name)).state
                objects = (await jetstream.stream_info(f"OBJ_{self.subjects.store('stored')}")).state
                if state.bytes + objects.bytes <= limit or not floor or state.first_seq > floor.stream_seq:
                    return
                oldest = await jetstream.get_msg(name, state.first_seq)
                await jetstream.purge_stream(name, seq=state.first_seq + 1)
                await self.delete_object(oldest.data or b"")

    async def insist(self, attempt: Callable[[], Awaitable[T]], what: str, seconds: float = OUTAGE_SECONDS) -> T:
        deadline, refusals = time.monotonic() + seconds, 0
        while True:
            try:
                return await attempt()
            except _AWAY as error:
                refusals += isinstance(error, nats.js.errors.Error)  # it is there, and may be out of space
                if time.monotonic() > deadline or refusals > 40:
                    raise InstarError(f"the bus cannot {what}: {describe(error)}") from None
                await asyncio.sleep(0.5)

    # Messages above the payload limit

    async def delete_object(self, data: bytes) -> None:
        """The one that these bytes refer to, if they do."""
        with contextlib.suppress(MalformedMessage):
            if len(data) < _HEADER_ROOM and isinstance(reference := decode(data), Reference):
                await (await self._bucket(reference)).delete(reference.name)

    async def _pack(self, message: Message, bucket: str) -> bytes:
        data = encode(message)
        room = self._client.max_payload - _HEADER_ROOM
        if len(data) <= room:
            return data
        if len(data) > MAX_MESSAGE_BYTES:
            raise MalformedMessage(f"a {type(message).__name__} has {len(data)} bytes, over {MAX_MESSAGE_BYTES}")
        reference = Reference(self.subjects.store(bucket), uuid.uuid4().hex)
        options = api.ObjectMeta(options=api.ObjectMetaOptions(max_chunk_size=room))
        await (await self._bucket(reference)).put(reference.name, data, options)
        return encode(reference)

    async def _unpack(self, data: bytes) -> Message:
        message = decode(data)
        if not isinstance(message, Reference):
            return message
        store, body = await self._bucket(message), io.BytesIO()  # without writeinto, get() takes quadratic time
        try:
            if ((await store.get_info(message.name)).size or 0) > MAX_MESSAGE_BYTES:
                raise MalformedMessage(f"a message has over {MAX_MESSAGE_BYTES} bytes")
            await asyncio.wait_for(store.get(message.name, writeinto=body), 12 * TIMEOUT)
        except nats.js.errors.NotFoundError:
            raise MalformedMessage(f"a reference points to the missing object {message.name!r}") from None
        if message.bucket == self.subjects.store("transit"):  # a direct message has one reader
            await store.delete(message.name)
        return decode(body.getvalue())

    async def _bucket(self, reference: Reference) -> ObjectStore:
        if reference.bucket not in map(self.subjects.store, ("stored", "queued", "transit")):
            raise MalformedMessage(f"a reference points outside this run, to {reference.bucket!r}")
        return await self.jetstream.object_store(reference.bucket)

    async def unpack_or_count(self, data: bytes) -> Message | None:
        try:
            return await self._unpack(data)
        except MalformedMessage as error:
            self.malformed += 1
            if self.malformed.bit_count() == 1:  # ever more rarely, so that a flood cannot fill the log
                log.warning("set aside message number %d: %s", self.malformed, error)
            return None
