"""The gradient of a batch through Instar's packing."""

import torch

from instar.algorithms import policy_loss


def gradient(policy, losses):
    policy.model.zero_grad()
    for loss in losses:
        loss.backward()
    return torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in policy.parameters()])


def packed_losses(policy, batch, advantages, **packing):
    for part in policy.pack(batch, **packing):
        scored = policy.logprobs(part)
        yield policy_loss(scored, part, advantages, torch.ones_like(scored))
