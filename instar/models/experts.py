"""Which experts each token of a mixture-of-experts model goes to: recording that choice, and forcing it.

A token's route is its experts in all layers, of shape [layers, top-k]. Only layers that have experts count.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from instar_protocol.errors import InstarError

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")  # each family's config has one of these
_MAX_EXPERTS_IN_A_BYTE = 256
_ACTIVATIONS = ("softmax", "sigmoid", "sqrt")  # with which routers make their logits positive


@dataclass(frozen=True)
class RouterChoice:
    """What one layer's router did in a forward pass.

    Attributes:
        experts: [inputs, top-k], those that the inputs went to.
        scores: for each input and expert, with gradients. They come before any bias that only steers the choice.
        are_logits: whether the router chooses before it applies an activation.
    """

    experts: torch.Tensor
    scores: torch.Tensor
    are_logits: bool

    def probabilities(self) -> torch.Tensor:
        """Returns the scores as shares [inputs, experts], in float32."""
        scores = self.scores.flatten(0, -2).float()
        return scores.softmax(-1) if self.are_logits else scores / scores.sum(-1, keepdim=True)


def expert_blocks(model: Any) -> dict[int, Any]:
    """Returns the modules that hold a router and its experts, by the number of their layer."""
    blocks = {}
    for name, module in model.named_modules():
        if "experts" in module._modules and router_of(module) is not None:
            numbers = re.findall(r"\.(\d+)", name)  # as in "model.layers.7.mlp"
            if numbers:
                blocks[int(numbers[-1])] = module
    return blocks


def router_of(block: Any) -> Any:
    """Returns the block's router, which some families call its gate, or None."""
    return block._modules.get("router") or block._modules.get("gate")


class Routing:
    """Records the experts that a model's routers choose, and can force them to choose others (routing replay).

    Routers differ from family to family, but each picks experts with one top-k call over all experts. Forcing replaces
    that call's choice, and hands back the scores of the forced experts. The router goes on from there as usual, so it
    still weighs the experts, and still gets gradients.

    Attributes:
        experts: how many experts a layer has.
        shape: that of one token's route, (layers, top-k).
        forced: [inputs, layers, top-k], the routes for the next forward passes. None lets the routers choose.
    """

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        blocks = list(expert_blocks(model).values())
        self.experts = _expert_count(config)
        top_k = getattr(config, "num_experts_per_tok", None) or 0
        self.shape = (len(blocks), top_k)
        self.forced: torch.Tensor | None = None
        self._used_by_layer: dict[int, torch.Tensor] = {}  # each [inputs, top-k]
        self._watchers: list[_WatchScores] = []  # one for each layer, while `watching`
        for layer, block in enumerate(blocks):
            # Some blocks choose for themselves, from the scores of a plain linear layer.
            router = router_of(block)
            chooser = block if isinstance(router, torch.nn.Linear) else router
            chooser.forward = functools.partial(self._choose, layer, chooser.forward)
            block.experts.register_forward_pre_hook(functools.partial(self._record, layer), with_kwargs=True)

    @classmethod
    def of(cls, model: Any) -> "Routing | None":
        """Hooks into the model's routers. Returns None for a model without experts."""
        return cls(model) if expert_blocks(model) else None

    def used(self) -> torch.Tensor | None:
        """Returns the routes that the last forward pass really took, or None if this model does not show them.

        They have shape [inputs, layers, top-k], and are sorted within each layer.
        """
        layers, _ = self.shape
        if len(self._used_by_layer) < layers:
            return None
        routes = torch.stack([self._used_by_layer[layer] for layer in range(layers)], 1)
        return routes.sort(-1).values

    def force(self, experts: torch.Tensor | None) -> None:
        """Makes the next forward passes take these routes [inputs, layers, top-k]. None lets the routers choose."""
        if experts is not None and (experts.shape[1:] != self.shape or int(experts.max()) >= self.experts):
            raise InstarError(
                f"expert ids of shape {list(experts.shape[1:])}, up to {int(experts.max())}, do not fit a model "
                f"with routes of shape {list(self.shape)} and {self.experts} experts"
            )
        self.forced = experts

    def verify(self) -> None:
        """Raises InstarError if routes were forced, and the last forward pass did not take them."""
        used = self.used()
        if self.forced is None:
            return
        if used is None or not torch.equal(used, self.forced):
            raise InstarError("this model's router cannot be made to replay experts: turn routing replay off")

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[RouterChoice]]:
        """Gives a list, which after the block has each layer's choice in the block's forward pass."""
        layers, _ = self.shape
        choices: list[RouterChoice] = []
        self._watchers = [_WatchScores(self.experts) for _ in range(layers)]
        try:
            yield choices
            for layer, watcher in enumerate(self._watchers):
                if watcher.scores is None or layer not in self._used_by_layer:
                    raise InstarError("this model's router does not show its scores, so its load cannot be balanced")
                choices.append(RouterChoice(self._used_by_layer[layer], watcher.scores, watcher.are_logits))
        finally:
            self._watchers = []

    def _choose(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as modes:
            if self.forced is not None:
                modes.enter_context(_ForceTopK(self.forced[:, layer], self.experts))
            if self._watchers:
                modes.enter_context(self._watchers[layer])
            return forward(*args, **kwargs)

    def _record(self, layer: int, _experts: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Finds the expert ids among the arguments of a layer's experts: they are the tensor of integers."""
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
                self._used_by_layer[layer] = value.reshape(-1, value.shape[-1]).long()


def _expert_count(config: Any) -> int:
    for key in _EXPERT_COUNT_KEYS:
        if getattr(config, key, None):
            return getattr(config, key)
    return 0


class _ForceTopK(TorchFunctionMode):
    """Within this context, a top-k call over all experts picks `forced_ids` [inputs, top-k]."""

    def __init__(self, forced_ids: torch.Tensor, expert_count: int) -> None:
        super().__init__()
        self._forced_ids = forced_ids
        self._expert_count = expert_count
        self._masked_scores: Any = None
        self._unmasked_scores: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, torch.Tensor.masked_fill):
            # Some routers hide the groups of experts that they would not choose. A forced expert may be in such a
            # group, so its score must come from before the mask.
            self._masked_scores = result
            self._unmasked_scores = args[0]
        chooses_experts = (
            func in (torch.topk, torch.Tensor.topk)
            and args[0].shape[-1] == self._expert_count
            and result.indices.numel() == self._forced_ids.numel()
        )
        if not chooses_experts:  # for example, the choice of expert groups that comes first
            return result
        ids = self._forced_ids.reshape(result.indices.shape)
        scores = self._unmasked_scores if args[0] is self._masked_scores else args[0]
        return torch.return_types.topk((scores.gather(-1, ids), ids))


class _WatchScores(TorchFunctionMode):
    """Keeps a router's scores for all experts: its activation's result, or else what its top-k call is given."""

    def __init__(self, expert_count: int) -> None:
        super().__init__()
        self.scores: torch.Tensor | None = None
        self.are_logits = False
        self._expert_count = expert_count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if self.scores is None and name in (*_ACTIVATIONS, "topk") and args[0].shape[-1:] == (self._expert_count,):
            self.are_logits = name == "topk"
            self.scores = args[0] if self.are_logits else result
        return result


def compact(routes: np.ndarray, experts: int) -> np.ndarray:
    """Returns routes [inputs, layers, top-k] as messages carry them: sorted within each layer, in the fewest bytes."""
    dtype = np.uint8 if experts <= _MAX_EXPERTS_IN_A_BYTE else np.uint16
    return np.sort(routes, -1).astype(dtype)
