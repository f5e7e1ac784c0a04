"""A new estimator: train.estimator=estimator.py:above_median"""

import torch


def above_median(rewards, group_ids):
    advantages = torch.zeros_like(rewards)
    for group in group_ids.unique():
        members = group_ids == group
        advantages[members] = (rewards[members] - rewards[members].quantile(0.5)).sign()
    return advantages
