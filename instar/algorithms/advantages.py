"""From rewards to advantages.

An estimator takes `rewards` and `group_ids`, each of shape [episodes], and returns float32 advantages of that shape.
CONTRIBUTING.md says how to add one.
"""

from collections.abc import Callable

import torch

_EPSILON = 1e-8


def grpo(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """GRPO: each reward minus its group's mean, over the group's sample standard deviation."""
    return _within_groups(rewards, group_ids, lambda r: (r - r.mean()) / (r.std() + _EPSILON))


def dr_grpo(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Dr. GRPO: each reward minus its group's mean."""
    return _within_groups(rewards, group_ids, lambda r: r - r.mean())


def rloo(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """RLOO: each reward minus the mean of the other rewards in its group."""
    return _within_groups(rewards, group_ids, lambda r: r - (r.sum() - r) / (len(r) - 1))


def reinforce(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Each reward minus the batch's mean, over the batch's sample standard deviation.

    Groups play no role, so one sample of each prompt is enough.
    """
    return grpo(rewards, torch.zeros_like(group_ids))


def reinforce_baseline(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Each reward minus its group's mean, over the sample standard deviation of those differences in the batch."""
    centred = dr_grpo(rewards, group_ids)
    return centred / (centred.std() + _EPSILON) if centred.any() else centred


def discounted_returns(rewards: torch.Tensor, episode_ids: torch.Tensor, gamma: float = 1.0) -> torch.Tensor:
    """Adds to each reward the later rewards of its episode, discounted by `gamma`.

    Arguments and result have an entry for each turn or token. An episode's entries must be adjacent, in order of time.
    """
    returns = rewards.tolist()
    episodes = episode_ids.tolist()
    for index in reversed(range(len(returns) - 1)):
        if episodes[index] == episodes[index + 1]:
            returns[index] += gamma * returns[index + 1]
    return rewards.new_tensor(returns)


def gae(
    rewards: torch.Tensor, values: torch.Tensor, episode_ids: torch.Tensor, gamma: float = 1.0, lam: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Generalised advantage estimation. Returns the advantages, and the targets for the values.

    All have shape [tokens], ordered as for `discounted_returns`. The value after an episode's last token is 0.
    """
    next_values = torch.zeros_like(values)
    next_values[:-1] = values[1:] * (episode_ids[1:] == episode_ids[:-1])
    td_errors = rewards + gamma * next_values - values
    advantages = discounted_returns(td_errors, episode_ids, gamma * lam)
    return advantages, advantages + values


def on_policy_distill(logprobs: torch.Tensor, teacher_logprobs: torch.Tensor) -> torch.Tensor:
    """On-policy distillation: each token's advantage is the teacher's log-prob minus the policy's. All are [tokens].

    That is the negative of the token's estimate of the reverse KL from the teacher.
    """
    return teacher_logprobs - logprobs.detach()


def _within_groups(
    rewards: torch.Tensor, group_ids: torch.Tensor, estimate: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Applies `estimate` to each group's rewards, in float64."""
    advantages = torch.zeros(len(rewards), dtype=torch.float64, device=rewards.device)
    _, sizes = group_ids.unique(return_counts=True)
    for members in group_ids.argsort(stable=True).split(sizes.tolist()):
        values = rewards[members].double()
        if values.max() != values.min():  # equal rewards must give exactly 0, not rounding noise
            advantages[members] = estimate(values)
    return advantages.float()
