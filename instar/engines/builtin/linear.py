"""A quicker product on CPUs for the few rows of a decode step."""

import functools

import torch


def favour_few_rows(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = functools.partial(_weights_first, layer)  # type: ignore[method-assign]


def _weights_first(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """BLAS repacks the right operand at each call, so the large one goes left. Its kernels take 8 rows at a time."""
    rows = inputs.reshape(-1, layer.in_features)
    if (count := len(rows)) > 256:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    if count > 6 and count % 8:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -count % 8))
    output = (layer.weight @ rows.T).T[:count].contiguous().view(*inputs.shape[:-1], layer.out_features)
    return output if layer.bias is None else output + layer.bias
