"""The episodes of one training step."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from instar_protocol.messages import Episode, Group, Segment


@dataclass
class BatchStatistics:
    """What one rank of the trainer saw of a batch. Micro-batches add to it, and the run reports it."""

    forwarded_tokens: int = 0  # inputs that went through the model
    scored_parts: int = 0  # micro-batches whose correction was recorded
    scored_tokens: int = 0  # the trained tokens in those
    gap: float = 0.0  # the sum over these tokens of |trainer's log-prob - engine's|
    sequences: int = 0  # the sequences in those micro-batches
    gated: int = 0  # sequences that the gate left out
    fresh_gaps: list[float] = field(default_factory=list)  # of tokens that the trainer's own weights sampled

    def add_scores(self, gaps: torch.Tensor, gated: torch.Tensor, fresh: torch.Tensor) -> None:
        """Counts one micro-batch. `gaps` and `fresh` have shape [tokens], and `gated` [sequences]."""
        if not self.scored_parts:  # a loop may update its weights between micro-batches, but not before the first
            self.fresh_gaps = gaps[fresh].tolist()
        self.scored_parts += 1
        self.scored_tokens += len(gaps)
        self.gap += float(gaps.sum())
        self.sequences += len(gated)
        self.gated += int(gated.sum())

    @classmethod
    def total(cls, by_rank: list["BatchStatistics"]) -> "BatchStatistics":
        """Adds up several ranks' statistics, field by field."""
        zeros = vars(cls())
        return cls(**{name: sum((getattr(each, name) for each in by_rank), zero) for name, zero in zeros.items()})


@dataclass(frozen=True)
class BatchTurns:
    """Vectors with an entry for each reply of a batch, episode by episode."""

    episode_ids: torch.Tensor  # indexes into the batch's episodes
    numbers: torch.Tensor  # within the episode, from 0
    rewards: torch.Tensor  # what the turn itself earned, in float64


@dataclass(frozen=True)
class BatchTokens:
    """Vectors with an entry for each trainable token of a batch. A micro-batch's `token_index` indexes into them."""

    episode_ids: torch.Tensor  # indexes into the batch's episodes
    turn_ids: torch.Tensor  # indexes into the batch's turns
    behaviour_logprobs: torch.Tensor  # the engine's, as it sampled the token
    rewards: torch.Tensor  # each turn's, at the last trainable token up to its end


@dataclass(frozen=True)
class BatchShare:
    """Which of a step's groups one rank has."""

    index: int  # the data-parallel rank's
    count: int  # of shares
    group_numbers: list[int]  # each group's index in the whole batch, as they were dealt


@dataclass
class Batch:
    """The groups of episodes that one step trains on.

    A loop may change `groups` and their episodes: everything else is worked out from them at each call.

    A group with several players becomes a group for each player, so that each has its own baseline.
    """

    step: int  # from 1
    version: int  # of the weights that train on it
    groups: list[Group]
    max_lag: int  # tokens that were sampled more versions ago than this do not train
    tally: BatchStatistics = field(default_factory=BatchStatistics, repr=False)
    share: BatchShare | None = None  # None for a whole batch

    def __post_init__(self) -> None:
        self.groups = [own for group in self.groups for own in group.by_player()]

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that got a reward. `rewards`, `group_ids` and advantages follow this order."""
        return [episode for group in self.groups for episode in group.episodes]

    @property
    def rewards(self) -> torch.Tensor:
        """Each episode's reward: [episodes], in float64."""
        return torch.tensor([episode.reward for episode in self.episodes], dtype=torch.float64)

    @property
    def group_ids(self) -> torch.Tensor:
        """Each episode's index into `groups`: [episodes]."""
        return torch.tensor(
            [index for index, group in enumerate(self.groups) for _ in group.episodes], dtype=torch.long
        )

    def turns(self) -> BatchTurns:
        """Lists the batch's replies, for advantages by turn."""
        rows = [
            (index, number, turn.reward)
            for index, episode in enumerate(self.episodes)
            for number, turn in enumerate(episode.turns)
        ]
        episode_ids, numbers, rewards = torch.tensor(rows, dtype=torch.float64).reshape(-1, 3).T
        return BatchTurns(episode_ids.long(), numbers.long(), rewards)

    def tokens(self) -> BatchTokens:
        """Lists the batch's trainable tokens, episode by episode and segment by segment."""
        # Each list starts with an empty vector, for a batch that has no episode left.
        episode_ids, turn_ids, logprobs, rewards = ([np.empty(0, kind)] for kind in ("int64", "int64", "f4", "f4"))
        earlier_turns = 0
        for index, episode in enumerate(self.episodes):
            trainable = np.concatenate([self.trainable(segment) for segment in episode.segments])
            turn_numbers = _turn_numbers(episode)[trainable]
            episode_ids.append(np.full(len(turn_numbers), index))
            turn_ids.append(earlier_turns + turn_numbers)
            logprobs.append(np.concatenate([segment.logprobs for segment in episode.segments])[trainable])
            rewards.append(_token_rewards(episode, turn_numbers))
            earlier_turns += len(episode.turns)
        columns = (episode_ids, turn_ids, logprobs, rewards)
        return BatchTokens(*(torch.from_numpy(np.concatenate(column)) for column in columns))

    def mask_cut_replies(self) -> None:
        """Keeps each reply that was cut at its token limit out of the loss. Its episode still counts in baselines."""
        for episode in self.episodes:
            for turn in episode.turns:
                if turn.finish == "length":
                    segment = episode.segments[turn.segment]
                    segment.loss_mask = segment.loss_mask.copy()  # a decoded array is read-only
                    segment.loss_mask[turn.start : turn.end] = False

    def segments(self) -> Iterator[tuple[int, Segment]]:
        """Yields each segment after its episode's index."""
        for index, episode in enumerate(self.episodes):
            for segment in episode.segments:
                yield index, segment

    def trainable(self, segment: Segment) -> np.ndarray:
        """Returns a mask [segment length] of the tokens that train: the policy's own, unless too old or greedy."""
        is_young = self.version - segment.versions <= self.max_lag
        is_random = segment.temperatures > 0  # a greedy choice has no gradient
        return segment.loss_mask & is_young & is_random


def _turn_numbers(episode: Episode) -> np.ndarray:
    """For each token of the episode's segments laid end to end, the number of its turn. Context gets 0."""
    by_segment = [np.zeros(len(segment.token_ids), np.int64) for segment in episode.segments]
    for number, turn in enumerate(episode.turns):
        by_segment[turn.segment][turn.start : turn.end] = number
    return np.concatenate(by_segment)


def _token_rewards(episode: Episode, turn_numbers: np.ndarray) -> np.ndarray:
    """Puts each turn's reward on its last trainable token, or if it has none, on that of the latest turn before it."""
    rewards = np.zeros(len(turn_numbers), np.float32)
    turn_ends = np.flatnonzero(np.diff(turn_numbers, append=-1))
    last_token_of_turn = dict(zip(turn_numbers[turn_ends].tolist(), turn_ends.tolist(), strict=True))
    place = None
    for number, turn in enumerate(episode.turns):
        place = last_token_of_turn.get(number, place)
        if place is not None:
            rewards[place] += turn.reward
    return rewards
