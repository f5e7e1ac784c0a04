"""Each harness talks to a tiny random model on the built-in engine, and the trainer finds the engine's log-probs."""

import asyncio
import itertools

import pytest

from chats import END
from engine_contract import complete
from harness_episodes import HARNESSES, MAX_LENGTH, QUESTION, english_format, long_model, runner_of
from instar import Policy
from instar.agents.runner import Rollout
from instar.engines.builtin.engine import BuiltinEngine
from instar.run.checks.consistency import TOLERANCE
from instar_protocol.messages import Generate, Sampling, Task
from tiny import batch_of


async def random_episode(harness, sampling):
    chat = english_format(enable_thinking=False)  # a random model would never end its reasoning
    engine = BuiltinEngine(long_model(), chat.tokenizer)
    engine.version = 0
    engines_loop = asyncio.get_running_loop()  # the chat server has another
    seeds = itertools.count()

    async def generate(context, sampling, **_):
        reply = complete(engine, Generate("r", context.token_ids(), sampling, next(seeds)))
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(reply, engines_loop))

    task = Task("t", "train", QUESTION, 1, sampling, MAX_LENGTH, 0, 0)
    rollout = Rollout("e", task, chat, 3, generate, ignored_settings=["max_tokens", "reasoning"])
    [side] = await runner_of(harness).run(rollout)
    return side.episode


def bias_for(harness):
    token_id = english_format().tokenizer.convert_tokens_to_ids
    if harness == "codex":
        return {token_id("<tool_call>"): -100.0}  # one of its tools sleeps for as long as the model asks
    if harness == "claude_code":
        return {}
    return {token_id(text): 3.0 for text in ("}", ",", '"', END)}  # so that numbers, strings and replies end


@pytest.mark.parametrize("harness", HARNESSES)
async def test_the_trainer_agrees_with_the_engine_at_top_p(harness):
    episode = await random_episode(harness, Sampling(100, 0.8, top_p=0.9, logit_bias=bias_for(harness)))
    policy = Policy.wrap(long_model(), english_format().tokenizer)
    micro_batches = list(policy.pack(batch_of(episode.segments)))
    assert min(micro_batch.behaviour_logprobs.min() for micro_batch in micro_batches) < -1
    for micro_batch in micro_batches:
        gaps = (policy.logprobs(micro_batch) - micro_batch.behaviour_logprobs).abs()
        assert gaps.max() < TOLERANCE[policy.dtype]
