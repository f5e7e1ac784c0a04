"""The trainer's process: joins its ranks and the run, and hands over to a training loop."""

import dataclasses
import json
import logging
import runpy
import signal
import sys
from pathlib import Path

import torch

import instar
from instar.records.run_files import FINDINGS
from instar.run import handle
from instar.run.check import check
from instar.tokens.chat import ChatFormat
from instar.weights import ranks
from instar_protocol.actor import Placement
from instar_services.config import Config, run_arguments
from instar_services.trainer.loop import evaluate, train
from instar_services.trainer.setup import load_policy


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
