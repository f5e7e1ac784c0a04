"""Advantages, off-policy correction, losses and schedules, as functions of tensors."""

from instar.algorithms.advantages import (
    discounted_returns,
    dr_grpo,
    gae,
    grpo,
    on_policy_distill,
    reinforce,
    reinforce_baseline,
    rloo,
)
from instar.algorithms.correction import Correction, off_policy_correction
from instar.algorithms.filters import has_varied_scores
from instar.algorithms.losses import cispo, gspo, kl_penalty, ppo_clip, sequence_mean, token_mean
from instar.algorithms.schedules import kl_factor, lr_factor
from instar.algorithms.shorthands import importance_weights, policy_loss

__all__ = [
    "Correction",
    "cispo",
    "discounted_returns",
    "dr_grpo",
    "gae",
    "grpo",
    "gspo",
    "has_varied_scores",
    "importance_weights",
    "kl_factor",
    "kl_penalty",
    "lr_factor",
    "off_policy_correction",
    "on_policy_distill",
    "policy_loss",
    "ppo_clip",
    "reinforce",
    "reinforce_baseline",
    "rloo",
    "sequence_mean",
    "token_mean",
]
