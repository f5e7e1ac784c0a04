"""Takes a vLLM model's parameters from its kernels' layout to its loader's and back.

vLLM's own reload moves them to the meta device meanwhile. A loader that copies into them directly, as gpt-oss's does,
then writes nothing. Here they keep their memory, so such loaders work and what they wrote can be read back.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.platforms import current_platform

from instar.weights.proof import WrongWeights, some_of


@contextlib.contextmanager
def loadable(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Inside, `model.load_weights` works as it did at the start. At the end, the kernels get what it loaded.

    The kernels' tensors stay at their addresses, which CUDA graphs have captured.
    """
    in_use = {module: dict(module._parameters) for module in model.modules()}
    packed_before = _packed_copies(model)
    try:
        for module in in_use:
            module._parameters.update(_loaders_parameters(module))
        yield
        for module, parameters in in_use.items():
            _process(module)
            for name, parameter in parameters.items():
                processed = module._parameters[name]
                if parameter is not None and not parameter.is_set_to(processed):
                    parameter.data.copy_(processed)
    finally:
        for module, parameters in in_use.items():
            module._parameters.update(parameters)
    for module in filter(is_deferred_attention_layer, in_use):  # these derive tensors from other modules' weights
        module.process_weights_after_loading(dtype)
    if stale := [name for name, packed in _packed_copies(model).items() if packed is packed_before.get(name)]:
        raise WrongWeights(f"it still computes with a packed copy of the old {some_of(stale)}")


def loaded_parameters(model: Any) -> set[str]:
    """Returns the names of the parameters that a loader fills, without those that vLLM derives afterwards."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, parameter in module._parameters.items()
        if parameter is not None and (name in _as_built(module) or name in ("bias", "e_score_correction_bias"))
    }


def _as_built(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """vLLM's record of the parameters before any processing. It leaves out biases, which keep their layout."""
    return get_layerwise_info(module).restore_metadata[0]


def _loaders_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Returns parameters with the class and attributes that the loader expects. Most share the kernels' memory."""
    parameters = {}
    for name, blank in _as_built(module).items():
        if (in_use := module._parameters.get(name)) is None:
            continue
        if (in_use.shape, in_use.stride(), in_use.dtype) == (blank.shape, blank.stride(), blank.dtype):
            parameter = in_use.data
        else:
            parameter = torch.zeros(blank.shape, dtype=blank.dtype, device=in_use.device)
        parameter.__class__ = blank.__class__
        parameter.__dict__ = copy.copy(blank.__dict__)
        parameters[name] = restore_layer_refs(parameter, module)
    return parameters


def _process(module: Any) -> None:
    """Packs or shuffles a module's weights as its kernels want them."""
    if not isinstance(getattr(module, "quant_method", None), QuantizeMethodBase):
        return
    method: Any = module.quant_method
    method.process_weights_after_loading(module)
    if current_platform.is_cpu() and isinstance(module, RoutedExperts):  # vLLM packs these only the first time
        method.moe_kernel.fused_experts.process_weights_after_loading(module)
    if hasattr(module, "update_param_tp_status"):
        module.update_param_tp_status()


def _packed_copies(model: Any) -> dict[str, Any]:
    """On a CPU, each linear layer is a function that hides a packed copy of its weight."""
    functions = {f"{name}.weight": getattr(module, "cpu_linear", None) for name, module in model.named_modules()}
    plain = (None, torch.nn.functional.linear)
    return {name: function for name, function in functions.items() if function not in plain}
