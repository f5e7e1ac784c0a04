"""A model's weights under the names and shapes of its Hugging Face checkpoint.

In memory, libraries fuse experts and ranks hold shards. But each checkpoint tensor is still a box cut out of
one tensor in memory, so a rank can read or write its share of it without ever building the whole.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.overrides import TorchFunctionMode

from instar.weights import ranks
from instar.weights.naming import CheckpointForm, ToCheckpoint
from instar.weights.shards import Piece, bucket_bytes
from instar_protocol.messages import TensorSpec


@dataclasses.dataclass(frozen=True)
class _Cut:
    source: str
    corner: tuple[int, ...]  # in the source
    shape: tuple[int, ...]
    axes: tuple[int | None, ...]  # for each of our dimensions, the source's; None where ours has size 1


class WeightTable:
    """Reads and writes this rank's share of each checkpoint tensor."""

    def __init__(self, model: Any, to_checkpoint: ToCheckpoint | None = None) -> None:
        """`to_checkpoint` turns one tensor in memory into a checkpoint's; by default as Transformers does."""
        first_names: dict[int, str] = {}  # tied tensors appear once
        state = {
            name.replace(".base_layer.", "."): tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if "_extra_state" not in name and ".lora_" not in name
        }
        self._adapters = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}
        for name, tensor in state.items():
            first_names.setdefault(id(tensor), name)
        self.tensors: dict[str, torch.Tensor] = {name: state[name] for name in first_names.values()}
        convert = to_checkpoint or CheckpointForm(model)
        self._cuts: dict[str, _Cut] = {}
        for name, tensor in self.tensors.items():
            self._cuts |= _find_cuts(name, tensor, convert)

    def source(self, name: str) -> torch.Tensor:
        """The tensor in memory that a checkpoint's tensor is cut from."""
        return self.tensors[self._cuts[name].source]

    def specs(self, dtype: torch.dtype = torch.float32) -> list[TensorSpec]:
        """Matrices travel as `dtype`. Vectors stay as they are: some models need them in float32."""
        specs = []
        for name, cut in self._cuts.items():
            own = self.source(name).dtype
            travels_as = dtype if len(cut.shape) > 1 and own.is_floating_point else own
            specs.append(TensorSpec(name, str(travels_as).removeprefix("torch."), list(cut.shape)))
        return specs

    def write(self, name: str, rows: torch.Tensor, first_row: int = 0) -> None:
        """Takes this rank's share of them."""
        if pair := self._overlap(name, rows, first_row, *local_shard(self.source(name))):
            pair[1].copy_(pair[0])

    def view(self, piece: Piece) -> torch.Tensor:
        """The memory that holds a piece, in the piece's shape. Only for a model that is not sharded."""
        cut = self._cuts[piece.spec.name]
        source = self.tensors[cut.source].detach()
        strides = [0 if axis is None else source.stride(axis) for axis in cut.axes]
        start = sum(index * stride for index, stride in zip(cut.corner, source.stride(), strict=True))
        start += piece.first_row * strides[0] if strides else 0
        return source.as_strided(piece.shape, strides, int(source.storage_offset()) + start)

    def gather(self, pieces: list[Piece]) -> torch.Tensor:
        """One bucket, whole on rank 0. Every rank must call."""
        allocate = torch.zeros if ranks.joined() else torch.empty
        device = self.source(pieces[0].spec.name).device
        bucket = allocate(bucket_bytes(pieces), dtype=torch.uint8, device=device)
        for piece in pieces:
            pair = self._overlap(piece.spec.name, piece.view(bucket), piece.first_row, *self._merged(piece.spec.name))
            if pair and _is_first_replica(self.source(piece.spec.name)):
                pair[0].copy_(pair[1])
        if ranks.joined():  # each byte is zero on all ranks but its owner
            dist.reduce(bucket, 0, dist.ReduceOp.MAX)
        return bucket

    def _merged(self, name: str) -> tuple[torch.Tensor, tuple[int, ...]]:
        """This rank's shard of a tensor's source, plus its adapter, whose second half has the same rows."""
        local, offset = local_shard(self.source(name))
        if layer := self._adapters.get(self._cuts[name].source):
            up, down = local_shard(layer.lora_B["default"].weight)[0], whole(layer.lora_A["default"].weight)
            local = torch.addmm(local.float(), up, down, alpha=layer.scaling["default"])
        return local, offset

    def _overlap(
        self, name: str, rows: torch.Tensor, first_row: int, local: torch.Tensor, offset: tuple[int, ...]
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Views of `rows` and of this rank's shard that cover the same elements, if there are any."""
        cut = self._cuts[name]
        corner, sizes, strides = list(cut.corner), [1] * local.ndim, [0] * local.ndim
        for dim, axis in enumerate(cut.axes):
            if axis is not None:
                sizes[axis], strides[axis] = rows.shape[dim], rows.stride(dim)
                corner[axis] += first_row if dim == 0 else 0
        rows = rows.as_strided(sizes, strides)
        for axis, (ours, theirs) in enumerate(zip(corner, offset, strict=True)):
            start = max(ours, theirs)
            length = min(ours + sizes[axis], theirs + local.shape[axis]) - start
            if length <= 0:
                return None
            rows, local = rows.narrow(axis, start - ours, length), local.narrow(axis, start - theirs, length)
        return rows, local


def adapted_layers(model: Any) -> dict[str, Any]:
    """The layers to which peft has added LoRA."""
    return {name: module for name, module in model.named_modules() if "lora_A" in module._modules}


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def local_shard(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """What this rank holds of a tensor, and where that starts in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), (0,) * tensor.ndim
    _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tensor.detach().to_local(), offset  # type: ignore[attr-defined]


def _is_first_replica(tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, DTensor):
        return ranks.rank() == 0
    position = tensor.device_mesh.get_coordinate() or ()
    return not any(index and kind.is_replicate() for index, kind in zip(position, tensor.placements, strict=True))


class _KeepViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        return func(*args, **(kwargs or {}))


def _find_cuts(name: str, tensor: torch.Tensor, convert: ToCheckpoint) -> dict[str, _Cut]:
    """Runs the library's conversion on a tensor with no data, and reads the cuts off the views' strides."""
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    try:
        with _KeepViews():
            views = dict(convert(name, blank))
        cuts = {key: _cut(name, blank, view) for key, view in views.items()}
        if sum(view.numel() for view in views.values()) == blank.numel():
            return cuts
    except (ValueError, KeyError, RuntimeError):
        pass
    # The conversion is more than cutting. Transformers also loads its in-memory form, so keep that.
    return {name: _cut(name, blank, blank)}


def _cut(name: str, blank: torch.Tensor, view: torch.Tensor) -> _Cut:
    if view is not blank and view._base is not blank:
        raise ValueError("not a view")
    axis_of = {blank.stride(axis): axis for axis in range(blank.ndim) if blank.shape[axis] > 1}
    axes = tuple(axis_of[view.stride(dim)] if size > 1 else None for dim, size in enumerate(view.shape))
    corner = tuple(int(index) for index in np.unravel_index(int(view.storage_offset()), tuple(blank.shape)))
    if any(a is not None and corner[a] + n > blank.shape[a] for a, n in zip(axes, view.shape, strict=True)):
        raise ValueError("not a box")
    return _Cut(name, corner, tuple(view.shape), axes)
