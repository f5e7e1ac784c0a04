"""The stock training loop. Each step's update is in update.py."""

import logging
import math
from collections.abc import Callable

import instar
from instar import algorithms
from instar.data.user_files import load_function
from instar.weights import ranks
from instar_services.config import Config
from instar_services.config.sources import evaluation_prompts, training_prompts
from instar_services.trainer.best import BestModel
from instar_services.trainer.setup import make_optimizer
from instar_services.trainer.update import Learner

log = logging.getLogger("instar.trainer")

_MIN_RANKS_FOR_SHARES = 16
_MIN_GROUPS_IN_A_SHARE = 2  # for each minibatch


def train(run: instar.Run, config: Config) -> None:
    """Trains for `train.steps` steps, from the latest checkpoint if there is one, and saves `final/`."""
    data = config.data
    rollout = config.rollout
    settings = config.train
    prompts = training_prompts(config) if ranks.rank() == 0 else instar.Mix([])  # only rank 0's prompts count
    keep = _load_filter(rollout.filter)
    learner = Learner(run, config)
    policy = learner.policy

    resumed = run.resume(
        policy,
        learner.optimizer,
        *learner.stateful,
        checkpoint_every=settings.checkpoint_every,
        keep=settings.keep_checkpoints,
    )
    best = BestModel(run, config) if config.eval.keep_best else None

    def evaluate_and_keep() -> None:
        evaluate(run, config)
        if best:
            best.offer(policy)

    if config.sft.data and not resumed:
        warm_start(run, policy, config)
    if config.needs_engines:
        run.publish(policy)
    if not resumed and settings.steps:
        evaluate_and_keep()

    batches = run.batches(
        prompts,
        groups=rollout.groups_per_step,
        samples=rollout.samples_per_prompt,
        ahead=rollout.ahead,
        steps=settings.steps,
        sampling=rollout.sampling(),
        max_length=rollout.max_length,
        max_lag=settings.max_lag,
        keep=keep,
        curriculum=instar.Curriculum(data.rest_after, data.rest_for) if data.rest_after else None,
        shares=_uses_shares(config, policy.backbone.data_ranks),
        minibatches=settings.minibatches,
    )
    for batch in batches:
        finished_steps = batch.step - 1
        if config.eval.every and finished_steps and finished_steps % config.eval.every == 0:
            evaluate_and_keep()
        if learner.learn(batch):
            run.publish(policy)
        else:
            log.warning("step %d is skipped: its gradient is not finite", batch.step)

    evaluate_and_keep()
    policy.save(run.dir / "final", replace=True)


def warm_start(run: instar.Run, policy: instar.Policy, config: Config) -> None:
    """Fine-tunes the policy on the assistant turns of `sft.data`."""
    sft = config.sft
    settings = config.train
    chats = instar.read_prompts(sft.data or "", sft.messages_key)
    optimizer = make_optimizer(policy, config, sft.lr)
    batches = instar.supervised_batches(
        chats,
        policy,
        size=sft.batch_size,
        epochs=sft.epochs,
        seed=config.run.seed,
        max_length=config.rollout.max_length,
    )
    for batch in batches:
        total = 0.0
        for micro_batch in policy.pack(batch, max_tokens=settings.micro_batch_tokens):
            loss = algorithms.token_mean(-policy.logprobs(micro_batch), micro_batch)
            loss.backward()
            total += float(loss.detach())
        if not math.isfinite(policy.step(optimizer, settings.max_grad_norm)):
            log.warning("supervised step %d is skipped: its gradient is not finite", batch.step)
        run.log(sft_step=batch.step, sft_loss=policy.total(total))


def evaluate(run: instar.Run, config: Config) -> None:
    """Scores the published weights on the held-out prompts, if the config has any."""
    if config.evaluates:
        run.evaluate(
            evaluation_prompts(config),
            samples=config.eval.samples_per_prompt,
            sampling=config.rollout.sampling(config.eval.temperature),
            max_length=config.rollout.max_length,
            teacher=config.train.distills,
        )


def _uses_shares(config: Config, data_ranks: int) -> bool:
    """Shares spare rank 0, but only a whole batch can be cut evenly among ranks that have few groups each."""
    if config.train.shares is not None:
        return config.train.shares
    has_enough_groups = config.rollout.groups_per_step >= _MIN_GROUPS_IN_A_SHARE * config.train.minibatches * data_ranks
    return data_ranks >= _MIN_RANKS_FOR_SHARES and has_enough_groups and not config.train.distills


def _load_filter(name: str) -> Callable[[instar.Group], bool] | None:
    if ":" in name:
        return load_function(name)
    return algorithms.has_varied_scores if name == "varied_scores" else None
