"""The stock training loop. It uses the public library alone, so it is also a loop to copy."""

import logging
import math

import instar
from instar import algorithms
from instar.data.user_files import load_function
from instar.weights import ranks
from instar_services.config import Config
from instar_services.config.sources import evaluation_prompts, training_prompts
from instar_services.trainer.setup import make_optimizer
from instar_services.trainer.update import Learner

log = logging.getLogger("instar.trainer")


def train(run: instar.Run, config: Config) -> None:
    rollout, settings = config.rollout, config.train
    prompts = training_prompts(config) if ranks.rank() == 0 else instar.Mix([])
    keep = {"none": None, "varied_scores": algorithms.has_varied_scores}.get(rollout.filter)
    keep = load_function(rollout.filter) if ":" in rollout.filter else keep
    learner = Learner(run, config)
    policy = learner.policy

    every, kept = settings.checkpoint_every, settings.keep_checkpoints
    resumed = run.resume(policy, learner.optimizer, checkpoint_every=every, keep=kept)
    if config.sft.data and not resumed:
        warm_start(run, policy, config)
    if config.needs_engines:
        run.publish(policy)
    if not resumed and settings.steps:
        evaluate(run, config)
    for batch in run.batches(
        prompts,
        groups=rollout.groups_per_step,
        samples=rollout.samples_per_prompt,
        ahead=rollout.ahead,
        steps=settings.steps,
        sampling=rollout.sampling(),
        max_length=rollout.max_length,
        max_lag=settings.max_lag,
        keep=keep,
    ):
        if config.eval.every and batch.step > 1 and (batch.step - 1) % config.eval.every == 0:
            evaluate(run, config)  # the weights are still those of the step before
        if learner.learn(batch):
            run.publish(policy)
        else:
            log.warning("step %d is skipped: its gradient is not finite", batch.step)

    evaluate(run, config)
    policy.save(run.dir / "final", replace=True)


def warm_start(run: instar.Run, policy: instar.Policy, config: Config) -> None:
    sft, settings = config.sft, config.train
    chats, optimizer = (instar.read_prompts(sft.data or "", sft.messages_key), make_optimizer(policy, config, sft.lr))
    limit, seed = config.rollout.max_length, config.run.seed
    todo = instar.supervised_batches(chats, policy, size=sft.batch_size, epochs=sft.epochs, seed=seed, max_length=limit)
    for batch in todo:
        total = 0.0
        for part in policy.pack(batch, max_tokens=settings.micro_batch_tokens):
            loss = algorithms.token_mean(-policy.logprobs(part), part)
            loss.backward()
            total += float(loss.detach())
        if not math.isfinite(policy.step(optimizer, settings.max_grad_norm)):
            log.warning("supervised step %d is skipped: its gradient is not finite", batch.step)
        run.log(sft_step=batch.step, sft_loss=policy.total(total))


def evaluate(run: instar.Run, config: Config) -> None:
    if config.data.eval:
        run.evaluate(
            evaluation_prompts(config),
            samples=config.eval.samples_per_prompt,
            sampling=config.rollout.sampling(config.eval.temperature),
            max_length=config.rollout.max_length,
            teacher=config.train.distills,
        )
