"""One connection to NATS that sends and receives a run's messages, whatever their size.

A direct message (`publish`, `request`, `subscribe`) arrives at most once. A message in a stream (`append`, `consume`)
is stored by the server, and arrives at least once. A message above the server's payload limit is put into a bucket of
the server's object store, and a `Reference` travels in its place.

A server may come back from an outage with an empty store. Writers and readers then create the streams again. What the
streams held is lost, so the trainer sends its outstanding tasks again.
"""

import asyncio
import contextlib
import io
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.object_store import ObjectStore

from instar_protocol.access import BusAddress
from instar_protocol.codec import decode, encode
from instar_protocol.connection import OUTAGE_ERRORS, Connection
from instar_protocol.errors import InstarError, MalformedMessage, describe
from instar_protocol.messages import Failure, Message, Reference
from instar_protocol.subjects import Stream, Subjects

log = logging.getLogger("instar.bus")
M = TypeVar("M", bound=Message)
T = TypeVar("T")

TIMEOUT = 10.0  # seconds for one call to the server
OUTAGE_SECONDS = 600.0  # the longest outage that a write to a stream outlasts
DEDUPE_SECONDS = 1.5 * OUTAGE_SECONDS  # for which the server drops a repeat. It must outlast a write's last retry.
ACK_WAIT = 15.0  # seconds without a word from its reader, after which a stream's message is delivered again
MAX_QUEUED_TASKS = 1_000_000
MAX_MESSAGE_BYTES = 2**31

_DECLARE_TIMEOUTS = 3  # multiples of TIMEOUT, for creating the streams
_DOWNLOAD_TIMEOUTS = 12  # multiples of TIMEOUT, for fetching a large message
_FETCH_SECONDS = 2
_PREFETCH_BYTES = 2**25  # at most. A server drops a client that is 64 MiB behind.
_RETRY_SECONDS = 0.5
_MAX_REFUSALS = 40
_MAX_WAITING_FETCHES = 65536
_MAX_POLICY_EVENTS = 10_000
_HEADER_ROOM = 1024  # bytes; the server counts headers against the payload limit, and the client's check does not

# The buckets for large messages
_STORED = "stored"  # for streams that keep what was read
_QUEUED = "queued"  # for tasks, which are deleted when they are done
_TRANSIT = "transit"  # for direct messages, which are deleted when they are read
_BUCKET_TTL_SECONDS = {_STORED: 0.0, _QUEUED: 0.0, _TRANSIT: 600.0}  # 0 is for ever
_BUCKET_OF_STREAM: dict[Stream, str] = {"tasks": _QUEUED, "trajectories": _STORED, "policy": _STORED}


@dataclass(frozen=True)
class Delivery:
    """A reader's handle on one message from a stream.

    Its methods ignore an outage, which does no harm: the message is just delivered again.

    Attributes:
        bus: The connection that received the message.
        stream: The stream that it came from.
        raw: The message as nats-py gave it.
        breaks: The bus's `breaks` when the message came.
        body: The message as its sender encoded it, also if it travelled by reference.
    """

    bus: "Bus"
    stream: Stream
    raw: Msg
    breaks: int = 0
    body: bytes = b""

    async def ack(self) -> None:
        """Tells the server that the message has been dealt with."""
        with contextlib.suppress(*OUTAGE_ERRORS):
            await self._reply(Msg.Ack.Ack)
            if self.stream == "tasks":  # a work queue keeps nothing
                await self.bus.delete_object(self.raw.data)

    async def hold(self) -> None:
        """Tells the server that the work goes on, so that no other reader gets the message for another ACK_WAIT."""
        with contextlib.suppress(*OUTAGE_ERRORS):
            await self._reply(Msg.Ack.Progress)

    async def give_back(self) -> None:
        """Tells the server to deliver the message again at once."""
        with contextlib.suppress(*OUTAGE_ERRORS):
            await self._reply(Msg.Ack.Nak)

    async def _reply(self, word: bytes) -> None:
        """Raises one of OUTAGE_ERRORS if the word cannot reach the store that has the message.

        A reply names its message only by number, and a new store gives that number to another message.
        """
        bus = self.bus
        if not bus.connected:  # nats-py would keep the reply for the next server
            raise ConnectionError
        if bus.breaks != self.breaks:
            stored = await bus.jetstream.get_msg(bus.subjects.store(self.stream), self.raw.metadata.sequence.stream)
            if stored.data != self.raw.data:
                raise nats.js.errors.NotFoundError
        await bus._client.publish(self.raw.reply, word)


class Bus:
    """A client of one run on a NATS server.

    Attributes:
        subjects: The run's names on the server.
        malformed: How many messages were set aside because they could not be read.
    """

    def __init__(self, address: BusAddress) -> None:
        self.subjects = Subjects(address.run)
        self.malformed = 0
        self._connection = Connection(address)
        self._restore_at = 0.0  # when the stores may next be created again
        self._failing: dict[object, str] = {}  # for each call of `insist` that is retrying, what has gone wrong

    @property
    def connected(self) -> bool:
        """Whether the connection is up at this moment."""
        return self._client.is_connected

    @property
    def problem(self) -> str:
        """Why messages cannot be sent, stored or read at this moment, or ""."""
        return self._connection.problem or next(iter(self._failing.values()), "")

    @property
    def breaks(self) -> int:
        """A number that grows whenever the connection is lost. After a break, the server may have another store."""
        return self._connection.breaks

    @property
    def jetstream(self) -> JetStreamContext:
        """nats-py's client for streams and buckets. Do not keep it or what it opens, since a break may end them."""
        return self._client.jetstream(timeout=TIMEOUT)

    @property
    def max_payload(self) -> int:
        """The most bytes that one message can have on this server."""
        return self._client.max_payload - _HEADER_ROOM

    @property
    def _client(self) -> Client:
        return self._connection.client

    async def connect(self, timeout: float = TIMEOUT) -> None:
        """Waits for the server, which may start later. From then on, the bus reconnects by itself."""
        await self._connection.open(timeout)

    async def close(self) -> None:
        """Closes the connection, without waiting long for a server that is down."""
        await self._connection.close()

    async def declare(self) -> None:
        """Creates the run's streams and buckets. Every service calls this, so that any service may start first."""
        what = "set up its streams (does nats-server run with --jetstream?)"
        await self.insist(self._create_stores, what, _DECLARE_TIMEOUTS * TIMEOUT)

    async def _create_stores(self) -> None:
        subject = self.subjects.stream
        work_queue = {"retention": api.RetentionPolicy.WORK_QUEUE, "discard": api.DiscardPolicy.NEW}
        await self._create_stream("tasks", subject("tasks"), max_msgs=MAX_QUEUED_TASKS, **work_queue)
        await self._create_stream("trajectories", subject("trajectories"))
        await self._create_stream("policy", subject("policy"), max_msgs=_MAX_POLICY_EVENTS)
        await self._create_stream("journals", self.subjects.journal("*"))
        for bucket, ttl in _BUCKET_TTL_SECONDS.items():
            await self.jetstream.create_object_store(self.subjects.store(bucket), ttl=ttl)

    async def _create_stream(self, stream: str, subject: str, **settings: Any) -> None:
        name = self.subjects.store(stream)
        try:
            existing = (await self.jetstream.stream_info(name)).config
        except nats.js.errors.NotFoundError:
            await self.jetstream.add_stream(name=name, subjects=[subject], duplicate_window=DEDUPE_SECONDS, **settings)
            return
        if existing.duplicate_window < DEDUPE_SECONDS:  # an older Instar has made the stream
            await self.jetstream.update_stream(existing, duplicate_window=DEDUPE_SECONDS)

    async def insist_on_stores(self, attempt: Callable[[], Awaitable[T]], what: str) -> T:
        """Works like `insist`, and after a failure creates any stream or bucket that the server has lost."""

        async def attempt_or_restore() -> T:
            try:
                return await attempt()
            except OUTAGE_ERRORS:
                if self.connected and time.monotonic() > self._restore_at:  # many calls can fail at once
                    self._restore_at = time.monotonic() + _RETRY_SECONDS
                    await self._create_stores()
                raise

        return await self.insist(attempt_or_restore, what)

    # Direct messages: at most once

    async def publish(self, subject: str, message: Message) -> None:
        """Sends a message to whoever listens on the subject. During an outage it may be lost, with no error."""
        with contextlib.suppress(*OUTAGE_ERRORS):
            data = await self._pack(message, _TRANSIT)
            await self._client.publish(subject, data)

    async def publish_bytes(self, subject: str, data: bytes) -> None:
        """Works like `publish`, for a message that is encoded and fits the server's limit."""
        with contextlib.suppress(*OUTAGE_ERRORS):
            await self._client.publish(subject, data)

    async def request(self, service_id: str, message: Message, answer: type[M], timeout: float = TIMEOUT) -> M:
        """Sends a request to a service and returns its reply, which must be of the type `answer`.

        Raises ConnectionError if no reply comes, and InstarError if the reply is a `Failure`.
        """
        try:
            data = await self._pack(message, _TRANSIT)
            raw = await self._client.request(self.subjects.mailbox(service_id), data, timeout)
            reply = await self._unpack(raw.data)
        except OUTAGE_ERRORS:
            raise ConnectionError(f"{service_id} did not answer {type(message).__name__}") from None
        if isinstance(reply, Failure):
            raise InstarError(reply.error)
        if not isinstance(reply, answer):
            raise MalformedMessage(f"{service_id} answered {type(reply).__name__}, not {answer.__name__}")
        return reply

    async def subscribe(self, subject: str, handle: Callable[[Message, str], Awaitable[None]]) -> None:
        """Calls `handle(message, reply_subject)` for each message, one at a time and in order.

        The reply subject is empty unless the message is a request.
        """

        async def on_message(raw: Msg) -> None:
            if message := await self.unpack_or_count(raw.data):
                await handle(message, raw.reply)

        await self._connection.subscribe(subject, on_message)
        with contextlib.suppress(*OUTAGE_ERRORS):  # the subscription is made again after a break
            await self._client.flush(int(TIMEOUT))

    # Streams: at least once

    async def append(self, stream: Stream, message: Message, key: str) -> int:
        """Stores a message in a stream, retries through an outage, and returns the message's number in the stream.

        An attempt that timed out may have been stored, so the server drops a repeat with the same `key`.
        """
        data = b""

        async def publish() -> api.PubAck:
            nonlocal data
            if not data or await self._has_lost_object(data):
                data = await self._pack(message, _BUCKET_OF_STREAM[stream])
            if not self.connected:  # nats-py would keep the message for the next server, which may lack its object
                raise ConnectionError("it is not connected")
            return await self.jetstream.publish(self.subjects.stream(stream), data, headers={"Nats-Msg-Id": key})

        ack = await self.insist_on_stores(publish, "store a message")
        if ack.duplicate:
            with contextlib.suppress(*OUTAGE_ERRORS):
                stored = await self.jetstream.get_msg(ack.stream, ack.seq)
                if stored.data != data:  # another writer's message was stored, so nothing refers to our object
                    await self.delete_object(data)
        return ack.seq

    async def consume(
        self, stream: Stream, consumer: str, prefetch: bool = False
    ) -> AsyncIterator[tuple[Message, Delivery]]:
        """Yields each message with the handle that acknowledges it, and fetches none before it is needed.

        Readers that give the same consumer name share its messages and its position. With `prefetch`, one fetch takes
        several of the messages that wait, which suits a lone reader that acknowledges each at once.
        """

        async def subscribe() -> JetStreamContext.PullSubscription:
            settings = api.ConsumerConfig(
                ack_wait=ACK_WAIT, max_ack_pending=MAX_QUEUED_TASKS, max_waiting=_MAX_WAITING_FETCHES
            )
            names = self.subjects
            return await self.jetstream.pull_subscribe(names.stream(stream), consumer, names.store(stream), settings)

        while True:
            subscription = await self.insist_on_stores(subscribe, "be read")
            count = 1
            while deliveries := await self._fetch(stream, subscription, count):
                if prefetch:  # a fetch for more than there are would wait for the rest
                    waiting = deliveries[-1].raw.metadata.num_pending
                    count = max(1, min(waiting, _PREFETCH_BYTES // self.max_payload))
                for delivery in deliveries:
                    try:
                        message, body = await self._unpack_with_body(delivery.raw.data)
                    except MalformedMessage as error:
                        self._set_aside(error)
                        await delivery.ack()  # so that it does not come again
                    except OUTAGE_ERRORS as error:  # the message will come again
                        log.info("bus: %s", describe(error))
                    else:
                        yield message, replace(delivery, body=body)
            with contextlib.suppress(*OUTAGE_ERRORS):
                await subscription.unsubscribe()

    async def _fetch(
        self, stream: Stream, subscription: JetStreamContext.PullSubscription, count: int
    ) -> list[Delivery]:
        """Waits for up to `count` messages. Returns none if the server is there, but the subscription is dead."""
        while True:
            breaks = self.breaks
            try:
                fetched = await subscription.fetch(count, timeout=_FETCH_SECONDS)
                return [Delivery(self, stream, raw, breaks) for raw in fetched]
            except TimeoutError:
                pass
            except OUTAGE_ERRORS as error:
                log.info("bus: %s", describe(error))
                await asyncio.sleep(_RETRY_SECONDS)
            count = 1
            if self.connected:
                try:
                    await subscription.consumer_info()  # a fetch from a consumer that is gone only times out
                except OUTAGE_ERRORS:
                    return []

    async def queued_tasks(self) -> range:
        """Returns a range with the number of each task in the work queue. It may also have numbers of tasks that left.

        Raises one of OUTAGE_ERRORS in an outage.
        """
        state = (await self.jetstream.stream_info(self.subjects.store("tasks"))).state
        return range(state.first_seq, state.last_seq + 1)

    async def has_read_all(self, stream: Stream, consumer: str) -> bool:
        """Returns whether the consumer has acknowledged every message. Raises one of OUTAGE_ERRORS in an outage."""
        progress = await self.jetstream.consumer_info(self.subjects.store(stream), consumer)
        return not progress.num_pending and not progress.num_ack_pending

    async def last(self, stream: Stream) -> Message | None:
        """Returns a stream's newest message, or None if the stream is empty or that message is malformed."""

        async def read() -> Message | None:
            try:
                raw = await self.jetstream.get_last_msg(self.subjects.store(stream), self.subjects.stream(stream))
            except nats.js.errors.NotFoundError:
                return None
            return await self.unpack_or_count(raw.data or b"")

        return await self.insist(read, "be read")

    async def purge_tasks(self) -> None:
        """Drops all queued tasks."""

        async def purge() -> None:
            await self.jetstream.purge_stream(self.subjects.store("tasks"))
            await self.jetstream.purge_stream(self._stream_behind(_QUEUED))

        await self.insist_on_stores(purge, "drop old tasks")

    async def trim_trajectories(self, limit: float, reader: str) -> None:
        """Drops the oldest messages until `limit` bytes are left, but none that the consumer `reader` has not acked."""
        name = self.subjects.store("trajectories")
        with contextlib.suppress(*OUTAGE_ERRORS):
            consumer = await self.jetstream.consumer_info(name, reader)
            acked = consumer.ack_floor
            while True:
                messages = (await self.jetstream.stream_info(name)).state
                objects = (await self.jetstream.stream_info(self._stream_behind(_STORED))).state
                if messages.bytes + objects.bytes <= limit:
                    return
                if not acked or messages.first_seq > acked.stream_seq:
                    return
                oldest = await self.jetstream.get_msg(name, messages.first_seq)
                await self.jetstream.purge_stream(name, seq=messages.first_seq + 1)
                await self.delete_object(oldest.data or b"")

    async def insist(self, attempt: Callable[[], Awaitable[T]], what: str, seconds: float = OUTAGE_SECONDS) -> T:
        """Returns the result of `attempt()`, and retries through an outage of up to `seconds`.

        `what` completes the error's text, "the bus cannot ...".
        """
        deadline = time.monotonic() + seconds
        refusals = 0
        call = object()
        try:
            while True:
                try:
                    return await attempt()
                except OUTAGE_ERRORS as error:
                    self._failing[call] = f"the bus cannot {what}: {describe(error)}"
                    if isinstance(error, nats.js.errors.Error):  # the server is there, and may be out of space
                        refusals += 1
                    if time.monotonic() > deadline or refusals > _MAX_REFUSALS:
                        raise InstarError(self._failing[call]) from None
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._failing.pop(call, None)

    # Messages to bytes and back, through a bucket if they are large

    async def unpack_or_count(self, data: bytes) -> Message | None:
        """Returns the message that these bytes contain or refer to. A malformed message is counted, and gives None."""
        try:
            return await self._unpack(data)
        except MalformedMessage as error:
            self._set_aside(error)
            return None

    def _set_aside(self, error: MalformedMessage) -> None:
        self.malformed += 1
        if self.malformed.bit_count() == 1:  # only at powers of two, so that a flood cannot fill the log
            log.warning("set aside message number %d: %s", self.malformed, error)

    async def delete_object(self, data: bytes) -> None:
        """If these bytes are a `Reference`, deletes the object that it refers to."""
        if reference := _as_reference(data):
            with contextlib.suppress(MalformedMessage):
                store = await self._open_bucket(reference)
                await store.delete(reference.name)

    async def _has_lost_object(self, data: bytes) -> bool:
        """Returns whether these bytes are a `Reference` to an object that the server does not have."""
        if reference := _as_reference(data):
            try:
                store = await self._open_bucket(reference)
                await store.get_info(reference.name)
            except nats.js.errors.NotFoundError:
                return True
        return False

    async def _pack(self, message: Message, bucket: str) -> bytes:
        """Returns the bytes to send: the message itself, or a `Reference` to where it now lies in the bucket."""
        data = encode(message)
        max_bytes = self.max_payload
        if len(data) <= max_bytes:
            return data
        if len(data) > MAX_MESSAGE_BYTES:
            raise MalformedMessage(f"a {type(message).__name__} has {len(data)} bytes, over {MAX_MESSAGE_BYTES}")
        reference = Reference(self.subjects.store(bucket), uuid.uuid4().hex)
        options = api.ObjectMeta(options=api.ObjectMetaOptions(max_chunk_size=max_bytes))
        store = await self._open_bucket(reference)
        await store.put(reference.name, data, options)
        return encode(reference)

    async def _unpack(self, data: bytes) -> Message:
        message, _ = await self._unpack_with_body(data)
        return message

    async def _unpack_with_body(self, data: bytes) -> tuple[Message, bytes]:
        message = decode(data)
        if isinstance(message, Reference):
            data = await self._download(message)
            message = decode(data)
        return message, data

    async def _download(self, reference: Reference) -> bytes:
        store = await self._open_bucket(reference)
        body = io.BytesIO()  # without `writeinto`, `get` takes quadratic time
        try:
            info = await store.get_info(reference.name)
            if info.size and info.size > MAX_MESSAGE_BYTES:
                raise MalformedMessage(f"a message has over {MAX_MESSAGE_BYTES} bytes")
            await asyncio.wait_for(store.get(reference.name, writeinto=body), _DOWNLOAD_TIMEOUTS * TIMEOUT)
        except nats.js.errors.NotFoundError:
            raise MalformedMessage(f"a reference points to the missing object {reference.name!r}") from None
        if reference.bucket == self.subjects.store(_TRANSIT):  # a direct message has one reader
            await store.delete(reference.name)
        return body.getvalue()

    async def _open_bucket(self, reference: Reference) -> ObjectStore:
        our_buckets = [self.subjects.store(bucket) for bucket in (_STORED, _QUEUED, _TRANSIT)]
        if reference.bucket not in our_buckets:
            raise MalformedMessage(f"a reference points outside this run, to {reference.bucket!r}")
        return await self.jetstream.object_store(reference.bucket)

    def _stream_behind(self, bucket: str) -> str:
        """Returns the name of the stream in which JetStream keeps a bucket's objects."""
        return f"OBJ_{self.subjects.store(bucket)}"


def _as_reference(data: bytes) -> Reference | None:
    if len(data) >= _HEADER_ROOM:  # too long for a reference, so not worth decoding
        return None
    try:
        message = decode(data)
    except MalformedMessage:
        return None
    return message if isinstance(message, Reference) else None
