"""Drives vLLM's AsyncLLM: token ids in and out, an exact version for each, and pushes while it is paused."""

import asyncio
import dataclasses
import itertools
import logging
import math
import os
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
import numpy as np
import torch
from transformers import AutoProcessor, AutoTokenizer
from vllm import AsyncEngineArgs, SamplingParams
from vllm.inputs import TokensPrompt
from vllm.outputs import CompletionOutput
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from instar.engines.interface import EngineStats
from instar.engines.requests import check_request, finish_of
from instar.engines.vllm.images import prompt_with_images
from instar.models.experts import Routing, compact, expert_blocks
from instar.models.loading import blank_model, gpu_uuid, longest_sequence, sees_images
from instar.weights.files import stored_shapes
from instar.weights.naming import CheckpointForm
from instar.weights.shards import check_tensors
from instar.weights.table import WeightTable
from instar_protocol.codec import encode
from instar_protocol.errors import InstarError, describe
from instar_protocol.messages import Generate, PushPlan, Staging, TensorSpec, Tokens
from instar_protocol.seeds import derive_seed

log = logging.getLogger("instar.engine")

WORKER = "instar.engines.vllm.worker.WorkerExtension"
Chunks = asyncio.Queue[Tokens | Exception]


def engine_arguments(
    model_name: str, dtype: str, max_length: int, experts: bool, extra: dict[str, Any]
) -> AsyncEngineArgs:
    """vLLM's arguments. The user's `extra` ones replace our defaults, but not those that the invariants need."""
    defaults = {
        "max_model_len": max_length,
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        # Mistral's checkpoints also come in a form of their own, which vLLM prefers and the trainer does not push.
        "config_format": "hf",
        "load_format": "hf",
    }
    if current_platform.is_cpu():  # there, vLLM dies on a request with a seed whose prompt it has cut in two
        defaults |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(max_length, 2048)}
    fixed = {
        "model": model_name,
        "dtype": dtype,
        "logprobs_mode": "processed_logprobs",  # after the temperature, as the trainer scores them
        "generation_config": "vllm",  # or the model's own defaults, such as top-k, would shape the samples
        "enable_return_routed_experts": experts,
        "scheduling_policy": "priority",  # first come, first served, but for urgent requests
        "worker_extension_cls": WORKER,
    }
    if unknown := extra.keys() - {field.name for field in dataclasses.fields(AsyncEngineArgs)}:
        raise InstarError(f"engine.vllm: vLLM has no argument {', '.join(sorted(unknown))}")
    arguments: dict[str, Any] = defaults | extra | fixed
    return AsyncEngineArgs(**arguments)


class VllmEngine:
    """Implements `Engine`."""

    def __init__(
        self,
        model_name: str,
        *,
        dtype: str,
        max_length: int,
        host: str = "127.0.0.1",
        keeps_kv: bool = False,
        experts: bool = True,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        """`experts` asks for routed experts where the model has them and vLLM can capture them."""
        blank = blank_model(model_name)
        text_config = blank.config.get_text_config()
        routing = Routing.of(blank)
        self.version: int | None = None
        self.keeps_kv = keeps_kv
        can_capture = not current_platform.is_cpu() and (arguments or {}).get("enable_prefix_caching", True)
        self.has_experts = experts and routing is not None and can_capture
        self.stats = EngineStats()
        self._host = host
        self._vocabulary: int = text_config.vocab_size
        self._expert_count = routing.experts if routing else 0
        self._expert_layers = list(expert_blocks(blank))  # vLLM also returns rows for dense layers
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        placeholder = AutoProcessor.from_pretrained(model_name).image_token if sees_images(blank.config) else None
        self._image_token: Any = placeholder and self.tokenizer.convert_tokens_to_ids(placeholder)

        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_HOST_IP", host)
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # this process has threads
        if self.has_experts:
            os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")
        max_length = min(max_length, getattr(text_config, "max_position_embeddings", max_length))
        max_length = min(max_length, longest_sequence(blank.config) or max_length)
        if blank._is_stateful and current_platform.is_cpu():  # caching a recurrent state needs chunked prefill
            arguments = {"enable_prefix_caching": False} | (arguments or {})
        settings = engine_arguments(model_name, dtype, max_length, self.has_experts, arguments or {})
        # For batch work, vLLM sizes its prefill budget by the GPU. In its default context that is 2,048 tokens on any.
        self._llm = AsyncLLM.from_engine_args(settings, usage_context=UsageContext.LLM_CLASS)
        self.max_length: int = self._llm.model_config.max_model_len
        modalities = self._llm.model_config.multimodal_config
        self.takes_images = bool(placeholder and modalities and modalities.get_limit_per_prompt("image"))
        table = WeightTable(blank, CheckpointForm(blank, stored_shapes(model_name)))  # vLLM has fetched the files
        self._tensors = table.specs(getattr(torch, dtype))
        self._required = _language_tensors(blank, table)
        workers = range(self._llm.vllm_config.parallel_config.world_size_across_dp)
        self.gpus = [gpu_uuid(torch.device(current_platform.device_type, index)) for index in workers]

        self._serving = asyncio.Event()
        self._paused = False
        self._outputs = 0  # taken from vLLM so far
        self._open = 0
        self._busy_since = 0.0

    async def generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        check_request(request, self._vocabulary, self.max_length, "vLLM's max_model_len", self.has_experts)
        while not self._serving.is_set():  # the caller's timeout bounds this
            await self._serving.wait()
        # A task of its own takes each token from vLLM at once, however slow our caller is, and stamps it.
        chunks: Chunks = asyncio.Queue()
        pump = asyncio.create_task(self._pump(request, chunks))
        try:
            while True:
                if isinstance(chunk := await chunks.get(), Exception):
                    raise chunk
                yield chunk
                if chunk.finish:
                    return
        finally:
            pump.cancel()

    def check_weights(self, tensors: list[TensorSpec]) -> None:
        check_tensors(tensors, self._tensors)

    async def keep_loaded_weights(self) -> None:
        await self._llm.update_weight_version("0")
        self.version = 0
        self._serving.set()

    async def prepare_for_pushes(self) -> None:
        if method := self._llm.model_config.quantization:
            log.warning("with quantization=%s, pushes are checked by log-probs alone, and not bit for bit", method)
        try:
            await self._on_workers("instar_start", self._host, msgspec.msgpack.encode(self._tensors), self._required)
        except InstarError as error:
            raise InstarError(
                f'vLLM cannot take pushes for this model: {error}. Try engine.backend="builtin"'
            ) from None

    async def stage_weights(self, plan: PushPlan, first_rank: int, staging: Staging) -> bool:
        # Two NCCL groups that run at once on the same GPUs can deadlock, so that is left to the user's choice.
        risky = staging == "auto" and plan.backend == "nccl" and len(self.gpus) > 1
        if risky or self._llm.vllm_config.parallel_config.data_parallel_size > 1:  # only one of those would report
            return False
        await self._llm.collective_rpc("instar_stage", args=(encode(plan), first_rank, staging))
        # The push has a timeout. A rank without room joins it only in load_weights, and the others wait for that.
        while None in (outcomes := await self._llm.collective_rpc("instar_staged")) and False not in outcomes:
            await asyncio.sleep(0.01)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise InstarError(errors[0])
        return all(outcomes)

    async def pause(self) -> None:
        self._serving.clear()
        if not self._paused:
            await self._llm.pause_generation(mode="keep", clear_cache=not self.keeps_kv)
            self._paused = True
        # vLLM has sent all that the old weights sampled. Let it be stamped before the version changes.
        seen = None
        while seen != self._outputs:
            seen = self._outputs
            await asyncio.sleep(0.005)

    async def load_weights(self, plan: PushPlan, first_rank: int) -> None:
        self.check_weights(plan.offer.tensors)
        self.version = None
        await self._on_workers("instar_load_weights", encode(plan), first_rank)
        await self._llm.update_weight_version(str(plan.offer.version))
        self.version = plan.offer.version

    async def resume(self) -> None:
        if self.version is not None:
            await self._llm.resume_generation()
            self._paused = False
            self._serving.set()

    async def close(self) -> None:
        self._llm.shutdown()

    async def _on_workers(self, method: str, *args: Any) -> None:
        for problem in filter(None, await self._llm.collective_rpc(method, args=args)):
            raise InstarError(problem)

    async def _prompt(self, request: Generate) -> Any:
        # With keeps_kv, vLLM's caches still hold what the old weights made of tokens and images.
        salt = f"version {self.version}"
        if not request.images:
            return TokensPrompt(prompt_token_ids=request.token_ids.tolist(), cache_salt=salt)
        if not self.takes_images:
            raise InstarError("a request has images, and this model takes none")
        return await prompt_with_images(self._llm.renderer, request, self._image_token, salt)

    async def _pump(self, request: Generate, chunks: Chunks) -> None:
        self._count_open(+1)
        try:
            prompt = await self._prompt(request)
            await (self._score if request.forced else self._read_reply)(request, prompt, chunks)
        except Exception as error:
            fatal = self._llm.errored or isinstance(error, AssertionError)  # only an InstarError spares the service
            chunks.put_nowait(error if fatal else InstarError(describe(error)))
        finally:
            self._count_open(-1)

    async def _read_reply(self, request: Generate, prompt: Any, chunks: Chunks) -> None:
        name, tokens = uuid.uuid4().hex, request.token_ids.tolist()
        versions: list[int] = []
        chunk = Tokens(request.request_id, request.sampled)
        stream = self._llm.generate(prompt, _sampling_params(request), name, priority=-request.urgent)
        try:
            async for output in stream:
                self._outputs += 1
                completion = output.outputs[0]
                if not versions:
                    if output.prompt_token_ids != tokens:
                        raise InstarError("vLLM read other token ids than the request has")
                    self.stats.reused_tokens += output.num_cached_tokens or 0
                    self.stats.computed_tokens += len(tokens) - (output.num_cached_tokens or 0) - 1
                if not chunk.finish:
                    chunk = self._stamp(request, tokens, completion)
                    versions += chunk.versions
                    if not chunk.finish:
                        chunks.put_nowait(chunk)
                    elif not output.finished:  # at a stop string; vLLM still sends its last output
                        await self._llm.abort(name)
        finally:
            await stream.aclose()
        if not chunk.finish:
            raise InstarError(f"vLLM ended a request early: {completion.finish_reason}")
        _verify_versions(versions, completion)
        if request.experts_from is not None:
            chunk.experts = self._routes(completion.routed_experts, len(tokens) - 1 - request.experts_from)
        chunks.put_nowait(chunk)

    async def _score(self, request: Generate, prompt: Any, chunks: Chunks) -> None:
        """Reads the forced ids as more prompt, in one pass."""
        forced, version = request.forced[request.sampled :], self.version
        prompt["prompt_token_ids"] += forced
        settings = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        async for output in self._llm.generate(prompt, settings, uuid.uuid4().hex):
            if output.finished:
                rows: Any = list(output.prompt_logprobs or ())[-len(forced) :]
        if version is None or version != self.version:
            raise InstarError("the weights changed while a request was scored")
        logprobs = [row[token].logprob for row, token in zip(rows, forced, strict=True)]
        self.stats.computed_tokens += len(request.token_ids) + len(forced)
        versions = [version] * len(forced)
        chunks.put_nowait(Tokens(request.request_id, request.sampled, forced, logprobs, versions, "length"))

    def _stamp(self, request: Generate, tokens: list[int], completion: CompletionOutput) -> Tokens:
        """The output's tokens up to where the reply ends. They are also added to `tokens`."""
        chunk = Tokens(request.request_id, request.sampled + len(tokens) - len(request.token_ids))
        for token, candidates in zip(completion.token_ids, completion.logprobs or (), strict=True):
            assert self.version is not None and candidates is not None
            if not math.isfinite(logprob := candidates[token].logprob):
                raise InstarError(f"the model's logits are not finite at version {self.version}")
            tokens.append(token)
            chunk.token_ids.append(token)
            chunk.logprobs.append(logprob if request.sampling.temperature else 0.0)
            chunk.versions.append(self.version)
            self.stats.computed_tokens += 1
            chunk.finish = finish_of(tokens, chunk.offset + len(chunk.token_ids), request.sampling, self.tokenizer)
            if chunk.finish:
                break
        return chunk

    def _routes(self, routed: np.ndarray | None, count: int) -> np.ndarray:
        if routed is None or len(routed) < count:
            raise InstarError("vLLM returned too few routed experts")
        return compact(routed[:count, self._expert_layers], self._expert_count)

    def _count_open(self, change: int) -> None:
        now = time.monotonic()
        self.stats.busy_seconds += now - self._busy_since if self._open else 0
        self._open, self._busy_since = self._open + change, now


def _language_tensors(model: Any, table: WeightTable) -> list[str]:
    """The pushed tensors that vLLM must use. It may leave out a vision tower, or those of its layers that are idle."""
    parts = (model.get_decoder(), model.get_output_embeddings())
    language = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    return [spec.name for spec in table.specs() if id(table.source(spec.name)) in language]


def _sampling_params(request: Generate) -> SamplingParams:
    """Stop strings are ours to find, since one may straddle two attempts."""
    return SamplingParams(
        temperature=request.sampling.temperature,
        max_tokens=request.sampling.max_tokens - request.sampled,
        seed=derive_seed(request.seed, request.sampled),
        stop_token_ids=request.sampling.stop_token_ids,
        ignore_eos=True,
        logprobs=0,  # of the sampled token alone
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        routed_experts_prompt_start=request.experts_from or 0,
    )


def _verify_versions(stamped: list[int], last: CompletionOutput) -> None:
    """vLLM keeps its own record, but tells it only at the end, too late for tokens that stream."""
    spans = (itertools.repeat(span.version, span.end - span.start) for span in last.weight_versions or ())
    recorded = list(itertools.chain.from_iterable(spans))[: len(stamped)]
    if recorded != [str(version) for version in stamped]:
        raise AssertionError("tokens were stamped with other versions than vLLM recorded for them")
