"""Losses with an entry for each token, and the means that make a part's share of its batch's loss.

`old_logprobs` are the trainer's own, from before the batch's first update. With one update for each batch
they are `logprobs.detach()`, and then every policy loss here has the gradient of `policy_loss`.
"""

import torch

from instar.algorithms.correction import importance_weights, sequence_means
from instar.policy.packing import MicroBatch
from instar_protocol.errors import InstarError

_MAX_LOG_RATIO = 20.0  # beyond it exp() soon overflows, and a clipped token's gradient would be 0 times inf


def policy_loss(
    logprobs: torch.Tensor, part: MicroBatch, advantages: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """The policy gradient, as a mean over the batch's trainable tokens.

    `advantages` has an entry for each episode of the batch. `weights` defaults to `importance_weights`.
    """
    if weights is None:
        weights = importance_weights(logprobs, part)
    if advantages.shape != (part.batch_episodes,):  # another shape would index or broadcast without complaint
        raise InstarError(f"advantages have shape {[*advantages.shape]} for {part.batch_episodes} episodes")
    _check_alike(logprobs, weights)
    return token_mean(-weights * advantages.to(logprobs)[part.episode_ids] * logprobs, part)


def ppo_clip(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    low: float = 0.2,
    high: float = 0.2,
    dual: float | None = None,
) -> torch.Tensor:
    """No gain from a ratio outside 1 - low to 1 + high. Under a negative advantage, none above `dual`."""
    _check_alike(logprobs, old_logprobs, advantages)
    ratios = _ratios(logprobs, old_logprobs)
    losses = torch.maximum(-advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high))
    return losses if dual is None else torch.where(advantages < 0, losses.minimum(-advantages * dual), losses)


def gspo(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    sequence_ids: torch.Tensor,
    *,
    low: float = 3e-4,
    high: float = 4e-4,
) -> torch.Tensor:
    """PPO's clip on each sequence's geometric mean ratio. The paper takes its `sequence_mean`."""
    _check_alike(logprobs, old_logprobs, sequence_ids)
    log_ratios = sequence_means(logprobs.detach() - old_logprobs, sequence_ids)[sequence_ids]
    return ppo_clip(logprobs, logprobs.detach() - log_ratios, advantages, low=low, high=high)


def cispo(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor, *, low: float = 1.0, high: float = 4.0
) -> torch.Tensor:
    """Clips each token's weight to 1 - low to 1 + high, and so keeps a gradient for all."""
    _check_alike(logprobs, old_logprobs, advantages)
    return -_ratios(logprobs, old_logprobs).clamp(1 - low, 1 + high).detach() * advantages * logprobs


def kl_penalty(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, reference_logprobs: torch.Tensor, estimator: str = "k3"
) -> torch.Tensor:
    """Estimates each token's KL(policy || reference) as "k1", "k2" or "k3".

    Differentiating the bare estimate would give k1 no gradient on average, and k3 that of the opposite KL.
    So each is weighted by the ratio, in the way that makes its expected gradient this KL's.
    """
    _check_alike(logprobs, old_logprobs, reference_logprobs)
    ratios, gaps = _ratios(logprobs, old_logprobs), logprobs - reference_logprobs
    if estimator == "k1":
        return ratios * gaps
    if estimator == "k2":
        return ratios.detach() * gaps**2 / 2
    if estimator == "k3":
        return ratios * (_ratios(reference_logprobs, logprobs) - 1 + gaps.clamp(min=-_MAX_LOG_RATIO))
    raise InstarError(f"the KL estimator must be 'k1', 'k2' or 'k3', not {estimator!r}")


def token_mean(losses: torch.Tensor, part: MicroBatch) -> torch.Tensor:
    """Each of the batch's tokens weighs the same."""
    _check_alike(losses, part.token_ids)
    return losses.sum() / part.batch_tokens


def sequence_mean(losses: torch.Tensor, part: MicroBatch) -> torch.Tensor:
    """Each of the batch's episodes weighs the same, however many tokens and segments it has."""
    _check_alike(losses, part.token_ids)
    return (losses / part.episode_tokens).sum() / part.batch_episodes


def _ratios(logprobs: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (logprobs - others).clamp(max=_MAX_LOG_RATIO).exp()


def _check_alike(*tensors: torch.Tensor) -> None:
    if len({tensor.shape for tensor in tensors}) > 1:
        shapes = " and ".join(str([*tensor.shape]) for tensor in tensors)
        raise InstarError(f"each of these needs an entry for each of the part's tokens, but they have {shapes}")
