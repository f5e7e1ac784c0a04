"""Quicker float32 linear layers on x86 CPUs."""

import functools
from typing import Any

import torch

_USABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_ON_AMD = torch.cpu.get_capabilities().get("sse4a", False)  # only AMD has SSE4a
# On AMD with AVX-512, oneDNN has twice the rate of torch's own choice, MKL. Elsewhere it is the slower one.
_THROUGH_ONEDNN = _ON_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_WEIGHTS = 2**16  # below, compiling a kernel for each new shape costs more than it gains
_FEW_ROWS = range(65) if _ON_AMD else range(4, 49)  # as measured: where weights on the left are quicker


def speed_up_linear_layers(model: torch.nn.Module, device: torch.device) -> None:
    for layer in model.modules() if device.type == "cpu" else ():
        if type(layer) is torch.nn.Linear and "forward" not in vars(layer):
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    in_float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (_USABLE and weight.is_cpu and in_float32 and weight.numel() >= _MIN_WEIGHTS and inputs.numel()):
        return torch.nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, weight.shape[1]).contiguous()
    onednn = _Product.apply if torch.is_grad_enabled() else _multiply
    multiply = onednn if _THROUGH_ONEDNN else torch.nn.functional.linear
    # The right operand is repacked at each call, so in a decode step the large one goes left.
    product = multiply(weight, rows).T.contiguous() if len(rows) in _FEW_ROWS else multiply(rows, weight)
    output: torch.Tensor = product.view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output + bias


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _multiply(left: torch.Tensor, right: torch.Tensor) -> Any:
    """left @ right.T"""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: torch.Tensor, right: torch.Tensor) -> Any:
        ctx.save_for_backward(left, right)
        return _multiply(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (left, right), needed = ctx.saved_tensors, ctx.needs_input_grad
        pairs = (gradient, right.T), (gradient.T, left.T)
        return tuple(_Product.apply(*pair) if need else None for pair, need in zip(pairs, needed, strict=True))
