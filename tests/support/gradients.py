"""The gradient of a batch through Instar's packing."""

import torch

from instar.algorithms import policy_loss


def gradient(policy, losses):
    """Returns the gradient of the losses' sum, as one vector over all trained parameters."""
    policy.model.zero_grad()
    for loss in losses:
        loss.backward()
    return torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in policy.parameters()])


def packed_losses(policy, batch, advantages, **packing):
    """Yields each micro-batch's policy gradient loss, with no off-policy correction."""
    for micro_batch in policy.pack(batch, **packing):
        logprobs = policy.logprobs(micro_batch)
        yield policy_loss(logprobs, micro_batch, advantages, torch.ones_like(logprobs))
