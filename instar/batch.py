"""The episodes of one training step."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from instar_protocol.messages import Episode, Group, Segment


@dataclass
class BatchStatistics:
    """What the trainer saw of a batch. Packing and correction add to it, and the run reports it."""

    forwarded_tokens: int = 0
    scored_parts: int = 0
    scored_tokens: int = 0
    gap: float = 0.0  # the sum of |trainer's log-prob - engine's| over them
    sequences: int = 0
    gated: int = 0
    fresh_gaps: list[float] = field(default_factory=list)  # of tokens that the trainer's own weights sampled

    @classmethod
    def total(cls, tallies: list["BatchStatistics"]) -> "BatchStatistics":
        empty = vars(cls())
        return cls(**{key: sum((getattr(tally, key) for tally in tallies), empty[key]) for key in empty})


@dataclass(frozen=True)
class BatchTurns:
    """An entry for each reply of a batch, episode by episode."""

    episode_ids: torch.Tensor
    numbers: torch.Tensor  # within the episode, from 0
    rewards: torch.Tensor


@dataclass(frozen=True)
class BatchTokens:
    """An entry for each trainable token of a batch. `part.token_index` picks a part's out of such vectors."""

    episode_ids: torch.Tensor
    turn_ids: torch.Tensor  # indexes into the batch's turns
    behaviour_logprobs: torch.Tensor
    rewards: torch.Tensor  # each turn's, at the last trainable token up to its end


@dataclass
class Batch:
    """A loop may change its groups and episodes: everything else is worked out from them when asked for."""

    step: int  # from 1
    version: int  # of the weights that train on it
    groups: list[Group]
    max_lag: int
    tally: BatchStatistics = field(default_factory=BatchStatistics, repr=False)

    @property
    def episodes(self) -> list[Episode]:
        """Those that got a reward. `rewards`, `group_ids` and advantages follow this order."""
        return [episode for group in self.groups for episode in group.episodes]

    @property
    def rewards(self) -> torch.Tensor:
        return torch.tensor([episode.reward for episode in self.episodes], dtype=torch.float64)

    @property
    def group_ids(self) -> torch.Tensor:
        return torch.tensor([index for index, group in enumerate(self.groups) for _ in group.episodes])

    def turns(self) -> BatchTurns:
        rows = [(i, n, t.reward) for i, episode in enumerate(self.episodes) for n, t in enumerate(episode.turns)]
        episode_ids, numbers, rewards = torch.tensor(rows, dtype=torch.float64).reshape(-1, 3).T
        return BatchTurns(episode_ids.long(), numbers.long(), rewards)

    def tokens(self) -> BatchTokens:
        columns, first_turn = [], 0
        for index, episode in enumerate(self.episodes):
            numbers = [np.zeros(len(segment.token_ids), np.int64) for segment in episode.segments]
            for number, turn in enumerate(episode.turns):
                numbers[turn.segment][turn.start : turn.end] = number
            mask = np.concatenate([self.trainable(segment) for segment in episode.segments])
            turn_ids, rewards = np.concatenate(numbers)[mask], np.zeros(mask.sum(), np.float32)
            ends, end = {number: place for place, number in enumerate(turn_ids.tolist())}, None
            for number, turn in enumerate(episode.turns):
                if (end := ends.get(number, end)) is not None:
                    rewards[end] += turn.reward
            logprobs = np.concatenate([segment.logprobs for segment in episode.segments])[mask]
            columns.append((np.full(len(turn_ids), index), first_turn + turn_ids, logprobs, rewards))
            first_turn += len(episode.turns)
        return BatchTokens(*(torch.from_numpy(np.concatenate(column)) for column in zip(*columns, strict=True)))

    def segments(self) -> Iterator[tuple[int, Segment]]:
        """Each segment with its episode's index."""
        for index, episode in enumerate(self.episodes):
            for segment in episode.segments:
                yield index, segment

    def trainable(self, segment: Segment) -> np.ndarray:
        """The sampled tokens that are young enough. A greedy choice has no gradient."""
        return segment.loss_mask & (self.version - segment.versions <= self.max_lag) & (segment.temperatures > 0)
