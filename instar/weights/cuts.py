"""Finds where each of a checkpoint's tensors lies inside a tensor in memory, such as one expert in a fused tensor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from instar.weights.naming import ToCheckpoint


@dataclass(frozen=True)
class Cut:
    """A checkpoint's tensor as a box inside a tensor in memory. The box's dimensions may be in another order."""

    source: str  # the name of the tensor in memory
    corner: tuple[int, ...]  # the index in the source of the box's first element
    shape: tuple[int, ...]  # of the checkpoint's tensor
    axes: tuple[int | None, ...]  # for each dimension of `shape`, the source's axis; None for a dimension of size 1

    def view(self, source: torch.Tensor) -> torch.Tensor:
        """Returns the checkpoint's tensor, in the memory of the whole source."""
        strides = [0 if axis is None else source.stride(axis) for axis in self.axes]
        start = sum(index * stride for index, stride in zip(self.corner, source.stride(), strict=True))
        return source.as_strided(self.shape, strides, int(source.storage_offset()) + start)


def find_cuts(name: str, tensor: torch.Tensor, convert: ToCheckpoint) -> dict[str, Cut]:
    """Returns the cuts of one tensor in memory, under their names in the checkpoint.

    It runs the library's conversion on a tensor with no data, and reads the cuts off the strides of the results.
    """
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    try:
        with _KeepViews():
            views = dict(convert(name, blank))
        cuts = {key: _cut_of_view(name, blank, view) for key, view in views.items()}
        if sum(view.numel() for view in views.values()) == blank.numel():
            return cuts
    except (ValueError, KeyError, RuntimeError):
        pass
    # The conversion is more than cutting. Transformers also loads its in-memory form, so keep that.
    return {name: _cut_of_view(name, blank, blank)}


def _cut_of_view(name: str, source: torch.Tensor, view: torch.Tensor) -> Cut:
    """Raises ValueError or KeyError unless `view` is a box inside `source`, which is contiguous."""
    if view is not source and view._base is not source:
        raise ValueError("not a view")
    axis_by_stride = {source.stride(axis): axis for axis in range(source.ndim) if source.shape[axis] > 1}
    axes = tuple(axis_by_stride[view.stride(dim)] if size > 1 else None for dim, size in enumerate(view.shape))
    first_element = np.unravel_index(int(view.storage_offset()), tuple(source.shape))
    corner = tuple(int(index) for index in first_element)
    for axis, size in zip(axes, view.shape, strict=True):
        if axis is not None and corner[axis] + size > source.shape[axis]:
            raise ValueError("not a box")
    return Cut(name, corner, tuple(view.shape), axes)


class _KeepViews(TorchFunctionMode):
    """Makes `contiguous` and `clone` return their input, since a copy would not show where it came from."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        return func(*args, **(kwargs or {}))
