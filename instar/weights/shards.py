"""How named tensors lie in buckets. Both ends derive the same layout from the list of tensors."""

import math
from collections.abc import Iterator, Mapping

import torch

from instar_protocol.errors import InstarError
from instar_protocol.messages import TensorSpec

BUCKET_BYTES = 32 * 2**20
_ALIGNMENT = 16


def describe_tensors(weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> list[TensorSpec]:
    """Matrices travel as `dtype`. Vectors are small, and some models keep them in float32, so they do too."""
    return [
        TensorSpec(
            name,
            str(dtype if t.ndim > 1 and t.is_floating_point() else t.dtype).removeprefix("torch."),
            [*t.shape],
        )
        for name, t in weights.items()
    ]


def check_tensors(offered: list[TensorSpec], held: Mapping[str, torch.Tensor]) -> None:
    shapes = {spec.name: spec.shape for spec in offered}
    problems = [f"{name} is missing" for name in held if name not in shapes]
    for name, shape in shapes.items():
        if name not in held:
            problems.append(f"{name} is not in the engine's model")
        elif shape != [*held[name].shape]:
            problems.append(f"{name} has shape {shape}, not {[*held[name].shape]}")
    if problems:
        more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InstarError(f"the push does not fit: {'; '.join(problems[:5])}{more}")


def buckets(
    tensors: list[TensorSpec], device: torch.device
) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
    """Yields each bucket's bytes, and its tensors as views of them. All buckets reuse one buffer."""
    layouts: list[list[tuple[TensorSpec, slice]]] = []
    end = BUCKET_BYTES
    for spec in tensors:
        size = math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        if not layouts or start + size > BUCKET_BYTES:
            layouts.append([])
            start = 0
        end = start + size
        layouts[-1].append((spec, slice(start, end)))

    buffer = torch.empty(max(layout[-1][1].stop for layout in layouts), dtype=torch.uint8, device=device)
    for layout in layouts:
        views = {
            spec.name: buffer[span].view(getattr(torch, spec.dtype)).view(spec.shape) for spec, span in layout
        }
        yield buffer[: layout[-1][1].stop], views
