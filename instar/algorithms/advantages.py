"""From rewards to advantages, one for each episode."""

import torch


def grpo(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Each reward's distance from its group's mean, in sample deviations."""
    advantages = torch.zeros(len(rewards), dtype=torch.float64)
    for group in group_ids.unique():
        members = group_ids == group
        values = rewards[members].double()
        if values.max() > values.min():  # equal rewards must give exactly 0, not rounding noise
            advantages[members] = (values - values.mean()) / (values.std() + 1e-8)
    return advantages.float()
