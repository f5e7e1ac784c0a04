"""Which experts each token of a mixture-of-experts model goes to: recording them, and forcing them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from instar_protocol.errors import InstarError


def expert_blocks(model: Any) -> dict[int, Any]:
    """The modules that hold a router and its experts, by the number of their layer."""
    return {
        int(numbers[-1]): module
        for name, module in model.named_modules()
        if "experts" in module._modules and router_of(module) is not None and (numbers := re.findall(r"\.(\d+)", name))
    }


def router_of(block: Any) -> Any:
    return block._modules.get("router") or block._modules.get("gate")


class Routing:
    """Routers differ from family to family, but each picks experts with one top-k over all of them.

    Forcing replaces that call's choice, and hands back the scores of the forced experts. The router goes on
    from there as usual, so it still weighs them, and still gets gradients.
    """

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        counts = (getattr(config, key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
        blocks = list(expert_blocks(model).values())
        self.experts: int = next(filter(None, counts), 0)
        self.shape = (len(blocks), getattr(config, "num_experts_per_tok", None) or 0)  # of one token's route
        self.forced: torch.Tensor | None = None  # [tokens, layers, top-k]
        self._used: dict[int, torch.Tensor] = {}
        for layer, block in enumerate(blocks):
            # Some blocks choose for themselves, from the scores of a plain linear layer.
            chooser = block if isinstance(router_of(block), torch.nn.Linear) else router_of(block)
            chooser.forward = functools.partial(self._choose, layer, chooser.forward)
            block.experts.register_forward_pre_hook(functools.partial(self._record, layer), with_kwargs=True)

    @classmethod
    def of(cls, model: Any) -> "Routing | None":
        return cls(model) if expert_blocks(model) else None

    def used(self) -> torch.Tensor | None:
        """What the experts were really given in the last forward pass, if this model shows it."""
        if len(self._used) < self.shape[0]:
            return None
        return torch.stack([self._used[layer] for layer in range(self.shape[0])], 1).sort(-1).values

    def force(self, experts: torch.Tensor | None) -> None:
        if experts is not None and (experts.shape[1:] != self.shape or int(experts.max()) >= self.experts):
            raise InstarError(
                f"expert ids of shape {[*experts.shape[1:]]}, up to {int(experts.max())}, do not fit a model "
                f"with routes of shape {[*self.shape]} and {self.experts} experts"
            )
        self.forced = experts

    def verify(self) -> None:
        used = self.used()
        if self.forced is not None and (used is None or not torch.equal(used, self.forced)):
            raise InstarError("this model's router cannot be made to replay experts: turn routing replay off")

    def _choose(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.forced is None:
            return forward(*args, **kwargs)
        with _ForceTopK(self.forced[:, layer], self.experts):
            return forward(*args, **kwargs)

    def _record(self, layer: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
                self._used[layer] = value.reshape(-1, value.shape[-1]).long()


class _ForceTopK(TorchFunctionMode):
    def __init__(self, ids: torch.Tensor, experts: int) -> None:
        super().__init__()
        self._ids = ids
        self._experts = experts
        self._masked: Any = None
        self._unmasked: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, torch.Tensor.masked_fill):  # hides the groups that it would not choose
            self._masked, self._unmasked = result, args[0]
        is_choice = (
            func in (torch.topk, torch.Tensor.topk)
            and args[0].shape[-1] == self._experts
            and result.indices.numel() == self._ids.numel()
        )
        if not is_choice:  # for example, the choice of expert groups that comes before it
            return result
        ids = self._ids.reshape(result.indices.shape)
        scores = self._unmasked if args[0] is self._masked else args[0]
        return torch.return_types.topk((scores.gather(-1, ids), ids))


def compact(routes: np.ndarray, experts: int) -> np.ndarray:
    """Routes as they travel: sorted within each layer, and in one byte each where that is enough."""
    return np.sort(routes, -1).astype(np.uint8 if experts <= 256 else np.uint16)
