"""Correction for tokens that an older policy sampled."""

import torch

from instar.policy.packing import MicroBatch
from instar_protocol.errors import InstarError


@torch.no_grad()
def importance_weights(
    logprobs: torch.Tensor,
    part: MicroBatch,
    *,
    level: str = "token",
    mode: str = "truncate",
    bounds: tuple[float, float] = (0.5, 2.0),
    gate: tuple[float, float] = (0.5, 2.0),
) -> torch.Tensor:
    """For each token, the trainer's probability over the behaviour policy's.

    `level` takes the "token"'s own ratio, or its "sequence"'s product, or their "geometric" mean. `mode` has
    it "truncate" at the upper bound, "clip" to both, or "mask" a ratio outside them. A sequence whose
    geometric mean lies outside `gate` gets weight 0 throughout. `part.tally` notes that, and the gaps.
    """
    log_ratios, ids = logprobs - part.behaviour_logprobs, part.sequence_ids
    means = sequence_means(log_ratios, ids)
    levels = {"token": log_ratios, "sequence": (means * ids.bincount())[ids], "geometric": means[ids]}
    if level not in levels or mode not in ("truncate", "clip", "mask"):
        raise InstarError(f"there is no correction of level {level!r} and mode {mode!r}")
    ratios, (low, high) = levels[level].exp(), bounds
    weights = ratios.clamp(low if mode == "clip" else 0, high)
    if mode == "mask":
        weights = weights.masked_fill((ratios < low) | (ratios > high), 0)
    gated = (means.exp() < gate[0]) | (means.exp() > gate[1])
    _note(part, log_ratios.abs(), gated)
    return weights.masked_fill(gated[ids], 0)


def sequence_means(values: torch.Tensor, sequence_ids: torch.Tensor) -> torch.Tensor:
    lengths = sequence_ids.bincount()
    return values.new_zeros(len(lengths)).index_add(0, sequence_ids, values) / lengths


def _note(part: MicroBatch, gaps: torch.Tensor, gated: torch.Tensor) -> None:
    tally = part.tally
    if not tally.scored_parts:  # a loop may update its weights between parts, but not before the first
        tally.fresh_gaps = gaps[part.fresh].tolist()
    tally.scored_parts += 1
    tally.scored_tokens += len(gaps)
    tally.gap += float(gaps.sum())
    tally.sequences += len(gated)
    tally.gated += int(gated.sum())
