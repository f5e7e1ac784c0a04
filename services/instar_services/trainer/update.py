"""The stock trainer's update, over the public library. Copy this file to change the algorithm."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import instar
from instar import algorithms
from instar.data.user_files import load_function
from instar_services.config import Config
from instar_services.trainer.advantages import (
    Advantages,
    TrainingRun,
    estimate_advantages,
    load_estimator,
    over_all_shares,
)
from instar_services.trainer.setup import load_policy, make_optimizer

_MAX_SKIPPED_STEPS = 5  # in a row
_NO_CLIP = {"low": math.inf, "high": math.inf}


class PolicyLoss(Protocol):
    """Each argument and the result have an entry for each token of a micro-batch."""

    def __call__(
        self, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor, sequence_ids: torch.Tensor
    ) -> torch.Tensor: ...


@dataclass(frozen=True)
class Targets:
    """What stays fixed through a batch's updates. Log-probs have an entry for each of `batch.tokens()`."""

    advantages: Advantages
    keep: torch.Tensor  # for each episode, whether it can have a gradient
    old_logprobs: torch.Tensor | None  # None for a single update, whose own forward pass gives them
    reference_logprobs: torch.Tensor | None  # None without a KL term


class Learner:
    """Holds the policy and its optimizer, and trains them on one batch at a time."""

    def __init__(self, run: TrainingRun, config: Config) -> None:
        self._run = run
        self._train = config.train
        self._estimator = load_estimator(config.train.estimator)
        clip = {"low": config.train.clip_low, "high": config.train.clip_high, "dual": config.train.dual_clip}
        self._policy_loss = _load_policy_loss(config.train.loss, clip)
        is_users = ":" in config.train.loss
        self._unclipped_loss = None if is_users else _load_policy_loss(config.train.loss, _NO_CLIP)
        self._mean = getattr(algorithms, config.train.aggregation)
        self._skipped_steps = 0
        self._kl_scale = 1.0  # by which `train.kl_target` has changed `train.kl_coef` so far
        self.stateful = [self] if config.train.kl_target else []  # for `run.resume`
        self.policy = load_policy(config)
        self.optimizer = make_optimizer(self.policy, config, config.train.lr)
        # Under LoRA, the policy without its adapters is the reference.
        needs_reference = config.train.kl_coef and not config.lora.rank
        self._reference = load_policy(config, frozen=True) if needs_reference else None

    def learn(self, batch: instar.Batch) -> bool:
        """Makes the batch's updates and logs them. Returns whether any of them had a finite gradient."""
        train = self._train
        coefficients = {
            "loss": 1,
            "kl": self._kl_scale * train.kl_coef,
            "entropy": -train.entropy_coef,
            "value_loss": train.value_coef,
            "load_balance": train.load_balance_coef,
            "clipped_fraction": 0,  # only reported
        }
        lr = self._set_learning_rate(batch.step)
        if train.mask_cut_replies:
            batch.mask_cut_replies()
        targets = self._targets(batch)

        mean_terms = defaultdict[str, float](float, {"clipped_fraction": 0.0} if self._unclipped_loss else {})
        grad_norms = []
        group_numbers = torch.tensor(batch.share.group_numbers)[batch.group_ids] if batch.share else batch.group_ids
        minibatch_ids = group_numbers % train.minibatches
        for _ in range(train.epochs):
            for minibatch in range(train.minibatches):
                episodes = targets.keep & (minibatch_ids == minibatch)
                for micro_batch in self.policy.pack(batch, episodes, max_tokens=train.micro_batch_tokens):
                    terms = self._loss_terms(micro_batch, targets)
                    loss: Any = sum(coefficients[name] * term for name, term in terms.items())
                    (train.minibatches * loss).backward()  # each term was divided by the size of the whole batch
                    for name, term in terms.items():
                        mean_terms[name] += term.item() / train.epochs
                grad_norms.append(self.policy.step(self.optimizer, train.max_grad_norm))

        totals = {name: self.policy.total(value) for name, value in mean_terms.items()}
        if train.kl_target:
            self._run.log(kl_coef=coefficients["kl"])
            if math.isfinite(kl := totals.get("kl", math.nan)):
                episode_count = self.policy.total(len(batch.episodes)) if batch.share else len(batch.episodes)
                self._kl_scale *= algorithms.kl_factor(kl, train.kl_target, episode_count, train.kl_horizon)
        return self._report(lr, totals, grad_norms)

    def state_dict(self) -> dict[str, float]:
        """Returns what a checkpoint needs besides the policy and the optimizer."""
        return {"kl_scale": self._kl_scale}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Takes up a checkpoint's `state_dict`."""
        self._kl_scale = state["kl_scale"]

    def _loss_terms(self, micro_batch: instar.MicroBatch, targets: Targets) -> dict[str, torch.Tensor]:
        """Returns the micro-batch's share of each term of the loss, as scalars under their metrics' names."""
        train = self._train
        tokens = micro_batch.token_index
        scores = self.policy.forward(
            micro_batch, entropy=bool(train.entropy_coef), load_balance=bool(train.load_balance_coef)
        )
        old_logprobs = scores.logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs[tokens]

        correction = algorithms.off_policy_correction(
            old_logprobs,
            micro_batch.behaviour_logprobs,
            micro_batch.sequence_ids,
            level=train.correction_level,
            mode=train.correction_mode,
            bounds=train.ratio_bounds,
            gate=train.gate,
        )
        micro_batch.record(correction)
        weights = correction.weights

        advantages = targets.advantages.of(micro_batch, old_logprobs)
        losses = self._policy_loss(scores.logprobs, old_logprobs, advantages, micro_batch.sequence_ids)
        if not isinstance(losses, torch.Tensor) or losses.shape != old_logprobs.shape:  # a mean would broadcast
            raise instar.InstarError("train.loss must return a tensor with an entry for each token")

        terms = {"loss": weights * losses}
        if targets.reference_logprobs is not None:
            reference = targets.reference_logprobs[tokens]
            terms["kl"] = weights * algorithms.kl_penalty(scores.logprobs, old_logprobs, reference, train.kl_estimator)
        if scores.entropy is not None:
            terms["entropy"] = scores.entropy * (weights > 0)
        if scores.values is not None and targets.advantages.returns is not None:
            terms["value_loss"] = (scores.values - targets.advantages.returns[tokens]) ** 2 / 2
        if scores.load_balance is not None:
            terms["load_balance"] = scores.load_balance
        means = {name: self._mean(term, micro_batch) for name, term in terms.items()}

        if self._unclipped_loss:
            unclipped = self._unclipped_loss(scores.logprobs, old_logprobs, advantages, micro_batch.sequence_ids)
            means["clipped_fraction"] = (losses != unclipped).sum() / micro_batch.batch_tokens
        return means

    def _targets(self, batch: instar.Batch) -> Targets:
        """Scores the batch before its first update, with no more forward passes than the settings need."""
        train = self._train
        score = functools.partial(self.policy.score, batch, max_tokens=train.micro_batch_tokens)
        old = score() if train.estimator == "gae" else None
        values = old.values if old else None
        estimator = over_all_shares(self._estimator, self.policy, batch.share) if batch.share else self._estimator
        advantages = estimate_advantages(batch, train, estimator, values, self._run, self.policy.device)

        # An episode with no advantage is not forwarded, unless another term or a user's loss can give it a gradient.
        keep = advantages.nonzero_episodes
        if train.kl_coef or train.entropy_coef or train.load_balance_coef or ":" in train.loss:
            keep = torch.ones_like(keep)
        if old is None and train.epochs * train.minibatches > 1:
            old = score(keep)

        reference = None
        if self._reference:
            reference = self._reference.score(batch, max_tokens=train.micro_batch_tokens, replay=False)
        elif train.kl_coef:
            reference = score(base=True, replay=False)
        return Targets(advantages, keep, old.logprobs if old else None, reference.logprobs if reference else None)

    def _set_learning_rate(self, step: int) -> float:
        train = self._train
        factor = algorithms.lr_factor(step, train.steps, train.warmup_steps, train.lr_decay, train.lr_floor)
        for group in self.optimizer.param_groups:
            group["lr"] = factor * group["peak_lr"]
        return factor * train.lr

    def _report(self, lr: float, totals: dict[str, float], grad_norms: list[float]) -> bool:
        """Logs the step, and returns whether it made any update. Too many steps without one end the run."""
        skipped = sum(not math.isfinite(norm) for norm in grad_norms)
        self._run.log(**totals, lr=lr, grad_norm=sum(grad_norms) / len(grad_norms), skipped=skipped)
        updated = skipped < len(grad_norms)
        self._skipped_steps = 0 if updated else self._skipped_steps + 1
        if self._skipped_steps == _MAX_SKIPPED_STEPS:
            raise instar.InstarError(f"{_MAX_SKIPPED_STEPS} steps in a row had a gradient that is not finite")
        return updated


def _load_policy_loss(name: str, clip: Mapping[str, float | None]) -> PolicyLoss:
    """Returns the function that `train.loss` names, with those of the clip's settings that are not None."""
    given = {setting: value for setting, value in clip.items() if value is not None}
    is_users = ":" in name
    loss = load_function(name) if is_users else getattr(algorithms, name)
    if is_users or name == "gspo":
        return functools.partial(loss, **given)

    def token_by_token(
        logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor, sequence_ids: torch.Tensor
    ) -> torch.Tensor:
        return loss(logprobs, old_logprobs, advantages, **given)

    return token_by_token
