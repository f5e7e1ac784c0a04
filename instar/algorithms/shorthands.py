"""Short forms for a plain loop. Unlike the rest of this package, they also record a micro-batch's metrics."""

from typing import TYPE_CHECKING

import torch

from instar.algorithms.correction import off_policy_correction
from instar.algorithms.losses import check_alike, token_mean
from instar_protocol.errors import InstarError

if TYPE_CHECKING:
    from instar.policy.micro_batch import MicroBatch


def importance_weights(
    logprobs: torch.Tensor,
    part: "MicroBatch",
    *,
    level: str = "token",
    mode: str = "truncate",
    bounds: tuple[float, float] = (0.5, 2.0),
    gate: tuple[float, float] = (0.5, 2.0),
) -> torch.Tensor:
    """Calls `off_policy_correction` on the micro-batch, then `part.record`, and returns the weights [tokens]."""
    correction = off_policy_correction(
        logprobs, part.behaviour_logprobs, part.sequence_ids, level=level, mode=mode, bounds=bounds, gate=gate
    )
    part.record(correction)
    return correction.weights


def policy_loss(
    logprobs: torch.Tensor, part: "MicroBatch", advantages: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns the micro-batch's share of the policy gradient's loss, a mean over the batch's trainable tokens.

    `advantages` has an entry for each episode of the batch. `weights` [tokens] defaults to `importance_weights`.
    """
    if weights is None:
        weights = importance_weights(logprobs, part)
    episodes = part.batch_episodes if part.share_episodes is None else part.share_episodes
    if advantages.shape != (episodes,):  # another shape would index or broadcast without complaint
        raise InstarError(f"advantages have shape {[*advantages.shape]} for {episodes} episodes")
    check_alike(logprobs, weights)
    token_advantages = advantages.to(logprobs)[part.episode_ids]
    return token_mean(-weights * token_advantages * logprobs, part)
