"""Reads a model's config and nothing else: counts its sizes, and refuses settings that it cannot run with.

The launcher runs this as a program, so that the launcher need not import torch. facts.py is the other end.
"""

import importlib.util
import sys
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from instar.models.experts import expert_blocks
from instar.models.loading import attention_windows, blank_model, layers_of, shares_images
from instar.models.settings import check_length, load_config, sees_images
from instar.policy.lora import Lora, adapter_tensors, add_adapters
from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.launch.facts import ModelFacts, Question

_CACHING_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_USUAL_MLP_RATIO = 4  # of an MLP's width to the hidden size, for configs that name no width


@dataclass(frozen=True)
class _Attention:
    """One layer's attention. `ModelFacts` explains the fields."""

    heads: int
    key_heads: int
    query_width: int
    cached_width: int
    compressed_width: int | None = None


def survey(question: Question) -> ModelFacts:
    """Returns the model's sizes. Raises InstarError if the model does not go with the config's engine or trainer."""
    config = question.config
    model = blank_model(config.model.name)
    _check_engine(model, question)
    if question.trains:
        _check_trainer(model, config)
    return _count(model, config)


def _check_engine(model: Any, question: Question) -> None:
    name = type(model).__name__
    engine = question.config.engine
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
    name = type(model).__name__
    train = config.train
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

    # These are counted before any adapters are added.
    parameters = _size(model)
    largest_layer = max((_size(layer) for layer in layers), default=0)
    outside_layers = parameters - sum(_size(layer) for layer in layers_of(model))
    if config.lora.rank:
        add_adapters(model, Lora(config.lora.rank, config.lora.alpha, config.lora.targets))

    attention = _attention(text)
    layer_types = _setting(text, "layer_types", ["full_attention"] * len(layers))
    active_experts = _setting(text, "num_experts_per_tok", 1) if experts else 0
    return ModelFacts(
        parameters=parameters,
        expert_parameters=sum(_size(module) for module in experts),
        adapter_parameters=sum(tensor.numel() for tensor in adapter_tensors(model).values()),
        largest_layer=largest_layer,
        outside_layers=outside_layers,
        stored_in_bfloat16=_stored_dtype(config.model.name) == torch.bfloat16,
        vocabulary=text.vocab_size,
        hidden_size=text.hidden_size,
        layers=len(layers),
        caching_layers=sum(layer_type in _CACHING_LAYER_TYPES for layer_type in layer_types),
        max_positions=getattr(text, "max_position_embeddings", None),
        norms=sum(name.endswith("norm") for name, _ in layers[0].named_children()) if layers else 0,
        heads=attention.heads,
        key_heads=attention.key_heads,
        query_width=attention.query_width,
        cached_width=attention.cached_width,
        compressed_width=attention.compressed_width,
        recurrent_width=getattr(text, "linear_num_value_heads", 0) * getattr(text, "linear_value_head_dim", 0),
        mlp_width=_mlp_width(text, active_experts),
        active_experts=active_experts,
        trains_on_trees=attention_windows(model) is not None,
        eager_attention=not model._supports_sdpa,
    )


def _attention(text: Any) -> _Attention:
    heads = getattr(text, "num_attention_heads", 1)
    key_heads = _setting(text, "num_key_value_heads", heads)
    if getattr(text, "kv_lora_rank", None):  # DeepSeek's latent attention
        head_size = text.qk_nope_head_dim + text.qk_rope_head_dim
        return _Attention(
            heads,
            key_heads,
            query_width=heads * head_size,
            cached_width=heads * (head_size + text.v_head_dim),
            compressed_width=text.kv_lora_rank + text.qk_rope_head_dim,
        )
    head_size = _setting(text, "head_dim", text.hidden_size // heads)
    return _Attention(heads, key_heads, query_width=heads * head_size, cached_width=2 * key_heads * head_size)


def _mlp_width(text: Any, active_experts: int) -> int:
    dense_width = _setting(text, "intermediate_size", _USUAL_MLP_RATIO * text.hidden_size)
    if not active_experts:
        return dense_width
    expert_width = _setting(text, "moe_intermediate_size", dense_width)
    shared_experts = _setting(text, "n_shared_experts", 0)
    return (active_experts + shared_experts) * expert_width


def _setting(text: Any, name: str, default: Any) -> Any:
    """Returns a value of a model's text config. Some families lack it, and others set it to None or 0."""
    return getattr(text, name, None) or default


def _stored_dtype(name: str) -> Any:
    config = load_config(name)
    return config.dtype or config.get_text_config().dtype


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def main() -> None:
    """Reads a `Question` from stdin, and prints the `ModelFacts` or the text of a refusal, all as JSON."""
    answer: ModelFacts | str
    try:
        answer = survey(msgspec.json.decode(sys.stdin.read(), type=Question))
    except InstarError as error:
        answer = str(error)
    print("\n" + msgspec.json.encode(answer).decode())  # on the last line, whatever a library has printed


if __name__ == "__main__":
    main()
