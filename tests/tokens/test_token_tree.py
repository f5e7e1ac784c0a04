"""Which exchange a request goes on from, and which tokens then train, on real chat templates."""

import asyncio
import copy
import json
import os
from types import SimpleNamespace

import agents
import numpy as np
import openai
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from chats import ADD, CALL, END, FAMILIES, Talk, assert_trains_once, chat_format, episode_of, openai_client, user
from instar import Policy, Prompt, SamplingParams, supervised_batches
from instar.agents import ChatAgent, Env, Result
from instar.algorithms import grpo, policy_loss
from instar.records.export import export
from instar.tokens.images import open_image
from instar.tokens.replies import Parser, Reader, parses_calls
from instar_protocol.messages import Tokens
from tiny import picture, plain_logprobs, tiny_model, tiny_tokenizer, tiny_vision_model

TOOLS = [{"type": "function", "function": {"name": "add", "description": "", "parameters": ADD}}]
TEMPLATES = [*(family for family in FAMILIES if family != "qwen3_thinking_2507"), "smollm2"]


async def test_two_ids_stay_where_the_tokenizer_prefers_one():
    async def script(ctx):
        talk = Talk(ctx, "completions")
        assert (await talk.ask()).text == "the"
        talk.history.append(user("u"))
        await talk.ask()

    episode, _ = await episode_of(script, [100, 255, 2], [1195, 2], chat=chat_format("smollm2"))
    (segment,) = episode.segments
    assert segment.token_ids[segment.loss_mask].tolist() == [100, 255, 2, 1195, 2]


def respace(talk):
    function = talk.history[1]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(json.loads(function["arguments"]), indent=4)


@pytest.mark.parametrize(
    ("reply", "change", "segments"),
    [
        (f"a{END}", lambda talk: None, 1),
        (f"a{END}", lambda talk: talk.history[1].update(content="b"), 2),
        ("a", lambda talk: talk.history[1].update(content="a, and more"), 2),
        (f"a b{END}", lambda talk: talk.history[1].update(content="ab"), 2),
        (f"a{END}", lambda talk: talk.history[0].update(content="summary"), 2),
        (f"a{END}", lambda talk: talk.history[0].update(content="ho"), 2),  # just as long
        (f"a{END}", lambda talk: setattr(talk, "tools", False), 2),
        (f"<think>secret</think>a{END}", lambda talk: None, 2),
        (CALL + END, respace, 1),
        (CALL + END, lambda talk: talk.history[1]["tool_calls"][0]["function"].update(arguments='{"a":2}'), 2),
    ],
)
async def test_only_a_rewritten_prefix_opens_a_segment(reply, change, segments):
    async def script(ctx):
        talk = Talk(ctx, "completions", tools=True)
        await talk.ask()
        change(talk)
        talk.history.append(user("u"))
        await talk.ask()

    episode, engine = await episode_of(script, reply, END)
    assert_trains_once(episode, engine.served)
    assert len(episode.segments) == segments and "secret" not in engine.prompt()


async def test_sub_agents_branch_at_once_and_their_shared_turn_trains_once():
    barrier = None

    async def together():
        nonlocal barrier
        barrier = barrier or asyncio.Barrier(2)
        await asyncio.wait_for(barrier.wait(), 20)
        return f"y{END}"

    async def script(ctx):
        trunk = Talk(ctx, "completions")
        await trunk.ask()

        async def branch(name):
            talk = Talk(ctx, "completions", asynchronous=True)
            talk.history = list(trunk.history)
            for _ in range(2):
                talk.history.append(user(name))
                await talk.ask()

        await asyncio.gather(branch("left"), branch("right"))

    episode, engine = await episode_of(script, f"x{END}", *[together] * 4)
    assert_trains_once(episode, engine.served)
    assert [int(segment.loss_mask.sum()) for segment in episode.segments] == [6, 4]


def written_call(chat):
    """A call as the template itself would write it, with the stop token that ends it."""
    call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [user("q"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "r", "tool_call_id": "call00000", "name": "add"})
    prompt, whole = chat.template.render(turns[:1], TOOLS), chat.template.render(turns, TOOLS)
    rest = whole[len(os.path.commonprefix([prompt, whole.replace("<think></think>", "\0" * 15)])) :]  # noqa: RUF071
    if prompt.endswith("<think>\n"):
        rest = "hm</think>" + whole[len(prompt) - len("<think>\n") :]
    return rest[: min(rest.index(end) + len(end) for end in chat.turn_ends if end in rest)]


@pytest.mark.parametrize("family", TEMPLATES)
async def test_a_tool_loop_works_on_every_template(family):
    chat = chat_format(family)

    async def script(ctx):
        talk = Talk(ctx, "completions", stream=True, tools=True)
        talk.history.insert(0, {"role": "system", "content": "rules"})
        said = await talk.ask()
        assert [call[1:] for call in said.calls] == [("add", {"a": 1})]
        talk.answer(said.calls, "the result")
        await talk.ask()

    assert parses_calls(chat)
    episode, engine = await episode_of(script, written_call(chat), chat.turn_ends[0], chat=chat)
    assert_trains_once(episode, engine.served)
    assert (
        all(text in engine.prompt(0).lower() for text in ("rules", "add", "integer"))
        and "the result" in engine.prompt()
    )
    assert len(episode.segments) == (2 if family == "deepseekv3" else 1)  # it drops every turn's reasoning
    assert engine.served[1][0].count(chat.tokenizer.bos_token_id) <= 1 or family == "smollm2"


@pytest.mark.parametrize("family", [*FAMILIES, "smollm2"])
def test_no_template_drops_or_refuses_a_message(family):
    roles = "system system user user assistant tool system user assistant user"
    messages = [{"role": role, "content": f"text{number}"} for number, role in enumerate(roles.split())]
    rendered = chat_format(family).template.render(messages, TOOLS)
    assert all(rendered.count(message["content"]) == 1 for message in messages)
    assert parses_calls(chat_format(family))


@pytest.mark.parametrize("family", [*FAMILIES, "smollm2"])
def test_supervised_turns_are_what_the_model_would_have_sampled(family):
    chat, call = chat_format(family), {"name": "add", "arguments": {"a": 1}}
    messages = [
        user("question"),
        {"role": "assistant", "content": "", "tool_calls": [{"function": call | {"arguments": '{"a":1}'}}]},
        {"role": "tool", "content": "result", "tool_call_id": "call00000", "name": "add"},
        {"role": "assistant", "content": "answer"},
    ]
    policy = SimpleNamespace(chat=chat, check_length=lambda length: None)
    (batch,) = supervised_batches([Prompt(messages, tools=TOOLS)], policy, size=1)
    (episode,) = batch.episodes
    first, last = (episode.segments[turn.segment].token_ids[turn.start : turn.end] for turn in episode.turns)
    assert first[-1] in chat.stop_token_ids and last[-1] in chat.stop_token_ids
    assert Parser(chat, "", TOOLS).parse(chat.decode(first)).calls == [call] and "answer" in chat.decode(last)
    assert not any(word in chat.decode([*first, *last]) for word in ("question", "result"))


WORDS = st.text("ab \né😀", max_size=6)
MOVES = st.tuples(
    st.sampled_from(["extend", "extend", "extend", "edit", "compact", "again"]),
    st.integers(0, 20),  # how many conversations back: all but 0 branch
    st.sampled_from(["text", "cut", "split", "think", "call"]),
    WORDS,
)


@pytest.mark.parametrize("family", TEMPLATES)
@settings(max_examples=15, phases=[Phase.generate])
@given(moves=st.lists(MOVES, min_size=1, max_size=8))
def test_each_sampled_token_trains_once_after_the_ids_that_the_engine_saw(family, moves):
    chat, requests = chat_format(family), []

    def sampled(number, kind, words):
        text, end = f"r{number} the{words}", chat.turn_ends[0]
        if kind == "split":  # ids that the tokenizer would never choose
            return [token for piece in [*text, end] for token in chat.encode_more(piece)]
        return {
            "text": text + end,
            "cut": text,
            "think": f"<think>t{number}</think>{text}{end}",
            "call": written_call(chat),
        }[kind]

    def script(ctx):
        client, conversations = openai_client(ctx), [[]]
        for number, (move, back, _, words) in enumerate(moves):
            messages = copy.deepcopy(conversations[-1 - back * (back < len(conversations))])
            if move == "edit" and messages:
                messages[-1] = {"role": "assistant", "content": f"edited{number}"}
            if move == "compact":
                messages = []
            if move == "again" and messages:
                messages.pop()
            elif messages and messages[-1].get("tool_calls"):
                messages.append(
                    {"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": f"u{number}"}
                )
            else:
                messages.append(user(f"u{number} {words}"))
            reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
            requests.append(messages)
            conversations.append([*messages, reply.model_dump(exclude_none=True)])

    replies = [sampled(number, kind, words) for number, (_, _, kind, words) in enumerate(moves)]
    episode, engine = asyncio.run(episode_of(script, *replies, chat=chat, max_length=20_000))
    assert_trains_once(episode, engine.served)
    for index, messages in enumerate(requests):  # the model sees this request's turns, and no other's
        prompt, asked = engine.prompt(index), str(messages)
        for mark in (f"{kind}{n}" for kind in ("u", "r", "edited") for n in range(len(moves))):
            assert (mark in prompt) == (mark in asked)


@pytest.mark.parametrize("family", TEMPLATES)
@settings(max_examples=60, phases=[Phase.generate])
@given(data=st.data())
def test_a_reply_reads_the_same_however_it_streams(family, data):
    chat = chat_format(family)
    call = written_call(chat)
    bits = ["a", " ", "\n", "😀", "ST", "OP", "<think>", "</think>", call[:20], call.removesuffix(chat.turn_ends[0])]
    text = "".join(data.draw(st.lists(st.sampled_from([*bits, chat.special_texts[1]]), max_size=7)))
    ids = chat.encode_more(text + chat.turn_ends[0])
    ids = ids[: 1 + min(ids.index(token) for token in chat.stop_token_ids if token in ids)]
    whole = Tokens("r", 0, ids, [0.0] * len(ids), [0] * len(ids), "stop_token")
    parser = Parser(chat, chat.template.render([user("q")], TOOLS), TOOLS)

    reader, size, pieces = Reader(chat, parser, ["STOP"]), data.draw(st.integers(1, 5)), []
    for start in range(0, len(ids) - size, size):
        pieces += reader.feed(ids[start : start + size])
    streamed, rest = reader.finish(whole)
    assert streamed == Reader(chat, parser, ["STOP"]).finish(whole).reply
    assert "".join(piece.text for piece in pieces + rest) == "".join(piece.text for piece in streamed.pieces)


def train_and_compare(cluster, policy, prompts, inputs=lambda segment: {}):
    """One step on the real services. Engine and trainer must both match plain Transformers."""
    with cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches(prompts, groups=2, samples=3, steps=1, sampling=SamplingParams(6, 0.7)):
            assert len(batch.episodes) == 6, batch.groups[0].failed
            for part in policy.pack(batch):
                logprobs = policy.logprobs(part)
                torch.testing.assert_close(logprobs, part.behaviour_logprobs, atol=1e-3, rtol=0)
                policy_loss(logprobs, part, grpo(batch.rewards, batch.group_ids)).backward()
    assert any(parameter.grad.any() for parameter in policy.parameters() if parameter.grad is not None)
    for _, segment in batch.segments():
        expected = plain_logprobs(policy.model, segment.token_ids, segment.temperatures, **inputs(segment))
        np.testing.assert_allclose(
            segment.logprobs[segment.loss_mask], expected.detach().numpy()[segment.loss_mask], atol=1e-3
        )
    return batch


def test_a_compacting_agent_has_several_segments_and_one_reward(cluster):
    class Compacting(ChatAgent):
        async def run(self, ctx):  # a client that blocks, which must not block the server
            client, messages = openai_client(ctx), ctx.messages
            for turn in range(4):
                reply = client.chat.completions.create(
                    model=ctx.model_name, messages=messages, temperature=0.5 + turn / 4
                )
                said = reply.choices[0].message
                messages = [user(f"so far: {said.content}")] if turn == 1 else [*messages, said, user("again")]
            return Result(sum(map(ord, said.content)))

    cluster.start(Compacting)
    batch = train_and_compare(cluster, Policy.wrap(tiny_model(), tiny_tokenizer()), [Prompt("a"), Prompt("b")])
    assert [(len(episode.segments), len(episode.turns)) for episode in batch.episodes] == [(2, 4)] * 6
    export(cluster.folder, cluster.folder / "rows.jsonl")
    rows = [json.loads(line) for line in (cluster.folder / "rows.jsonl").read_text().splitlines()]
    assert len(rows) == 12 and len({(row["episode_id"], row["reward"]) for row in rows}) == 6
    for row in rows:
        expected = plain_logprobs(tiny_model(), row["token_ids"], row["temperatures"]).detach().numpy()
        np.testing.assert_allclose(row["logprobs"], expected * row["loss_mask"], atol=1e-3)


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_openai_agents_runs_its_tool_loop_unchanged(kind):
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def add(a: int) -> int:
        """Adds 41."""
        return a + 41

    async def script(ctx):
        agent = agents.Agent("adder", tools=[add], model=kind(ctx.model_name, openai_client(ctx, openai.AsyncOpenAI)))
        streamed = agents.Runner.run_streamed(agent, ctx.prompt)
        assert [event async for event in streamed.stream_events()] and streamed.final_output == "It is 42."

    episode, engine = await episode_of(script, CALL + END, f"It is 42.{END}")
    assert_trains_once(episode, engine.served)
    assert "\n42\n" in engine.prompt() and len(episode.segments) == 1


def test_an_agent_on_openai_agents_learns(cluster):
    agents.set_tracing_disabled(True)

    class Library(ChatAgent):
        async def run(self, ctx):
            async with openai.AsyncOpenAI(
                base_url=ctx.base_url, api_key=ctx.api_key, http_client=http(), max_retries=0
            ) as client:
                agent = agents.Agent("writer", model=agents.OpenAIChatCompletionsModel(ctx.model_name, client))
                text = (await agents.Runner.run(agent, ctx.prompt)).final_output
            return Result(sum(c.isascii() and c.isalpha() for c in text) / max(len(text), 1))

    def http():
        return openai.DefaultAsyncHttpxClient(verify=False)  # plain HTTP needs no certificates loaded

    cluster.start(Library)
    policy, rewards = Policy.wrap(tiny_model(), tiny_tokenizer()), []
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    with cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches([Prompt("a")], groups=1, samples=24, steps=14, sampling=SamplingParams(6)):
            assert not batch.groups[0].failed
            rewards.append(batch.rewards.mean())
            for part in policy.pack(batch):
                policy_loss(policy.logprobs(part), part, grpo(batch.rewards, batch.group_ids)).backward()
            policy.step(optimizer)
            run.publish(policy)
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.1


class SeeingEnv(Env):
    turn = 0

    async def step(self, state):
        self.turn += 1
        observation = [user("and <image>?")] if self.turn == 1 else "<image> too"
        return Result(len(state["action_text"]), observation, self.turn == 3, images=[picture(self.turn + 1)[0].data])


class SeeingAgent(ChatAgent):
    def run(self, ctx):
        create, messages = openai_client(ctx).chat.completions.create, ctx.messages
        said = create(model="m", messages=messages).choices[0].message
        said = create(model="m", messages=[*messages, said, *messages], max_tokens=40).choices[0].message
        return Result(len(said.content))


@pytest.mark.parametrize("agent", [SeeingEnv, SeeingAgent])
@pytest.mark.parametrize("sizes", [{}, {"step_tokens": 5, "cache_tokens": 130}])
def test_images_go_from_the_row_through_the_engine_to_the_trainer(cluster, agent, sizes):
    model, processor = tiny_vision_model()
    cluster.start(agent, engines=0, processor=processor)
    cluster.add_engine(model=tiny_vision_model(seed=99)[0], processor=processor, **sizes)
    prompts = [Prompt([user([{"type": "image", "image": picture(seed)[0].data}])]) for seed in (0, 1)]

    def pixels(segment):
        images = [open_image(image.data) for image in segment.images]
        return {"pixel_values": processor.image_processor([images], return_tensors="pt")["pixel_values"]}

    batch = train_and_compare(cluster, Policy.wrap(model, processor), prompts, pixels)
    assert all(len(episode.segments[-1].images) > 1 for episode in batch.episodes)
