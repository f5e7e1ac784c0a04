"""A request that reaches an engine again gets the tokens that were lost on the way, and only those."""

import asyncio
import contextlib

import msgspec
import pytest

from engine_contract import PROMPT, request
from instar.engines.builtin.engine import BuiltinEngine
from instar_protocol.messages import Tokens
from instar_services.engine import recent
from mixtures import moe
from tiny import tiny_tokenizer

LENGTH = 12


@pytest.fixture
async def engine():
    engine = BuiltinEngine(moe(), tiny_tokenizer())
    engine.version = 0
    yield engine
    await engine.close()


def asking(**changes):
    plain = request(PROMPT, LENGTH, seed=3, experts_from=0, affinity="task")
    sampling = msgspec.structs.replace(plain.sampling, top_k=5, top_logprobs=2, stop_token_ids=[])
    return msgspec.structs.replace(plain, **{"sampling": sampling} | changes)


async def read(replies, asked, tokens=LENGTH):
    """Takes chunks until it has so many tokens, and then leaves."""
    reply = Tokens("", asked.sampled)
    async with contextlib.aclosing(replies.generate(asked)) as chunks:
        async for chunk in chunks:
            reply.extend(chunk)
            if len(reply.token_ids) >= tokens:
                break
    return reply


@pytest.mark.parametrize("sampled", [7, LENGTH])
@pytest.mark.parametrize("received", [0, 3, 7])
async def test_a_retry_gets_the_lost_tokens_with_their_own_version_and_then_new_ones(engine, sampled, received):
    whole = await read(engine, asking())
    replies = recent.RecentReplies(engine.generate)
    await read(replies, asking(), sampled)
    engine.version = 1

    rows = len(PROMPT) + received - 1 if received else 0
    rest = await read(replies, asking().after(whole.token_ids[:received], rows))
    assert rest.versions == [0] * (sampled - received) + [1] * (LENGTH - sampled)
    assert (rest.token_ids, rest.supports) == (whole.token_ids[received:], whole.supports[received:])
    assert rest.logprobs == pytest.approx(whole.logprobs[received:], abs=1e-4)
    assert rest.experts.tolist() == whole.experts[rows:].tolist()
    assert (rest.finish, len(rest.top_logprobs)) == ("length", LENGTH - received)


@pytest.mark.parametrize("first_attempt", ["goes on", "stalls", "leaves", "is cancelled"])
async def test_a_retry_shares_the_sampling_of_an_attempt_that_is_still_open(engine, first_attempt):
    whole, sampled = await read(engine, asking()), []

    async def counting(asked):
        async with contextlib.aclosing(engine.generate(asked)) as chunks:
            async for chunk in chunks:
                sampled.extend(chunk.token_ids)
                yield chunk

    replies = recent.RecentReplies(counting)
    first = replies.generate(asking())
    for _ in range(5):
        await anext(first)

    async def read_on():
        async with contextlib.aclosing(first):
            async for _ in first:
                if first_attempt == "leaves":
                    break

    reading_on = asyncio.ensure_future(asyncio.sleep(0) if first_attempt == "stalls" else read_on())
    retry = asyncio.ensure_future(read(replies, asking().after(whole.token_ids[:2], len(PROMPT) + 1)))
    await asyncio.sleep(0)
    if first_attempt == "is cancelled":
        reading_on.cancel()
    rest, _ = await asyncio.gather(retry, reading_on, return_exceptions=True)
    await first.aclose()
    assert (rest.token_ids, rest.finish) == (whole.token_ids[2:], "length")
    assert rest.experts.tolist() == whole.experts[len(PROMPT) + 1 :].tolist()
    assert (await read(replies, asking())).token_ids == sampled == whole.token_ids
    assert not replies._open


OTHERS = {
    "task": asking(affinity="other"),
    "seed": asking(seed=4),
    "least version": asking(min_version=1),
    "context": asking(token_ids=asking().token_ids[::-1].copy()),
    "settings": asking(sampling=msgspec.structs.replace(asking().sampling, temperature=0.5)),
    "reply so far": asking().after([299], len(PROMPT)),
    "experts": asking(experts_from=None),
}


@pytest.mark.parametrize("other", OTHERS)
async def test_any_other_request_is_sampled_anew(engine, other):
    replies = recent.RecentReplies(engine.generate)
    await read(replies, asking())
    engine.version = 1
    assert set((await read(replies, OTHERS[other])).versions) == {1}


@pytest.mark.parametrize("limit", ["_KEEP_SECONDS", "_MAX_BYTES"])
async def test_old_replies_are_forgotten(engine, monkeypatch, limit):
    replies = recent.RecentReplies(engine.generate)
    await read(replies, asking())
    monkeypatch.setattr(recent, limit, 0)
    engine.version = 1
    assert set((await read(replies, asking())).versions) == {1}
