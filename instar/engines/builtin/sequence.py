"""The built-in engine's state for one open request."""

from dataclasses import dataclass, field

import numpy as np
import torch

from instar.sampling.draws import ReplyState
from instar.tokens.images import node_keys
from instar_protocol.messages import Generate, Image

_GRID_AXES = 3  # time, height and width


@dataclass(eq=False)
class Sequence:
    """A request, its tokens so far, and how much of them the model has computed."""

    request: Generate
    tokens: list[int]  # the context, then what has been sampled
    cached: int = 0  # how many of the tokens have their keys and values in the cache
    epoch: int | None = None  # of the cache when `cached` was counted; in any other epoch, `cached` is out of date
    slots: np.ndarray = field(init=False)  # for `SharedForward`: the first `cached` entries are the sequence's path
    grid: torch.Tensor | None = None  # [3, context]: the context's rotary positions, if its images lie on a grid
    routed: int = 0  # the position up to which the tokens' experts have been reported
    reply: ReplyState | None = None  # if the request's settings shape its logits

    def __post_init__(self) -> None:
        self.slots = np.empty(0, np.int64)
        self._context_keys: list[int] = node_keys(self.request.token_ids, self.request.images).tolist()

    @property
    def sampled(self) -> int:
        """The length of the reply so far, including what an earlier attempt at this request sampled."""
        return self.request.sampled + len(self.tokens) - len(self.request.token_ids)

    def key(self, position: int) -> int:
        """Returns what the prefix cache knows a token by: its id, or within an image a hash of that image."""
        return self._context_keys[position] if position < len(self._context_keys) else self.tokens[position]

    def image_around(self, boundary: int) -> Image | None:
        """Returns the image that a cut before this position would split, if there is one."""
        for image in self.request.images:
            if image.start < boundary < image.end:
                return image
        return None

    def rotary_positions(self, start: int, end: int) -> torch.Tensor:
        """Returns the time, height and width of these tokens, for a model that needs them: [3, end - start]."""
        places = torch.arange(start, end)
        if self.grid is None:
            return places.expand(_GRID_AXES, -1)
        # The reply counts on from the context's highest position, alike on all three axes.
        context_length = self.grid.shape[1]
        reply_positions = self.grid.max() + 1 + places[places >= context_length] - context_length
        return torch.cat([self.grid[:, start:end], reply_positions.expand(_GRID_AXES, -1)], 1)
