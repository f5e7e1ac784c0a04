import asyncio
import contextlib
import re
import tracemalloc
from pathlib import Path

import aiohttp
import msgpack
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instar_protocol import bus as bus_module
from instar_protocol import messages
from instar_protocol.actor import Actor, Placement
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.messages import Cancel, Done, Failure, Generate, Group, Prompt, Reference, Sampling
from samples import MESSAGES, SHAPED_GROUP

MIB = 2**20


def generate():
    return Generate("r", np.array([1, 2, 70000], np.int32), Sampling(4))


def altered(message, **fields):
    return msgpack.packb(msgpack.unpackb(encode(message)) | fields)


def test_a_plain_msgpack_reader_sees_a_map_with_type_format_and_arrays():
    plain = msgpack.unpackb(encode(generate()))
    assert (plain["type"], plain["format"]) == ("Generate", 2)
    assert plain["token_ids"] == {"dtype": "int32", "shape": [3], "data": b"\1\0\0\0\2\0\0\0\x70\x11\1\0"}


def test_unknown_fields_are_ignored():
    assert decode(altered(generate(), later="field")).token_ids.tolist() == [1, 2, 70000]


def test_rows_arrive_unchanged_with_integers_of_any_size():
    row = {"label": 10**30, "nested": [{"low": -(2**70)}, "007", None, 1.5, True, b"\xff"]}
    assert decode(encode(Group("t", "train", Prompt("p", row=row), []))).prompt.row == row


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xc1", "malformed"),
        (altered(generate(), format=3), "format 3"),
        (altered(generate(), type="Unheard"), "Unheard"),
        (altered(generate(), seed="x"), "seed"),
        (altered(generate(), token_ids={"dtype": "object", "shape": [1], "data": b"12345678"}), "array"),
        (altered(generate(), token_ids={"dtype": "int32", "shape": [5], "data": b"1234"}), "shape"),
        (altered(generate(), token_ids={"dtype": "float32", "shape": [1], "data": b"1234"}), "int32"),
    ],
)
def test_bad_messages_are_refused_with_the_cause(data, cause):
    with pytest.raises(MalformedMessage, match=cause):
        decode(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"supports": []}, "a support for each token"),
        ({"supports": [b""]}, "from 1 to 512 ids"),
        ({"supports": [bytes(6)]}, "from 1 to 512 ids"),
        ({"supports": [bytes(4 * 513)]}, "from 1 to 512 ids"),
        ({"start": 3, "end": 4}, "within its segment"),
    ],
)
def test_a_damaged_shaped_reply_is_refused_with_the_cause(damage, cause):
    plain = msgpack.unpackb(encode(SHAPED_GROUP), strict_map_key=False)
    plain["episodes"][0]["segments"][1]["shaped"][0] |= damage
    with pytest.raises(MalformedMessage, match=cause):
        decode(msgpack.packb(plain))


def test_the_protocol_page_names_every_type_and_field():
    page = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
    for kind in vars(messages).values():
        if isinstance(kind, type) and kind.__module__ == messages.__name__ and kind is not messages.Message:
            row = re.search(rf"^\| `{kind.__name__}` \|.*", page, re.MULTILINE)
            assert row, kind
            for field in msgspec.structs.fields(kind):
                assert field.name == "format" or f"`{field.name}`" in row[0], (kind, field.name)


def message_of(size):
    message = Failure("x" * (size - len(encode(Failure("x" * MIB))) + MIB))
    assert len(encode(message)) == size
    return message


@pytest.mark.parametrize("size", [MIB - 1024, MIB - 10, MIB, 3 * MIB])
async def test_messages_around_and_above_the_payload_limit_arrive_whole(bus, size):
    message, received = message_of(size), asyncio.Queue()

    async def echo(message, reply_subject):
        await received.put(message)
        await bus.publish(reply_subject, Cancel(message.error))

    await bus.subscribe(bus.subjects.mailbox("echo"), echo)
    assert (await bus.request("echo", message, Cancel)).request_id == message.error
    assert await received.get() == message
    await bus.append("trajectories", message, "key")
    assert (await anext(bus.consume("trajectories", "reader")))[0] == message


async def test_a_repeated_append_is_stored_once_and_the_stream_keeps_what_was_read(bus):
    for key in "aab":
        await bus.append("trajectories", Cancel(key), key)
    for reader in ("first", "second"):
        seen, stream = [], bus.consume("trajectories", reader)
        for _ in range(2):
            message, delivery = await anext(stream)
            seen.append(message.request_id)
            await delivery.ack()
        assert seen == ["a", "b"]


async def test_a_reference_cannot_reach_into_another_run(bus):
    await bus.append("trajectories", Reference("instar_other_stored", "x"), "1")
    await bus.append("trajectories", Done(), "2")
    assert (await anext(bus.consume("trajectories", "reader")))[0] == Done()
    assert bus.malformed == 1


async def test_a_delivery_comes_again_only_once_its_holder_falls_silent(bus, monkeypatch):
    monkeypatch.setattr(bus_module, "ACK_WAIT", 1.0)
    await bus.append("tasks", Done(), "1")
    _, delivery = await anext(bus.consume("tasks", "pools"))
    rival = asyncio.ensure_future(anext(bus.consume("tasks", "pools")))
    for _ in range(8):
        await delivery.hold()
        await asyncio.sleep(0.2)
    assert not rival.done()
    assert (await asyncio.wait_for(rival, 20))[0] == Done()


class Worker(Actor):
    role = "router"

    def __init__(self, placement):
        super().__init__(placement)
        self.may_start, self.may_stop, self.heard = asyncio.Event(), asyncio.Event(), []

    async def start(self):
        await self.may_start.wait()

    def receive(self, message):
        self.heard.append(message.request_id)
        if message.request_id == "crash":
            self.spawn(self.divide())

    async def divide(self):
        raise ZeroDivisionError

    async def drain(self):
        await self.may_stop.wait()


@contextlib.asynccontextmanager
async def worker_on(bus, address):
    beats = asyncio.Queue()
    await bus.subscribe(bus.subjects.heartbeats("router"), lambda beat, _: beats.put(beat))
    worker = Worker(Placement(address, "worker"))
    life = asyncio.create_task(worker.run())

    async def reaches(state):
        while (beat := await asyncio.wait_for(beats.get(), 10)).state != state:
            pass
        return beat.metrics_url.removesuffix("/metrics")

    yield worker, life, reaches
    life.cancel()
    await asyncio.wait([life])


async def test_probes_follow_an_actor_from_start_through_drain(bus, address):
    async with worker_on(bus, address) as (worker, life, reaches), aiohttp.ClientSession() as http:

        async def probes(url):
            return [(await http.get(url + path)).status for path in ("/healthz", "/readyz")]

        assert await probes(await reaches("starting")) == [200, 503]
        worker.may_start.set()
        assert await probes(await reaches("up")) == [200, 200]
        worker.stop()
        assert await probes(await reaches("draining")) == [200, 503]
        assert not life.done()
        worker.may_stop.set()
        await asyncio.wait_for(life, 10)


async def test_an_actor_outlives_bad_messages_but_not_its_own_crash(bus, address):
    async with worker_on(bus, address) as (worker, life, reaches):
        await reaches("starting")
        mailbox = bus.subjects.mailbox("worker")
        await bus.publish(mailbox, Cancel("sent early"))
        await bus._client.publish(mailbox, b"not msgpack")
        worker.may_start.set()
        with pytest.raises(InstarError, match="does not answer Cancel"):
            await bus.request("worker", Cancel("asked"), Done)
        await bus.publish(mailbox, Cancel("crash"))
        with pytest.raises(ZeroDivisionError):
            await asyncio.wait_for(life, 10)
        assert (worker.heard, worker.bus.malformed) == (["sent early", "crash"], 1)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "data"]), inner),
    max_leaves=4,
)


@settings(max_examples=600)
@given(st.sampled_from(MESSAGES), st.data())
def test_any_bytes_are_a_message_or_are_refused_as_malformed(message, data):
    assert encode(decode(encode(message))) == encode(message)
    place = plain = msgpack.unpackb(encode(message), strict_map_key=False)
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (isinstance(place[key], dict | list) and place[key] and data.draw(st.integers(0, 4))):
            break
        place = place[key]
    place[key] = data.draw(VALUES)
    damaged = bytearray(msgpack.packb(plain))
    for position, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(damaged) - 1), st.integers(0, 255)), max_size=1)
    ):
        damaged[position] = byte
    with contextlib.suppress(MalformedMessage):
        assert encode(decode(bytes(damaged)))


async def test_a_slow_reader_loses_none_of_300_large_messages_and_holds_one_at_a_time(bus):
    body = "x" * 900_000
    for number in range(300):
        await bus.append("trajectories", Failure(f"{number}{body}"), str(number))
    tracemalloc.start()
    reader = bus.consume("trajectories", "slow")
    for number in range(300):
        message, delivery = await anext(reader)
        assert message.error.rstrip("x") == str(number)
        await asyncio.sleep(0.002)
        await delivery.ack()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * MIB


async def test_retention_evicts_only_what_the_trainer_has_read(bus):
    for number in range(6):
        await bus.append("trajectories", Failure(f"{number}" + "x" * (2 * MIB)), str(number))
    reader = bus.consume("trajectories", "trainer")
    for _ in range(4):
        await (await anext(reader))[1].ack()
    await asyncio.sleep(0.2)
    for name, limit, oldest in [("a", 20 * MIB, "0"), ("b", 9 * MIB, "2"), ("c", 1, "4")]:
        await bus.trim_trajectories(limit, "trainer")
        assert (await anext(bus.consume("trajectories", name)))[0].error[0] == oldest
