"""Correction for tokens that an older policy sampled."""

from dataclasses import dataclass

import torch

from instar_protocol.errors import InstarError


@dataclass(frozen=True)
class Correction:
    """The result of `off_policy_correction`."""

    weights: torch.Tensor  # [tokens], to multiply each token's loss by
    gaps: torch.Tensor  # [tokens], the distance between the trainer's log-prob and the engine's
    gated: torch.Tensor  # [sequences], whether the gate gave the whole sequence weight 0


@torch.no_grad()
def off_policy_correction(
    logprobs: torch.Tensor,
    behaviour_logprobs: torch.Tensor,
    sequence_ids: torch.Tensor,
    *,
    level: str = "token",
    mode: str = "truncate",
    bounds: tuple[float, float] = (0.5, 2.0),
    gate: tuple[float, float] = (0.5, 2.0),
) -> Correction:
    """Importance sampling: weighs each token by the trainer's probability over that of the policy that sampled it.

    Args:
        logprobs: [tokens], the trainer's, from before the batch's first update.
        behaviour_logprobs: [tokens], the engine's.
        sequence_ids: [tokens], which number the sequences from 0.
        level: the ratio to use: the "token"'s own, the product over its "sequence", or their "geometric" mean.
        mode: whether to "truncate" a ratio at the upper bound, "clip" it to both, or "mask" one outside them.
        bounds: for the ratio.
        gate: a sequence whose geometric mean ratio lies outside these bounds gets weight 0 throughout.
    """
    if level not in ("token", "sequence", "geometric") or mode not in ("truncate", "clip", "mask"):
        raise InstarError(f"there is no correction of level {level!r} and mode {mode!r}")
    log_ratios = logprobs - behaviour_logprobs
    mean_log_ratios = sequence_means(log_ratios, sequence_ids)
    if level == "token":
        ratios = log_ratios.exp()
    elif level == "sequence":
        ratios = (mean_log_ratios * sequence_ids.bincount())[sequence_ids].exp()
    else:
        ratios = mean_log_ratios[sequence_ids].exp()

    low, high = bounds
    weights = ratios.clamp(low if mode == "clip" else 0, high)
    if mode == "mask":
        weights = weights.masked_fill((ratios < low) | (ratios > high), 0)

    geometric_means = mean_log_ratios.exp()
    gated = (geometric_means < gate[0]) | (geometric_means > gate[1])
    return Correction(weights=weights.masked_fill(gated[sequence_ids], 0), gaps=log_ratios.abs(), gated=gated)


def sequence_means(values: torch.Tensor, sequence_ids: torch.Tensor) -> torch.Tensor:
    """Averages `values` [tokens] within each sequence, to [sequences]."""
    lengths = sequence_ids.bincount()
    return values.new_zeros(len(lengths)).index_add(0, sequence_ids, values) / lengths
