"""Loads a Transformers model onto a device, and answers what the trainer and the engines ask about its architecture.

In this file, `name` is a hub id or a folder, of a whole model or of a peft adapter.
"""

import contextlib
import copy
import inspect
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from instar.models.adapters import adapter_base
from instar.models.image_positions import GRID_MODELS
from instar.models.merging import Merged, merge_adapter
from instar.models.settings import explain_load_errors, load_config, load_generation_config, sees_images
from instar_protocol.errors import InstarError

# In these families an image's tokens attend as text does, and Instar knows their positions.
_IMAGE_TREE_MODELS = ("idefics3", "smolvlm", "llava", *GRID_MODELS)
_MISSING_WEIGHTS_SHOWN = 5


# Devices


def choose_device(device: str) -> torch.device:
    """Turns a setting into a device. "auto" is this process's GPU if there is one, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InstarError(f"the device {device!r} was asked for, but torch {torch.__version__} finds no GPU")
    if device == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(device)


def choose_dtype(dtype: str, device: torch.device) -> torch.dtype:
    """Turns a setting into the dtype to compute in. "auto" is bfloat16 on a GPU, and otherwise float32."""
    if dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    if dtype not in ("float32", "bfloat16"):
        raise InstarError(f"dtype must be 'auto', 'float32' or 'bfloat16', not {dtype!r}")
    return getattr(torch, dtype)


def avoid_cudnn_attention(device: torch.device) -> None:
    """Turns cuDNN's attention off. It builds a plan for each new shape, and nearly every forward pass has a new shape.

    The switch applies to the whole process, as it must for layers that the backward pass computes again.
    """
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


def gpu_uuid(device: torch.device) -> str | None:
    """Returns the id by which processes can tell that they share a GPU, or None for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


# Loading


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the model with its weights, into which any adapter is merged.

    It is in eval mode: dropout would make the trainer score another distribution than the engine sampled from.
    """
    if adapter_base(name):
        return _cast_weights(load_merged(name).model, dtype).to(device)
    with explain_load_errors(name):
        auto_class = _auto_class(load_config(name))
        model, report = auto_class.from_pretrained(name, dtype=dtype, output_loading_info=True)
    missing = sorted(report["missing_keys"])
    if missing:
        raise InstarError(f"the model {name!r} has no weights for {', '.join(missing[:_MISSING_WEIGHTS_SHOWN])}")
    return model.to(device).eval()


def load_merged(name: str) -> Merged:
    """Returns an adapter's base model with the adapter merged in, in float32 and on the CPU."""
    base = load_model(adapter_base(name) or name, torch.float32, torch.device("cpu"))
    base.generation_config = load_generation_config(name) or base.generation_config
    return merge_adapter(base, name)


def blank_model(name: str) -> Any:
    """Returns the model in float32, with no data in its parameters.

    Its buffers are real, because some buffers are in no checkpoint.
    """
    config = load_config(name)
    with explain_load_errors(name), parameters_without_data():
        model = _auto_class(config).from_config(config, dtype=torch.float32)
    model.generation_config = load_generation_config(name) or model.generation_config
    return model.eval()


def transformers_class(model: Any) -> Any:
    """Returns the model's class in Transformers. A wrapper such as FSDP gives the model a subclass of its own."""
    return next(base for base in type(model).__mro__ if base.__module__.startswith("transformers."))


def eager_twin(model: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Returns a new instance of the model's Transformers class, with eager kernels and without the model's weights."""
    model_class = transformers_class(model)
    config = copy.deepcopy(model.config)
    twin = model_class._from_config(config, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
    return twin.eval()


def parameters_without_data() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which new modules get parameters on the meta device, and real buffers."""

    def move_to_meta(_module: Any, _name: str, parameter: Any) -> Any:
        if parameter.is_meta:
            return None  # keeps the parameter as it is
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(move_to_meta)


def _cast_weights(model: Any, dtype: torch.dtype) -> Any:
    """Returns the model as Transformers would load it in `dtype`. Unlike `model.to`, that keeps some values exact."""
    if dtype == torch.float32:
        return model
    cast = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), dtype=dtype)
    cast.config.name_or_path = model.config.name_or_path
    return cast.eval()


def _auto_class(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if sees_images(config) else transformers.AutoModelForCausalLM


# The architecture


def shares_images(model: Any) -> bool:
    """Returns whether the model's images can be in a prefix tree, where several sequences share them."""
    return model.config.model_type in _IMAGE_TREE_MODELS and attention_windows(model) is not None


def layers_of(model: Any) -> list[torch.nn.Module]:
    """Returns the repeated blocks of the language model and of any vision tower: the items of the outermost lists."""
    if isinstance(model, torch.nn.ModuleList | torch.nn.ModuleDict):
        return list(model.children())
    layers = []
    for child in model.children():
        layers += layers_of(child)
    return layers


def layer_kinds(model: Any) -> list[str]:
    """Returns Transformers' name for the kind of each layer of the language model, such as "full_attention"."""
    config = model.config.get_text_config()
    only_kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [only_kind] * config.num_hidden_layers
    # A config may have a window that its family ignores, as a Llama's has if it was converted from a Mistral.
    classes = {base for module in model.modules() for base in type(module).__mro__}
    if not any(hasattr(inspect.getmodule(each), "create_sliding_window_causal_mask") for each in classes):
        return ["full_attention" if kind == "sliding_attention" else kind for kind in kinds]
    return kinds


def attention_windows(model: Any) -> dict[str, int | None] | None:
    """Returns how many positions back each kind of layer sees, with None for no limit.

    The whole result is None if the model cannot run as a prefix tree. A tree needs all mixing between tokens to be
    plain attention, under a mask that Instar supplies.
    """
    config = model.config.get_text_config()
    takes_masks = model.is_backend_compatible() and model._supports_sdpa
    if not takes_masks or model._is_stateful:
        return None
    if getattr(config, "attention_chunk_size", None) or getattr(config, "num_kv_shared_layers", 0):
        return None
    known_windows = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
    kinds = set(layer_kinds(model))
    if not kinds.issubset(known_windows):
        return None
    return {kind: known_windows[kind] for kind in kinds}
