"""Quicker linear layers on x86 CPUs, where torch's own choice of kernel is often not the best."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

_USABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_ON_AMD = torch.cpu.get_capabilities().get("sse4a", False)  # only AMD has SSE4a
# On AMD with AVX-512, oneDNN has twice the rate of torch's own choice, MKL. Elsewhere it is the slower one.
_THROUGH_ONEDNN = _ON_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Without oneDNN's kernels, torch multiplies bfloat16 at a sixth to a thirtieth of its float32 rate.
_SLOW_BFLOAT16 = _USABLE and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
_MIN_WEIGHTS = 2**16  # below, compiling a kernel for each new shape costs more than it gains
_MIN_ROWS_TO_WIDEN = 16  # below, converting the weights to float32 costs more than it gains
_TYPICAL_ROWS = 16  # of a decode step; oneDNN chooses its layout for that
_MOST_PACKED_BYTES = 2**32  # a larger model may not fit a laptop twice
# As measured: where weights on the left are quicker. On AMD that needs oneDNN, as MKL halves its rate at odd counts.
_FEW_ROWS = range(65) if _THROUGH_ONEDNN else range(2, 25) if _ON_AMD else range(4, 49)

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # computes left @ right.T


def speed_up_linear_layers(model: torch.nn.Module, device: torch.device) -> None:
    """Makes the model's plain linear layers call `linear`, if the device is a CPU."""
    if device.type != "cpu":
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and "forward" not in vars(layer):
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def layers_to_pack(model: torch.nn.Module) -> list[torch.nn.Linear]:
    """Returns those of the sped-up layers that `pack_linear_layers` should get. They will be in memory twice."""
    if not _USABLE:
        return []
    ours = (_forward, _packed_forward)
    layers: list[Any] = [layer for layer in model.modules() if getattr(layer.forward, "func", None) in ours]
    layers = [layer for layer in layers if layer.weight.dtype == torch.float32 and layer.weight.numel() >= _MIN_WEIGHTS]
    return layers if sum(layer.weight.nbytes for layer in layers) <= _MOST_PACKED_BYTES else []


def pack_linear_layers(layers: list[torch.nn.Linear]) -> None:
    """Copies the weights into oneDNN's layout, which a product would otherwise make anew at each call.

    In inference mode the layers then use the copies. So this must be called again whenever the weights have changed.
    """
    for layer in layers:
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
        layer.forward = functools.partial(_packed_forward, layer, packed)  # type: ignore[method-assign]


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Computes `torch.nn.functional.linear`, with the kernel that is quickest on this machine."""
    if not (_USABLE and weight.is_cpu and weight.numel() >= _MIN_WEIGHTS and inputs.numel()):
        return F.linear(inputs, weight, bias)

    dtypes = {torch.get_autocast_dtype("cpu")} if torch.is_autocast_enabled("cpu") else {inputs.dtype, weight.dtype}
    rows = inputs.reshape(-1, weight.shape[1])
    if dtypes == {torch.float32}:
        product = _float32_product(rows.contiguous(), weight)
    elif dtypes == {torch.bfloat16} and _SLOW_BFLOAT16 and len(rows) >= _MIN_ROWS_TO_WIDEN and bias is None:
        product = _multiply(_widened_kernel, rows.bfloat16(), weight.bfloat16())
    else:
        return F.linear(inputs, weight, bias)
    output = product.view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output + bias


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _packed_forward(layer: torch.nn.Linear, packed: torch.Tensor, inputs: torch.Tensor) -> Any:
    if not (torch.is_inference_mode_enabled() and inputs.numel()):
        return _forward(layer, inputs)
    bias = None if layer.bias is None else layer.bias.contiguous()  # the kernel would ignore its strides
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")


def _float32_product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    is_few = len(rows) in _FEW_ROWS
    through_onednn = _THROUGH_ONEDNN or (_ON_AMD and is_few)
    multiply: Kernel = functools.partial(_multiply, _onednn_kernel) if through_onednn else F.linear
    if is_few:
        # The right operand is repacked at each call, so in a decode step the large one goes left.
        return multiply(weight, rows).T.contiguous()
    return multiply(rows, weight)


def _onednn_kernel(left: torch.Tensor, right: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _widened_kernel(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Sums in float32 and rounds once, as a bfloat16 kernel does."""
    with torch.autocast("cpu", enabled=False):
        return F.linear(left.float(), right.float()).bfloat16()


def _multiply(kernel: Kernel, left: torch.Tensor, right: torch.Tensor) -> Any:
    return _Product.apply(kernel, left, right) if torch.is_grad_enabled() else kernel(left, right)


class _Product(torch.autograd.Function):
    """Gives a kernel a backward pass through the same kernel, and saves only the operands as they came."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(left, right)
        return kernel(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        left, right = ctx.saved_tensors
        _, left_needs_it, right_needs_it = ctx.needs_input_grad
        left_gradient = _multiply(ctx.kernel, gradient, right.T) if left_needs_it else None
        right_gradient = _multiply(ctx.kernel, gradient.T, left.T) if right_needs_it else None
        return None, left_gradient, right_gradient
