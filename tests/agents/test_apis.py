"""The three APIs, through the real SDKs."""

import asyncio
import http.server
import json
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import anthropic
import httpx2
import openai
import pytest

from chats import (
    ADD,
    CALL,
    END,
    Talk,
    anthropic_client,
    assert_trains_once,
    chat_format,
    episode_of,
    openai_client,
    user,
)
from instar.agents import Result
from instar.agents.chat import server
from instar.agents.runner import EpisodeError
from instar.tokens.chat import ChatFormat
from instar.tokens.images import data_url
from instar_protocol.messages import Prompt
from tiny import picture, tiny_vision_model

APIS = ["completions", "responses", "messages"]
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)
every_api = pytest.mark.parametrize("api", APIS)
streamed_and_not = pytest.mark.parametrize("stream", [False, True])


def post(ctx, route, body, key=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"{ctx.base_url}/{route}", data, {"x-api-key": key or ctx.api_key})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@every_api
@streamed_and_not
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_tool_loop_with_reasoning_and_parallel_calls_is_one_segment(api, stream, asynchronous):
    said = []

    async def script(ctx):
        talk = Talk(ctx, api, stream, asynchronous, tools=True)
        said.append(await talk.ask())
        talk.answer(said[0].calls, "one", "two", f"three {END}")
        said.append(await talk.ask())

    respaced = '<tool_call>{"arguments":{"a":2},"name":"add"}</tool_call>'
    first = f"<think>\nhm\n</think>\n\nLet me see.\n{CALL}\n{respaced}\n{CALL}{END}"
    episode, engine = await episode_of(script, first, f"naïve 😀 数 {END}")
    assert_trains_once(episode, engine.served)
    assert (said[0].reasoning, said[0].text, said[1].text) == ("hm", "Let me see.", "naïve 😀 数 ")
    assert [call[1:] for call in said[0].calls] == [("add", {"a": 1}), ("add", {"a": 2}), ("add", {"a": 1})]
    assert len({call[0] for call in said[0].calls}) == 3
    finishes = {
        "completions": ["tool_calls", "stop"],
        "responses": ["completed"] * 2,
        "messages": ["tool_use", "end_turn"],
    }
    assert [turn.finish for turn in said] == finishes[api]
    assert [turn.usage for turn in said] == [(len(seen), len(reply)) for seen, reply, _ in engine.served]
    assert (said[1].deltas > 3) == stream

    results = "".join(f"\n<tool_response>\n{r}\n</tool_response>" for r in ("one", "two", f"three {END}"))
    assert engine.prompt() == f"{engine.prompt(0)}{first}\n<|im_start|>user{results}{END}\n<|im_start|>assistant\n"
    (segment,) = episode.segments
    assert segment.token_ids.tolist().count(engine.chat.tokenizer.eos_token_id) == 5  # not the one spelled


@every_api
@streamed_and_not
async def test_a_reply_that_was_cut_is_closed_as_the_template_closes_it(api, stream):
    said = []

    async def script(ctx):
        talk = Talk(ctx, api, stream)
        for options in ({"max_tokens": 2}, {"stop": ["XY"]}, {}):
            said.append(await talk.ask(**options))
            talk.history.append(user("u"))

    episode, engine = await episode_of(script, "12345", "1X2XYZ", END)
    assert_trains_once(episode, engine.served)
    finishes = {
        "completions": ["length", "stop"],
        "responses": ["incomplete", "completed"],
        "messages": ["max_tokens", "stop_sequence"],
    }
    assert [turn.finish for turn in said[:2]] == finishes[api]
    assert [turn.text for turn in said] == ["12", "1X2", ""]
    between = f"{END}\n<|im_start|>user\nu{END}\n<|im_start|>assistant\n"
    assert engine.prompt() == f"{engine.prompt(0)}12{between}1X2XY{between}" and len(episode.segments) == 1


async def test_events_arrive_while_the_engine_is_still_sampling():
    seen = threading.Event()

    def tokens():
        yield from chat_format().encode_more("abc")
        yield asyncio.to_thread(seen.wait, 20)
        assert seen.is_set()
        yield from chat_format().encode_more(END)

    def script(ctx):
        for chunk in openai_client(ctx).chat.completions.create(model="m", messages=ctx.messages, stream=True):
            if chunk.choices[0].delta.content:
                seen.set()

    episode, engine = await episode_of(script, tokens())
    assert_trains_once(episode, engine.served)


async def test_the_apis_give_the_model_the_same_prompt():
    parts = lambda kind: [{"type": kind, "text": "a"}, {"type": kind, "text": "b"}]  # noqa: E731

    def script(ctx):
        client, tool = openai_client(ctx), {"name": "add", "description": "Adds."}
        client.chat.completions.create(
            model="gpt-4o",
            messages=[{"role": "developer", "content": "rules"}, user(parts("text"))],
            tools=[{"type": "function", "function": tool | {"parameters": ADD}}],
            metadata={"a": "b"},
            n=1,
            temperature=0.5,
        )
        tools = [{"type": "function", "parameters": ADD, **tool}]
        client.responses.create(model="m", instructions="rules", input=[user(parts("input_text"))], tools=tools)
        system = [{"type": "text", "text": "rules", "cache_control": {"type": "ephemeral"}}]
        request = {
            "model": "m",
            "system": system,
            "messages": [user(parts("text"))],
            "tools": [tool | {"input_schema": ADD}],
        }
        messages = anthropic_client(ctx).messages
        assert (
            messages.count_tokens(**request).input_tokens == messages.create(**request, max_tokens=7).usage.input_tokens
        )
        for models in (client.models, anthropic_client(ctx).models):
            assert ctx.model_name in [model.id for model in models.list()]
            assert models.retrieve(ctx.model_name).id == ctx.model_name

    episode, engine = await episode_of(script, END, END, END)
    assert_trains_once(episode, engine.served)
    assert engine.prompt(0) == engine.prompt(1) == engine.prompt(2)
    assert all(text in engine.prompt() for text in ("system\nrules", "Adds.", "user\na\nb"))
    assert [(s.temperature, s.max_tokens) for *_, s in engine.served] == [(0.5, 300), (0.7, 300), (0.7, 7)]
    assert [s.temperatures[-1] for s in episode.segments] == pytest.approx([0.5, 0.7, 0.7])


async def test_a_previous_response_id_stands_for_the_conversation_so_far():
    def script(ctx):
        responses, last = openai_client(ctx).responses, None
        for text in "abc":
            last = responses.create(model="m", input=text, previous_response_id=last and last.id)
        assert last.usage.output_tokens_details.reasoning_tokens == len(chat_format().encode_more("<think>hm"))
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            responses.create(model="m", input="d", previous_response_id="resp_other")

    episode, engine = await episode_of(script, f"x{END}", END, f"<think>hm</think>z{END}")
    assert_trains_once(episode, engine.served)
    assert len(episode.segments) == 1


@streamed_and_not
@pytest.mark.parametrize("family", ["qwen3", "glm4moe", "deepseekv3_v2"])
async def test_a_reply_does_not_repeat_its_prefill(family, stream):
    async def script(ctx):
        talk = Talk(ctx, "messages", stream)
        talk.history.append({"role": "assistant", "content": "The sum is"})
        assert (await talk.ask()).text == " 5"

    chat = chat_format(family)
    episode, engine = await episode_of(script, " 5" + chat.turn_ends[0], chat=chat)
    assert_trains_once(episode, engine.served)


async def test_an_assistants_last_message_is_continued_on_anthropics_api():
    def script(ctx):
        def ask(*rest, max_tokens=50):
            messages = [user("hi"), {"role": "assistant", "content": text}, *rest]
            return (
                anthropic_client(ctx)
                .messages.create(model="m", messages=messages, max_tokens=max_tokens)
                .content[0]
                .text
            )

        text = "{"
        text += ask(max_tokens=2)
        text += ask()
        assert text == "{1234}"
        ask(user("u"))

    episode, engine = await episode_of(script, "1234", "34}" + END, "x" + END)
    assert_trains_once(episode, engine.served)
    assert engine.prompt(1).endswith("assistant\n{12") and len(episode.segments) == 1


@pytest.mark.parametrize(
    ("api", "extra", "name"),
    [
        *((api, {"top_p": 1.5}, "top_p") for api in APIS),
        *((api, {"temperature": "hot"}, "temperature") for api in APIS),
        *((api, {"guided_grammar": "root ::= 'a'"}, "guided_grammar") for api in APIS),
        ("completions", {"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar"),
        ("completions", {"min_tokens": 5}, "min_tokens"),
        ("completions", {"n": 0}, "n: "),
        ("completions", {"n": 33}, "agent.max_turns=32"),
        ("completions", {"top_logprobs": 21}, "top_logprobs"),
        ("completions", {"logit_bias": {"99999": 1}}, "logit_bias: there is no token 99999"),
        ("completions", {"logit_bias": {"-1": 1}}, "logit_bias"),
        ("completions", {"response_format": {"type": "yaml"}}, "response_format"),
        ("completions", {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex and response"),
        ("completions", {"guided_regex": "("}, "guided_regex"),
        ("completions", {"guided_json": "{"}, "guided_json"),
        ("completions", {"tool_choice": "required"}, "tool_choice"),
        ("completions", {"functions": [{"name": "add"}]}, "functions"),
        ("completions", {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ("completions", {"messages": []}, "messages"),
        ("completions", {"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
        ("responses", {"n": 2}, "parameter n"),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/no"}}}}, "text.format"),
        ("completions", {"guided_json": {"enum": list(range(10**5))}}, "guided_json: .* the limit is"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("messages", {"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice: there is no function"),
        ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ("messages", {"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
async def test_a_parameter_that_cannot_be_honoured_is_refused_by_name(api, extra, name):
    async def script(ctx):
        with pytest.raises(REFUSED, match=name) as refusal:
            await Talk(ctx, api).ask(extra_body=extra)
        body = refusal.value.body
        assert (body["error"] if api == "messages" else body)["type"] == "invalid_request_error"

    episode, engine = await episode_of(script)
    assert not engine.served and "no reply that trains" in episode.error


async def test_thinking_tool_choice_and_one_call_at_a_time_are_honoured():
    async def script(ctx):
        await Talk(ctx, "messages").ask(thinking={"type": "disabled"})
        await Talk(ctx, "messages").ask(thinking={"type": "enabled", "budget_tokens": 9})
        assert (await Talk(ctx, "completions", tools=True).ask(tool_choice="none")).text.strip() == CALL
        assert len((await Talk(ctx, "responses", tools=True).ask(parallel_tool_calls=False)).calls) == 1

    episode, engine = await episode_of(script, END, END, CALL + END, CALL * 2 + END)
    assert_trains_once(episode, engine.served)
    assert engine.prompt(0).endswith("</think>\n\n") and engine.prompt(1) == engine.prompt(2)
    assert engine.served[1][2].max_tokens == 9


@streamed_and_not
@pytest.mark.parametrize("call", ["{oops", '{"name": "add", "arguments": {"a": "x"}}', '{"name": 1}', "[1]"])
async def test_a_call_that_is_broken_or_breaks_a_strict_schema_stays_text(stream, call):
    text = f"so <tool_call>{call}</tool_call> done"

    async def script(ctx):
        talk = Talk(ctx, "completions", stream, tools=True)
        said = await talk.ask()
        assert (said.text, said.calls, said.finish) == (text, [], "stop")
        talk.history.append(user("u"))
        await talk.ask()

    episode, engine = await episode_of(script, text + END, END)
    assert_trains_once(episode, engine.served)
    assert len(episode.segments) == 1


@streamed_and_not
@pytest.mark.parametrize(
    ("family", "before", "call", "end"),
    [
        ("qwen3", "<think>hm</think>", CALL, END),
        ("gemma4", "<|channel>thought\nhm<channel|>", "<|tool_call>call:add{a:1}<tool_call|>", "<|tool_response>"),
        ("lfm2_2_5", "<think>hm</think>", "<|tool_call_start|>[add(a=1)]<|tool_call_end|>", END),
        (
            "gptoss",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant ",
            'to=functions.add<|channel|>commentary json<|message|>{"a": 1}',
            "<|call|>",
        ),
    ],
)
async def test_without_tools_a_call_stays_in_the_content_with_its_tags(stream, family, before, call, end):
    async def script(ctx):
        said = await Talk(ctx, "completions", stream).ask()
        assert (said.reasoning, said.text, said.calls) == ("hm", call, [])

    episode, engine = await episode_of(script, before + call + end, chat=chat_format(family))
    assert_trains_once(episode, engine.served)


@every_api
async def test_raw_replies_leave_the_parsing_to_the_agent(api):
    raw = f"<think>\nhm\n</think>\n\n<|bos|>{CALL}"

    async def script(ctx):
        talk = Talk(ctx, api, stream=True, tools=True)
        said = await talk.ask()
        assert (said.text, said.reasoning, said.calls) == (raw, "", [])
        talk.history.append(user("<tool_response>1</tool_response>"))
        await talk.ask()

    episode, engine = await episode_of(script, raw + END, END, raw_replies=True)
    assert_trains_once(episode, engine.served)
    assert len(episode.segments) == 1


@every_api
@streamed_and_not
async def test_an_overflow_gets_the_usual_error_and_if_let_through_truncates(api, stream):
    async def script(ctx):
        talk = Talk(ctx, api, stream)
        await talk.ask()
        talk.history.append(user("x" * 100))
        try:
            await talk.ask()
        except REFUSED as error:
            assert "prompt is too long" in str(error) if api == "messages" else error.code == "context_length_exceeded"
            raise RuntimeError("wrapped") from error

    episode, engine = await episode_of(script, f"a{END}", max_length=60)
    assert_trains_once(episode, engine.served)
    assert (episode.stop_reason, episode.reward) == ("max_length", 0)


async def test_other_limits_and_faults_end_an_episode_as_they_should():
    async def forever(ctx):
        while True:
            await Talk(ctx, "completions").ask()

    async def bug_after_overflow(ctx):
        await Talk(ctx, "completions").ask()
        try:
            await Talk(ctx, "completions").ask(extra_body={"messages": [user("x" * 5000)]})
        except openai.BadRequestError:
            return Result({}["bug"])

    async def swallowing(ctx):
        with pytest.raises(openai.APIError, match="no engine"):
            await Talk(ctx, "completions", stream=True).ask()
        return Result(0)

    async def dead_engine():
        raise EpisodeError("engine_error", "no engine")

    assert (await episode_of(forever, END, END, max_turns=2))[0].stop_reason == "max_turns"
    assert (await episode_of(forever, max_length=5))[0].reason == "prompt_too_long"
    assert "KeyError" in (await episode_of(bug_after_overflow, END))[0].error
    assert (await episode_of(swallowing, dead_engine))[0].reason == "engine_error"


@every_api
async def test_a_retry_after_a_timeout_trains_only_what_was_delivered(api):
    async def script(ctx):
        for expected in ("first", "second"):  # the same request twice, on purpose
            assert (await Talk(ctx, api, timeout=1.0, max_retries=2).ask()).text == expected

    episode, engine = await episode_of(script, f"first{END}", asyncio.Event().wait, f"second{END}", max_turns=2)
    assert_trains_once(episode, engine.served)


@every_api
@streamed_and_not
async def test_a_retry_after_a_lost_answer_gets_that_answer_and_trains_it_once(api, stream):
    class Losing(httpx2.HTTPTransport):
        def handle_request(self, request):
            response = super().handle_request(request)
            if request.headers["x-stainless-retry-count"] == "0":
                response.read()
                raise httpx2.ReadError("lost")
            return response

    async def script(ctx):
        talk = Talk(ctx, api, stream, http_client=httpx2.Client(transport=Losing()))
        assert (await talk.ask()).text == "only"

    episode, engine = await episode_of(script, f"only{END}", f"unused{END}")
    assert_trains_once(episode, engine.served)
    assert len(engine.served) == 1


async def test_asking_again_samples_again_unless_a_seed_asks_for_the_same():
    async def script(ctx):
        asked = [{}, {}, {"seed": 1}, {"seed": 1}]
        assert [(await Talk(ctx, "completions").ask(**options)).text for options in asked] == [*"abcc"]

    episode, engine = await episode_of(script, *(letter + END for letter in "abc"))
    assert_trains_once(episode, engine.served)


async def test_a_call_that_is_not_for_training_is_at_most_context():
    async def script(ctx):
        talk = Talk(ctx, "completions")
        await talk.ask(model=ctx.untrained_model)
        talk.history.append(user("u"))
        await talk.ask()
        await Talk(ctx, "messages").ask(model=ctx.untrained_model)
        with pytest.raises(openai.NotFoundError, match="instar-untrained"):
            await talk.ask(model="instar-untraind")

    episode, engine = await episode_of(script, f"a{END}", f"b{END}", f"c{END}")
    assert_trains_once(episode, engine.served[1:2])
    assert len(episode.segments) == 1


async def test_a_separate_program_needs_only_the_environment(monkeypatch):
    program = """
import anthropic, openai
asked = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}
print(openai.OpenAI().chat.completions.create(**asked).choices[0].message.content, end="")
print(anthropic.Anthropic().messages.create(**asked).content[0].text, end="")
"""

    def script(ctx):
        assert subprocess.check_output([sys.executable, "-c", program], env=ctx.env, timeout=100) == b"ab"

    episode, engine = await episode_of(script, f"a{END}", f"b{END}")
    assert_trains_once(episode, engine.served)


async def test_a_url_and_its_key_serve_one_episode_and_die_with_it(monkeypatch):
    monkeypatch.setattr(server, "MAX_NESTING", 20)
    contexts, body = [], {"messages": [user("hi")]}

    def script(ctx):
        contexts.append(ctx)
        assert post(ctx, "chat/completions", body)[0] == 200
        if len(contexts) == 1:
            return
        assert ctx.base_url.startswith("http://127.0.0.1:") and ctx.base_url != contexts[0].base_url
        assert post(contexts[0], "chat/completions", body)[0] == 404
        status, error = post(ctx, "messages", body, key=contexts[0].api_key)
        assert (status, error["error"]["type"]) == (401, "authentication_error")
        assert post(ctx, "embeddings", body)[0] == 404
        for data, words in [(b"{", "not valid JSON"), (b"[]", "JSON object"), (b'{"a":"\xff"}', "not valid JSON")]:
            assert words in post(ctx, "responses", data)[1]["error"]["message"]
        for depth in (21, 100_000):
            assert "nested" in post(ctx, "messages", b"[" * depth + b"]" * depth)[1]["error"]["message"]
        assert post(ctx, "messages", b" " * (server.MAX_REQUEST_BYTES + 1))[0] == 413

    await episode_of(script, END)
    episode, engine = await episode_of(script, END)
    assert_trains_once(episode, engine.served)


def image_message(api, url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return user(
        {
            "completions": [{"type": "image_url", "image_url": {"url": url}}],
            "responses": [{"type": "input_image", "image_url": url}],
            "messages": [{"type": "image", "source": source if "," in url else {"type": "url", "url": url}}],
        }[api]
    )


@every_api
async def test_images_reach_the_engine_in_prompts_and_later_turns(api):
    (first, ids, _), (second, *_) = picture(0), picture(1)

    async def script(ctx):
        talk = Talk(ctx, api)
        talk.history = [image_message(api, data_url(first.data))]
        await talk.ask()
        talk.history += [image_message(api, data_url(second.data))]
        await talk.ask()
        talk.history[0] = talk.history[2]  # the same text and ids, but another image
        talk.history.append(user("<image>"))
        await talk.ask()
        talk.history = [image_message(api, data_url(b"no image"))]
        with pytest.raises(REFUSED, match="image cannot be read"):
            await talk.ask()

    episode, engine = await episode_of(script, END, END, END, chat=ChatFormat(tiny_vision_model()[1]))
    assert_trains_once(episode, engine.served)
    assert [[image.data for image in s.images] for s in episode.segments] == [
        [first.data, second.data],
        [second.data] * 2,
    ]
    for segment in episode.segments:
        assert all(segment.token_ids[image.start : image.end].tolist() == ids for image in segment.images)


async def test_a_rows_images_are_in_the_context_and_the_limit_never_cuts_one():
    image, ids, _ = picture(0)
    prompt = Prompt([user([{"type": "image", "image": image.data}])], "007", row={"x": 1})

    async def script(ctx):
        assert (ctx.images[0].size, ctx.label, ctx.row, ctx.sampling_params.top_p) == ((16, 16), "007", {"x": 1}, 1)
        talk = Talk(ctx, "completions")
        talk.history = [*ctx.messages]
        await talk.ask()
        talk.history += ctx.messages
        await talk.ask()

    chat = ChatFormat(tiny_vision_model()[1])
    whole, _ = await episode_of(script, END, END, chat=chat, prompt=prompt)
    limit = whole.segments[0].images[1].start + len(ids) // 2
    cut, _ = await episode_of(script, END, END, chat=chat, prompt=prompt, max_length=limit)
    assert (cut.stop_reason, len(cut.segments[0].images), len(cut.turns)) == ("max_length", 1, 1)


async def test_no_image_is_fetched_or_read_unless_the_config_allows_it(tmp_path):
    fetched = []
    for folder in ("open", "closed"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.png").write_bytes(picture(0)[0].data)
    (tmp_path / "open" / "link.png").symlink_to(tmp_path / "closed" / "a.png")

    class Files(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            super().do_GET()

    files = http.server.HTTPServer(("127.0.0.1", 0), lambda *args: Files(*args, directory=tmp_path))
    threading.Thread(target=files.serve_forever, daemon=True).start()
    site = f"http://127.0.0.1:{files.server_port}"
    allowed = [f"{site}/open/a.png", f"{tmp_path}/open/a.png", f"file://{tmp_path}/open/a.png"]
    others = [f"{root}/{path}" for root in (site, tmp_path) for path in ("closed/a.png", "open/../closed/a.png")]

    def asking(urls, status):
        def script(ctx):
            for url in urls:
                assert post(ctx, "chat/completions", {"messages": [image_message("completions", url)]})[0] == status

        return script

    chat, sources = ChatFormat(tiny_vision_model()[1]), [f"{site}/open", f"{tmp_path}/open"]
    await episode_of(asking(allowed, 400), chat=chat)
    await episode_of(asking([*others, f"{tmp_path}/open/link.png"], 400), chat=chat, image_sources=sources)
    assert not fetched
    await episode_of(asking(allowed, 200), END, END, END, chat=chat, image_sources=sources)
    assert fetched == ["/open/a.png"]
    files.shutdown()


async def test_a_stock_openai_agents_program_needs_only_the_environment():
    program = "import agents; print(agents.Runner.run_sync(agents.Agent('a'), 'hi').final_output, end='')"

    def script(ctx):
        assert ctx.env["OPENAI_AGENTS_DISABLE_TRACING"] == "1"  # first, since the program would upload its trace
        assert subprocess.check_output([sys.executable, "-c", program], env=ctx.env, timeout=100) == b"a"

    episode, engine = await episode_of(script, f"a{END}")
    assert_trains_once(episode, engine.served)


async def test_an_overflow_truncates_even_if_other_calls_follow_it_but_a_judges_does_not():
    too_long = {"extra_body": {"messages": [user("x" * 5000)]}}

    async def cleaning_up(ctx):
        try:
            await Talk(ctx, "completions").ask(**too_long)
        finally:
            await Talk(ctx, "completions").ask()

    async def judging(ctx):
        await Talk(ctx, "completions").ask()
        with pytest.raises(openai.BadRequestError):
            await Talk(ctx, "completions").ask(model=ctx.untrained_model, **too_long)

    assert [(await episode_of(script, END))[0].stop_reason for script in (cleaning_up, judging)] == [
        "max_length",
        "done",
    ]


@pytest.mark.parametrize(
    ("family", "route", "body", "words"),
    [
        (
            "qwen3_thinking_2507",
            "messages",
            {"messages": [user("q"), {"role": "assistant", "content": "{"}]},
            "start a reply",
        ),
        (
            "qwen3",
            "messages",
            {"tools": [{"name": "f", "strict": True, "input_schema": {"pattern": "("}}]},
            "schema of f",
        ),
        ("qwen3", "chat/completions", {"messages": [image_message("completions", "")]}, "image"),
    ],
)
async def test_what_a_model_cannot_do_is_refused(family, route, body, words):
    def script(ctx):
        status, error = post(ctx, route, {"messages": [user("q")]} | body)
        assert status == 400 and words in error["error"]["message"]

    assert not (await episode_of(script, chat=chat_format(family)))[1].served
