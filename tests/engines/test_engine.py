"""The built-in engine: the contract of all engines, and what is its own."""

import asyncio

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine_contract import PROMPT, EngineContract, complete, gaps, push, request, served_model
from instar.engines.builtin import padded_forward
from instar.engines.builtin.engine import BuiltinEngine
from instar.engines.builtin.sampling import sample
from instar.engines.builtin.sequence import Sequence
from instar.weights import shards
from instar_protocol.errors import InstarError
from instar_protocol.messages import Tokens
from shaping_contract import ShapingContract
from tiny import FAMILIES, tiny_model, tiny_tokenizer


def serving(family="llama", device="cpu", **settings):
    engine = BuiltinEngine(tiny_model(family).to(device), tiny_tokenizer(), **settings)
    engine.version = 0
    return engine


class TestContract(EngineContract, ShapingContract):
    @pytest.fixture(scope="class")
    def engine(self):
        return BuiltinEngine(served_model(seed=99), tiny_tokenizer(), cache_tokens=2048)


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
async def test_logprobs_match_transformers_in_a_mixed_batch(family, device):
    engine = serving(family, device, step_tokens=7)
    cases = [(PROMPT, 1.0), (PROMPT, 0.7), (PROMPT[:4], 1.3), ([*PROMPT[:6], 1, 2, 3], 1.0), ([9], 0.5)]
    asked = [request(prompt, 5 + 2 * i, seed=i, temperature=heat) for i, (prompt, heat) in enumerate(cases)]
    replies = await asyncio.gather(*(complete(engine, generate) for generate in asked))
    assert [len(reply.token_ids) for reply in replies] == [5, 7, 9, 11, 13]
    for (prompt, heat), reply in zip(cases, replies, strict=True):
        assert gaps(tiny_model(family), prompt, reply, heat).max() < 1e-4


HYBRID = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
WITHOUT_TREES = {
    "qwen3_5_text": HYBRID | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "mamba": {"state_size": 4},
}


@pytest.mark.parametrize("family", WITHOUT_TREES)
async def test_models_without_trees_decode_together_as_requests_come_and_go(family, monkeypatch):
    monkeypatch.setattr(padded_forward, "_FREE_PADDING", 0)
    model, rows = tiny_model(family, **WITHOUT_TREES[family]), []
    engine = BuiltinEngine(tiny_model(family, **WITHOUT_TREES[family]), tiny_tokenizer(), max_batch=6)
    engine.version = 0
    engine._model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    async def in_turn(seed, *cases):
        for prompt, length in cases:
            reply = await complete(engine, request(prompt, length, seed, urgent=len(prompt) == 3))
            assert len(reply.token_ids) == length and gaps(model, prompt, reply).max() < 1e-3

    await asyncio.gather(
        *(in_turn(seed, (PROMPT, 3 + 4 * seed), ([9], 4)) for seed in range(4)),
        in_turn(4, (PROMPT * 8, 2), (PROMPT[:2], 9)),
        in_turn(5, ([7], 1), (PROMPT[:3], 3), (PROMPT * 2, 2)),
        in_turn(6, ([8, 9], 14)),
    )
    assert max(rows) == (1 if family == "mamba" else 6)  # whose cache takes no padding


@given(
    st.lists(
        st.tuples(st.lists(st.integers(3, 5), min_size=1, max_size=16), st.integers(1, 8), st.integers(0, 2)),
        min_size=1,
        max_size=10,
    ),
    st.integers(24, 80),
    st.integers(1, 40),
    st.integers(1, 8),
)
def test_eviction_and_chunked_prefill_change_no_logprob(cases, cache_tokens, step_tokens, max_batch):
    async def check():
        engine = serving(cache_tokens=cache_tokens, step_tokens=step_tokens, max_batch=max_batch)
        for _ in range(2):  # the second round meets a used cache
            replies = await asyncio.gather(*(complete(engine, request(*case)) for case in cases))
            for (prompt, max_tokens, _), reply in zip(cases, replies, strict=True):
                assert len(reply.token_ids) == max_tokens
                assert gaps(model, prompt, reply).max() < 1e-4

    model = tiny_model()
    asyncio.run(check())


async def test_a_group_computes_its_prompt_once_and_a_later_turn_only_what_is_new():
    engine = serving()
    replies = await asyncio.gather(*(complete(engine, request(max_tokens=4, seed=seed)) for seed in range(8)))
    distinct = {tuple(reply.token_ids[:length]) for reply in replies for length in (1, 2, 3)}
    assert engine.stats.computed_tokens == len(PROMPT) + len(distinct)

    before = engine.stats.computed_tokens
    await complete(engine, request([*PROMPT, *replies[0].token_ids, 11, 12], max_tokens=1))
    assert engine.stats.computed_tokens - before == 3


async def test_an_urgent_request_goes_ahead_of_a_full_batch():
    engine = serving(max_batch=1)
    long = engine.generate(request(max_tokens=3000))
    await anext(long)
    await complete(engine, request([4, 5], max_tokens=2, urgent=True))
    assert engine.stats.computed_tokens < 1000
    await long.aclose()


async def test_a_short_request_joins_a_running_batch_and_leaves_first():
    engine = serving()
    long = engine.generate(request(max_tokens=3000))
    await anext(long)
    await complete(engine, request([4, 5], max_tokens=2))
    assert engine.stats.computed_tokens < 1000
    await long.aclose()


def test_sampling_follows_the_tempered_distribution():
    sequences = [Sequence(request(seed=seed, temperature=0.5), PROMPT) for seed in range(20000)]
    chunks = sample(torch.tensor([[2.0, 0.0]]).expand(20000, 2), sequences, version=0)
    tokens = [chunk.token_ids[0] for chunk in chunks]
    assert chunks[tokens.index(0)].logprobs == pytest.approx([-0.0181], abs=1e-4)
    assert np.mean(tokens) == pytest.approx(1 - np.exp(-0.01815), abs=0.003)
    (greedy,) = sample(torch.tensor([[0.0, 0.1]]), [Sequence(request(temperature=0), PROMPT)], version=0)
    assert (greedy.token_ids, greedy.logprobs) == ([1], [0.0])


def drawn(logits, count):
    sequences = [Sequence(request(seed=seed), PROMPT) for seed in range(count)]
    return np.array([chunk.token_ids[0] for chunk in sample(logits.expand(count, -1), sequences, version=0)])


def test_each_token_of_each_block_of_the_vocabulary_is_drawn_by_its_probability():
    probabilities = torch.tensor([0.3, 0.02, 0.08, 0, 0, 0, 0.05, 0.15, 0.1, 0.2, 0.1])
    shares = np.bincount(drawn(probabilities.log(), 20000)) / 20000
    assert shares == pytest.approx(probabilities.numpy(), abs=0.01) and not shares[3:6].any()


def test_a_small_error_in_the_logits_changes_hardly_any_draw():
    logits, error = torch.randn(2, 10000, generator=torch.Generator().manual_seed(0))
    assert (drawn(logits, 1000) != drawn(logits + error / 1000, 1000)).sum() <= 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family, staging", [("llama", "auto"), ("llama", "none"), ("lfm2", "auto")])
async def test_weights_swap_under_a_running_request(family, staging, device, monkeypatch):
    monkeypatch.setattr(shards, "BUCKET_BYTES", 10_000)
    engine, models = serving(family, device), [tiny_model(family), tiny_model(family, seed=1).to(device)]
    reply = Tokens("r", 0)
    async for chunk in engine.generate(request(max_tokens=3000)):
        assert chunk.offset == len(reply.token_ids)
        reply.extend(chunk)
        if len(reply.token_ids) == 5:
            await push(engine, models[1], version=1, staging=staging)
        if reply.versions.count(1) == 30:
            break

    assert reply.versions == sorted(reply.versions) and set(reply.versions) == {0, 1}
    for version, model in enumerate(models):
        own = torch.tensor(reply.versions) == version
        assert gaps(model, PROMPT, reply)[own].max() < 1e-4
        assert gaps(model, PROMPT, reply)[~own].mean() > 0.1


@pytest.mark.parametrize("keeps_kv", [False, True])
async def test_no_old_kv_serves_a_new_request(keeps_kv):
    engine, new = serving(keeps_kv=keeps_kv), tiny_model(seed=1)
    running = engine.generate(request(max_tokens=3000))
    reply = await anext(running)
    await push(engine, new, version=1)
    assert gaps(new, PROMPT, await complete(engine, request())).max() < 1e-4

    while reply.versions.count(1) < 5:
        reply.extend(await anext(running))
    await running.aclose()
    assert (gaps(new, PROMPT, reply)[-5:].max() > 0.01) == keeps_kv


async def test_the_same_weights_pushed_twice_leave_an_moe_engine_unchanged():
    engine, model, replies = serving("qwen3_moe"), tiny_model("qwen3_moe", seed=1), []
    for version in (1, 2):
        await push(engine, model, version)
        replies.append(await complete(engine, request()))
    assert replies[0].logprobs == replies[1].logprobs
    assert gaps(model, PROMPT, replies[1]).max() < 1e-4


async def test_logits_that_are_not_finite_fail_the_request():
    engine, model = serving(), tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    await push(engine, model, 1)
    with pytest.raises(InstarError, match="not finite"):
        await complete(engine, request())
