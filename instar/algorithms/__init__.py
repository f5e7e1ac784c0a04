"""Advantages, off-policy correction and losses, as functions of tensors."""

from instar.algorithms.advantages import grpo
from instar.algorithms.correction import importance_weights
from instar.algorithms.losses import policy_loss

__all__ = ["grpo", "importance_weights", "policy_loss"]
