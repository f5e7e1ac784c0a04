"""Correction for tokens that an older policy sampled."""

import math

import torch

from instar.policy.packing import Part


@torch.no_grad()
def importance_weights(
    logprobs: torch.Tensor, part: Part, *, cap: float = 2.0, gate: tuple[float, float] = (0.5, 2.0)
) -> torch.Tensor:
    """For each token, the trainer's probability over the behaviour policy's, truncated at `cap`.

    A sequence whose geometric mean ratio lies outside `gate` gets weight 0 throughout.
    The gaps and the gated sequences are noted in `part.tally`, for the run's metrics.
    """
    log_ratios = logprobs - part.behaviour_logprobs
    lengths = part.sequence_ids.bincount()
    means = log_ratios.new_zeros(len(lengths)).index_add(0, part.sequence_ids, log_ratios) / lengths
    gated = (means.exp() < gate[0]) | (means.exp() > gate[1])
    _note(part, log_ratios.abs(), gated)
    return log_ratios.clamp(max=math.log(cap)).exp().masked_fill(gated[part.sequence_ids], 0)


def _note(part: Part, gaps: torch.Tensor, gated: torch.Tensor) -> None:
    tally = part.tally
    if not tally.scored_parts:  # a loop may update its weights between parts, but not before the first
        tally.fresh_gaps = gaps[part.fresh].tolist()
    tally.scored_parts += 1
    tally.scored_tokens += len(gaps)
    tally.gap += float(gaps.sum())
    tally.sequences += len(gated)
    tally.gated += int(gated.sum())
