"""The stock trainer's update: the config's choice of estimator, loss and terms, over the public library."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

import instar
from instar import algorithms
from instar.data.user_files import load_function
from instar_services.config import Config
from instar_services.trainer.setup import load_policy, make_optimizer

_MAX_SKIPPED_STEPS = 5
# From a part and its old log-probs to an advantage for each of its tokens.
Advantages = Callable[[instar.MicroBatch, torch.Tensor], torch.Tensor]


class Learner:
    def __init__(self, run: instar.Run, config: Config) -> None:
        train = self._train = config.train
        self._run = run
        self._skipped_steps = 0
        self._estimator = _function(train.estimator)
        self._loss = _loss(config)
        self._mean = getattr(algorithms, train.aggregation)
        self.policy = load_policy(config)
        self.optimizer = make_optimizer(self.policy, config, train.lr)
        self._reference = load_policy(config, frozen=True) if train.kl_coef and not config.lora.rank else None

    def learn(self, batch: instar.Batch) -> bool:
        """Makes the batch's updates and logs them. Returns whether any had a finite gradient."""
        train, policy = self._train, self.policy
        factor = algorithms.lr_factor(batch.step, train.steps, train.warmup_steps, train.lr_decay, train.lr_floor)
        for group in self.optimizer.param_groups:
            group["lr"] = factor * group["peak_lr"]

        score = functools.partial(policy.score, batch, max_tokens=train.micro_batch_tokens)
        before = score() if train.estimator == "gae" else None
        advantages, keep, returns = self._advantages(batch, before)
        keep |= bool(train.kl_coef or train.entropy_coef)
        updates = train.epochs * train.minibatches
        before = before or (score(keep) if updates > 1 else None)
        reference = None
        if self._reference:
            reference = self._reference.score(batch, max_tokens=train.micro_batch_tokens, replay=False)
        elif train.kl_coef:
            reference = score(base=True, replay=False)

        norms, sums = [], defaultdict[str, float](float)
        coefficients = {"loss": 1, "kl": train.kl_coef, "entropy": -train.entropy_coef, "value_loss": train.value_coef}
        for _, share in itertools.product(range(train.epochs), range(train.minibatches)):
            chosen = keep & (batch.group_ids % train.minibatches == share)
            for part in policy.pack(batch, chosen, max_tokens=train.micro_batch_tokens):
                now, index = policy.forward(part, entropy=bool(train.entropy_coef)), part.token_index
                old = before.logprobs[index] if before else now.logprobs.detach()
                weights = algorithms.importance_weights(
                    old,
                    part,
                    level=train.correction_level,
                    mode=train.correction_mode,
                    bounds=train.ratio_bounds,
                    gate=train.gate,
                )
                losses = self._loss(now.logprobs, old, advantages(part, old), part.sequence_ids)
                if not isinstance(losses, torch.Tensor) or losses.shape != old.shape:  # a mean would broadcast
                    raise instar.InstarError("train.loss must return a tensor with an entry for each token")
                terms = {"loss": weights * losses}
                if reference:
                    penalty = algorithms.kl_penalty(now.logprobs, old, reference.logprobs[index], train.kl_estimator)
                    terms["kl"] = weights * penalty
                if now.entropy is not None:
                    terms["entropy"] = now.entropy * (weights > 0)
                if now.values is not None and returns is not None:
                    terms["value_loss"] = (now.values - returns[index]) ** 2 / 2
                means = {name: self._mean(term, part) for name, term in terms.items()}
                loss: Any = sum(coefficients[name] * mean for name, mean in means.items())
                (train.minibatches * loss).backward()  # the means divide by the size of the whole batch
                for name, mean in means.items():
                    sums[name] += float(mean.detach()) / train.epochs
            norms.append(policy.step(self.optimizer, train.max_grad_norm))

        skipped = sum(not math.isfinite(norm) for norm in norms)
        totals = {name: policy.total(value) for name, value in sums.items()}
        self._run.log(**totals, lr=factor * train.lr, grad_norm=sum(norms) / updates, skipped=skipped)
        self._skipped_steps = self._skipped_steps + 1 if skipped == updates else 0
        if self._skipped_steps == _MAX_SKIPPED_STEPS:
            raise instar.InstarError(f"{_MAX_SKIPPED_STEPS} steps in a row had a gradient that is not finite")
        return skipped < updates

    def _advantages(
        self, batch: instar.Batch, before: instar.Scores | None
    ) -> tuple[Advantages, torch.Tensor, torch.Tensor | None]:
        """Also which episodes have a gradient, and the value head's targets."""
        train, tokens, device = self._train, batch.tokens(), self.policy.device
        keep, returns = torch.ones(len(batch.episodes), dtype=torch.bool), None
        if train.estimator == "on_policy_distill":
            teacher = self._run.teacher_logprobs(batch)
            self._run.log(reverse_kl=float((tokens.behaviour_logprobs - teacher.cpu()).mean()))
            return lambda part, old: algorithms.on_policy_distill(old, teacher[part.token_index]), keep, None
        if before and before.values is not None:
            order = tokens.turn_ids.argsort(stable=True)  # in time, which an episode's segments need not follow
            rewards, estimates = tokens.rewards[order], before.values.cpu()[order]
            pair = algorithms.gae(rewards, estimates, tokens.episode_ids[order], train.gamma, train.gae_lambda)
            values, returns = pair[0][order.argsort()], pair[1][order.argsort()].to(device)
        else:
            if train.per_turn:  # a turn is compared with the same turn of its group's other episodes
                turns = batch.turns()
                to_go = algorithms.discounted_returns(turns.rewards, turns.episode_ids, train.gamma)
                peers = batch.group_ids[turns.episode_ids] * len(to_go) + turns.numbers
                values = self._estimate(to_go, peers)[tokens.turn_ids]
            else:
                values = self._estimate(batch.rewards, batch.group_ids)[tokens.episode_ids]
            if ":" not in train.loss:  # a user's loss may have a gradient where the advantage is 0
                keep = torch.isin(torch.arange(len(keep)), tokens.episode_ids[values != 0])
        values = values.float().to(device)
        return lambda part, _: values[part.token_index], keep, returns

    def _estimate(self, rewards: torch.Tensor, group_ids: torch.Tensor) -> torch.Tensor:
        advantages = self._estimator(rewards, group_ids)
        if not isinstance(advantages, torch.Tensor) or advantages.shape != rewards.shape:
            raise instar.InstarError("train.estimator must return a tensor with an entry for each reward")
        if not advantages.isfinite().all():
            raise instar.InstarError(f"train.estimator gave advantages that are not finite for {rewards.tolist()}")
        return advantages


def _function(name: str) -> Callable[..., Any]:
    return load_function(name) if ":" in name else getattr(algorithms, name)


def _loss(config: Config) -> Callable[..., torch.Tensor]:
    train, loss = config.train, _function(config.train.loss)
    settings = {"low": train.clip_low, "high": train.clip_high, "dual": train.dual_clip}
    given = {name: value for name, value in settings.items() if value is not None}
    if ":" in train.loss or train.loss == "gspo":
        return functools.partial(loss, **given)
    return lambda logprobs, old, advantages, _: loss(logprobs, old, advantages, **given)
