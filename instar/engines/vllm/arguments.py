"""Instar's settings in vLLM's terms: for the whole engine, and for one request."""

import dataclasses
from typing import Any

from vllm import AsyncEngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate
from instar_protocol.seeds import derive_seed

WORKER = "instar.engines.vllm.worker.WorkerExtension"

_MIN_CPU_STEP_TOKENS = 2048


def engine_arguments(
    model_name: str, dtype: str, max_length: int, experts: bool, extra: dict[str, Any]
) -> AsyncEngineArgs:
    """Returns vLLM's arguments. The user's `extra` replaces our defaults, but not what the invariants need."""
    defaults = {
        "max_model_len": max_length,
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        # Mistral's checkpoints also come in a form of their own, which vLLM prefers and the trainer does not push.
        "config_format": "hf",
        "load_format": "hf",
    }
    if current_platform.is_cpu():  # there, vLLM dies on a request with a seed whose prompt it has cut in two
        defaults["enable_chunked_prefill"] = False
        defaults["max_num_batched_tokens"] = max(max_length, _MIN_CPU_STEP_TOKENS)
    fixed = {
        "model": model_name,
        "dtype": dtype,
        "logprobs_mode": "processed_logprobs",  # after the temperature, as the trainer scores them
        "generation_config": "vllm",  # or the model's own defaults, such as top-k, would shape the samples
        "enable_return_routed_experts": experts,
        "scheduling_policy": "priority",  # first come, first served, but for urgent requests
        "worker_extension_cls": WORKER,
    }
    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if unknown := extra.keys() - known:
        raise InstarError(f"engine.vllm: vLLM has no argument {', '.join(sorted(unknown))}")
    arguments: dict[str, Any] = defaults | extra | fixed
    return AsyncEngineArgs(**arguments)


def sampling_params(request: Generate) -> SamplingParams:
    """Returns vLLM's settings for the rest of a request's reply.

    They have no stop strings. The engine looks for those itself, since a stop string may straddle two attempts.
    """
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
