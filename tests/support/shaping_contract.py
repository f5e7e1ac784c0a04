"""What every Engine must do with cuts, penalties and grammars, and what the trainer then makes of its replies."""

import asyncio
import math
import re

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine_contract import PROMPT, complete, push, served_model
from gradients import gradient
from instar import Policy
from instar.algorithms import policy_loss
from instar.tokens.token_tree import Context, Exchange, to_segments
from instar_protocol.errors import InstarError
from instar_protocol.messages import Constraint, Generate, Sampling, Tokens
from shaped import END, EQUATION, KINDS, ids_of, masked_logprobs, shaped_rows, transformers_support
from tiny import batch_of, tiny_tokenizer


def asking(seed=0, max_tokens=10, temperature=0.8, **settings):
    return Generate("r", np.array(PROMPT, np.int32), Sampling(max_tokens, temperature, [], [END], **settings), seed)


def segment_of(request, reply):
    return to_segments([Exchange(Context(PROMPT), reply, request.sampling)])[0]


def expected_logprobs(model, request, reply):
    return masked_logprobs(model, request.sampling, PROMPT, reply.token_ids, reply.supports)


def assert_exact(model, request, reply, tokens=slice(None)):
    expected = expected_logprobs(model, request, reply).tolist()
    assert reply.logprobs[tokens] == pytest.approx(expected[tokens], abs=1e-3)


@pytest.mark.asyncio(loop_scope="class")
class ShapingContract:
    """Subclasses supply the `engine` fixture of `EngineContract`."""

    async def test_each_kind_in_one_batch_is_a_masked_softmax_over_transformers_support(self, engine):
        await push(engine, model := served_model())
        requests = [asking(seed, **settings) for seed, settings in enumerate([*KINDS.values(), {}])]
        replies = await asyncio.gather(*(complete(engine, request) for request in requests))
        for request, reply in zip(requests, replies, strict=True):
            sampling = request.sampling
            assert_exact(model, request, reply)
            rows = shaped_rows(model, sampling, PROMPT, reply.token_ids) if sampling.cuts else []
            assert [set(ids_of(each)) for each in reply.supports] == [transformers_support(r, sampling) for r in rows]
            if sampling.grammar:
                assert re.fullmatch(r"\d\d=\d+<\|im_end\|>", tiny_tokenizer().decode(reply.token_ids))
                assert reply.logprobs[2] == 0

    @pytest.mark.parametrize("kind", KINDS)
    async def test_newer_weights_get_the_gradient_of_a_masked_softmax_over_the_recorded_support(self, engine, kind):
        version = await push(engine, served_model())
        requests = [asking(1, **KINDS[kind]), asking(2, **KINDS[kind]), asking(3)]
        replies = await asyncio.gather(*(complete(engine, request) for request in requests))
        batch = batch_of(*map(segment_of, requests, replies), version=version)
        policy = Policy.wrap(served_model(seed=1), tiny_tokenizer())
        advantages = torch.tensor([1.0, -0.5, 0.25])

        (micro_batch,) = policy.pack(batch)
        logprobs = policy.logprobs(micro_batch)
        found = gradient(policy, [policy_loss(logprobs, micro_batch, advantages, torch.ones_like(logprobs))])
        sums = [expected_logprobs(policy.model, *pair).sum() for pair in zip(requests, replies, strict=True)]
        expected = gradient(policy, [-(advantages * torch.stack(sums)).sum() / len(logprobs)])
        torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)

    async def test_a_half_three_tenths_and_a_fifth_at_top_p_of_seven_tenths(self, engine):
        model = served_model()
        model.model.norm.weight.data.zero_()  # so the bias alone makes the logits
        version = await push(engine, model)
        bias = {token: 50 + math.log(share) for token, share in {7: 0.5, 8: 0.3, 9: 0.2}.items()}
        request = asking(max_tokens=40, temperature=1.0, top_p=0.7, logit_bias=bias)
        reply = await complete(engine, request)
        assert {tuple(ids_of(support)) for support in reply.supports} == {(7, 8)}
        expected = [math.log({7: 0.625, 8: 0.375}[token]) for token in reply.token_ids]
        assert 7 in reply.token_ids and reply.logprobs == pytest.approx(expected, abs=1e-5)

        scores = Policy.wrap(model, tiny_tokenizer()).score(batch_of(segment_of(request, reply), version=version))
        assert (scores.logprobs - torch.tensor(reply.logprobs)).exp().tolist() == pytest.approx([1] * 40, abs=1e-5)

    async def test_ties_do_not_widen_a_support(self, engine):
        model = served_model()
        model.model.norm.weight.data.zero_()
        await push(engine, model)
        reply = await complete(engine, asking(max_tokens=1, top_k=4))
        assert (len(ids_of(reply.supports[0])), reply.logprobs) == (4, pytest.approx([math.log(0.25)], abs=1e-5))

    @pytest.mark.parametrize("kind", ["penalties", "grammar", "everything"])
    async def test_a_reply_that_has_moved_goes_on_under_its_settings(self, engine, kind):
        await push(engine, model := served_model())
        request = asking(**KINDS[kind])
        first = await complete(engine, request)
        reply = Tokens("r", 0, first.token_ids[:2], first.logprobs[:2], first.versions[:2], supports=first.supports[:2])
        rest = replace(request, token_ids=np.array(PROMPT + reply.token_ids, np.int32), sampled=2)
        reply.extend(await complete(engine, rest))
        assert_exact(model, request, reply)

    async def test_a_constraint_and_a_cut_survive_a_push(self, engine):
        await push(engine, model := served_model())
        request = asking(max_tokens=1500, top_p=0.9, grammar="start: /([0-9][a-f]){300}/")
        running, reply, loop = engine.generate(request), Tokens("r", 0), asyncio.get_running_loop()

        async def read(count):
            while not reply.finish and len(reply.token_ids) < count:
                reply.extend(await anext(running))

        def start_reply():  # once the push's group has formed, or the reply might end before the swap
            asyncio.run_coroutine_threadsafe(read(5), loop).result(60)

        version = await push(engine, new := served_model(seed=1), halfway=start_reply)
        await read(math.inf)

        assert re.fullmatch(r"([0-9][a-f]){300}<\|im_end\|>", tiny_tokenizer().decode(reply.token_ids))
        change = reply.versions.index(version)
        over_supports = replace(request, sampling=replace(request.sampling, grammar=""))
        assert change > 0
        assert_exact(model, over_supports, reply, slice(change))
        assert_exact(new, over_supports, reply, slice(change, None))

    @pytest.mark.parametrize("kind", ["top_p", "penalties", "grammar", "everything"])
    async def test_a_teacher_scores_under_the_students_settings_and_supports(self, engine, kind):
        await push(engine, served_model())
        request = asking(temperature=1.0, **KINDS[kind])
        reply = await complete(engine, request)
        await push(engine, teacher := served_model(seed=1))
        sampling = replace(request.sampling, max_tokens=len(reply.token_ids))
        scoring = replace(request, sampling=sampling, forced=reply.token_ids, forced_supports=reply.supports)
        scored = await complete(engine, scoring)
        assert scored.token_ids == reply.token_ids
        assert scored.logprobs == pytest.approx(expected_logprobs(teacher, request, reply).tolist(), abs=1e-3)

    async def test_top_logprobs_are_those_of_the_sampled_distribution(self, engine):
        await push(engine, model := served_model())
        for settings, count in [({}, 3), ({"top_k": 2}, 2), ({"temperature": 0}, 3)]:
            reply = await complete(engine, request := asking(max_tokens=1, top_logprobs=3, **settings))
            (logits,) = shaped_rows(model, request.sampling, PROMPT, reply.token_ids)
            best = (logits / (request.sampling.temperature or 1)).topk(request.sampling.top_k or len(logits))
            token_ids, logprobs = zip(*reply.top_logprobs[0], strict=True)
            assert list(token_ids) == best.indices[:count].tolist()
            assert logprobs == pytest.approx(best.values.log_softmax(-1)[:count].tolist(), abs=1e-3)

    async def test_a_greedy_reply_keeps_to_its_grammar(self, engine):
        await push(engine, served_model())
        reply = await complete(engine, asking(temperature=0, grammar=EQUATION, top_p=0.5))
        assert re.fullmatch(r"\d\d=\d+<\|im_end\|>", tiny_tokenizer().decode(reply.token_ids))
        assert not reply.supports

    async def test_bad_settings_fail_alone(self, engine):
        await push(engine, served_model())
        good = asyncio.ensure_future(complete(engine, asking(max_tokens=3, grammar=EQUATION)))
        for bad, cause in [
            (asking(grammar="start: missing"), "cannot be compiled"),
            (asking(logit_bias={300: 1.0}), "logit_bias"),
            (asking(constraint=Constraint(regex="a")), "into a grammar"),
            (replace(asking(grammar=EQUATION), sampled=1), "left its constraint"),
            (replace(asking(max_tokens=1, temperature=1.0, top_k=2), forced=[7]), "a support each"),
        ]:
            with pytest.raises(InstarError, match=cause):
                await complete(engine, bad)
        assert (await good).finish == "length"
