"""A model's weights under the names and shapes of its Hugging Face checkpoint.

In memory, libraries fuse experts and ranks hold shards. But each checkpoint tensor is still a box cut out of
one tensor in memory, so a rank can read or write its share of it without ever building the whole.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from instar.weights import ranks
from instar.weights.adapters import factor_names
from instar.weights.cuts import Cut, find_cuts
from instar.weights.naming import CheckpointForm, ToCheckpoint
from instar.weights.proof import checksum
from instar.weights.shards import Piece, bucket_bytes
from instar_protocol.messages import AdapterSpec, TensorSpec


class Shard(NamedTuple):
    """This rank's share of a tensor in memory."""

    values: torch.Tensor  # detached
    offset: tuple[int, ...]  # the index in the whole tensor of the first value


@dataclass(frozen=True)
class _Overlap:
    """The same elements as two views of one shape: in some rows of a checkpoint's tensor, and in a rank's shard."""

    in_rows: torch.Tensor
    in_shard: torch.Tensor


class WeightTable:
    """Reads and writes this rank's share of each checkpoint tensor. A `name` is a tensor's name in the checkpoint."""

    def __init__(self, model: Any, to_checkpoint: ToCheckpoint | None = None) -> None:
        """`to_checkpoint` turns one tensor in memory into a checkpoint's tensors, by default as Transformers does."""
        self.tensors = _base_tensors(model)  # under their names in memory
        self._adapters = {f"{name}.weight": layer for name, layer in adapted_layers(model).items()}
        convert = to_checkpoint or CheckpointForm(model)
        self.cuts: dict[str, Cut] = {}
        for name, tensor in self.tensors.items():
            self.cuts |= find_cuts(name, tensor, convert)

    def source(self, name: str) -> torch.Tensor:
        """Returns the tensor in memory that a checkpoint's tensor is cut from."""
        return self.tensors[self.cuts[name].source]

    def specs(self, dtype: torch.dtype = torch.float32) -> list[TensorSpec]:
        """Lists the checkpoint's tensors. Matrices travel as `dtype`. Vectors keep theirs, since some need float32."""
        specs = []
        for name, cut in self.cuts.items():
            own_dtype = self.source(name).dtype
            travels_as = dtype if len(cut.shape) > 1 and own_dtype.is_floating_point else own_dtype
            specs.append(TensorSpec(name, str(travels_as).removeprefix("torch."), list(cut.shape)))
        return specs

    def adapter_specs(self) -> list[AdapterSpec]:
        """Lists the LoRA adapters for an engine to merge, or none if a push must carry them merged.

        It must if other weights train too, or if the checkpoint stores an adapted layer in another form.
        """
        if any(tensor.requires_grad for tensor in self.tensors.values()):
            return []
        specs = []
        for name, cut in self.cuts.items():
            if layer := self._adapters.get(cut.source):
                is_transposed = cut.axes == (1, 0)
                if is_transposed or cut.shape != self.source(name).shape:
                    return []
                specs.append(AdapterSpec(name, layer.r["default"], float(layer.scaling["default"])))
        return specs

    def shard_checksums(self) -> list[int]:
        """Returns a checksum of this rank's share of each tensor, not counting adapters."""
        return torch.stack([checksum(local_shard(tensor).values) for tensor in self.tensors.values()]).tolist()

    def write(self, name: str, rows: torch.Tensor, first_row: int = 0) -> None:
        """Copies this rank's share of `rows` into the model. They are a tensor's rows from `first_row` on."""
        shard = local_shard(self.source(name))
        if overlap := _overlap(self.cuts[name], rows, first_row, shard):
            overlap.in_shard.copy_(overlap.in_rows)

    def view(self, piece: Piece) -> torch.Tensor:
        """Returns the model's memory for a piece, in the piece's shape. The model must not be sharded."""
        name = piece.spec.name
        tensor = self.cuts[name].view(self.source(name).detach())
        return tensor.narrow(0, piece.first_row, piece.shape[0]) if tensor.ndim else tensor

    def gather(self, pieces: list[Piece], merge: bool = True) -> torch.Tensor:
        """Returns the uint8 bucket [bytes] of these pieces, by default with LoRA merged in.

        Every rank must call, and only rank 0 gets the whole bucket.
        """
        allocate = torch.zeros if ranks.joined() else torch.empty
        device = self.source(pieces[0].spec.name).device
        bucket = allocate(bucket_bytes(pieces), dtype=torch.uint8, device=device)
        for piece in pieces:
            name = piece.spec.name
            shard = self._merged_shard(name) if merge else local_shard(self.source(name))
            overlap = _overlap(self.cuts[name], piece.view(bucket), piece.first_row, shard)
            if overlap and _is_first_replica(self.source(name)):
                overlap.in_rows.copy_(overlap.in_shard)
        if ranks.joined():  # each byte is zero on all ranks but its owner
            dist.reduce(bucket, 0, dist.ReduceOp.MAX)
        return bucket

    def gather_adapters(self, pieces: list[Piece]) -> torch.Tensor:
        """Returns the uint8 bucket [bytes] of these pieces from `adapter_buckets`. Every rank must call."""
        factors = {}
        for name, cut in self.cuts.items():
            if layer := self._adapters.get(cut.source):
                name_a, name_b = factor_names(name)
                factors[name_a] = layer.lora_A["default"].weight
                factors[name_b] = layer.lora_B["default"].weight
        device = factors[pieces[0].spec.name].device
        bucket = torch.zeros(bucket_bytes(pieces), dtype=torch.uint8, device=device)
        for piece in pieces:
            rows = whole(factors[piece.spec.name]).narrow(0, piece.first_row, piece.shape[0])
            piece.view(bucket).copy_(rows)
        return bucket

    def _merged_shard(self, name: str) -> Shard:
        """Returns this rank's shard of a tensor's source, plus its LoRA update if it has one. Every rank must call."""
        shard = local_shard(self.source(name))
        layer = self._adapters.get(self.cuts[name].source)
        if not layer:
            return shard
        up = local_shard(layer.lora_B["default"].weight).values  # [the shard's rows, LoRA rank]
        down = whole(layer.lora_A["default"].weight)  # [LoRA rank, columns]
        merged = torch.addmm(shard.values.float(), up, down, alpha=layer.scaling["default"])
        return Shard(merged, shard.offset)


def adapted_layers(model: Any) -> dict[str, Any]:
    """Returns the layers to which peft has added LoRA, by name."""
    return {name: module for name, module in model.named_modules() if "lora_A" in module._modules}


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Returns all of a tensor that may be sharded, detached. Every rank must call."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor().detach()
    return tensor.detach()


def local_shard(tensor: torch.Tensor) -> Shard:
    """Returns this rank's share of a tensor, which is all of a tensor that is not sharded."""
    if not isinstance(tensor, DTensor):
        return Shard(tensor.detach(), (0,) * tensor.ndim)
    _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return Shard(tensor.detach().to_local(), offset)  # type: ignore[attr-defined]


def _base_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Returns the model's state as it would be without LoRA. Tied tensors appear once, under their first name."""
    state = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if "_extra_state" not in name and ".lora_" not in name
    }
    first_names: dict[int, str] = {}
    for name, tensor in state.items():
        first_names.setdefault(id(tensor), name)
    return {name: state[name] for name in first_names.values()}


def _overlap(cut: Cut, rows: torch.Tensor, first_row: int, shard: Shard) -> _Overlap | None:
    """Returns the elements that `rows` of a checkpoint's tensor share with a shard of its source, if there are any."""
    # First see the rows as a box along the source's axes.
    corner = list(cut.corner)
    sizes = [1] * shard.values.ndim
    strides = [0] * shard.values.ndim
    for dim, axis in enumerate(cut.axes):
        if axis is None:
            continue
        sizes[axis] = rows.shape[dim]
        strides[axis] = rows.stride(dim)
        if dim == 0:
            corner[axis] += first_row
    in_rows = rows.as_strided(sizes, strides)

    # Then narrow that box and the shard to their intersection.
    in_shard = shard.values
    for axis, (rows_start, shard_start) in enumerate(zip(corner, shard.offset, strict=True)):
        start = max(rows_start, shard_start)
        end = min(rows_start + sizes[axis], shard_start + in_shard.shape[axis])
        if end <= start:
            return None
        in_rows = in_rows.narrow(axis, start - rows_start, end - start)
        in_shard = in_shard.narrow(axis, start - shard_start, end - start)
    return _Overlap(in_rows, in_shard)


def _is_first_replica(tensor: torch.Tensor) -> bool:
    """Returns whether this rank is the first of all the ranks that have the same shard of the tensor."""
    if not isinstance(tensor, DTensor):
        return ranks.rank() == 0
    position = tensor.device_mesh.get_coordinate() or ()
    mesh_dimensions = zip(position, tensor.placements, strict=True)
    return all(index == 0 for index, placement in mesh_dimensions if placement.is_replicate())
