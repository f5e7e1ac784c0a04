"""How many bytes each process and the run's folder need, worked out from a model's config.

The figures for a device count tensors alone. A vision tower's activations are left out.
"""

import math
from dataclasses import dataclass

import msgspec

from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch.facts import ModelFacts

GIB = 2**30
_FLOAT32 = 4
_BFLOAT16 = 2
_ADAM_MOMENTS = 2 * _FLOAT32
_LOGITS_PER_CHUNK = {False: 2**25, True: 2**28}  # by whether it is on a GPU, as in instar/policy/logprobs.py
_LONG_TREE_FACTOR = 2  # as in instar/policy/bins.py
_BYTES_PER_LOGIT = 3 * _FLOAT32  # the log-probs, their gradient and that of the logits
_BYTES_PER_MASK_ENTRY = 7  # while a dense mask is built
_BYTES_PER_RECURRENT_VALUE = 22 * _FLOAT32  # measured, for Transformers' gated delta rule without a fused kernel
_VLLM_STEP_TOKENS = {False: 8192, True: 16384}  # its default, by whether the GPU is large
_LARGE_GPU = 70 * GIB
_MOST_PACKED_BYTES = 2**32  # as in instar/models/linear.py, which imports torch
_BUILTIN_STEP_TOKENS = 2048


@dataclass(frozen=True)
class TrainerMemory:
    """The bytes that one trainer rank needs on its device."""

    state: int  # weights, gradients and the optimizer's moments
    update: int  # what one micro-batch adds to that at its peak
    offloaded: int  # in host memory instead

    @property
    def peak(self) -> int:
        """State and update together."""
        return self.state + self.update


@dataclass(frozen=True)
class EngineMemory:
    """The bytes that one rank of an engine needs on its device."""

    weights: int
    workspace: int  # for a step, for a push, and on a CPU for a packed copy of the weights
    per_cached_token: int


def compute_bytes(config: Config, on_gpu: bool) -> int:
    """Returns the size of one value in the model's compute dtype."""
    is_bfloat16 = config.model.dtype == "bfloat16" or (config.model.dtype == "auto" and on_gpu)
    return _BFLOAT16 if is_bfloat16 else _FLOAT32


def vllm_setting(config: Config, key: str, default: float) -> float:
    """Returns a number in `engine.vllm`, and raises InstarError if the user has put anything else there."""
    value = config.engine.vllm.get(key, default)
    try:
        return msgspec.convert(value, float, strict=False)
    except msgspec.ValidationError:
        raise InstarError(f"vLLM's {key} must be a plain number, not {value!r}") from None


def trainer_memory(config: Config, model: ModelFacts, tokens: int, on_gpu: bool) -> TrainerMemory:
    """Estimates a trainer rank's memory, for segments of up to so many tokens, or else for a full micro-batch."""
    train = config.train
    compute = compute_bytes(config, on_gpu)
    # Under LoRA, a single rank holds the frozen weights as it computes with them.
    shrunk = bool(config.lora.rank) and train.ranks == 1 and model.stored_in_bfloat16
    weight = compute if shrunk else _FLOAT32
    trained = model.adapter_parameters or model.parameters
    copies = 2 if train.kl_coef and not config.lora.rank else 1  # the second is the reference
    weights = copies * weight * model.parameters + _FLOAT32 * model.adapter_parameters
    moments = _ADAM_MOMENTS * trained // train.ranks
    offloaded = moments if train.offload_optimizer else 0
    state = (weights + _FLOAT32 * trained) // train.ranks + moments - offloaded

    update = _update_bytes(config, model, train.micro_batch_tokens, on_gpu, weight, train.activation_checkpointing)
    if _may_be_native(config, model):
        update = _update_bytes(config, model, tokens, on_gpu, weight, train.activation_checkpointing)
    elif tokens > train.micro_batch_tokens:
        shares = model.trains_on_trees and train.context_parallel == 1
        inputs = _LONG_TREE_FACTOR * tokens if shares else tokens
        update = max(update, _update_bytes(config, model, inputs, on_gpu, weight, recomputes=True))
    return TrainerMemory(state, update, offloaded)


def _may_be_native(config: Config, model: ModelFacts) -> bool:
    """Whether AutoModel may load a class of its own, as it does for mixtures of experts."""
    return bool(model.active_experts) and config.train.loader != "transformers" and not config.lora.rank


def _update_bytes(config: Config, model: ModelFacts, tokens: int, on_gpu: bool, weight: int, recomputes: bool) -> int:
    """What the forward pass keeps, and on top of that the largest of the things that come and go."""
    train = config.train
    compute = compute_bytes(config, on_gpu)
    is_sharded = train.ranks > 1
    residual = compute if is_sharded else weight  # autocast leaves the stream in the embedding's dtype
    own_tokens = tokens // train.context_parallel
    layer = own_tokens * _saved_for_a_token(model, config, compute, residual)
    recurrent = own_tokens * model.recurrent_width * _BYTES_PER_RECURRENT_VALUE // train.tensor_parallel
    if model.eager_attention:
        layer += own_tokens * min(tokens, config.rollout.max_length) * model.heads * 2 * compute

    if is_sharded:  # FSDP gathers what lies outside the layers, the layer in use and the next
        experts_share = model.expert_parameters / model.parameters
        layer_weights = int(model.largest_layer * (1 - experts_share + experts_share / train.expert_parallel))
        gathered = compute * (model.outside_layers + 2 * layer_weights) // train.tensor_parallel
        layer_gradients = 0 if config.lora.rank else (compute + _FLOAT32) * layer_weights // train.tensor_parallel
        casts = 0
    else:
        gathered = 0
        layer_gradients = 0 if config.lora.rank else weight * model.largest_layer
        casts = compute * (model.parameters - model.outside_layers) if compute != weight else 0

    # Large trees take a sparse mask, except in AutoModel's own classes for mixtures of experts.
    has_dense_mask = model.trains_on_trees and train.context_parallel == 1 and _may_be_native(config, model) and on_gpu
    mask = tokens**2 if has_dense_mask else 0
    kept = gathered + mask * compute + own_tokens * model.hidden_size * 4 * _FLOAT32
    if recomputes:
        kept += own_tokens * model.layers * model.hidden_size * residual
        forward = casts + layer // 2  # autocast keeps each weight's cast until the pass ends
        backward = (layer + recurrent) * 5 // 4 + layer_gradients
    else:
        kept += model.layers * layer + (model.layers - model.caching_layers) * recurrent + casts
        forward = 0
        backward = layer // 4 + layer_gradients
    head = _head_bytes(config, model, tokens, on_gpu, weight)
    return max(mask * _BYTES_PER_MASK_ENTRY, kept + max(forward, head, backward))


def _saved_for_a_token(model: ModelFacts, config: Config, compute: int, residual: int) -> int:
    """The bytes that one layer keeps for its backward pass."""
    norms = max(model.norms, 2) * model.hidden_size * (_FLOAT32 + residual)
    linear_inputs = model.hidden_size * compute * (2 if residual == compute else 5)  # autocast makes one for each
    projected = model.query_width + model.cached_width
    head_norms = (model.query_width + model.cached_width // 2) * (_FLOAT32 + compute)
    attention = (projected + model.query_width) * compute + head_norms
    mlp = 4 * model.mlp_width * compute
    routed = 3 * model.active_experts * model.hidden_size * compute
    return norms + linear_inputs + (attention + mlp) // config.train.tensor_parallel + routed


def _head_bytes(config: Config, model: ModelFacts, tokens: int, on_gpu: bool, weight: int) -> int:
    compute = compute_bytes(config, on_gpu)
    per_weight = (_FLOAT32 if config.train.ranks > 1 else 0) + (compute if compute != weight else 0)
    if not config.lora.rank:  # the sum of its gradients, and one chunk's
        per_weight += 2 * _FLOAT32
    logits = min(tokens * model.vocabulary, _LOGITS_PER_CHUNK[on_gpu])
    return per_weight * model.vocabulary * model.hidden_size + _BYTES_PER_LOGIT * logits


def engine_memory(
    config: Config, model: ModelFacts, backend: str, on_gpu: bool, takes_pushes: bool = True, gpu_bytes: int = 0
) -> EngineMemory:
    """Estimates an engine rank's memory without its cache, whose size is a setting. A `gpu_bytes` of 0 is unknown."""
    engine = config.engine
    compute = compute_bytes(config, on_gpu)
    shared = model.parameters - model.expert_parameters
    weights = compute * (shared // engine.tensor_parallel + model.expert_parameters // engine.ranks)
    if engine.vllm.get("quantization"):
        weights //= compute
    may_be_large_gpu = not 0 < gpu_bytes < _LARGE_GPU
    step_tokens = _VLLM_STEP_TOKENS[may_be_large_gpu] if backend == "vllm" else _BUILTIN_STEP_TOKENS
    width = 3 * model.mlp_width // engine.tensor_parallel + (6 + 2 * model.active_experts) * model.hidden_size
    step = int(vllm_setting(config, "max_num_batched_tokens", step_tokens)) * width * compute
    logits = engine.max_batch * model.vocabulary * 5 * _FLOAT32
    # vLLM's loaders take whole tensors, of which the embedding or a layer's fused experts are the largest.
    largest_tensor = max(model.vocabulary * model.hidden_size, model.expert_parameters // max(model.layers, 1))
    push = 2 * compute * largest_tensor if backend == "vllm" and takes_pushes else 0
    may_pack = backend == "builtin" and not on_gpu and compute == _FLOAT32 and not engine.compile
    packed = compute * shared if may_pack and compute * shared <= _MOST_PACKED_BYTES else 0

    if backend == "vllm" and model.compressed_width:
        cached = model.compressed_width
    else:
        cached = model.cached_width // min(engine.tensor_parallel, model.key_heads)
    return EngineMemory(weights, step + logits + push + packed, model.caching_layers * cached * compute)


def checkpoint_bytes(model: ModelFacts) -> int:
    """Returns the size of one checkpoint: the trained weights and their moments."""
    return (_FLOAT32 + _ADAM_MOMENTS) * (model.adapter_parameters or model.parameters)


def disk_bytes(config: Config, model: ModelFacts) -> int:
    """Returns the most that checkpoints, `final/` and `best/` take at once. A new one is whole before the old goes."""
    train = config.train
    written = math.ceil(train.steps / train.checkpoint_every) if train.checkpoint_every else 0
    while_saving = min(written, train.keep_checkpoints + 1) * checkpoint_bytes(model)
    final = _FLOAT32 * (model.parameters + model.adapter_parameters)
    at_the_end = min(written, train.keep_checkpoints) * checkpoint_bytes(model) + final
    best = 2 * final if config.eval.keep_best else 0
    return max(while_saving, at_the_end) + best
