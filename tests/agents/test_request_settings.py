"""What a request may ask of its replies, through the real SDKs: cuts, constraints, log-probs and several choices."""

import asyncio
import concurrent.futures
import json
import typing
from dataclasses import dataclass, field, replace

import openai
import pydantic
import pytest

from chats import (
    ADD,
    CALL,
    END,
    Engine,
    Talk,
    anthropic_client,
    assert_trains_once,
    chat_format,
    episode_of,
    openai_client,
    user,
)
from instar.agents import ChatAgent, ChatAgentRunner, Result
from instar.agents.chat import notices
from instar.agents.chat.agent import chat_context
from instar.agents.chat.server import shared_server
from instar.agents.runner import Rollout
from instar.sampling.grammar import GrammarError, Grammars
from instar.sampling_params import SamplingParams
from instar_protocol.messages import Prompt, Sampling, Task
from instar_services.config.schema import RequestSetting

APIS = ["completions", "responses", "messages"]
every_api = pytest.mark.parametrize("api", APIS)
streamed_and_not = pytest.mark.parametrize("stream", [False, True])
SHAPING = {"top_p": 0.5, "top_k": 7, "min_p": 0.1, "logit_bias": {5: -2.0}}
SHAPING |= {"presence_penalty": 0.3, "frequency_penalty": 0.4, "repetition_penalty": 1.1}
OTHER_CALL = CALL.replace("add", "sub")


class Sum(pydantic.BaseModel):
    total: int


@pytest.fixture(autouse=True)
def no_warnings_yet(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())


@dataclass
class ReportingEngine(Engine):
    """Also notes its seeds, and gives the sampled token and token 5 as the likeliest."""

    seeds: list = field(default_factory=list)

    async def __call__(self, context, sampling, *, seed=None, **options):
        self.seeds.append(seed)
        whole = await super().__call__(context, sampling, **options)
        if sampling.top_logprobs:
            whole.top_logprobs = [[(token, -0.25), (5, -3.0)][: sampling.top_logprobs] for token in whole.token_ids]
        return whole


def rollout_with(*replies, sampling=None, purpose="train", max_turns=32, **settings):
    engine = ReportingEngine(chat_format(), list(replies))
    task = Task("t", purpose, Prompt("hi"), 1, sampling or Sampling(300, 0.7), 4000, 0, 0)
    return Rollout("e", task, engine.chat, max_turns, engine, **settings)


async def side_of(script, rollout):
    class Agent(ChatAgent):
        async def run(self, ctx):
            await (script(ctx) if asyncio.iscoroutinefunction(script) else asyncio.to_thread(script, ctx))
            return Result(1)

    [side] = await ChatAgentRunner(Agent).run(rollout)
    return side


def allows(sampling, reply):
    """Returns whether the grammar that the engine got has room for this whole reply."""
    assert sampling.grammar and sampling.constraint is None
    chat = chat_format()
    state = Grammars(chat.tokenizer).start(sampling.grammar, sampling.stop_token_ids)
    try:
        for token in chat.encode_more(reply + END):
            state.add(token)
    except GrammarError:
        return False
    return True


@every_api
async def test_cuts_bias_and_penalties_reach_the_engine_and_the_trainer_alike(api):
    async def script(ctx):
        # Without a timeout, Anthropic's SDK would not send so high a limit.
        await Talk(ctx, api, timeout=60.0).ask(max_tokens=10**30, extra_body=SHAPING)

    episode, engine = await episode_of(script, f"a{END}")
    [(context, _, sampling)] = engine.served
    assert {name: getattr(sampling, name) for name in SHAPING} == SHAPING
    assert sampling.max_tokens == 4000 - len(context)
    assert [reply.sampling for reply in episode.segments[0].shaped] == [sampling]


@every_api
async def test_an_sdk_parses_a_typed_answer_that_the_grammar_holds_the_model_to(api):
    def script(ctx):
        ask = {"model": "m", "messages": [user("hi")]}
        if api == "completions":
            parsed = openai_client(ctx).chat.completions.parse(**ask, response_format=Sum).choices[0].message.parsed
        elif api == "responses":
            parsed = openai_client(ctx).responses.parse(model="m", input="hi", text_format=Sum).output_parsed
        else:
            parsed = anthropic_client(ctx).messages.parse(**ask, max_tokens=99, output_format=Sum).parsed_output
        assert parsed == Sum(total=3)

    reply = '<think>\nany text\n</think>\n\n{"total": 3}'
    episode, engine = await episode_of(script, reply + END)
    [(_, _, sampling)] = engine.served
    assert allows(sampling, reply) and not allows(sampling, '{"total": "3"}') and not allows(sampling, "3")
    assert [reply.sampling for reply in episode.segments[0].shaped] == [sampling]


@pytest.mark.parametrize(
    ("api", "extra", "good", "bad"),
    [
        ("completions", {"response_format": {"type": "json_object"}}, '{"x": [1]}', "[1]"),
        ("responses", {"text": {"format": {"type": "json_object"}}}, '{"x": [1]}', "[1]"),
        ("messages", {"output_format": {"type": "json_schema", "schema": ADD}}, '{"a": 1}', "{}"),
        ("completions", {"guided_json": json.dumps(ADD)}, '{"a": 1}', "{}"),
        ("completions", {"guided_regex": "[0-9]+"}, "12", "a"),
        ("completions", {"guided_choice": ["yes", "no"]}, "no", "maybe"),
        ("responses", {"structured_outputs": {"json": ADD}}, '{"a": 1}', "{}"),
        ("responses", {"structured_outputs": {"json_object": True}}, "{}", "1"),
        ("messages", {"structured_outputs": {"regex": "[0-9]+"}}, "12", "a"),
        ("messages", {"structured_outputs": {"choice": ["yes", "no"]}}, "no", "maybe"),
    ],
)
async def test_each_way_to_ask_for_a_constraint_gives_a_grammar(api, extra, good, bad):
    async def script(ctx):
        await Talk(ctx, api).ask(extra_body=extra)

    _, engine = await episode_of(script, good + END)
    [(_, _, sampling)] = engine.served
    assert allows(sampling, good) and not allows(sampling, bad)


def two_tools(api, strict):
    functions = [{"name": name, "parameters": ADD, "strict": strict} for name in ("add", "sub")]
    return {
        "completions": [{"type": "function", "function": function} for function in functions],
        "responses": [{"type": "function", **function} for function in functions],
        "messages": [{"name": function["name"], "input_schema": ADD, "strict": strict} for function in functions],
    }[api]


NESTED, FLAT = {"type": "function", "function": {"name": "add"}}, {"type": "function", "name": "add"}


@pytest.mark.parametrize(
    ("api", "choice", "may_talk", "may_call_other"),
    [
        ("completions", "required", False, True),
        ("completions", NESTED, False, False),
        ("completions", {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NESTED]}}, True, False),
        ("responses", "auto", True, True),
        ("responses", "required", False, True),
        ("responses", FLAT, False, False),
        ("responses", {"type": "allowed_tools", "mode": "required", "tools": [FLAT]}, False, False),
        ("messages", {"type": "any"}, False, True),
        ("messages", {"type": "tool", "name": "add"}, False, False),
    ],
)
async def test_a_tool_choice_changes_the_grammar_and_not_the_prompt(api, choice, may_talk, may_call_other):
    async def script(ctx):
        await Talk(ctx, api).ask(tools=two_tools(api, strict=False))
        said = await Talk(ctx, api).ask(tools=two_tools(api, strict=True), tool_choice=choice)
        assert [call[1:] for call in said.calls] == [("add", {"a": 1})]

    _, engine = await episode_of(script, END, CALL + END)
    free, chosen = (sampling for *_, sampling in engine.served)
    assert engine.prompt(0) == engine.prompt(1) and not free.grammar
    assert allows(chosen, CALL) and not allows(chosen, CALL.replace("1", '"x"'))
    assert (allows(chosen, "hello"), allows(chosen, OTHER_CALL)) == (may_talk, may_call_other)


async def test_a_call_of_a_tool_that_is_not_allowed_stays_text():
    async def script(ctx):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [FLAT]}
        said = await Talk(ctx, "responses").ask(tools=two_tools("responses", strict=False), tool_choice=choice)
        assert (said.text, said.calls) == (OTHER_CALL, [])

    episode, engine = await episode_of(script, OTHER_CALL + END)
    assert_trains_once(episode, engine.served)


@streamed_and_not
@pytest.mark.parametrize("api", ["completions", "responses"])
@pytest.mark.parametrize(("temperature", "top", "expected"), [(1, 2, -0.5), (1, 0, -0.5), (0, 0, -0.25)])
async def test_logprobs_spell_out_each_sampled_token(api, stream, temperature, top, expected):
    reply = f"<think>hm</think>né \U0001f99c{END}"

    def script(ctx):
        client, ask = openai_client(ctx), {"model": "m", "temperature": temperature, "top_logprobs": top}
        if api == "completions":
            done = client.chat.completions.create(messages=[user("hi")], logprobs=True, stream=stream, **ask)
            tokens = (list(done)[-1] if stream else done).choices[0].logprobs.content
        else:
            done = client.responses.create(input="hi", include=["message.output_text.logprobs"], stream=stream, **ask)
            tokens = (list(done)[-1].response if stream else done).output[-1].content[0].logprobs
        assert b"".join(bytes(token.bytes) for token in tokens) == reply.encode()
        assert {token.logprob for token in tokens} == {expected}
        for token in tokens:
            likeliest = [(token.token, -0.25), (chat_format().decode([5]), -3.0)]
            assert [(other.token, other.logprob) for other in token.top_logprobs] == likeliest[:top]

    await side_of(script, rollout_with(reply))


@streamed_and_not
async def test_n_replies_are_branches_that_all_train_and_the_agent_can_go_on_from_any(stream):
    def script(ctx):
        completions, ask = openai_client(ctx).chat.completions, {"model": "m", "messages": [user("hi")]}

        def three():
            if not stream:
                return completions.create(**ask, n=3, seed=1)
            with completions.stream(**ask, n=3, seed=1, stream_options={"include_usage": True}) as events:
                return events.get_final_completion()

        for done in (three(), three()):  # the seed asks for the same again
            assert [(each.index, each.message.content) for each in done.choices] == list(enumerate(texts))
            assert done.usage.completion_tokens == sum(len(ids) for _, ids, _ in rollout.generate.served)
        ask["messages"] += [{"role": "assistant", "content": texts[1]}, user("u")]
        with pytest.raises(openai.BadRequestError, match=r"n=2 more replies .* agent.max_turns=4"):
            completions.create(**ask, n=2)
        completions.create(**ask)

    texts = ["the longest one", "two", "a third"]
    rollout = rollout_with(*(text + END for text in [*texts, "last"]), max_turns=4)
    side = await side_of(script, rollout)
    assert_trains_once(side.episode, rollout.generate.served)
    assert len(side.episode.segments) == 3 and side.episode.stop_reason == "done"
    assert len(set(rollout.generate.seeds[:3]) - {None}) == 3
    assert [message["content"] for message in side.transcript.completion] == [*reversed(texts), "u", "last"]


async def test_a_client_that_hangs_up_on_n_replies_gets_their_turns_back_and_none_trains():
    async def script(ctx):
        with pytest.raises(openai.APITimeoutError):
            await Talk(ctx, "completions", timeout=1.0, max_retries=0).ask(n=2)
        await asyncio.wrap_future(cancelled)
        await Talk(ctx, "completions").ask(n=2)

    async def endless():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set_result(None)

    cancelled = concurrent.futures.Future()
    episode, engine = await episode_of(script, f"a{END}", endless, f"b{END}", f"c{END}", max_turns=2)
    assert_trains_once(episode, engine.served[1:])


@pytest.mark.parametrize(
    ("api", "extra", "named"),
    [
        *((api, {"invented": 1, "min_tokens": 0, "metadata": {}}, "'invented'") for api in APIS),
        ("completions", {"reasoning_effort": "high"}, "reasoning effort"),
        ("completions", {"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "'custom' in tools"),
        ("completions", {"messages": [user([{"type": "new"}, {"type": "text", "text": "hi", "id": 1}])]}, "'new'"),
        ("responses", {"tools": [{"type": "web_search"}]}, "'web_search' in tools"),
        ("responses", {"reasoning": {"summary": "auto", "new": 1}}, "'reasoning.new'"),
        ("responses", {"input": [{"type": "web_search_call"}, user("hi")]}, "'web_search_call' in input"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
        ("messages", {"messages": [user([{"type": "new"}, {"type": "text", "text": "hi"}])]}, "'new'"),
    ],
)
async def test_what_instar_does_not_know_is_left_out_with_one_warning(api, extra, named, caplog):
    async def script(ctx):
        for body in ({}, extra, extra):
            await Talk(ctx, api).ask(extra_body=body)

    _, engine = await episode_of(script, END, END, END)
    assert engine.served[0] == engine.served[1] == engine.served[2]
    [warning] = caplog.messages
    assert named in warning


async def test_a_model_that_always_reasons_answers_a_request_to_stop_that_with_a_warning(caplog):
    async def script(ctx):
        await Talk(ctx, "completions").ask(reasoning_effort="none")
        await Talk(ctx, "messages").ask(thinking={"type": "disabled"})

    episode, engine = await episode_of(script, END, END, chat=chat_format("qwen3_thinking_2507"))
    assert_trains_once(episode, engine.served)
    [warning] = caplog.messages
    assert "reasoning off" in warning


async def test_warnings_are_few_short_and_plain_whatever_a_client_sends(caplog):
    async def script(ctx):
        await Talk(ctx, "completions").ask(extra_body={f"{i}\x1b[2J\n" + "x" * 999: 1 for i in range(300)})

    await episode_of(script, END)
    assert len(caplog.messages) == notices.MAX_WARNINGS + 1 and "not shown" in caplog.messages[-1]
    assert all(text.isprintable() and len(text) < 200 for text in caplog.messages)


@pytest.mark.parametrize(
    "asked", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"reasoning_effort": "none"}]
)
async def test_a_setting_that_keeps_tokens_from_training_gets_one_warning_where_they_would_train(asked, caplog):
    async def script(ctx):
        await Talk(ctx, "completions").ask(model=ctx.untrained_model, extra_body=asked)
        assert not caplog.messages
        for _ in range(2):
            await Talk(ctx, "completions").ask(extra_body=asked)

    [name] = [key.removesuffix("_effort") for key in asked]
    await side_of(script, rollout_with(END, END, END, purpose="eval"))
    await side_of(script, rollout_with(END, END, END, ignored_settings=[name]))
    await side_of(script, rollout_with(END, END, END))
    [warning] = caplog.messages
    assert f'agent.ignored_settings=["{name}"]' in warning


async def test_ignored_settings_are_the_runs_own_but_for_a_judge():
    asked = SHAPING | {"temperature": 0, "seed": 1, "reasoning_effort": "none"}
    asked |= {"chat_template_kwargs": {"enable_thinking": False}}

    async def script(ctx):
        await Talk(ctx, "completions").ask()
        for model in (ctx.model_name, ctx.model_name, ctx.untrained_model):
            await Talk(ctx, "completions").ask(max_tokens=9, stop=["x"], model=model, extra_body=asked)

    rollout = rollout_with(END, END, END, END, ignored_settings=typing.get_args(RequestSetting))
    await side_of(script, rollout)
    plain, first, again, (_, _, judges) = rollout.generate.served
    assert plain == first == again
    assert (judges.max_tokens, judges.temperature, judges.top_k) == (9, 0, 7)


async def test_the_tasks_constraint_and_cuts_hold_for_the_policy_and_for_no_judge(caplog):
    async def script(ctx):
        await Talk(ctx, "completions").ask()
        await Talk(ctx, "completions").ask(extra_body={"guided_regex": "[0-9]"})
        await Talk(ctx, "completions").ask(model=ctx.untrained_model)
        await Talk(ctx, "completions").ask(model=ctx.frozen_model)

    rollout = rollout_with(*[END] * 5, sampling=SamplingParams(99, 0.7, choices=["yes"], **SHAPING).checked())
    rollout = replace(rollout, frozen=rollout)
    await side_of(script, rollout)
    async with shared_server().session(rollout) as session:  # as for a reward function
        await Talk(chat_context(session, shared_server()), "completions").ask(temperature=0)

    tasks, own, *judges = (sampling for *_, sampling in rollout.generate.served)
    assert allows(tasks, "yes") and not allows(tasks, "1") and tasks.top_k == 7
    assert allows(own, "1") and not allows(own, "yes")
    assert [(each.shapes, each.temperature) for each in judges] == [(False, 0.7), (False, 0.7), (False, 0)]
    assert not caplog.messages
