"""One open request, and the sampling of its next token."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from instar.tokens.images import node_keys
from instar_protocol.messages import Generate, Image
from instar_protocol.seeds import derive_seed


@dataclass(eq=False)
class Sequence:
    request: Generate
    tokens: list[int]  # the context, then what has been sampled
    cached: int = 0  # how many of them have their keys and values in the cache
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # where, in the shared cache
    cache: Any = None  # what the forward pass keeps to tell whether `cached` still holds
    grid: torch.Tensor | None = None  # [3, context]: its rotary positions, if its images lie on a grid
    routed: int = 0  # how many inputs' experts have been reported

    def __post_init__(self) -> None:
        self._keys: list[int] = node_keys(self.request.token_ids, self.request.images).tolist()

    def key(self, position: int) -> int:
        return self._keys[position] if position < len(self._keys) else self.tokens[position]

    def image_around(self, boundary: int) -> Image | None:
        """The image that would be cut in two there."""
        return next((image for image in self.request.images if image.start < boundary < image.end), None)

    def rotary_positions(self, start: int, end: int) -> torch.Tensor:
        """[3, tokens], for a model that gives each token a time, a height and a width."""
        places = torch.arange(start, end)
        if self.grid is None:
            return places.expand(3, -1)
        context = self.grid.shape[1]
        after_context = self.grid.max() + 1 + places[places >= context] - context
        return torch.cat([self.grid[:, start:end], after_context.expand(3, -1)], 1)

    @property
    def sampled(self) -> int:
        return self.request.sampled + len(self.tokens) - len(self.request.token_ids)


def sample(logits: torch.Tensor, sequences: list[Sequence]) -> tuple[list[int], list[float]]:
    """A token and its log-prob for each row.

    The random draw depends only on the request's seed and the position, not on what else is in the batch
    or on which engine continues the request.
    """
    temperatures = torch.tensor([[s.request.sampling.temperature] for s in sequences], device=logits.device)
    draws = [[derive_seed(s.request.seed, len(s.tokens)) / 2**63] for s in sequences]
    greedy = temperatures == 0
    logprobs = (logits.float() / temperatures.masked_fill(greedy, 1)).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    targets = torch.tensor(draws, dtype=torch.float64, device=logits.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True).clamp(max=logits.shape[-1] - 1)
    if greedy.any():
        tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), tokens)
    for row, sequence in enumerate(sequences):
        if sequence.request.forced:
            tokens[row] = sequence.request.forced[sequence.sampled]
    chosen = logprobs.gather(-1, tokens) * ~greedy  # a greedy choice is certain; NaN stays NaN
    return tokens.flatten().tolist(), chosen.flatten().tolist()
