"""From an SDK's request to the trainer's log-probs, with a tiny random model on the built-in engine."""

import asyncio
import itertools
import json

import jsonschema
import pytest

from chats import Talk, chat_format, openai_client, user
from engine_contract import complete
from instar import Policy
from instar.agents import ChatAgent, ChatAgentRunner, Result
from instar.agents.runner import Rollout
from instar.engines.builtin.engine import BuiltinEngine
from instar.run.checks.consistency import TOLERANCE
from instar_protocol.messages import Generate, Prompt, Sampling, Task
from tiny import batch_of, tiny_model

SCHEMA = {
    "type": "object",
    "properties": {"sum": {"type": "integer", "minimum": 0, "maximum": 99}, "note": {"type": "string", "maxLength": 4}},
    "required": ["sum", "note"],
    "additionalProperties": False,
}
FORMATS = {
    "completions": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    "responses": {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}
FUNCTION = {"name": "answer", "parameters": SCHEMA, "strict": True}
FORCED_TOOLS = {
    "completions": {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    "responses": {"tools": [{"type": "function", **FUNCTION}], "tool_choice": {"type": "function", "name": "answer"}},
    "messages": {"tools": [{"name": "answer", "input_schema": SCHEMA, "strict": True}], "tool_choice": {"type": "any"}},
}
SHAPING = {"top_p": 0.9, "min_p": 0.01, "logit_bias": {"40": 2}, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}  # a random model would never end it
CUT = ("length", "incomplete", "max_tokens")
CHAT = chat_format()


def random_model(seed=0):
    return tiny_model(seed=seed, vocab_size=len(CHAT.tokenizer))


def served(model):
    """Returns a rollout's `generate` for the model. The engine stays on this loop, and the server has another."""
    engine, loop, seeds = BuiltinEngine(model, CHAT.tokenizer), asyncio.get_running_loop(), itertools.count()
    engine.version = 0

    async def generate(context, sampling, **_):
        request = Generate("r", context.token_ids(), sampling, next(seeds))
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(complete(engine, request), loop))

    return generate


async def episode_of(script):
    class Agent(ChatAgent):
        async def run(self, ctx):
            await script(ctx)
            return Result(1)

    task = Task("t", "train", Prompt("hi"), 1, Sampling(99, 0.8), 2000, 0, 0)
    frozen = Rollout("e", task, CHAT, 32, served(random_model(seed=1)))
    [side] = await ChatAgentRunner(Agent).run(Rollout("e", task, CHAT, 32, served(random_model()), frozen=frozen))
    return side.episode


def assert_trainer_agrees(episode):
    policy = Policy.wrap(random_model(), CHAT.tokenizer)
    for micro_batch in policy.pack(batch_of(episode.segments)):
        gaps = (policy.logprobs(micro_batch) - micro_batch.behaviour_logprobs).abs()
        assert gaps.max() < TOLERANCE[policy.dtype] and micro_batch.behaviour_logprobs.min() < -1


@pytest.mark.parametrize("api", FORMATS)
@pytest.mark.parametrize("as_call", [False, True])
async def test_a_random_model_fits_the_schema_unless_it_is_cut_and_the_trainer_agrees(api, as_call):
    options = (FORCED_TOOLS if as_call else FORMATS)[api]

    async def script(ctx):
        extras = [{}, SHAPING, NO_REASONING, NO_REASONING | SHAPING] * 2
        asked = [(model, extra) for model in (ctx.model_name, ctx.frozen_model) for extra in extras]
        talks = [Talk(ctx, api, asynchronous=True) for _ in asked]
        replies = await asyncio.gather(
            *(talk.ask(99, model=m, extra_body=extra, **options) for talk, (m, extra) in zip(talks, asked, strict=True))
        )
        whole = [said for said in replies if said.finish not in CUT]
        assert len(whole) >= 8
        for said in whole:
            assert bool(said.calls) == as_call
            for answer in [arguments for *_, arguments in said.calls] or [json.loads(said.text)]:
                jsonschema.validate(answer, SCHEMA)

    episode = await episode_of(script)
    assert len(episode.turns) == 8
    assert_trainer_agrees(episode)


async def test_the_logprobs_that_a_client_reads_for_n_replies_are_those_that_train():
    choices = []

    async def script(ctx):
        ask = {"model": "m", "messages": [user("hi")], "max_tokens": 6, "extra_body": SHAPING | {"top_k": 3}}
        create = openai_client(ctx).chat.completions.create
        choices.extend((await asyncio.to_thread(create, **ask, n=3, logprobs=True, top_logprobs=5)).choices)

    episode = await episode_of(script)
    assert_trainer_agrees(episode)
    for choice, turn in zip(choices, reversed(episode.turns), strict=True):
        tokens = choice.logprobs.content
        trained = episode.segments[turn.segment].logprobs[turn.start : turn.end]
        assert [token.logprob for token in tokens] == pytest.approx(trained.tolist())
        for token in tokens:
            likeliest = {tuple(other.bytes): other.logprob for other in token.top_logprobs}
            assert len(likeliest) <= 3 and likeliest[tuple(token.bytes)] == pytest.approx(token.logprob, abs=1e-5)
