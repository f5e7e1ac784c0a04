"""Top-k, top-p and min-p. Only engines cut: the trainer's weights are newer, so it takes the support that they left."""

from collections.abc import Sequence

import torch

from instar.sampling.draws import Draw, shape_logits
from instar_protocol.messages import MAX_SUPPORT, Sampling


def logits_to_draw_from(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """Returns logits [rows, vocabulary] that are shaped and cut, and lack only the temperature."""
    logits = shape_logits(logits, draws)
    rows = [row for row, draw in enumerate(draws) if draw.sampling.cuts and draw.support is None]
    if rows:
        logits[rows] = _cut(logits[rows], [draws[row].sampling for row in rows])
    return logits


def largest_support(sampling: Sampling, vocabulary: int) -> int:
    """Returns the most ids that the cut of these settings can leave."""
    return min(sampling.top_k or MAX_SUPPORT, MAX_SUPPORT, vocabulary)


def _cut(logits: torch.Tensor, samplings: list[Sampling]) -> torch.Tensor:
    """Applies top-k, top-p and min-p in Transformers' order, and leaves at most `MAX_SUPPORT` ids in each row."""
    vocabulary = logits.shape[1]
    sizes = [largest_support(sampling, vocabulary) for sampling in samplings]
    settings = [
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, size)
        for sampling, size in zip(samplings, sizes, strict=True)
    ]
    temperatures, top_k, top_p, min_p, size = torch.tensor(settings, device=logits.device).split(1, dim=1)  # [rows, 1]

    best, token_ids = logits.topk(max(sizes))  # [rows, candidates], the likeliest first
    ranks = torch.arange(max(sizes), device=logits.device)
    tempered = (best / temperatures).masked_fill(ranks >= size, -torch.inf)

    # Top-p is a share of what top-k has left. The limit on a support's size does not change that share.
    total_of_top_k = tempered.logsumexp(-1, keepdim=True)
    total_of_all = (logits / temperatures).logsumexp(-1, keepdim=True)
    probabilities = (tempered - torch.where(top_k == size, total_of_top_k, total_of_all)).exp()
    mass_before = probabilities.cumsum(-1) - probabilities

    dropped = ranks >= size
    dropped |= (mass_before >= top_p) & (top_p < 1)
    dropped |= probabilities < min_p * probabilities[:, :1]
    dropped[:, 0] = False
    return torch.full_like(logits, -torch.inf).scatter_(1, token_ids, best.masked_fill(dropped, -torch.inf))
