"""From a batch's rewards to an advantage for each token, in the way that `train.estimator` names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

import instar
from instar import algorithms
from instar.data.user_files import load_function
from instar_services.config.schema import TrainConfig

Estimator = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # from rewards and their group ids to advantages


class TrainingRun(Protocol):
    """What an update needs of an `instar.Run`."""

    def log(self, **values: float) -> None:
        """Adds numbers to the step's metrics."""

    def teacher_logprobs(self, batch: instar.Batch) -> torch.Tensor:
        """Returns the frozen model's log-prob for each of `batch.tokens()`."""


@dataclass(frozen=True)
class Advantages:
    """A batch's advantages. But for the first field, each has an entry for each of `batch.tokens()`."""

    nonzero_episodes: torch.Tensor  # for each episode, false if its advantages are known to be all 0
    by_token: torch.Tensor | None = None
    teacher_logprobs: torch.Tensor | None = None  # in place of `by_token`, for distillation
    returns: torch.Tensor | None = None  # the value head's targets, for GAE

    def of(self, micro_batch: instar.MicroBatch, old_logprobs: torch.Tensor) -> torch.Tensor:
        """Returns the advantage of each of the micro-batch's tokens."""
        if self.teacher_logprobs is not None:
            return algorithms.on_policy_distill(old_logprobs, self.teacher_logprobs[micro_batch.token_index])
        assert self.by_token is not None
        return self.by_token[micro_batch.token_index]


def load_estimator(name: str) -> Estimator:
    """Returns a function of `instar.algorithms`, or a user's from `file.py:name`."""
    return load_function(name) if ":" in name else getattr(algorithms, name)


def over_all_shares(estimator: Estimator, policy: instar.Policy, share: instar.BatchShare) -> Estimator:
    """Shows an estimator the whole batch's rewards, and returns those of its advantages that are this rank's."""
    if estimator in (algorithms.grpo, algorithms.dr_grpo, algorithms.rloo):  # which look at one group at a time
        return estimator

    def estimate(rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
        distinct_ids, own_ids = group_ids.unique(return_inverse=True)
        first_id = sum(policy.gather(len(distinct_ids))[: share.index])
        all_rewards, all_ids = zip(*policy.gather((rewards, first_id + own_ids)), strict=True)
        advantages = _checked(estimator, torch.cat(all_rewards), torch.cat(all_ids))
        return advantages.split([len(each) for each in all_rewards])[share.index]

    return estimate


def estimate_advantages(
    batch: instar.Batch,
    train: TrainConfig,
    estimator: Estimator,
    values: torch.Tensor | None,
    run: TrainingRun,
    device: torch.device,
) -> Advantages:
    """Returns the batch's advantages on `device`. Only GAE has `values`: the value head's, for each token."""
    tokens = batch.tokens()
    all_episodes = torch.ones(len(batch.episodes), dtype=torch.bool)

    if train.distills:
        teacher_logprobs = run.teacher_logprobs(batch)
        run.log(reverse_kl=float((tokens.behaviour_logprobs - teacher_logprobs.cpu()).mean()))
        return Advantages(all_episodes, teacher_logprobs=teacher_logprobs)

    if values is not None:
        by_time = tokens.turn_ids.argsort(stable=True)  # an episode's segments need not be in the order of time
        advantages, returns = algorithms.gae(
            tokens.rewards[by_time], values.cpu()[by_time], tokens.episode_ids[by_time], train.gamma, train.gae_lambda
        )
        by_position = by_time.argsort()
        return Advantages(
            all_episodes, by_token=advantages[by_position].float().to(device), returns=returns[by_position].to(device)
        )

    if train.per_turn:
        by_token = _turn_advantages(batch, estimator, train.gamma)[tokens.turn_ids]
    else:
        by_token = _checked(estimator, batch.rewards, batch.group_ids)[tokens.episode_ids]
    nonzero_episodes = torch.isin(torch.arange(len(batch.episodes)), tokens.episode_ids[by_token != 0])
    return Advantages(nonzero_episodes, by_token=by_token.float().to(device))


def _turn_advantages(batch: instar.Batch, estimator: Estimator, gamma: float) -> torch.Tensor:
    """Compares each turn's discounted return with that of the same turn in its group's other episodes."""
    turns = batch.turns()
    returns = algorithms.discounted_returns(turns.rewards, turns.episode_ids, gamma)
    peer_ids = batch.group_ids[turns.episode_ids] * len(returns) + turns.numbers  # one for each group and number
    return _checked(estimator, returns, peer_ids)


def _checked(estimator: Estimator, rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
    """Calls the estimator, which may be a user's, and refuses a result that would spoil the gradient."""
    advantages = estimator(rewards, group_ids)
    if not isinstance(advantages, torch.Tensor) or advantages.shape != rewards.shape:
        raise instar.InstarError("train.estimator must return a tensor with an entry for each reward")
    if not advantages.isfinite().all():
        raise instar.InstarError(f"train.estimator gave advantages that are not finite for {rewards.tolist()}")
    return advantages
