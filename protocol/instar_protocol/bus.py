"""One connection to NATS that sends and receives a run's messages, whatever their size."""

import asyncio
import contextlib
import io
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api

from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError, MalformedMessage, describe
from instar_protocol.messages import Failure, Message, Reference
from instar_protocol.subjects import Stream, Subjects

log = logging.getLogger("instar.bus")
M = TypeVar("M", bound=Message)

TIMEOUT = 30.0
ACK_WAIT = 30.0
MAX_QUEUED_TASKS = 1_000_000
_HEADER_ROOM = 1024  # the server counts headers against the payload limit; the client's check does not
_TRANSIT_TTL = 600.0


@dataclass(frozen=True)
class BusAddress:
    url: str
    run: str
    token: str | None = field(default=None, repr=False)


class Bus:
    def __init__(self, address: BusAddress) -> None:
        self.subjects = Subjects(address.run)
        self.malformed = 0
        self._address = address
        self._client = Client()
        self._jetstream = self._client.jetstream(timeout=TIMEOUT)
        self._last_error: Exception | None = None

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    async def connect(self, timeout: float = TIMEOUT) -> None:
        """Waits for the server, which may start later, and then reconnects for as long as we live."""
        url, token = self._address.url, self._address.token
        try:
            async with asyncio.timeout(timeout):
                await self._client.connect(
                    url, token=token, error_cb=self._on_error, max_reconnect_attempts=-1, reconnect_time_wait=1
                )
        except (TimeoutError, nats.errors.Error) as error:
            cause = describe(self._last_error or error)
            raise InstarError(f"cannot connect to the bus at {url.rpartition('@')[2]}: {cause}") from None

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        log.info("bus: %s", describe(error))

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError, OSError, nats.errors.Error):
            await asyncio.wait_for(self._client.close(), 2)

    async def declare(self) -> None:
        """Creates the run's streams and buckets. Every service does, so that any may start first."""
        names = self.subjects
        try:
            await self._jetstream.add_stream(
                name=names.store("tasks"),
                subjects=[names.stream("tasks")],
                retention=api.RetentionPolicy.WORK_QUEUE,
                max_msgs=MAX_QUEUED_TASKS,
                discard=api.DiscardPolicy.NEW,
            )
            for stream in ("trajectories", "policy"):
                await self._jetstream.add_stream(name=names.store(stream), subjects=[names.stream(stream)])
            await self._jetstream.create_object_store(names.store("stored"))
            await self._jetstream.create_object_store(names.store("transit"), ttl=_TRANSIT_TTL)
        except nats.js.errors.ServiceUnavailableError:
            raise InstarError("the bus has no JetStream: start nats-server with --jetstream") from None

    # Direct messages: at most once

    async def publish(self, subject: str, message: Message) -> None:
        await self._client.publish(subject, await self._pack(message, "transit"))

    async def request(self, service_id: str, message: Message, answer: type[M], timeout: float = TIMEOUT) -> M:
        data = await self._pack(message, "transit")
        try:
            raw = await self._client.request(self.subjects.mailbox(service_id), data, timeout)
        except (TimeoutError, nats.errors.NoRespondersError):
            raise ConnectionError(f"{service_id} did not answer {type(message).__name__}") from None
        reply = await self._unpack(raw.data)
        if isinstance(reply, Failure):
            raise InstarError(reply.error)
        if not isinstance(reply, answer):
            raise MalformedMessage(f"{service_id} answered {type(reply).__name__}, not {answer.__name__}")
        return reply

    async def subscribe(self, subject: str, handle: Callable[[Message, str], Awaitable[None]]) -> None:
        """Calls handle(message, reply subject) for each message, one at a time and in order."""

        async def on_message(raw: Msg) -> None:
            if message := await self._unpack_or_count(raw):
                await handle(message, raw.reply)

        await self._client.subscribe(subject, cb=on_message)
        await self._client.flush(int(TIMEOUT))

    # Streams: at least once

    async def append(self, stream: Stream, message: Message, key: str) -> None:
        """Stores a message. An attempt that timed out may have been stored: `key` makes repeats harmless."""
        async with asyncio.timeout(3 * TIMEOUT):
            while True:
                try:
                    data = await self._pack(message, "stored")
                    await self._jetstream.publish(self.subjects.stream(stream), data, headers={"Nats-Msg-Id": key})
                    return
                except (TimeoutError, nats.js.errors.NoStreamResponseError):
                    await asyncio.sleep(0.5)

    async def consume(self, stream: Stream, consumer: str) -> AsyncIterator[tuple[Message, Msg]]:
        """Yields each message with the handle that acknowledges it, and fetches none ahead of need.

        Readers that give the same consumer name share its messages and its position.
        """
        subscription = await self._jetstream.pull_subscribe(
            self.subjects.stream(stream),
            consumer,
            self.subjects.store(stream),
            api.ConsumerConfig(ack_wait=ACK_WAIT, max_ack_pending=MAX_QUEUED_TASKS, max_waiting=65536),
        )
        while True:
            try:
                (raw,) = await subscription.fetch(1, timeout=2)
            except TimeoutError:
                continue
            except nats.errors.Error as error:  # the server is away or just back
                await self._on_error(error)
                await asyncio.sleep(0.5)
                continue
            if message := await self._unpack_or_count(raw):
                yield message, raw
            else:
                await raw.term()

    async def last(self, stream: Stream) -> Message | None:
        try:
            raw = await self._jetstream.get_last_msg(self.subjects.store(stream), self.subjects.stream(stream))
        except nats.js.errors.NotFoundError:
            return None
        return await self._unpack(raw.data or b"")

    async def purge(self, stream: Stream) -> None:
        await self._jetstream.purge_stream(self.subjects.store(stream))

    # Messages above the payload limit

    async def _pack(self, message: Message, bucket: str) -> bytes:
        data = encode(message)
        room = self._client.max_payload - _HEADER_ROOM
        if len(data) <= room:
            return data
        reference = Reference(self.subjects.store(bucket), uuid.uuid4().hex)
        store = await self._jetstream.object_store(reference.bucket)
        await store.put(reference.name, data, api.ObjectMeta(options=api.ObjectMetaOptions(max_chunk_size=room)))
        return encode(reference)

    async def _unpack(self, data: bytes) -> Message:
        message = decode(data)
        if not isinstance(message, Reference):
            return message
        if message.bucket not in (self.subjects.store("stored"), self.subjects.store("transit")):
            raise MalformedMessage(f"a reference points outside this run, to {message.bucket!r}")
        body = io.BytesIO()  # without writeinto, get() takes quadratic time
        try:
            store = await self._jetstream.object_store(message.bucket)
            await asyncio.wait_for(store.get(message.name, writeinto=body), 4 * TIMEOUT)
        except nats.js.errors.NotFoundError:
            raise MalformedMessage(f"a reference points to the missing object {message.name!r}") from None
        if message.bucket == self.subjects.store("transit"):  # a direct message has one reader
            await store.delete(message.name)
        return decode(body.getvalue())

    async def _unpack_or_count(self, raw: Msg) -> Message | None:
        try:
            return await self._unpack(raw.data)
        except MalformedMessage as error:
            self.malformed += 1
            log.warning("set aside a message on %s: %s", raw.subject, error)
            return None
