"""Reads a model's config and nothing else: counts its sizes, and refuses settings that it cannot run with.

The launcher runs this as a program, so that it need not hold torch itself. See `launch/facts.py`.
"""

import importlib.util
import sys
from typing import Any

import msgspec
import torch

from instar.models.experts import expert_blocks
from instar.models.loading import (
    attention_windows,
    blank_model,
    check_length,
    layers_of,
    load_config,
    sees_images,
    shares_images,
)
from instar.policy.lora import Lora, adapter_tensors, add_adapters
from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch.facts import ModelFacts, Question


def survey(question: Question) -> ModelFacts:
    """Raises InstarError if the model does not go with the config's engine or trainer."""
    config = question.config
    model = blank_model(config.model.name)
    _check_engine(model, question)
    if question.trains:
        _check_trainer(model, config)
    return _count(model, config)


def _check_engine(model: Any, question: Question) -> None:
    name, engine = type(model).__name__, question.config.engine
    heads = getattr(model.config.get_text_config(), "num_attention_heads", engine.tensor_parallel)
    if question.has_images and not sees_images(model.config):
        raise InstarError(f"the prompts have images, and {name} takes none")
    if question.has_images and question.backend == "builtin" and not shares_images(model):
        raise InstarError(f'the built-in engine takes no images for {name}: set engine.backend="vllm"')
    if heads % engine.tensor_parallel:
        raise InstarError(f"a tensor_parallel of {engine.tensor_parallel} does not divide {name}'s {heads} heads")
    if engine.expert_parallel > 1 and not expert_blocks(model):
        raise InstarError(f"engine.expert_parallel needs a mixture of experts, and {name} is none")


def _check_trainer(model: Any, config: Config) -> None:
    name, train = type(model).__name__, config.train
    if config.needs_engines:
        check_length(model.config, config.rollout.max_length)
    needs_experts = {
        "train.expert_parallel": train.expert_parallel > 1,
        "train.routing_replay": train.routing_replay,
        "train.freeze_router": train.freeze_router,
    }
    for key, is_set in needs_experts.items():
        if is_set and not expert_blocks(model):
            raise InstarError(f"{key} needs a mixture of experts, and {name} is none")
    if train.freeze_vision and not sees_images(model.config):
        raise InstarError(f"there is no vision tower to freeze: {name} sees no images")
    if train.needs_automodel and importlib.util.find_spec("nemo_automodel"):
        from instar.policy.automodel import check_parallel_sizes

        check_parallel_sizes(model, train.tensor_parallel, train.expert_parallel, train.context_parallel)


def _count(model: Any, config: Config) -> ModelFacts:
    text = model.config.get_text_config()
    layers = layers_of(model.get_decoder())
    experts = [block.experts for block in expert_blocks(model).values()]
    parameters = _size(model)
    layer_sizes = [_size(layer) for layer in layers]
    outside_layers = parameters - sum(_size(layer) for layer in layers_of(model))
    if config.lora.rank:
        add_adapters(model, Lora(config.lora.rank, config.lora.alpha, config.lora.targets))

    heads = getattr(text, "num_attention_heads", 1)
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    cached_width = 2 * key_heads * head_size
    compressed_width = None
    if getattr(text, "kv_lora_rank", None):  # DeepSeek's latent attention
        compressed_width = text.kv_lora_rank + text.qk_rope_head_dim
        head_size = text.qk_nope_head_dim + text.qk_rope_head_dim
        cached_width = heads * (head_size + text.v_head_dim)
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * len(layers)

    dense_width = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    active_experts = (getattr(text, "num_experts_per_tok", None) or 1) if experts else 0
    expert_width = getattr(text, "moe_intermediate_size", None) or dense_width
    shared_experts = getattr(text, "n_shared_experts", None) or 0
    return ModelFacts(
        parameters=parameters,
        expert_parameters=sum(map(_size, experts)),
        adapter_parameters=sum(tensor.numel() for tensor in adapter_tensors(model).values()),
        largest_layer=max(layer_sizes, default=0),
        outside_layers=outside_layers,
        stored_in_bfloat16=_stored_dtype(config.model.name) == torch.bfloat16,
        vocabulary=text.vocab_size,
        hidden_size=text.hidden_size,
        layers=len(layers),
        caching_layers=sum(kind in ("full_attention", "sliding_attention", "chunked_attention") for kind in kinds),
        max_positions=getattr(text, "max_position_embeddings", None),
        norms=sum(name.endswith("norm") for name, _ in layers[0].named_children()) if layers else 0,
        heads=heads,
        key_heads=key_heads,
        query_width=heads * head_size,
        cached_width=cached_width,
        compressed_width=compressed_width,
        recurrent_width=getattr(text, "linear_num_value_heads", 0) * getattr(text, "linear_value_head_dim", 0),
        mlp_width=(active_experts + shared_experts) * expert_width if experts else dense_width,
        active_experts=active_experts,
        trains_on_trees=attention_windows(model) is not None,
        eager_attention=not model._supports_sdpa,
    )


def _stored_dtype(name: str) -> Any:
    config = load_config(name)
    return config.dtype or config.get_text_config().dtype


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


if __name__ == "__main__":
    answer: ModelFacts | str
    try:
        answer = survey(msgspec.json.decode(sys.stdin.read(), type=Question))
    except InstarError as error:
        answer = str(error)
    print("\n" + msgspec.json.encode(answer).decode())  # on the last line, whatever a library has printed
