"""What the trainer and the engines need to know about a Transformers model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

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


def gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def load_config(name: str) -> Any:
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name)
    if getattr(config, "quantization_config", None):  # its stored values mean nothing without their scales
        raise InstarError(f"the model {name!r} is quantized; train from its bfloat16 or float32 checkpoint")
    return config


def sees_images(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_processor(name: str, arguments: dict[str, Any] | None = None) -> Any:
    """The model's tokenizer, or its processor if it sees images."""
    reader: Any = transformers.AutoProcessor if sees_images(load_config(name)) else transformers.AutoTokenizer
    with _loading(name):
        return reader.from_pretrained(name, **(arguments or {}))


def shares_images(model: Any) -> bool:
    """Whether an image is just some input embeddings to it, with no positions or attention of their own."""
    return model.config.model_type in ("idefics3", "smolvlm", "llava")


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Always in eval mode: dropout would make the trainer score another distribution than was sampled."""
    with _loading(name):
        model, report = _model_class(load_config(name)).from_pretrained(name, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InstarError(f"the model {name!r} has no weights for {', '.join(missing[:5])}")
    return model.to(device).eval()


def blank_model(name: str) -> Any:
    """The model in float32, with no data in its parameters. Buffers are real: no checkpoint holds some."""

    def without_data(_: Any, __: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    config = load_config(name)
    with _loading(name), register_module_parameter_registration_hook(without_data):
        model = _model_class(config).from_config(config, dtype=torch.float32)
    with contextlib.suppress(OSError):  # not every model has one
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model.eval()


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
