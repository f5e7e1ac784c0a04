"""Losses with an entry for each token, and the means that make a micro-batch's share of its batch's loss.

Each tensor argument has shape [tokens]. `old_logprobs` are the trainer's own, from before the batch's first update.
With one update for each batch they are `logprobs.detach()`, and every policy loss has the plain policy gradient.
"""

from typing import TYPE_CHECKING

import torch

from instar.algorithms.correction import sequence_means
from instar_protocol.errors import InstarError

if TYPE_CHECKING:
    from instar.policy.micro_batch import MicroBatch

_MAX_LOG_RATIO = 20.0  # beyond it exp() soon overflows, and a clipped token's gradient would be 0 times inf


def ppo_clip(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    low: float = 0.2,
    high: float = 0.2,
    dual: float | None = None,
) -> torch.Tensor:
    """PPO's clipped loss, which gains nothing from a ratio outside 1 - `low` to 1 + `high`.

    With r = exp(logprobs - old_logprobs), it is max(-advantages * r, -advantages * clip(r, 1 - low, 1 + high)).
    With `dual` (dual-clip PPO), a token of negative advantage also has no gradient once its ratio is above that.
    """
    check_alike(logprobs, old_logprobs, advantages)
    ratios = _ratios(logprobs, old_logprobs)
    losses = torch.maximum(-advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high))
    if dual is None:
        return losses
    return torch.where(advantages < 0, losses.minimum(-advantages * dual), losses)


def gspo(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sequence_ids: torch.Tensor,
    *,
    low: float = 3e-4,
    high: float = 4e-4,
) -> torch.Tensor:
    """GSPO's loss: PPO's clip on each sequence's geometric mean ratio. The paper averages it by `sequence_mean`."""
    check_alike(logprobs, old_logprobs, sequence_ids)
    log_ratios = sequence_means(logprobs.detach() - old_logprobs, sequence_ids)[sequence_ids]
    # Against these, each token's ratio is its sequence's, and its gradient stays its own.
    shifted_logprobs = logprobs.detach() - log_ratios
    return ppo_clip(logprobs, shifted_logprobs, advantages, low=low, high=high)


def cispo(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor, *, low: float = 1.0, high: float = 4.0
) -> torch.Tensor:
    """CISPO's loss, which clips each token's weight to 1 - `low` to 1 + `high`, and so keeps every token's gradient."""
    check_alike(logprobs, old_logprobs, advantages)
    weights = _ratios(logprobs, old_logprobs).clamp(1 - low, 1 + high).detach()
    return -weights * advantages * logprobs


def kl_penalty(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, reference_logprobs: torch.Tensor, estimator: str = "k3"
) -> torch.Tensor:
    """Estimates each token's KL(policy || reference) as "k1", "k2" or "k3".

    With d = logprobs - reference_logprobs, these are d, d² / 2 and exp(-d) - 1 + d.
    Differentiating the bare estimate would give k1 no gradient on average, and k3 that of the opposite KL.
    So each is weighted by the ratio, in the way that makes its expected gradient this KL's.
    """
    check_alike(logprobs, old_logprobs, reference_logprobs)
    ratios = _ratios(logprobs, old_logprobs)
    gaps = logprobs - reference_logprobs
    if estimator == "k1":
        return ratios * gaps
    if estimator == "k2":
        return ratios.detach() * gaps**2 / 2
    if estimator == "k3":
        return ratios * (_ratios(reference_logprobs, logprobs) - 1 + gaps.clamp(min=-_MAX_LOG_RATIO))
    raise InstarError(f"the KL estimator must be 'k1', 'k2' or 'k3', not {estimator!r}")


def token_mean(losses: torch.Tensor, part: "MicroBatch") -> torch.Tensor:
    """Returns the micro-batch's share of a mean in which each of the batch's trainable tokens weighs the same."""
    check_alike(losses, part.token_ids)
    return losses.sum() / part.batch_tokens


def sequence_mean(losses: torch.Tensor, part: "MicroBatch") -> torch.Tensor:
    """Returns the micro-batch's share of a mean in which each of the batch's episodes weighs the same."""
    check_alike(losses, part.token_ids)
    return (losses / part.episode_tokens).sum() / part.batch_episodes


def _ratios(logprobs: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (logprobs - others).clamp(max=_MAX_LOG_RATIO).exp()


def check_alike(*tensors: torch.Tensor) -> None:
    """Refuses tensors of different shapes, which would broadcast into a wrong loss."""
    if len({tensor.shape for tensor in tensors}) > 1:
        shapes = " and ".join(str([*tensor.shape]) for tensor in tensors)
        raise InstarError(f"each of these needs an entry for each of the part's tokens, but they have {shapes}")
