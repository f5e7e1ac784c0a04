"""The trainer service. Its stock loop uses the public library alone."""

import dataclasses
import json
import logging
import math
import runpy
import signal
import sys
from pathlib import Path

import torch

import instar
from instar import algorithms
from instar.data.user_files import load_function
from instar.records.run_files import FINDINGS
from instar.run import handle
from instar.run.check import check
from instar.tokens.chat import ChatFormat
from instar.weights import ranks
from instar_protocol.actor import Placement
from instar_services.config import Config, run_arguments
from instar_services.config.sources import evaluation_prompts, training_prompts
from instar_services.trainer.update import Learner, load_policy, make_optimizer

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


def serve(placement: Placement, config: Config, job: str = "train") -> None:
    _prepare(placement, config)
    if job == "train" and config.train.loop:
        sys.argv, sys.path[:0] = [config.train.loop], [str(Path(config.train.loop).parent)]
        runpy.run_path(config.train.loop, run_name="__main__")
        return
    with instar.connect() as run:
        if job == "train":
            train(run, config)
        elif job == "eval":
            run._leader.use_loaded_weights(ChatFormat.load(**config.model.chat_settings).tokenizer)
            evaluate(run, config)
        else:
            chat = ChatFormat.load(**config.model.chat_settings)
            findings = check(run, load_policy(config), chat, config.rollout.temperature)
            if ranks.rank() == 0:
                (run.dir / FINDINGS).write_text(json.dumps([*map(dataclasses.asdict, findings)]))


def convert_checkpoint(config: Config, checkpoint: Path, folder: Path) -> None:
    """Writes a run's sharded checkpoint as a Hugging Face model, in this one process and on the CPU."""
    config.model.device = "cpu"
    policy = load_policy(config)
    policy.load_checkpoint(checkpoint)
    policy.save(folder)


def _prepare(placement: Placement, config: Config) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, which closes the run
    torch.manual_seed(config.run.seed)
    ranks.join()
    if ranks.count() != config.train.ranks:
        problem = f"train.ranks is {config.train.ranks}, but {ranks.count()} started"
        raise instar.InstarError(f"{problem}: use `instar run`, or torchrun")
    if config.train.gpu_memory_utilization and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(config.train.gpu_memory_utilization)
    if ranks.rank():
        logging.getLogger("instar").setLevel(logging.ERROR)  # rank 0 says the same
    handle.preset.update(run_arguments(config, placement.bus), host=placement.host, port=placement.port)
