"""A run's checkpoint: the policy's own, plus all that it takes to go on as if the run had not stopped."""

import contextlib
import io
import random
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from instar.policy.checkpoints import check_format
from instar.policy.damage import DamagedCheckpoint, check_archive, reading
from instar.records import run_files
from instar.run.commands import RankState
from instar.run.curriculum import Streak
from instar.run.tasks import Cursor
from instar.weights import ranks
from instar_protocol.codec import decode
from instar_protocol.errors import InstarError
from instar_protocol.messages import Task

_PROGRESS_FILE = "run.msgpack"  # a Progress
_STATES_FILE = "states.pt"  # each rank's random generators, and the loop's stateful objects


class Progress(msgspec.Struct):
    """How far the run had come at a checkpoint."""

    step: int
    version: int  # the last that was published
    sizes: dict[str, int]  # bytes in each of the run's record files, which a resume cuts back to that
    cursor: Cursor
    outstanding: list[bytes]  # the tasks that no finished step had taken, each as an encoded message
    streaks: dict[int, Streak] = {}  # the curriculum's state

    def tasks(self) -> list[Task]:
        """Returns the outstanding tasks, decoded."""
        return [task for task in map(decode, self.outstanding) if isinstance(task, Task)]


def _checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step}"


def write_checkpoint(local: RankState, folder: Path, progress: Progress, keep: int) -> None:
    """Writes a checkpoint, and deletes all but the latest `keep`. Every rank must call."""
    states = {
        "generators": ranks.gather(_generator_states(local.policy.device)),
        "objects": [item.state_dict() for item in local.stateful],
    }
    buffer = io.BytesIO()
    torch.save(states, buffer)
    try:
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception as error:  # found now, and not on the day that the checkpoint is needed
        raise InstarError("a state_dict given to run.resume() may hold only tensors and plain values") from error

    files = {_PROGRESS_FILE: msgspec.msgpack.encode(progress), _STATES_FILE: buffer.getvalue()}
    local.policy.save_checkpoint(_checkpoint_path(folder, progress.step), local.optimizer, files)
    if ranks.rank() == 0:
        for old in run_files.checkpoints(folder)[:-keep]:
            old.rename(old.with_suffix(".partial"))  # first, so that a half-deleted checkpoint never passes for whole
        for partial in folder.glob("checkpoints/*.partial"):
            shutil.rmtree(partial)


def cover_records(folder: Path, step: int, sizes: dict[str, int]) -> None:
    """Makes a checkpoint keep the run's records up to these sizes, in place of those that it was written with."""
    path = _checkpoint_path(folder, step) / _PROGRESS_FILE
    progress = msgspec.msgpack.decode(path.read_bytes())
    progress["sizes"] = sizes
    run_files.replace_file(path, msgspec.msgpack.encode(progress))


def forget_lost_records(folder: Path, sizes: dict[str, int]) -> None:
    """Lowers each checkpoint's sizes to these. Otherwise it would claim the records of the steps to come."""
    for checkpoint in run_files.checkpoints(folder):
        with contextlib.suppress(DamagedCheckpoint):  # no resume will use that one
            with reading(checkpoint / _PROGRESS_FILE) as path:
                progress = msgspec.msgpack.decode(path.read_bytes(), type=Progress)
            lowered = {name: min(size, sizes[name]) for name, size in progress.sizes.items()}
            cover_records(folder, progress.step, lowered)


def read_checkpoint(local: RankState, checkpoint: Path) -> Progress | DamagedCheckpoint:
    """Restores this rank's policy, optimizer, stateful objects and random generators. Every rank must call.

    From a damaged checkpoint it restores nothing. It returns that error, so that all ranks can try another.
    """
    try:
        check_format(checkpoint)
        with reading(checkpoint / _PROGRESS_FILE) as path:
            progress = msgspec.msgpack.decode(path.read_bytes(), type=Progress)
            progress.tasks()
        with reading(checkpoint / _STATES_FILE) as path:
            check_archive(path.read_bytes())
        local.policy.load_checkpoint(checkpoint, local.optimizer)
    except DamagedCheckpoint as damage:
        return damage

    states: dict[str, Any] = torch.load(checkpoint / _STATES_FILE, weights_only=True)
    if len(states["objects"]) != len(local.stateful):
        raise InstarError(f"{checkpoint} holds {len(states['objects'])} states besides the optimizer's")
    for item, state in zip(local.stateful, states["objects"], strict=True):
        item.load_state_dict(state)
        if isinstance(item, torch.optim.lr_scheduler.LRScheduler):  # it would set the rates only at its next step
            for group, rate in zip(item.optimizer.param_groups, item.get_last_lr(), strict=True):
                group["lr"] = rate

    generators_by_rank = states["generators"]  # the run may have had fewer ranks then
    _restore_generators(generators_by_rank[ranks.rank() % len(generators_by_rank)], local.policy.device)
    return progress


def _generator_states(device: torch.device) -> dict[str, Any]:
    """Returns the state of this process's random generators, as tensors and plain values."""
    _, keys, *position = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": ("MT19937", np.asarray(keys).tolist(), *position),
    }


def _restore_generators(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
