"""A run's checkpoints: the policy's own, plus all that it takes to go on as if the run had not stopped."""

import io
import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from instar.records import run_files
from instar.run.crew import Crew
from instar.run.tasks import Cursor
from instar.weights import ranks
from instar_protocol.codec import decode
from instar_protocol.errors import InstarError
from instar_protocol.messages import Task

_PROGRESS, _STATES = "run.msgpack", "states.pt"


@dataclass(frozen=True)
class Schedule:
    every: int
    keep: int


class Progress(msgspec.Struct):
    step: int
    version: int
    sizes: dict[str, int]  # of the run's records, which are cut back to them
    cursor: Cursor
    outstanding: list[bytes]  # the tasks that no step had taken, each as a message

    def tasks(self) -> list[Task]:
        return [task for task in map(decode, self.outstanding) if isinstance(task, Task)]


def save(crew: Crew, folder: Path, progress: Progress, keep: int) -> None:
    """Every rank must call."""
    _, keys, *position = np.random.get_state()
    generators = {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if crew.policy.device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": ("MT19937", np.asarray(keys).tolist(), *position),
    }
    states = {"generators": ranks.gather(generators), "objects": [item.state_dict() for item in crew.stateful]}
    torch.save(states, file := io.BytesIO())
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception as error:  # found now, and not on the day that the checkpoint is needed
        raise InstarError("a state_dict given to run.resume() may hold only tensors and plain values") from error
    files = {_PROGRESS: msgspec.msgpack.encode(progress), _STATES: file.getvalue()}
    crew.policy.save_checkpoint(folder / "checkpoints" / f"step-{progress.step}", crew.optimizer, files)
    if ranks.rank() == 0:
        for old in run_files.checkpoints(folder)[:-keep]:
            old.rename(old.with_suffix(".partial"))  # first, so that no half of one is ever taken for whole
        for partial in folder.glob("checkpoints/*.partial"):
            shutil.rmtree(partial)


def keep_records(folder: Path, step: int, sizes: dict[str, int]) -> None:
    path = folder / "checkpoints" / f"step-{step}" / _PROGRESS
    run_files.replace_file(path, msgspec.msgpack.encode(msgspec.msgpack.decode(path.read_bytes()) | {"sizes": sizes}))


def load(crew: Crew, checkpoint: Path) -> Progress:
    """Every rank must call."""
    crew.policy.load_checkpoint(checkpoint, crew.optimizer)
    states: dict[str, Any] = torch.load(checkpoint / _STATES, weights_only=True)
    if len(states["objects"]) != len(crew.stateful):
        raise InstarError(f"{checkpoint} holds {len(states['objects'])} states besides the optimizer's")
    for item, state in zip(crew.stateful, states["objects"], strict=True):
        item.load_state_dict(state)
        if isinstance(item, torch.optim.lr_scheduler.LRScheduler):  # it sets the rates only at its next step
            for group, rate in zip(item.optimizer.param_groups, item.get_last_lr(), strict=True):
                group["lr"] = rate
    generators = states["generators"][ranks.rank() % len(states["generators"])]
    torch.set_rng_state(generators["torch"])
    if generators["cuda"] is not None and crew.policy.device.type == "cuda":
        torch.cuda.set_rng_state(generators["cuda"])
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    return msgspec.msgpack.decode((checkpoint / _PROGRESS).read_bytes(), type=Progress)
