"""The episodes of one training step."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from instar_protocol.messages import Episode, Group, Segment


@dataclass
class Tally:
    """What the trainer saw of a batch. Packing and correction add to it, and the run reports it."""

    forwarded_tokens: int = 0
    scored_parts: int = 0
    scored_tokens: int = 0
    gap: float = 0.0  # the sum of |trainer's log-prob - engine's| over them
    sequences: int = 0
    gated: int = 0
    fresh_gaps: list[float] = field(default_factory=list)  # of tokens that the trainer's own weights sampled

    @classmethod
    def total(cls, tallies: list["Tally"]) -> "Tally":
        empty = vars(cls())
        return cls(**{key: sum((getattr(tally, key) for tally in tallies), empty[key]) for key in empty})


@dataclass
class Batch:
    step: int  # from 1
    version: int  # of the weights that train on it
    groups: list[Group]
    max_lag: int
    tally: Tally = field(default_factory=Tally, repr=False)

    @cached_property
    def episodes(self) -> list[Episode]:
        """Those that got a reward. `rewards`, `group_ids` and advantages follow this order."""
        return [episode for group in self.groups for episode in group.episodes]

    @property
    def rewards(self) -> torch.Tensor:
        return torch.tensor([episode.reward for episode in self.episodes], dtype=torch.float64)

    @property
    def group_ids(self) -> torch.Tensor:
        return torch.tensor([index for index, group in enumerate(self.groups) for _ in group.episodes])

    def segments(self) -> Iterator[tuple[int, Segment]]:
        """Each segment with its episode's index."""
        for index, episode in enumerate(self.episodes):
            for segment in episode.segments:
                yield index, segment

    def trainable(self, segment: Segment) -> np.ndarray:
        """The sampled tokens that are young enough. A greedy choice has no gradient."""
        return (
            segment.loss_mask & (self.version - segment.versions <= self.max_lag) & (segment.temperatures > 0)
        )
