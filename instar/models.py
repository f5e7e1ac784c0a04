"""What the trainer and the built-in engine both need to know about a Transformers model."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from instar_protocol.errors import InstarError


def choose_device(device: str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InstarError(f"the device {device!r} was asked for, but torch {torch.__version__} finds no GPU")
    return torch.device("cuda", 0) if device == "cuda" else torch.device(device)


def choose_dtype(dtype: str, device: torch.device) -> torch.dtype:
    if dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    if dtype not in ("float32", "bfloat16"):
        raise InstarError(f"dtype must be 'auto', 'float32' or 'bfloat16', not {dtype!r}")
    return getattr(torch, dtype)


def gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Always in eval mode: dropout would make the trainer score another distribution than was sampled."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
    except (OSError, ValueError) as error:
        raise InstarError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InstarError(f"the model {name!r} has no weights for {', '.join(missing[:5])}")
    return model.to(device).eval()


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's state, with tied tensors once, under their first name."""
    names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        names.setdefault(id(tensor), name)
    return {name: state[name].detach() for name in names.values()}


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
