"""The stock trainer: one loop over the public library."""

import logging
import signal
import sys

import torch

import instar
from instar.algorithms import grpo, importance_weights, policy_loss
from instar_protocol.actor import Placement
from instar_services.config import Config

log = logging.getLogger("instar.trainer")


def train(run: instar.Run, config: Config) -> None:
    data, rollout, settings = config.data, config.rollout, config.train
    prompts = instar.read_prompts(data.train, data.prompt_key, data.label_key)
    held_out = instar.read_prompts(data.eval, data.prompt_key, data.label_key) if data.eval else []
    policy = instar.Policy.load(config.model.name, dtype=config.model.dtype, device=config.model.device)
    optimizer = torch.optim.AdamW(
        policy.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
    )

    def evaluate() -> None:
        if held_out:
            sampling = rollout.sampling(config.eval.temperature)
            run.evaluate(
                held_out,
                samples=config.eval.samples_per_prompt,
                sampling=sampling,
                max_length=rollout.max_length,
            )

    run.publish(policy)
    evaluate()
    for batch in run.batches(
        prompts,
        groups=rollout.groups_per_step,
        samples=rollout.samples_per_prompt,
        ahead=rollout.ahead,
        steps=settings.steps,
        sampling=rollout.sampling(),
        max_length=rollout.max_length,
        max_lag=settings.max_lag,
    ):
        if config.eval.every and batch.step > 1 and (batch.step - 1) % config.eval.every == 0:
            evaluate()  # the weights are still those of the step before

        advantages = grpo(batch.rewards, batch.group_ids)
        for part in policy.pack(batch, advantages != 0, max_tokens=settings.micro_batch_tokens):
            logprobs = policy.logprobs(part)
            weights = importance_weights(logprobs, part, cap=settings.ratio_cap, gate=settings.gate)
            policy_loss(logprobs, part, advantages, weights).backward()

        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), settings.max_grad_norm)
        run.log(grad_norm=float(norm), skipped=not norm.isfinite())
        if norm.isfinite():
            optimizer.step()
            run.publish(policy)
        else:
            log.warning("step %d is skipped: its gradient is not finite", batch.step)
        optimizer.zero_grad()

    policy.save(run.folder / "final")
    evaluate()


def serve(placement: Placement, config: Config) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, which closes the run
    torch.manual_seed(config.run.seed)
    with instar.connect(
        placement.bus.url,
        name=placement.bus.run,
        folder=config.run.dir,
        token=placement.bus.token,
        seed=config.run.seed,
        engines=config.engine.replicas,
        host=placement.host,
        port=placement.port,
        timeout=max(1800, 2 * config.agent.timeout),
        consistency_tolerance=config.train.consistency_tolerance,
    ) as run:
        train(run, config)
