"""A call that waits for an engine, through the real SDKs with a short timeout. Times are scaled down."""

import asyncio

import anthropic
import openai
import pytest

from chats import CALL, END, Talk, assert_trains_once, chat_format, episode_of, openai_client
from instar.agents.chat import output
from instar.agents.runner import EpisodeError

PATIENCE = {"timeout": 1.5, "max_retries": 0}  # of the SDK, between two reads
WAIT_SECONDS = 2
CASES = [(api, stream) for api in ("completions", "responses", "messages") for stream in (False, True)]


@pytest.fixture(autouse=True)
def frequent_keep_alives(monkeypatch):
    monkeypatch.setattr(output, "STREAM_KEEP_ALIVE_SECONDS", 0.05, raising=False)
    monkeypatch.setattr(output, "WHOLE_KEEP_ALIVE_SECONDS", 0.05, raising=False)


def with_pauses(*texts, seconds=WAIT_SECONDS):
    for text in texts:
        yield asyncio.sleep(seconds)
        yield from chat_format().encode_more(text)


async def test_no_api_times_out_before_the_first_token_or_inside_a_tool_call_that_is_held_back():
    async def script(ctx):
        talks = [Talk(ctx, api, stream, asynchronous=True, tools=True, **PATIENCE) for api, stream in CASES]
        for said in await asyncio.gather(*(talk.ask() for talk in talks)):
            assert (said.text, [call[1:] for call in said.calls]) == ("so", [("add", {"a": 1})])

    episode, engine = await episode_of(script, *(with_pauses("so" + CALL[:20], CALL[20:] + END) for _ in CASES))
    assert_trains_once(episode, engine.served)
    assert len(engine.served) == len(CASES)


async def test_a_call_that_waits_for_the_answer_to_the_same_seed_is_kept_alive_too():
    async def script(ctx):
        talks = [Talk(ctx, "completions", stream=True, asynchronous=True, **PATIENCE) for _ in range(2)]
        assert [said.text for said in await asyncio.gather(*(talk.ask(seed=1) for talk in talks))] == ["a", "a"]

    episode, engine = await episode_of(script, with_pauses("a" + END))
    assert_trains_once(episode, engine.served)


async def test_openais_streams_wait_with_events_since_some_clients_do_not_count_comments():
    def script(ctx):
        client = openai_client(ctx)
        events = list(client.responses.create(model="m", input="hi", stream=True))
        assert sum(event.type == "response.in_progress" for event in events) > 1
        assert [event.sequence_number for event in events] == list(range(len(events)))
        chunks = client.chat.completions.create(model="m", messages=ctx.messages, stream=True)
        assert [chunk.choices[0].delta.content for chunk in chunks].count(None) > 1

    await episode_of(script, *(with_pauses("a" + END, seconds=0.3) for _ in range(2)))


@pytest.mark.parametrize(("api", "stream"), CASES)
@pytest.mark.parametrize("error", [EpisodeError("engine_error", "it broke"), RuntimeError("it broke")])
async def test_an_error_after_keep_alives_still_raises_in_the_sdk(api, stream, error):
    async def failing_late():
        await asyncio.sleep(0.2)
        raise error

    async def script(ctx):
        words = "it broke" if stream else "Connection"
        with pytest.raises((openai.APIError, anthropic.APIError), match=words):
            await Talk(ctx, api, stream, max_retries=0).ask()

    episode, _ = await episode_of(script, failing_late)
    assert episode.reason == ("engine_error" if isinstance(error, EpisodeError) else "agent_error")
