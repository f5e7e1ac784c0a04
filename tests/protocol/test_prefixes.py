"""Groups whose segments share prefixes: they come back bit for bit, in linear space, and within a limit."""

import contextlib
import re
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bits import bits
from chats import END, Talk, episode_of, user
from instar.agents.transcript import Side, Transcript
from instar.records import run_files
from instar.tokens.token_tree import check_token_identity
from instar_protocol import bus as bus_module
from instar_protocol import prefixes
from instar_protocol.codec import decode, encode
from instar_protocol.errors import MalformedMessage
from instar_protocol.messages import Cancel, Episode, Group, Image, Prompt, Sampling, Segment, ShapedReply
from instar_services.agent_pool.link import PackedSides
from recordings import record
from tiny import segment

IDS = np.arange(1000)


def group_of(*episodes):
    """Each episode is a list of segments."""
    return Group("t", "train", Prompt("p"), [Episode("e", 1.0, 1.0, "done", segments, []) for segments in episodes])


def encode_whole(group):
    """In format 1, which has no references."""
    return encode(Group(group.task_id, group.purpose, group.prompt, group.episodes, format=1))


def whole_size(group):
    return len(encode_whole(group))


def random_group(seed):
    """Each array, image and grammar starts like a random earlier one, whatever the rest of its segment does."""
    rng = np.random.default_rng(seed)
    earlier = [b""]

    def some_bytes(count):
        source = earlier[rng.integers(len(earlier))]
        kept = source[: rng.choice([len(source), rng.integers(len(source) + 1)])]
        earlier.append((kept + rng.bytes(count))[:count])
        return earlier[-1]

    def array(dtype, *shape):
        """Its floats include NaNs of many kinds."""
        return np.frombuffer(some_bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)

    def shaped_reply():
        grammar = "é" * rng.integers(40) + "è" * rng.integers(3)  # these differ in their second byte only
        return ShapedReply(1, 2, Sampling(1, top_k=2, logit_bias={3: 1.0}, grammar=grammar), [rng.bytes(8)])

    def random_segment():
        length = rng.choice([2, 50, rng.integers(2, 200)])
        return Segment(
            token_ids=array("int32", length),
            loss_mask=np.arange(length) > rng.integers(length),
            logprobs=array("float32", length),
            versions=array("int32", length),
            temperatures=array("float32", length),
            experts=array(rng.choice(["uint8", "uint16"]), length - 1, 2, 3) if rng.integers(2) else None,
            images=[Image(some_bytes(rng.integers(300)), 0, 1) for _ in range(rng.integers(3))],
            shaped=[shaped_reply() for _ in range(rng.integers(3))],
        )

    return group_of(*([random_segment() for _ in range(rng.integers(5))] for _ in range(rng.integers(5))))


def test_random_groups_come_back_bit_for_bit_and_encoding_changes_none():
    smaller = 0
    for seed in range(300):
        group = random_group(seed)
        before = bits(group)
        data = encode(group)
        assert bits(decode(data)) == before == bits(group), seed
        smaller += len(data) < whole_size(group)
    assert smaller > 150


def test_the_protocol_pages_function_restores_every_string_and_the_first_ids_need_none():
    page = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
    documented = {}
    exec(re.search(r"^ARRAYS = .*?(?=^async def)", page, re.DOTALL | re.MULTILINE)[0], documented)
    for seed in range(50):
        group = random_group(seed)
        plain = msgpack.unpackb(encode(group), strict_map_key=False)
        for episode, stored in zip(group.episodes, plain["episodes"], strict=True):
            if episode.segments:
                assert stored["segments"][0]["token_ids"]["data"] == episode.segments[0].token_ids.tobytes()
        documented["restore"](plain)
        assert plain["episodes"] == msgpack.unpackb(encode_whole(group), strict_map_key=False)["episodes"]


def test_users_data_comes_back_as_from_a_group_without_references():
    group = group_of([segment(IDS, IDS > 900)] * 2)
    group.episodes[0].info = {"data": [0, 40, b"no reference"], "nested": {1: None, "segments": [-0.0]}}
    for label in ("007", 10**30):
        group.prompt.label = label
        assert bits(decode(encode(group))) == bits(group)


def test_a_group_of_plain_one_segment_episodes_has_no_references():
    group = group_of(*[[segment(IDS, IDS > 900)]] * 8)
    assert len(encode(group)) == whole_size(group)


@pytest.mark.parametrize("repeated", ["image", "grammar"])
def test_an_image_or_a_grammar_that_the_episodes_have_in_common_is_stored_once(repeated):
    content = "".join(f"{number} " for number in range(2000))
    tokens = segment(IDS[:2], IDS[:2] == 1)
    if repeated == "image":
        tokens.images = [Image(content.encode(), 0, 1)]
    else:
        tokens.shaped = [ShapedReply(1, 2, Sampling(1, grammar=content))]
    group = group_of(*[[tokens]] * 8)
    data = encode(group)
    assert data.count(content.encode()) == 1
    assert bits(decode(data)) == bits(group)


def test_only_a_group_has_references():
    """Readers ignore unknown fields, also one of this name."""
    assert decode(msgpack.packb({"type": "Cancel", "request_id": "r", "shared": True, "format": 2})) == Cancel("r")


def test_the_source_is_the_best_of_all_earlier_segments():
    """Two conversations take turns, as an agent and its sub-agent do."""
    chats = np.random.default_rng(0).integers(100_000, size=(2, 1000), dtype=np.int32)
    segments = [segment(chat[:end], IDS[:end] == end - 1) for end in range(100, 1001, 100) for chat in chats]
    data = encode(group_of(segments))
    assert [data.count(chat[start : start + 100].tobytes()) for chat in chats for start in (0, 500)] == [1] * 4


async def rewritten_history(turns):
    """Qwen3's template drops the reasoning of each turn once the user speaks again."""
    rng = np.random.default_rng(0)

    def text():
        return rng.bytes(30).hex()

    async def script(ctx):
        talk = Talk(ctx, "completions")
        for _ in range(turns):
            await talk.ask()
            talk.history.append(user(text()))

    replies = [f"<think>\n{text()}\n</think>\n\n{text()}{END}" for _ in range(turns)]
    episode, _ = await episode_of(script, *replies, max_length=10_000, max_turns=turns)
    assert len(episode.segments) == turns
    return episode


async def test_forty_rewritten_turns_take_linear_space_on_the_link_on_the_bus_and_in_the_file(bus, tmp_path):
    episode = await rewritten_history(40)
    sizes = [len(encode(group_of(episode.segments[:turns]))) for turns in (10, 20, 30, 40)]
    growth = np.diff(sizes)
    assert growth.max() < 1.05 * growth.min()
    group = Group("t", "train", Prompt("p"), [episode])
    limit = whole_size(group) / 8

    packed = PackedSides.of([Side(episode, Transcript([], [], True))])
    assert len(packed.group) < limit
    assert bits(packed.unpack()[0].episode) == bits(episode)

    await bus.append("trajectories", group, "t")
    received, delivery = await anext(bus.consume("trajectories", "reader"))
    assert sizes[-1] <= len(delivery.raw.data) < limit

    record(tmp_path, received)
    assert (tmp_path / run_files.TRAJECTORIES).stat().st_size < limit
    (stored,) = run_files.read_messages(tmp_path)
    assert bits(stored) == bits(group)
    check_token_identity([stored])


@pytest.fixture
def plain():
    """A group as plain maps. Its strings 0 to 4 are the first segment's arrays, and 5 is the second segment's ids."""
    return msgpack.unpackb(encode(group_of([segment(IDS, IDS > 900)] * 2)))


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        pytest.param([5, 4000, b""], "string 5", id="to itself"),
        pytest.param([7, 4000, b""], "string 5", id="to a later string"),
        pytest.param([-5, 4000, b""], "string 5", id="a negative source"),
        pytest.param([0, 4001, b""], "string 5", id="past the source's end"),
        pytest.param([0, -4, b"1234"], "string 5", id="a negative count"),
        pytest.param([0, 4000.0, b""], "string 5", id="a float"),
        pytest.param([0, 4000], "string 5", id="no rest"),
        pytest.param(None, "string 5", id="nil"),
        pytest.param([0, 3996, b""], "shape", id="too short for its shape"),
    ],
)
def test_a_bad_reference_is_malformed(plain, reference, cause):
    token_ids = plain["episodes"][0]["segments"][1]["token_ids"]
    assert token_ids["data"] == [0, 4000, b""]
    token_ids["data"] = reference
    with pytest.raises(MalformedMessage, match=cause):
        decode(msgpack.packb(plain))


def test_a_group_with_references_is_validated_like_any_other(plain):
    with pytest.raises(MalformedMessage, match="purpose"):
        decode(msgpack.packb(plain | {"purpose": "neither"}))
    with pytest.raises(MalformedMessage, match="array"):
        decode(msgpack.packb(plain | {"shared": False}))
    del plain["episodes"][0]["segments"][1]["logprobs"]
    with pytest.raises(MalformedMessage, match="logprobs"):
        decode(msgpack.packb(plain))


@settings(max_examples=200)
@given(st.data())
def test_any_damage_to_a_group_with_references_is_harmless_or_malformed(data):
    damaged = bytearray(encode(random_group(0)))
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(MalformedMessage):
        assert isinstance(decode(bytes(damaged)), Group)


def test_a_small_message_that_would_pass_the_limit_is_refused_before_it_is_copied(plain):
    megabyte = 2**20
    files = [bytes(megabyte)] + [[5, megabyte, b"!"]] * (prefixes.MAX_SHARED_BYTES // megabyte + 1)
    del plain["episodes"][0]["segments"][1]
    plain["episodes"][0]["segments"][0]["images"] = [{"data": file, "start": 0, "end": 1} for file in files]
    data = msgpack.packb(plain)
    tracemalloc.start()
    with pytest.raises(MalformedMessage, match="the limit is 2,147,483,648"):
        decode(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * megabyte


def test_past_the_limit_a_writer_stores_strings_whole(monkeypatch):
    group = group_of([segment(IDS, IDS > 900)] * 10)
    monkeypatch.setattr(prefixes, "MAX_SHARED_BYTES", 50_000)
    data = encode(group)
    assert 45_000 < whole_size(group) - len(data) <= 50_000
    assert bits(decode(data)) == bits(group)


async def test_the_buss_limit_counts_the_bytes_that_are_sent(bus, monkeypatch):
    ids = np.arange(100_000)
    group = group_of([segment(ids[:end], ids[:end] == end - 1) for end in range(90_000, 100_001, 1000)])
    size = len(encode(group))
    assert 2**20 < size < whole_size(group) / 5  # so it goes through the object store

    monkeypatch.setattr(bus_module, "MAX_MESSAGE_BYTES", size - 1)
    with pytest.raises(MalformedMessage, match=f"a Group has {size} bytes"):
        await bus.append("trajectories", group, "t")
    monkeypatch.setattr(bus_module, "MAX_MESSAGE_BYTES", size)
    await bus.append("trajectories", group, "t")
    assert bits(await bus.last("trajectories")) == bits(group)
