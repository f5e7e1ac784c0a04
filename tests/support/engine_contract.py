"""What every Engine must do. Weights arrive by a real push, and results are checked against plain Transformers."""

import asyncio
import itertools
import uuid

import numpy as np
import pytest
import torch

from cluster import wait_until
from instar import Lora, Policy
from instar.weights import shards
from instar.weights.adapters import adapter_buckets
from instar.weights.sender import Sender
from instar.weights.table import WeightTable
from instar.weights.transfer import PROVED
from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate, PushPlan, Sampling, Tokens
from tiny import plain_logprobs, tiny_model, tiny_tokenizer

PROMPT = [5, 9, 14, 80, 33, 21, 7, 100, 42, 8]
VERSIONS = itertools.count(1)


def served_model(seed=0):
    """Its head is tied, and its attention heads have a size that vLLM's kernels take."""
    return tiny_model(seed=seed, hidden_size=64, head_dim=32)


def request(prompt=PROMPT, max_tokens=8, seed=0, temperature=1.0, stop=(), stop_token_ids=(), **fields):
    sampling = Sampling(max_tokens, temperature, list(stop), list(stop_token_ids))
    return Generate("r", np.array(prompt, np.int32), sampling, seed, **fields)


async def complete(engine, generate):
    reply = Tokens("r", 0)
    async for chunk in engine.generate(generate):
        reply.extend(chunk)
    return reply


def plan_for(engine, offer, delta=False):
    return PushPlan(uuid.uuid4().hex, offer, uuid.uuid4().hex, "gloo", 1 + len(engine.gpus), {"engine": 1}, delta)


async def load(engine, plan, staging):
    await engine.stage_weights(plan, 1, staging)
    await engine.pause()
    try:
        await engine.load_weights(plan, 1)
    finally:
        await engine.resume()


async def push(engine, model, version=None, break_off=False, staging="auto", halfway=lambda: None):
    """As the engine service does it. `halfway` runs on the sender's thread. Returns the version."""
    table, sender = WeightTable(model), Sender("127.0.0.1", model.device)
    offer = sender.offer(next(VERSIONS) if version is None else version, table.specs(), timeout=60)
    plan = plan_for(engine, offer)

    def buckets():
        for index, pieces in enumerate(shards.plan_buckets(offer.tensors)):
            if index == len(shards.plan_buckets(offer.tensors)) // 2:
                halfway()
                if break_off:
                    raise ConnectionError
            yield table.gather(pieces)

    sending = asyncio.to_thread(sender.send, plan, buckets())
    await asyncio.gather(sending, load(engine, plan, staging), return_exceptions=break_off)
    assert break_off or list(sender.take_receipts(plan).values()) == [PROVED] * len(engine.gpus)
    return offer.version


@torch.no_grad()
def gaps(model, prompt, reply, temperature=1.0, **inputs):
    expected = plain_logprobs(model, [*prompt, *reply.token_ids], temperature, **inputs)[len(prompt) :]
    return (expected.cpu() - torch.tensor(reply.logprobs)).abs()


@pytest.mark.asyncio(loop_scope="class")
class EngineContract:
    """Subclasses supply an `engine` fixture for a `served_model`, with room for 2,048 tokens."""

    async def test_logprobs_are_those_of_the_tempered_distribution(self, engine):
        version = await push(engine, model := served_model())
        cases = [(PROMPT, 1.0), (PROMPT, 0.7), (PROMPT[:4], 1.3), ([9], 0.5)]
        asked = [request(prompt, 5 + i, seed=i, temperature=heat) for i, (prompt, heat) in enumerate(cases)]
        replies = await asyncio.gather(*(complete(engine, generate) for generate in asked))
        for index, ((prompt, heat), reply) in enumerate(zip(cases, replies, strict=True)):
            assert (reply.versions, reply.finish) == ([version] * (5 + index), "length")
            assert gaps(model, prompt, reply, heat).max() < 1e-3

    async def test_more_prompt_tokens_than_fit_one_step(self, engine):
        await push(engine, model := served_model())
        prompts = [[first, *PROMPT * 90] for first in range(8)]
        replies = await asyncio.gather(*(complete(engine, request(prompt, 2)) for prompt in prompts))
        assert max(gaps(model, *pair).max() for pair in zip(prompts, replies, strict=True)) < 1e-3

    async def test_temperature_zero_takes_the_likeliest_token_with_certainty(self, engine):
        await push(engine, model := served_model())
        reply = await complete(engine, request(max_tokens=1, temperature=0))
        assert (reply.token_ids, reply.logprobs) == ([model(torch.tensor([PROMPT])).logits[0, -1].argmax()], [0])

    async def test_seeds_decide_the_samples(self, engine):
        await push(engine, served_model())
        first, again, other = [(await complete(engine, request(seed=seed))).token_ids for seed in (1, 1, 2)]
        assert first == again != other

    async def test_replies_end_at_stop_tokens_and_at_stop_strings_across_tokens(self, engine):
        await push(engine, served_model())
        free, tokenizer = (await complete(engine, request(max_tokens=60))).token_ids, tiny_tokenizer()
        at_token = await complete(engine, request(max_tokens=60, stop_token_ids=[free[3]]))
        assert (at_token.token_ids, at_token.finish) == (free[: free.index(free[3]) + 1], "stop_token")
        cut = next(i for i in range(3, 60) if tokenizer.decode(free[i - 1 : i + 1]).isascii())
        at_string = await complete(engine, request(max_tokens=900, stop=[tokenizer.decode(free[cut - 1 : cut + 1])]))
        assert (at_string.token_ids, at_string.finish) == (free[: cut + 1], "stop_string")

    async def test_a_continued_reply_counts_its_earlier_tokens_for_stops_and_length(self, engine):
        await push(engine, served_model())
        tokenizer = tiny_tokenizer()
        for letter in "abcdefgh":
            so_far = PROMPT + tokenizer.encode(letter)
            (token,) = (await complete(engine, request(so_far, 2, temperature=0, sampled=1))).token_ids
            if (stop := letter + tokenizer.decode([token])).isascii():
                break
        continued = await complete(engine, request(so_far, 2, temperature=0, stop=[stop], sampled=1))
        in_the_prompt = await complete(engine, request(so_far, 1, temperature=0, stop=[stop]))
        assert (continued.finish, in_the_prompt.finish) == ("stop_string", "length")

    async def test_weights_swap_under_running_requests(self, engine):
        models = {await push(engine, model := served_model()): model}
        replies = [Tokens("r", 0) for _ in range(4)]

        async def read(seed, reply):
            async for chunk in engine.generate(request(max_tokens=300, seed=seed)):
                assert chunk.offset == len(reply.token_ids)
                reply.extend(chunk)

        def start_reading():  # once the group has formed, or the replies might end before the swap
            reading.extend(asyncio.run_coroutine_threadsafe(read(*pair), loop) for pair in enumerate(replies))
            wait_until(lambda: min(len(reply.token_ids) for reply in replies) >= 5, 30)

        new, reading, loop = served_model(seed=1), [], asyncio.get_running_loop()
        models[await push(engine, new, halfway=start_reading)] = new
        await asyncio.gather(*map(asyncio.wrap_future, reading))
        for reply in replies:
            assert len(reply.token_ids) == 300
            assert reply.versions == sorted(reply.versions) and set(reply.versions) == set(models)
            for version, model in models.items():
                own = torch.tensor(reply.versions) == version
                assert gaps(model, PROMPT, reply)[own].max() < 1e-3
                assert gaps(model, PROMPT, reply)[~own].mean() > 0.1

    async def test_a_prefix_is_reused_until_the_weights_change(self, engine):
        prompt = PROMPT * 40
        for seed in (0, 1):
            await push(engine, model := served_model(seed))
            for expect_reuse in (False, True):
                before = engine.stats.reused_tokens
                assert gaps(model, prompt, await complete(engine, request(prompt))).max() < 1e-3
                assert (engine.stats.reused_tokens - before > 250) == expect_reuse

    async def test_half_loaded_weights_never_serve(self, engine):
        await push(engine, served_model())
        running = engine.generate(request(max_tokens=500))
        reply = await anext(running)
        await push(engine, served_model(seed=1), break_off=True, staging="none")
        assert engine.version is None

        waiting = asyncio.ensure_future(complete(engine, request()))
        await asyncio.sleep(0.3)
        assert not waiting.done()
        version = await push(engine, model := served_model(seed=2))
        assert gaps(model, PROMPT, await waiting).max() < 1e-3
        while reply.versions.count(version) < 5:
            reply.extend(await anext(running))
        await running.aclose()
        assert len(set(reply.versions)) == 2
        assert gaps(model, PROMPT, reply)[reply.versions.index(version) :].max() < 1e-3

    async def test_sampling_goes_on_while_shards_arrive_and_after_they_break_off(self, engine):
        version, replies = await push(engine, model := served_model()), []
        loop = asyncio.get_running_loop()

        def sample():
            replies.append(asyncio.run_coroutine_threadsafe(complete(engine, request()), loop).result(30))

        await push(engine, served_model(seed=1), break_off=True, halfway=sample)
        replies.append(await asyncio.wait_for(complete(engine, request()), 30))
        assert [reply.versions for reply in replies] == [[version] * 8] * 2
        assert max(gaps(model, PROMPT, reply).max() for reply in replies) < 1e-3

    async def test_a_push_that_does_not_fit_names_the_tensor(self, engine):
        specs = WeightTable(served_model()).specs()
        with pytest.raises(InstarError, match=r"model\.norm\.weight is missing"):
            engine.check_weights(specs[:-1])
        specs[0].shape[0] += 1
        with pytest.raises(InstarError, match=r"embed_tokens\.weight has shape"):
            engine.check_weights(specs)

    async def test_a_bad_request_fails_alone(self, engine):
        await push(engine, served_model())
        good = asyncio.ensure_future(complete(engine, request()))
        for bad, cause in [
            (request([1, 300]), "vocabulary"),
            (request([]), "context"),
            (request(max_tokens=2048), "may reach 2058 tokens"),
            (request(experts_from=0), "expert ids"),
        ]:
            with pytest.raises(InstarError, match=cause):
                await complete(engine, bad)
        assert (await good).finish == "length"

    async def test_forced_ids_are_scored_and_not_sampled(self, engine):
        await push(engine, model := served_model())
        reply = await complete(engine, request(max_tokens=5, forced=[7, 2, 7, 250, 9]))
        assert reply.token_ids == [7, 2, 7, 250, 9] and gaps(model, PROMPT, reply).max() < 1e-3

    @pytest.mark.parametrize("staging", ["auto", "none"])
    async def test_the_engine_merges_adapters_and_with_a_copy_it_gets_nothing_else(self, engine, staging):
        policy = Policy.wrap(served_model(), tiny_tokenizer(), lora=Lora(2, 4))
        table, sender = policy.backbone.weights, Sender("127.0.0.1", policy.device)
        for is_first in (True, False, False):
            for parameter in policy.parameters():
                parameter.data.normal_(std=0.2)
            offer = sender.offer(next(VERSIONS), table.specs(), 60, table.adapter_specs())
            plan = plan_for(engine, offer, delta=staging == "auto" and not is_first)
            buckets = [table.gather_adapters(pieces) for pieces in adapter_buckets(offer)]
            if not plan.delta:
                buckets += [table.gather(pieces, merge=False) for pieces in shards.plan_buckets(offer.tensors)]
            await asyncio.gather(asyncio.to_thread(sender.send, plan, buckets, True), load(engine, plan, staging))
            assert list(sender.take_receipts(plan).values()) == [PROVED] * len(engine.gpus)
            reply = await complete(engine, request())
            assert gaps(policy.model, PROMPT, reply).max() < 1e-3 < gaps(served_model(), PROMPT, reply).mean() / 50
