"""The vLLM engine, on real vLLM. Each class starts one, which takes most of its time."""

import asyncio
import contextlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytest_asyncio
import torch
from vllm import AsyncEngineArgs
from vllm.logprobs import FlatLogprobs, Logprob
from vllm.outputs import CompletionOutput, RequestOutput, WeightVersionSpan

from adapters import saved_adapter
from engine_contract import PROMPT, EngineContract, complete, gaps, push, request, served_model
from instar import InstarError
from instar.engines.vllm import engine as vllm_engine
from instar.engines.vllm.arguments import engine_arguments
from instar.engines.vllm.engine import VllmEngine
from instar_protocol.messages import PushPlan, VersionReady
from replay import plain_routes
from shaping_contract import ShapingContract
from tiny import picture, saved, tiny_model, tiny_tokenizer, tiny_vision_model
from vllm_models import ARGUMENTS


def start(folder, model, tokenizer=None, keeps_kv=False, **arguments):
    name = saved(model, folder, tokenizer)
    return VllmEngine(name, dtype="float32", max_length=2048, keeps_kv=keeps_kv, arguments=ARGUMENTS | arguments)


@contextlib.asynccontextmanager
async def running(*args, **kwargs):
    engine = start(*args, **kwargs)
    try:
        await engine.prepare_for_pushes()
        yield engine
    finally:
        await engine.close()


def served_moe(seed=0):
    sizes = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 64, "num_experts": 8}
    return tiny_model("qwen3_moe", seed, **sizes, mlp_only_layers=[0], num_hidden_layers=3)


@pytest.mark.any_device
class TestContract(EngineContract, ShapingContract):
    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    async def engine(self, tmp_path_factory):
        async with running(tmp_path_factory.mktemp("model"), served_model(seed=99)) as engine:
            yield engine


@pytest.mark.any_device
async def test_an_adapter_is_served_merged_and_takes_pushes(tmp_path):
    name, adapted = saved_adapter(saved(served_model(), tmp_path / "base"), tmp_path / "adapter")
    engine = VllmEngine(name, dtype="float32", max_length=2048, arguments=ARGUMENTS)
    try:
        await engine.prepare_for_pushes()
        await engine.keep_loaded_weights()
        assert gaps(adapted, PROMPT, await complete(engine, request())).max() < 1e-3
        assert not list(Path(engine._merged_folder.name).glob("*.safetensors"))
        await push(engine, served_model(seed=5), 1)
        assert gaps(served_model(seed=5), PROMPT, await complete(engine, request())).max() < 1e-3
    finally:
        await engine.close()


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="an engine of two ranks needs two GPUs")
@pytest.mark.parametrize(
    "split", [pytest.param("tensor_parallel_size", marks=pytest.mark.any_device), "data_parallel_size"]
)
async def test_a_push_reaches_both_ranks_of_an_engine(tmp_path, split):
    async with running(tmp_path, served_model(seed=99), **{split: 2}) as engine:
        assert len(engine.gpus) == 2
        for seed in (0, 1):
            await push(engine, model := served_model(seed))
            replies = await asyncio.gather(*(complete(engine, request(seed=n, max_tokens=30)) for n in range(12)))
            assert max(gaps(model, PROMPT, reply).max() for reply in replies) < 1e-3


async def test_an_moe_takes_the_same_weights_twice_and_kept_kv_serves_no_new_request(tmp_path):
    async with running(tmp_path, served_moe(seed=99), keeps_kv=True) as engine:
        replies, prompt = [], PROMPT * 30
        for seed in (0, 1, 1):
            await push(engine, model := served_moe(seed))
            replies.append(await complete(engine, request(prompt)))
            assert gaps(model, prompt, replies[-1]).max() < 1e-3
        assert replies[1].logprobs == replies[2].logprobs


@pytest.mark.gpu
async def test_routed_experts_are_those_of_transformers(tmp_path):
    async with running(tmp_path, served_moe(seed=99)) as engine:
        await push(engine, model := served_moe())
        reply = await complete(engine, request(max_tokens=30, experts_from=3))
    np.testing.assert_array_equal(reply.experts, plain_routes(model, (PROMPT + reply.token_ids)[:-1])[3:])


@pytest.mark.any_device
async def test_images_reach_the_model_under_the_requests_own_ids_also_with_kept_kv(tmp_path):
    other, processor = tiny_vision_model(seed=99)
    async with running(tmp_path, other, processor, keeps_kv=True) as engine:
        for weights, seed in [(0, 0), (0, 1), (1, 1)]:  # at last an image that vLLM has seen under the old weights
            await push(engine, model := tiny_vision_model(weights)[0])
            image, ids, pixels = picture(seed)
            reply = await complete(engine, request(prompt := [3, *ids, 4, 5], 4, images=[image]))
            assert gaps(model, prompt, reply, **pixels).max() < 1e-3
        with pytest.raises(InstarError, match="other token ids"):
            await complete(engine, request([3, *ids[1:], 4, 5], images=[image]))


def test_arguments_that_only_a_gpu_build_runs_are_vllms_own():
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    arguments = engine_arguments("model", "bfloat16", 64, experts=True, extra=sizes)
    assert arguments.enable_return_routed_experts and arguments.enable_expert_parallel
    with pytest.raises(InstarError, match="no argument enforce_eagre"):
        engine_arguments("model", "bfloat16", 64, False, {"enforce_eagre": True})


def test_the_prefill_budget_is_the_one_that_vllm_takes_for_batch_work(tmp_path, monkeypatch):
    def remember(arguments, usage_context):
        budgets.append(arguments.get_batch_defaults(1)[0][usage_context])
        return create(arguments, usage_context)

    budgets, create = [], AsyncEngineArgs.create_engine_config
    monkeypatch.setattr(AsyncEngineArgs, "create_engine_config", remember)
    monkeypatch.setattr(vllm_engine.AsyncLLM, "from_vllm_config", lambda *_, **__: Scripted("0", None))
    start(tmp_path, served_model())
    assert budgets[0] > 2048


class Scripted:
    """Stands in for AsyncLLM, with vLLM's own output types, to force what its CPU build cannot produce."""

    errored = False
    model_config = SimpleNamespace(max_model_len=2048, multimodal_config=None)
    vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(world_size_across_dp=1))

    def __init__(self, version, routes):
        self.last = {"weight_versions": [WeightVersionSpan(version, 0, 4)], "routed_experts": routes}

    async def generate(self, prompt, params, name, priority):
        self.params = params
        for tokens, last in [([50, 51, 52], {}), ([53], {"finish_reason": "abort", **self.last})]:
            logprobs = FlatLogprobs()
            logprobs.extend({token: Logprob(-1.0)} for token in tokens)
            completion = CompletionOutput(0, "", tokens, None, logprobs, **last)
            yield RequestOutput(name, None, prompt["prompt_token_ids"], None, [completion], bool(last))

    async def abort(self, name):
        self.aborted = True


async def scripted_reply(folder, monkeypatch, llm):
    monkeypatch.setattr(vllm_engine.AsyncLLM, "from_vllm_config", lambda *_, **__: llm)
    engine = start(folder, served_moe())
    engine.version, engine.has_experts = 7, True
    engine._serving.set()
    return await complete(engine, request(stop=[tiny_tokenizer().decode([51])], experts_from=8))


async def test_routed_experts_lose_dense_layers_and_what_came_after_a_stop_string(tmp_path, monkeypatch):
    routes = np.random.default_rng(0).integers(8, size=(5, 3, 2)).astype(np.uint8)
    reply = await scripted_reply(tmp_path, monkeypatch, llm := Scripted("7", routes))
    assert (reply.token_ids, llm.aborted, llm.params.routed_experts_prompt_start) == ([50, 51], True, 8)
    np.testing.assert_array_equal(reply.experts, np.sort(routes[:3, 1:]))


async def test_a_stamp_that_vllm_contradicts_is_fatal(tmp_path, monkeypatch):
    with pytest.raises(AssertionError, match="other versions"):
        await scripted_reply(tmp_path, monkeypatch, Scripted("6", None))


async def test_a_frozen_engine_serves_the_weights_that_it_loaded(tmp_path):
    async with running(tmp_path, model := served_model()) as engine:
        await engine.keep_loaded_weights()
        reply = await complete(engine, request())
    assert set(reply.versions) == {0} and gaps(model, PROMPT, reply).max() < 1e-3


async def test_staging_does_not_wait_for_ranks_that_wait_for_one_without_room():
    async def call(method, args=()):
        return [None, False]

    config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=1))
    engine = SimpleNamespace(gpus=[None] * 2, _host="", _llm=SimpleNamespace(collective_rpc=call, vllm_config=config))
    plan = PushPlan("push", VersionReady(1, [], "", 0, None, 1), "group", "gloo", 3, {})
    assert not await asyncio.wait_for(VllmEngine.stage_weights(engine, plan, 1, "auto"), 5)
