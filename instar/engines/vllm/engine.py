"""Drives vLLM's AsyncLLM: token ids in and out, an exact version for each, and pushes while it is paused."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
import numpy as np
import torch
from transformers import AutoProcessor, AutoTokenizer
from vllm import SamplingParams
from vllm.inputs import TokensPrompt
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from instar.engines.interface import EngineStats
from instar.engines.requests import check_request
from instar.engines.vllm.arguments import engine_arguments, sampling_params
from instar.engines.vllm.images import prompt_with_images
from instar.engines.vllm.merged import delete_weights, write_merged
from instar.engines.vllm.replies import ReplyReader
from instar.engines.vllm.shaping import add_processor
from instar.models.adapters import adapter_base
from instar.models.experts import Routing, compact, expert_blocks
from instar.models.loading import blank_model, gpu_uuid
from instar.models.settings import longest_sequence, sees_images
from instar.sampling.grammar import Grammars, GrammarState
from instar.weights.files import stored_shapes
from instar.weights.naming import CheckpointForm
from instar.weights.shards import check_tensors
from instar.weights.table import WeightTable
from instar_protocol.codec import encode
from instar_protocol.errors import InstarError, describe
from instar_protocol.messages import Generate, PushPlan, Staging, TensorSpec, Tokens

log = logging.getLogger("instar.engine")

Chunks = asyncio.Queue[Tokens | Exception]

_STAGING_POLL_SECONDS = 0.01
_QUIET_SECONDS = 0.005  # after so long without an output, a paused vLLM has none left to deliver


class VllmEngine:
    """Implements `Engine`. It stamps each token with the current version as the token comes out of vLLM."""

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
        """Starts vLLM, with the user's `arguments` for it.

        `experts` asks for routed experts where the model has them and vLLM can capture them.
        """
        arguments = arguments or {}
        self._merged_folder = write_merged(model_name) if adapter_base(model_name) else None
        if self._merged_folder:
            model_name = self._merged_folder.name
        blank = blank_model(model_name)  # has the model's structure and no weights
        self.version: int | None = None
        self.keeps_kv = keeps_kv
        self.stats = EngineStats()
        self._host = host
        self._vocabulary: int = blank.config.get_text_config().vocab_size

        routing = Routing.of(blank)
        can_capture = not current_platform.is_cpu() and arguments.get("enable_prefix_caching", True)
        self.has_experts = experts and routing is not None and can_capture
        self._expert_count = routing.experts if routing else 0
        self._expert_layers = list(expert_blocks(blank))  # vLLM also returns rows for dense layers

        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        self._grammars = Grammars(self.tokenizer, self._vocabulary)
        placeholder = AutoProcessor.from_pretrained(model_name).image_token if sees_images(blank.config) else None
        self._image_token: Any = self.tokenizer.convert_tokens_to_ids(placeholder) if placeholder else None

        _set_environment(host, self.has_experts)
        if blank._is_stateful and current_platform.is_cpu():  # caching a recurrent state needs chunked prefill
            arguments = {"enable_prefix_caching": False} | arguments
        max_length = _within_models_limits(max_length, blank.config)
        settings = engine_arguments(model_name, dtype, max_length, self.has_experts, arguments)
        # For batch work, vLLM sizes its prefill budget by the GPU. In its default context that is 2,048 tokens on any.
        vllm_config = settings.create_engine_config(UsageContext.LLM_CLASS)
        self._shapes = add_processor(vllm_config)
        self._llm = AsyncLLM.from_vllm_config(
            vllm_config,
            usage_context=UsageContext.LLM_CLASS,
            enable_log_requests=settings.enable_log_requests,
            disable_log_stats=settings.disable_log_stats,
        )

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
        self._outputs_taken = 0  # from vLLM, over all requests
        self._open_requests = 0
        self._busy_since = 0.0

    async def generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        """Gives the request to vLLM once the engine is serving, and yields its tokens as they come."""
        check_request(request, self._vocabulary, self.max_length, "vLLM's max_model_len", self.has_experts)
        if request.sampling.shapes and not self._shapes:
            raise InstarError("with speculative_config, vLLM cannot apply cuts, penalties or constraints exactly")
        await self._wait_until_serving()
        # A task of its own takes each token from vLLM at once, however slow our caller is, and stamps it.
        chunks: Chunks = asyncio.Queue()
        serving = asyncio.create_task(self._serve(request, chunks))
        try:
            while True:
                chunk = await chunks.get()
                if isinstance(chunk, Exception):
                    raise chunk
                yield chunk
                if chunk.finish:
                    return
        finally:
            serving.cancel()

    def check_weights(self, tensors: list[TensorSpec]) -> None:
        """Raises InstarError unless these tensors have the names and shapes in the model's files."""
        check_tensors(tensors, self._tensors)

    async def keep_loaded_weights(self) -> None:
        """Serves the weights that vLLM loaded from disk as version 0."""
        delete_weights(self._merged_folder)
        await self._llm.update_weight_version("0")
        self.version = 0
        self._serving.set()

    async def prepare_for_pushes(self) -> None:
        """Has each worker rehearse a push, to learn where vLLM's loader puts each tensor."""
        if method := self._llm.model_config.quantization:
            log.warning("with quantization=%s, pushes are checked by log-probs alone, and not bit for bit", method)
        try:
            await self._on_workers("instar_start", self._host, msgspec.msgpack.encode(self._tensors), self._required)
        except InstarError as error:
            raise InstarError(
                f'vLLM cannot take pushes for this model: {error}. Try engine.backend="builtin"'
            ) from None
        delete_weights(self._merged_folder)

    async def stage_weights(self, plan: PushPlan, first_rank: int, staging: Staging) -> bool:
        """Has each worker receive a push while vLLM goes on sampling. Returns whether all of them did."""
        # Two NCCL groups that run at once on the same GPUs can deadlock, so that is left to the user's choice.
        if staging == "auto" and plan.backend == "nccl" and len(self.gpus) > 1:
            return False
        if self._llm.vllm_config.parallel_config.data_parallel_size > 1:  # only the first replica would report
            return False
        await self._llm.collective_rpc("instar_stage", args=(encode(plan), first_rank, staging))

        while True:  # the push's timeout bounds this
            outcomes = await self._llm.collective_rpc("instar_staged")
            all_ended = None not in outcomes
            # A rank without room joins the push only in load_weights, and until then the other ranks cannot end.
            some_had_no_room = False in outcomes
            if all_ended or some_had_no_room:
                break
            await asyncio.sleep(_STAGING_POLL_SECONDS)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise InstarError(errors[0])
        return all(outcomes)

    async def pause(self) -> None:
        """Pauses vLLM with its requests kept open, and returns once every token so far is stamped."""
        self._serving.clear()
        if not self._paused:
            await self._llm.pause_generation(mode="keep", clear_cache=not self.keeps_kv)
            self._paused = True
        # vLLM has sent all that the old weights sampled. Let it be stamped before the version changes.
        seen = None
        while seen != self._outputs_taken:
            seen = self._outputs_taken
            await asyncio.sleep(_QUIET_SECONDS)

    async def load_weights(self, plan: PushPlan, first_rank: int) -> None:
        """Has each worker load the push and read it back, and tells vLLM the new version."""
        self.check_weights(plan.offer.tensors)
        self.version = None  # if the load fails, the model is a mix of two versions
        await self._on_workers("instar_load_weights", encode(plan), first_rank)
        await self._llm.update_weight_version(str(plan.offer.version))
        self.version = plan.offer.version

    async def resume(self) -> None:
        """Resumes vLLM. After a failed load, vLLM stays paused until a push succeeds."""
        if self.version is not None:
            await self._llm.resume_generation()
            self._paused = False
            self._serving.set()

    async def close(self) -> None:
        """Ends vLLM's processes."""
        self._llm.shutdown()

    async def _on_workers(self, method: str, *args: Any) -> None:
        """Calls a method of `WorkerExtension` on every worker, and raises the first problem that any reports."""
        for problem in await self._llm.collective_rpc(method, args=args):
            if problem:
                raise InstarError(problem)

    async def _wait_until_serving(self) -> None:
        while not self._serving.is_set():  # the caller's timeout bounds this
            await self._serving.wait()

    async def _serve(self, request: Generate, chunks: Chunks) -> None:
        """Puts the request's chunks into the queue, or the error that ends it."""
        self._count_open_requests(+1)
        try:
            if request.forced and not request.sampling.shapes:
                await self._score(request, chunks)
            else:
                await self._read_reply(request, chunks)
        except Exception as error:
            fatal = self._llm.errored or isinstance(error, AssertionError)  # only an InstarError spares the service
            chunks.put_nowait(error if fatal else InstarError(describe(error)))
        finally:
            self._count_open_requests(-1)

    async def _prompt(self, request: Generate) -> Any:
        # With keeps_kv, vLLM's caches still hold what the old weights made of tokens and images.
        salt = f"version {self.version}"
        if not request.images:
            return TokensPrompt(prompt_token_ids=request.token_ids.tolist(), cache_salt=salt)
        if not self.takes_images:
            raise InstarError("a request has images, and this model takes none")
        return await prompt_with_images(self._llm.renderer, request, self._image_token, salt)

    async def _read_reply(self, request: Generate, chunks: Chunks) -> None:
        """Streams a reply into the queue, from as many of vLLM's requests as `sampling_params` cuts it into."""
        grammar = await asyncio.to_thread(self._grammar_at_start, request) if request.sampling.grammar else None
        reader = ReplyReader(request, self.tokenizer, grammar)
        urgent = request.urgent
        while not await self._read_part(request, reader, urgent, chunks):
            request = reader.remainder()
            urgent = True  # so that it goes on while its prefix is still cached

    def _grammar_at_start(self, request: Generate) -> GrammarState:
        """Compiles the grammar here first, since an error inside a worker would end vLLM."""
        grammar = self._grammars.start(request.sampling.grammar, request.sampling.stop_token_ids)
        for token in request.token_ids[len(request.token_ids) - request.sampled :].tolist():
            grammar.add(token)
        return grammar

    async def _read_part(self, request: Generate, reader: ReplyReader, urgent: bool, chunks: Chunks) -> bool:
        """Streams one of vLLM's requests into the queue, and returns whether the reply has ended.

        A reply's last chunk is held back until vLLM has confirmed the versions.
        """
        await self._wait_until_serving()
        vllm_id = uuid.uuid4().hex
        versions: list[int] = []
        chunk = Tokens(request.request_id, request.sampled)
        prompt = await self._prompt(request)
        settings = sampling_params(request, self._vocabulary)
        stream = self._llm.generate(prompt, settings, vllm_id, priority=-1 if urgent else 0)  # the lowest goes first
        try:
            async for output in stream:
                self._outputs_taken += 1
                completion = output.outputs[0]
                if not versions:
                    self._note_prefill(output, reader.tokens)
                if chunk.finish:  # vLLM sampled on past a stop string
                    continue
                assert self.version is not None or not completion.token_ids
                chunk = reader.read(completion, self.version or 0)
                self.stats.computed_tokens += len(chunk.token_ids)
                versions += chunk.versions
                if not chunk.finish:
                    chunks.put_nowait(chunk)
                elif not output.finished:  # at a stop string; vLLM still sends its last output
                    await self._llm.abort(vllm_id)
        finally:
            await stream.aclose()

        if not chunk.finish and len(versions) != settings.max_tokens:
            raise InstarError(f"vLLM ended a request early: {completion.finish_reason}")
        _verify_versions(versions, completion)
        last = chunk if chunk.finish else Tokens(request.request_id, reader.sampled)
        if request.experts_from is not None:
            inputs = len(reader.tokens) - 1  # the last token never went through the model
            last.experts = self._routes(completion.routed_experts, inputs - request.experts_from)
        chunks.put_nowait(last)
        return last.finish is not None

    def _note_prefill(self, output: RequestOutput, context: list[int]) -> None:
        """Checks that vLLM read the request's own token ids, and counts them in the statistics."""
        if output.prompt_token_ids != context:
            raise InstarError("vLLM read other token ids than the request has")
        reused = output.num_cached_tokens or 0
        self.stats.reused_tokens += reused
        self.stats.computed_tokens += len(context) - reused - 1  # each sampled token then counts for its own input

    async def _score(self, request: Generate, chunks: Chunks) -> None:
        """Puts the log-probs of the forced ids into the queue. vLLM reads them as more prompt, in one pass."""
        forced = request.forced[request.sampled :]
        version = self.version
        prompt = await self._prompt(request)
        prompt["prompt_token_ids"] += forced
        settings = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        async for output in self._llm.generate(prompt, settings, uuid.uuid4().hex):
            if output.finished:
                by_position: Any = list(output.prompt_logprobs or ())[-len(forced) :]
        if version is None or version != self.version:
            raise InstarError("the weights changed while a request was scored")
        logprobs = [candidates[token].logprob for candidates, token in zip(by_position, forced, strict=True)]
        self.stats.computed_tokens += len(request.token_ids) + len(forced)
        versions = [version] * len(forced)
        chunks.put_nowait(Tokens(request.request_id, request.sampled, forced, logprobs, versions, finish="length"))

    def _routes(self, routed: np.ndarray | None, count: int) -> np.ndarray:
        """Cuts vLLM's experts [tokens, layers, top-k] down to [count, expert layers, top-k]."""
        if routed is None or len(routed) < count:
            raise InstarError("vLLM returned too few routed experts")
        return compact(routed[:count, self._expert_layers], self._expert_count)

    def _count_open_requests(self, change: int) -> None:
        """Also counts the time since the last change as busy, if a request was open."""
        now = time.monotonic()
        if self._open_requests:
            self.stats.busy_seconds += now - self._busy_since
        self._open_requests += change
        self._busy_since = now


def _set_environment(host: str, has_experts: bool) -> None:
    """Sets what vLLM takes only from the environment, unless the user has."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", host)
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # this process has threads
    if has_experts:
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")


def _within_models_limits(max_length: int, config: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", max_length)
    return min(max_length, positions, longest_sequence(config) or max_length)


def _language_tensors(model: Any, table: WeightTable) -> list[str]:
    """Returns the pushed tensors that vLLM must use. It may leave out a vision tower, or that tower's idle layers."""
    language: set[int] = set()
    for module in (model.get_decoder(), model.get_output_embeddings()):
        language.update(id(tensor) for tensor in module.state_dict(keep_vars=True).values())
    return [spec.name for spec in table.specs() if id(table.source(spec.name)) in language]


def _verify_versions(stamped: list[int], last: CompletionOutput) -> None:
    """Checks our stamps against vLLM's own record, which comes only at the end, too late for tokens that stream."""
    recorded = []
    for span in last.weight_versions or ():
        recorded += [span.version] * (span.end - span.start)
    if recorded[: len(stamped)] != [str(version) for version in stamped]:
        raise AssertionError("tokens were stamped with other versions than vLLM recorded for them")
