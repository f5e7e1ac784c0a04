"""Watches a vLLM model load its weights, to learn which part of which tensor goes where.

Each model's loader fuses, transposes and shards in its own way, but nearly all of that is `copy_` between views.
"""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


@dataclass(frozen=True)
class View:
    """Where a view lies in the tensor that it was cut from, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor, base_offset: int = 0) -> "View":
        """Describes `view`. `base_offset` is where the tensor that it was cut from starts in their storage."""
        return cls(tuple(view.shape), view.stride(), int(view.storage_offset()) - base_offset)

    def cut(self, base: torch.Tensor) -> torch.Tensor:
        """Returns the same view of another tensor that has the same layout."""
        return base.detach().as_strided(self.shape, self.strides, int(base.storage_offset()) + self.offset)


@dataclass(frozen=True)
class Origin:
    """A part of a pushed tensor. A loader may make a view contiguous and cut it again, so there can be several."""

    name: str
    views: tuple[View, ...] = ()

    def then(self, view: torch.Tensor) -> "Origin":
        """Returns the smaller part that `view` covers within this part."""
        return Origin(self.name, (*self.views, View.of(view)))

    def cut(self, pushed: torch.Tensor) -> torch.Tensor:
        """Returns this part of a tensor that has just been pushed."""
        for view in self.views:
            pushed = view.cut(pushed.contiguous())
        return pushed


@dataclass(frozen=True)
class Write:
    """Values go into a part of one of the engine's tensors. With no origin, the loader has computed them."""

    target: str
    view: View
    origin: Origin | None


class LoadTrace(TorchDispatchMode):
    """While it is active, it records the writes into `targets` of the tensors that have come through `watch`."""

    def __init__(self, targets: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.writes: list[Write] = []
        self.read: set[str] = set()  # names of the pushed tensors that the loader used
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, Origin] = weakref.WeakKeyDictionary()
        self._targets: dict[torch.UntypedStorage, dict[str, torch.Tensor]] = {}  # tied tensors share a storage
        for name, tensor in targets.items():
            self._targets.setdefault(tensor.untyped_storage(), {})[name] = tensor

    def watch(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors, and follows them from now on. Each must be contiguous and have a storage to itself."""
        for name, tensor in tensors:
            self._origins[tensor.untyped_storage()] = Origin(name)
            yield name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        self.read.update(origin.name for origin in map(self._origin_of, args) if origin)
        if func in (aten.clone.default, aten._to_copy.default):
            if (origin := self._origin_of(args[0])) and result.is_contiguous():
                self._origins[result.untyped_storage()] = origin
        elif func is aten.copy_.default:
            is_whole = args[1].numel() == args[0].numel()
            self._record(args[0], self._origin_of(args[1]) if is_whole else None)
        elif func._schema.is_mutable and args and isinstance(args[0], torch.Tensor):
            self._record(args[0], None)
        return result

    def _origin_of(self, value: Any) -> Origin | None:
        origin = self._origins.get(value.untyped_storage()) if isinstance(value, torch.Tensor) else None
        return origin.then(value) if origin else None

    def _record(self, written: torch.Tensor, origin: Origin | None) -> None:
        for name, target in self._targets.get(written.untyped_storage(), {}).items():
            # Tensors that only share a storage, as slices of one block do, are told apart by their ends.
            start = int(target.storage_offset())
            end = start + sum((size - 1) * stride for size, stride in zip(target.shape, target.stride(), strict=True))
            if written.numel() and start <= written.storage_offset() <= end:
                self.writes.append(Write(name, View.of(written, start), origin))
