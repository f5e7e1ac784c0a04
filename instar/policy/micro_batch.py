"""The micro-batch: what a loss function sees of a batch in one forward pass."""

from dataclasses import dataclass

import torch

from instar.algorithms import Correction
from instar.batch import BatchStatistics
from instar.policy.layouts import Layout
from instar.sampling.draws import Draw


@dataclass
class MicroBatch:
    """The segments of a batch that go through the model in one forward pass. `Policy.pack` makes them.

    Each tensor has shape [tokens] and lies on the policy's device. It has an entry for each token that trains, segment
    after segment, in the same order as `Policy.logprobs(micro_batch)`. Prompts, observations and padding have no
    entries, so a loss needs no mask. With several ranks, a micro-batch may have no tokens at all.

    Attributes:
        token_ids: the sampled tokens.
        behaviour_logprobs: the engine's log-prob of each token, as it sampled that token.
        temperatures: the temperature that each token was sampled at.
        lags: how many policy versions ago each token was sampled; 0 is on-policy.
        fresh: whether the trainer's current weights must give the token exactly its behaviour log-prob.
        episode_ids: each token's index into `batch.episodes`. So `advantages[episode_ids]` gives each token the
            advantage of its episode.
        sequence_ids: each token's segment, numbered from 0 within this micro-batch.
        token_index: each token's index into the vectors of `batch.tokens()` and of `Policy.score(batch)`.
        episode_tokens: how many trainable tokens each token's episode has, in all micro-batches together.
        batch_tokens: how many trainable tokens the whole batch has. If each micro-batch divides its summed loss by
            this number, the gradient does not depend on how the batch was cut.
        batch_episodes: how many episodes the whole batch has.
        layout: the model's inputs. A loss does not need them.
        tally: the batch statistics, which all micro-batches of a batch share and `record` adds to.
        draws: for each token, what else than the temperature shaped its distribution. A loss does not need them.
        share_episodes: `len(batch.episodes)` if the batch is a share, and so has fewer than `batch_episodes`.
    """

    token_ids: torch.Tensor
    behaviour_logprobs: torch.Tensor
    temperatures: torch.Tensor
    lags: torch.Tensor
    fresh: torch.Tensor
    episode_ids: torch.Tensor
    sequence_ids: torch.Tensor
    token_index: torch.Tensor
    episode_tokens: torch.Tensor
    batch_tokens: int
    batch_episodes: int
    layout: Layout
    tally: BatchStatistics
    draws: list[Draw | None] | None = None
    share_episodes: int | None = None

    def record(self, correction: Correction) -> None:
        """Adds the correction's gaps and gated sequences to the step's metrics and its consistency check."""
        # A token that had no alternative agrees with any weights, and would hide the gaps of the others.
        had_no_alternative = (self.behaviour_logprobs == 0) & (correction.gaps == 0)
        self.tally.add_scores(correction.gaps, correction.gated, self.fresh & ~had_no_alternative)


Part = MicroBatch  # the same class, under the name that the public API also has
