"""Loads what a model has besides its weights: its configs and its tokenizer. This file does not import torch.

In this file, `name` is a hub id or a folder, of a whole model or of a peft adapter.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from instar.models.adapters import adapter_base, holder_of
from instar_protocol.errors import InstarError


def load_config(name: str) -> Any:
    """Returns the model's Transformers config. Refuses a quantized model."""
    with explain_load_errors(name):
        config = transformers.AutoConfig.from_pretrained(adapter_base(name) or name)
    if getattr(config, "quantization_config", None):  # its stored values mean nothing without their scales
        raise InstarError(f"the model {name!r} is quantized; train from its bfloat16 or float32 checkpoint")
    return config


def load_processor(name: str, arguments: dict[str, Any] | None = None) -> Any:
    """Returns the model's tokenizer, or its processor if it sees images. `arguments` go to `from_pretrained`."""
    config = load_config(name)
    if not sees_images(config):
        return load_tokenizer(name, arguments)
    holder = holder_of(name, "processor_config.json", "preprocessor_config.json")
    with explain_load_errors(name):
        return transformers.AutoProcessor.from_pretrained(holder, **(arguments or {}))


def load_tokenizer(name: str, arguments: dict[str, Any] | None = None) -> Any:
    """Returns a model's tokenizer alone, whatever the model itself is."""
    with explain_load_errors(name):
        return transformers.AutoTokenizer.from_pretrained(holder_of(name, "tokenizer_config.json"), **(arguments or {}))


def load_generation_config(name: str) -> Any:
    """Returns the model's generation settings, or None if it has no file for them."""
    with explain_load_errors(name), contextlib.suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(holder_of(name, "generation_config.json"))
    return None


@contextlib.contextmanager
def explain_load_errors(name: str) -> Iterator[None]:
    """Turns Transformers' errors about a model's files into an InstarError."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InstarError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from error


def sees_images(config: Any) -> bool:
    """Returns whether the config is that of a vision-language model."""
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def longest_sequence(config: Any) -> int | None:
    """Returns the length beyond which the model scores a sequence's start in another way, or None if there is none.

    LongRoPE and dynamic RoPE choose their frequencies by the longest input of a pass. Past that length, a token's
    log-prob would depend on what comes after it and on its neighbours in a batch, so no trainer could match an engine.
    """
    text_config = config.get_text_config()
    # These are either one set of parameters, or a set for each kind of layer.
    parameters = getattr(text_config, "rope_parameters", None) or {}
    by_layer_kind = [rope for rope in parameters.values() if isinstance(rope, dict)]
    ropes = by_layer_kind if by_layer_kind else [parameters]
    limits = []
    for rope in ropes:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            limits.append(text_config.max_position_embeddings)
    return min(limits, default=None)


def check_length(config: Any, length: int) -> None:
    """Raises InstarError for a length beyond `longest_sequence`."""
    limit = longest_sequence(config)
    if limit and length > limit:
        raise InstarError(
            f"this model changes its rotary frequencies beyond {limit} tokens, so a sequence of {length} has no one "
            f"log-prob for each token. Set rollout.max_length to {limit} or less"
        )
