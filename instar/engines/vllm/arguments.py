"""Instar's settings in vLLM's terms: for the whole engine, and for one request."""

import dataclasses
from typing import Any

from vllm import AsyncEngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from instar.engines.vllm.shaping import processor_arguments
from instar.sampling.cuts import largest_support
from instar_protocol.errors import InstarError
from instar_protocol.messages import MAX_SUPPORT, Generate
from instar_protocol.seeds import derive_seed

WORKER = "instar.engines.vllm.worker.WorkerExtension"

_MIN_CPU_STEP_TOKENS = 2048
# vLLM keeps each log-prob that it reports, at about 100 bytes, until its request ends.
_MAX_LOGPROBS_PER_REQUEST = 2**17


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
        "max_logprobs": MAX_SUPPORT,  # a token's support comes back as the ids whose log-probs are finite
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


def sampling_params(request: Generate, vocabulary: int) -> SamplingParams:
    """Returns vLLM's settings for the rest of a request's reply, or for its next part if it reports many log-probs.

    They have no stop strings. The engine looks for those itself, since a stop string may straddle two attempts.
    """
    sampling = request.sampling
    if request.forced:
        likeliest = 2
    elif sampling.cuts:
        likeliest = largest_support(sampling, vocabulary)
    else:
        likeliest = sampling.top_logprobs
    return SamplingParams(
        temperature=0 if request.forced else sampling.temperature,
        max_tokens=min(sampling.max_tokens - request.sampled, _MAX_LOGPROBS_PER_REQUEST // max(likeliest, 1)),
        seed=derive_seed(request.seed, request.sampled),
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=True,
        logprobs=likeliest,  # beside that of the sampled token
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        routed_experts_prompt_start=request.experts_from or 0,
        extra_args=processor_arguments(request) if sampling.shapes else None,
    )
