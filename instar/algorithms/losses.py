"""Losses of one part. Those of a batch's parts add up to the batch's loss, however it was cut."""

import torch

from instar.algorithms.correction import importance_weights
from instar.policy.packing import Part
from instar_protocol.errors import InstarError


def policy_loss(
    logprobs: torch.Tensor, part: Part, advantages: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """The policy gradient, as a mean over the batch's trainable tokens.

    `advantages` has an entry for each episode of the batch. `weights` defaults to `importance_weights`.
    """
    if weights is None:
        weights = importance_weights(logprobs, part)
    if advantages.shape != (part.batch_episodes,):  # another shape would index or broadcast without complaint
        raise InstarError(f"advantages have shape {[*advantages.shape]} for {part.batch_episodes} episodes")
    if not weights.shape == logprobs.shape == part.token_ids.shape:
        raise InstarError(
            f"log-probs and weights need an entry for each of the part's {len(part.token_ids)} tokens"
        )
    return -(weights * advantages.to(logprobs)[part.episode_ids] * logprobs).sum() / part.batch_tokens
