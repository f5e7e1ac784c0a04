"""The stock trainer: one loop over the public library."""

import dataclasses
import json
import logging
import math
import signal
import sys

import torch

import instar
from instar import ranks
from instar.algorithms import grpo, importance_weights, policy_loss
from instar.run.check import check
from instar.run.records import FINDINGS
from instar.tokens.chat import ChatFormat
from instar_protocol.actor import Placement
from instar_services.config import Config

log = logging.getLogger("instar.trainer")


def train(run: instar.Run, config: Config) -> None:
    data, rollout, settings = config.data, config.rollout, config.train
    prompts = instar.read_prompts(data.train, data.prompt_key, data.label_key)
    held_out = instar.read_prompts(data.eval, data.prompt_key, data.label_key) if data.eval else []
    policy = load_policy(config)
    adamw = instar.OffloadedAdamW if settings.offload_optimizer else torch.optim.AdamW
    optimizer = adamw(policy.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)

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

        norm = policy.step(optimizer, settings.max_grad_norm)
        run.log(grad_norm=norm, skipped=not math.isfinite(norm))
        if math.isfinite(norm):
            run.publish(policy)
        else:
            log.warning("step %d is skipped: its gradient is not finite", batch.step)
        if settings.checkpoint_every and batch.step % settings.checkpoint_every == 0:
            policy.save_checkpoint(run.dir / "checkpoints" / f"step-{batch.step}", optimizer)

    policy.save(run.dir / "final")
    evaluate()


def load_policy(config: Config) -> instar.Policy:
    settings = config.train
    policy = instar.Policy.load(
        config.model.name,
        dtype=config.model.dtype,
        device=config.model.device,
        loader=settings.loader,
        processor_args=config.model.processor_args,
        activation_checkpointing=settings.activation_checkpointing,
        tensor_parallel=settings.tensor_parallel,
        expert_parallel=settings.expert_parallel,
        context_parallel=settings.context_parallel,
    )
    if settings.freeze_router:
        policy.freeze_router()
    return policy


def serve(placement: Placement, config: Config) -> None:
    with _connect(placement, config) as run:
        train(run, config)


def serve_check(placement: Placement, config: Config) -> None:
    with _connect(placement, config) as run:
        findings = check(
            run,
            load_policy(config),
            ChatFormat.load(**config.model.chat_settings),
            config.rollout.temperature,
        )
    if ranks.rank() == 0:
        (run.dir / FINDINGS).write_text(json.dumps([dataclasses.asdict(finding) for finding in findings]))


def _connect(placement: Placement, config: Config) -> instar.Run:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, which closes the run
    torch.manual_seed(config.run.seed)
    ranks.join()
    if ranks.count() != config.train.ranks:
        raise instar.InstarError(
            f"train.ranks is {config.train.ranks}, but {ranks.count()} started: use `instar run`, or torchrun"
        )
    if ranks.rank():
        logging.getLogger("instar").setLevel(logging.ERROR)  # rank 0 says the same
    return instar.connect(
        placement.bus.url,
        name=placement.bus.run,
        dir=config.run.dir,
        token=placement.bus.token,
        seed=config.run.seed,
        engines=config.engine.replicas,
        host=placement.host,
        port=placement.port,
        timeout=max(1800, 2 * config.agent.timeout),
        consistency_tolerance=config.train.consistency_tolerance,
        routing_replay=config.train.routing_replay,
    )
