"""What the trainer and the engines need to know about a Transformers model."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from instar.models.image_positions import GRID_MODELS
from instar_protocol.errors import InstarError


def choose_device(device: str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InstarError(f"the device {device!r} was asked for, but torch {torch.__version__} finds no GPU")
    return torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device(device)


def choose_dtype(dtype: str, device: torch.device) -> torch.dtype:
    if dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    if dtype not in ("float32", "bfloat16"):
        raise InstarError(f"dtype must be 'auto', 'float32' or 'bfloat16', not {dtype!r}")
    return getattr(torch, dtype)


def avoid_cudnn_attention(device: torch.device) -> None:
    """cuDNN builds a plan for each new shape, and nearly every pass of ours has one.

    The switch holds for the whole process, as it must for layers that the backward pass computes again.
    """
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


def gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def load_config(name: str) -> Any:
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name)
    if getattr(config, "quantization_config", None):  # its stored values mean nothing without their scales
        raise InstarError(f"the model {name!r} is quantized; train from its bfloat16 or float32 checkpoint")
    return config


def longest_sequence(config: Any) -> int | None:
    """The length beyond which the model scores a sequence's start in another way, if there is one.

    LongRoPE and dynamic RoPE choose their frequencies by the longest input of a pass. Past that length, a token's
    log-prob would depend on what comes after it and on its neighbours in a batch, so no trainer could match an engine.
    """
    text = config.get_text_config()
    settings = getattr(text, "rope_parameters", None) or {}
    by_layer_kind = [rope for rope in settings.values() if isinstance(rope, dict)]
    limits = []
    for rope in by_layer_kind or [settings]:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            limits.append(text.max_position_embeddings)
    return min(limits, default=None)


def check_length(config: Any, length: int) -> None:
    """Refuses sequences beyond `longest_sequence`."""
    if (limit := longest_sequence(config)) and length > limit:
        raise InstarError(
            f"this model changes its rotary frequencies beyond {limit} tokens, so a sequence of {length} has no one "
            f"log-prob for each token. Set rollout.max_length to {limit} or less"
        )


def sees_images(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_processor(name: str, arguments: dict[str, Any] | None = None) -> Any:
    """The model's tokenizer, or its processor if it sees images."""
    reader: Any = transformers.AutoProcessor if sees_images(load_config(name)) else transformers.AutoTokenizer
    with _loading(name):
        return reader.from_pretrained(name, **(arguments or {}))


def shares_images(model: Any) -> bool:
    """Whether its images can be in a prefix tree: their tokens attend as text does, and we know their positions."""
    known = model.config.model_type in ("idefics3", "smolvlm", "llava", *GRID_MODELS)
    return known and attention_windows(model) is not None


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Always in eval mode: dropout would make the trainer score another distribution than was sampled."""
    with _loading(name):
        model, report = _model_class(load_config(name)).from_pretrained(name, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InstarError(f"the model {name!r} has no weights for {', '.join(missing[:5])}")
    return model.to(device).eval()


def blank_model(name: str) -> Any:
    """The model in float32, with no data in its parameters. Buffers are real: no checkpoint holds some."""
    config = load_config(name)
    with _loading(name), parameters_without_data():
        model = _model_class(config).from_config(config, dtype=torch.float32)
    with contextlib.suppress(OSError):  # not every model has one
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model.eval()


def eager_twin(model: Any, dtype: torch.dtype = torch.float32) -> Any:
    """A new instance of Transformers' class of a model, however that has been wrapped, with eager kernels."""
    kind: Any = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind._from_config(copy.deepcopy(model.config), dtype=dtype, **eager).eval()


def parameters_without_data() -> contextlib.AbstractContextManager[Any]:
    """Modules that are made inside have their parameters on the meta device, and real buffers."""

    def without_data(_: Any, __: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(without_data)


def layers_of(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks of each stack: the items of the outermost module lists."""
    if isinstance(model, torch.nn.ModuleList | torch.nn.ModuleDict):
        return list(model.children())
    return [layer for child in model.children() for layer in layers_of(child)]


def _model_class(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if sees_images(config) else transformers.AutoModelForCausalLM


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InstarError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from error


def attention_windows(model: Any) -> dict[str, int | None] | None:
    """How far back each kind of layer sees, or None if the model cannot run as a prefix tree.

    A tree needs all mixing between tokens to be plain attention under a mask that we supply.
    """
    config = model.config.get_text_config()
    if not (model.is_backend_compatible() and model._supports_sdpa) or model._is_stateful:
        return None
    if getattr(config, "attention_chunk_size", None) or getattr(config, "num_kv_shared_layers", 0):
        return None
    windows = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
    kinds = set(layer_kinds(model))
    return {kind: windows[kind] for kind in kinds} if kinds <= windows.keys() else None


def layer_kinds(model: Any) -> list[str]:
    config = model.config.get_text_config()
    only_kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [only_kind] * config.num_hidden_layers
