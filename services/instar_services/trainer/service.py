"""The trainer's process: joins its ranks and the run, and hands over to a training loop."""

import dataclasses
import json
import logging
import runpy
import signal
import sys
from pathlib import Path
from types import FrameType

import torch

import instar
from instar.records.run_files import FINDINGS
from instar.run.handover import hand_over
from instar.tokens.chat import ChatFormat
from instar.weights import ranks
from instar_protocol.actor import Placement
from instar_services.config import Config, run_arguments
from instar_services.launch.run_folder import mark_finished
from instar_services.trainer.loop import evaluate, train
from instar_services.trainer.setup import load_policy


def serve(placement: Placement, config: Config, job: str = "train") -> None:
    """Does the trainer's share of a job, which is "train", "eval" or "check". Every rank calls it."""
    _prepare_process(config)
    own_arguments = {"host": placement.host, "port": placement.port, "stall_timeout": config.train.stall_timeout}
    hand_over(run_arguments(config, placement.bus) | own_arguments)
    if job == "train" and config.train.loop:
        _run_script(config.train.loop)
        return
    with instar.connect() as run:
        if job == "train":
            train(run, config)
        elif job == "eval":
            _evaluate_loaded_weights(run, config)
        else:
            _check(run, config)
    if job == "train" and ranks.rank() == 0:
        mark_finished(run.dir, run.step, out_of_prompts=run.step < config.train.steps)


def _prepare_process(config: Config) -> None:
    """Seeds torch, joins the other ranks, and applies the limit on GPU memory."""
    signal.signal(signal.SIGTERM, _exit_on_signal)
    torch.manual_seed(config.run.seed)
    ranks.join()
    if ranks.count() != config.train.ranks:
        problem = f"train.ranks is {config.train.ranks}, but {ranks.count()} started"
        raise instar.InstarError(f"{problem}: use `instar run`, or torchrun")
    if config.train.gpu_memory_utilization and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(config.train.gpu_memory_utilization)
    if ranks.rank() != 0:
        logging.getLogger("instar").setLevel(logging.ERROR)  # rank 0 gives the same warnings


def _exit_on_signal(number: int, _: FrameType | None) -> None:
    """Exits by an exception, so that the stack unwinds and the run closes."""
    sys.exit(128 + number)


def _run_script(path: str) -> None:
    """Runs a user's loop in this process, as `python PATH` would."""
    sys.argv = [path]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(path, run_name="__main__")


def _evaluate_loaded_weights(run: instar.Run, config: Config) -> None:
    chat = ChatFormat.load(**config.model.chat_settings)
    run.use_loaded_weights(chat.tokenizer)
    evaluate(run, config)


def _check(run: instar.Run, config: Config) -> None:
    """Writes the findings to the run's folder, from where `instar check` prints them."""
    chat = ChatFormat.load(**config.model.chat_settings)
    findings = run.check(load_policy(config), chat, config.rollout.temperature)
    if ranks.rank() == 0:
        rows = [dataclasses.asdict(finding) for finding in findings]
        (run.dir / FINDINGS).write_text(json.dumps(rows))
