"""The built-in engine's compiled decode steps. On a CPU they are traced as for a GPU, but no code is generated."""

import asyncio
import functools

import pytest
import torch

from engine_contract import PROMPT, complete, gaps, push, request
from instar.engines.builtin import compiled
from instar.engines.builtin.engine import BuiltinEngine
from tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def programs(monkeypatch):
    """A list for each program that gets compiled, with the (rows, slots) of its calls."""
    found = []

    def backend(graph, _):
        found.append(shapes := [])

        def run(*inputs):
            shapes.extend(tuple(each.shape) for each in inputs if getattr(each, "dtype", None) == torch.bool)
            return graph(*inputs)

        return run

    torch.compiler.reset()
    monkeypatch.setattr(compiled, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(compiled, "_FEWEST_SLOTS", 16)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    return found


async def check_requests_of_many_lengths(engine, model):
    prompts = [PROMPT, PROMPT, PROMPT[:4], [*PROMPT[:6], 1, 2, 3], [9], PROMPT * 3, [8, 7]]
    asked = [request(prompt, 3 + 4 * seed, seed) for seed, prompt in enumerate(prompts)]
    replies = await asyncio.gather(*(complete(engine, generate) for generate in asked))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert gaps(model, prompt, reply).max() < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # which has a sliding window
async def test_one_program_decodes_in_few_shapes_and_follows_a_push(family, programs):
    engine = BuiltinEngine(tiny_model(family), tiny_tokenizer(), cache_tokens=96, compiles=True)
    for layer in engine._forward._storage.values():  # as memory that was never written can be
        layer.keys.numpy().fill(torch.nan)
    for version in (1, 2):
        await push(engine, model := tiny_model(family, seed=version), version)
        await check_requests_of_many_lengths(engine, model)
    (shapes,) = programs
    assert len(shapes) > 40 and 3 < len(set(shapes)) < 12
    assert all(size.bit_count() == 1 for shape in shapes for size in shape)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(("family", "settings"), [("qwen3_moe", {}), ("llama", DYNAMIC_ROPE)])
async def test_a_model_that_branches_on_values_runs_uncompiled_and_says_so(family, settings, programs, caplog):
    engine = BuiltinEngine(tiny_model(family, **settings), tiny_tokenizer(), compiles=True)
    engine.version = 0
    await check_requests_of_many_lengths(engine, tiny_model(family, **settings))
    assert not programs and "engine.compile is left out" in caplog.text


@pytest.mark.gpu
async def test_cuda_graphs_are_recorded_and_follow_a_push():
    torch._dynamo.utils.counters.clear()
    engine = BuiltinEngine(tiny_model().cuda(), tiny_tokenizer(), compiles=True)
    for version in (1, 2):
        await push(engine, model := tiny_model(seed=version), version)
        await check_requests_of_many_lengths(engine, model)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
