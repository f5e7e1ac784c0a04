"""From rewards to advantages. The estimators that take `group_ids` return an entry for each reward."""

from collections.abc import Callable

import torch


def grpo(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Each reward's distance from its group's mean, in sample deviations."""
    return _within_groups(rewards, group_ids, lambda r: (r - r.mean()) / (r.std() + 1e-8))


def dr_grpo(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Each reward less its group's mean."""
    return _within_groups(rewards, group_ids, lambda r: r - r.mean())


def rloo(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Each reward less the mean of the others in its group."""
    return _within_groups(rewards, group_ids, lambda r: r - (r.sum() - r) / (len(r) - 1))


def reinforce(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Rewards standardised over the whole batch, so one sample of each prompt is enough."""
    return grpo(rewards, torch.zeros_like(group_ids))


def reinforce_baseline(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Each reward less its group's mean, in the sample deviation of those differences over the batch."""
    centred = dr_grpo(rewards, group_ids)
    return centred / (centred.std() + 1e-8) if centred.any() else centred


def discounted_returns(rewards: torch.Tensor, episode_ids: torch.Tensor, gamma: float = 1.0) -> torch.Tensor:
    """Each reward plus the later ones of its episode, whose entries must be next to each other."""
    returns, episodes = rewards.tolist(), episode_ids.tolist()
    for index in reversed(range(len(returns) - 1)):
        if episodes[index] == episodes[index + 1]:
            returns[index] += gamma * returns[index + 1]
    return rewards.new_tensor(returns)


def gae(
    rewards: torch.Tensor, values: torch.Tensor, episode_ids: torch.Tensor, gamma: float = 1.0, lam: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advantages and value targets, with an entry for each token. Nothing is owed after an episode's last."""
    following = torch.zeros_like(values)
    following[:-1] = values[1:] * (episode_ids[1:] == episode_ids[:-1])
    advantages = discounted_returns(rewards + gamma * following - values, episode_ids, gamma * lam)
    return advantages, advantages + values


def on_policy_distill(logprobs: torch.Tensor, teacher_logprobs: torch.Tensor) -> torch.Tensor:
    """For each token, minus its estimate of the reverse KL from the teacher."""
    return teacher_logprobs - logprobs.detach()


def _within_groups(
    rewards: torch.Tensor, group_ids: torch.Tensor, estimate: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    advantages = torch.zeros(len(rewards), dtype=torch.float64, device=rewards.device)
    for group in group_ids.unique():
        members = group_ids == group
        values = rewards[members].double()
        if values.max() != values.min():  # equal rewards must give exactly 0, not rounding noise
            advantages[members] = estimate(values)
    return advantages.float()
