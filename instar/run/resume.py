"""`run.resume`: restores a run from its latest checkpoint, writes later ones, and saves on SIGTERM.

A checkpoint is the policy's own, plus all that it takes to go on as if the run had not stopped.
"""

import io
import logging
import random
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from instar.records import run_files
from instar.run.actor import TrainerActor
from instar.run.commands import Coordinator, RankState, Stopped
from instar.run.publish import Publisher
from instar.run.steps import Steps, step_statistics
from instar.run.tasks import Cursor, Tasks
from instar.weights import ranks
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Task

log = logging.getLogger("instar.run")

_PROGRESS_FILE = "run.msgpack"  # a Progress
_STATES_FILE = "states.pt"  # each rank's random generators, and the loop's stateful objects


class Progress(msgspec.Struct):
    """How far the run had come at a checkpoint."""

    step: int
    version: int  # the last that was published
    sizes: dict[str, int]  # bytes in each of the run's record files, which a resume cuts back to that
    cursor: Cursor
    outstanding: list[bytes]  # the tasks that no finished step had taken, each as an encoded message

    def tasks(self) -> list[Task]:
        """Returns the outstanding tasks, decoded."""
        return [task for task in map(decode, self.outstanding) if isinstance(task, Task)]


class Checkpoints:
    """Decides on rank 0 when to restore and when to save. It writes nothing unless `restore` was called."""

    def __init__(
        self, actor: TrainerActor, coordinator: Coordinator, steps: Steps, publisher: Publisher, tasks: Tasks
    ) -> None:
        self._actor = actor
        self._coordinator = coordinator
        self._steps = steps
        self._publisher = publisher
        self._tasks = tasks
        self._folder = steps.folder
        self._every = 0  # steps between checkpoints; 0 for none at all
        self._keep = 0
        self._saved_step = 0
        self._rolled_back_groups = 0
        self._stop_asked = False

    def restore(self, every: int, keep: int) -> int:
        """Loads the latest checkpoint, cuts the run's records back to it, and returns its step, or else 0."""
        checkpoints = run_files.checkpoints(self._folder)
        if self._publisher.started or self._steps.resume_was_called:
            raise InstarError("run.resume() must come once, before the first publish")
        recorded_steps = run_files.trained_steps(self._folder)
        if recorded_steps and not checkpoints and (self._folder / "final").exists():
            raise InstarError(f"{self._folder} holds a finished run with no checkpoint; choose another folder")
        self._steps.resume_was_called = True
        self._every = every
        self._keep = keep

        record_sizes = {}
        if checkpoints:
            progress = self._coordinator.on_all_ranks(_read_checkpoint, checkpoints[-1])
            record_sizes = progress.sizes
            self._steps.finished = progress.step
            self._saved_step = progress.step
            self._tasks.restore(progress.cursor, progress.tasks())
            self._publisher.version = max(self._publisher.version, progress.version)
        if recorded_steps:
            later_messages = run_files.read_messages(self._folder, record_sizes.get(run_files.TRAJECTORIES, 0))
            self._rolled_back_groups = sum(isinstance(message, Group) for message in later_messages)
            log.warning(
                f"going on from step {self._steps.finished} of {recorded_steps}; "
                f"{self._rolled_back_groups} later groups are dropped"
            )
        run_files.cut_back(self._folder, record_sizes)
        return self._steps.finished

    def take_rolled_back_groups(self) -> int:
        """Returns how many groups the restore dropped, for the next step's metrics. Later calls return 0."""
        count = self._rolled_back_groups
        self._rolled_back_groups = 0
        return count

    def save(self) -> None:
        """Writes a checkpoint of the last finished step, unless it has one or the run writes none."""
        if not self._every or self._steps.finished <= self._saved_step:
            return
        progress = Progress(
            step=self._steps.finished,
            version=self._publisher.version,
            sizes=self._actor.call(self._actor.record_sizes()),
            cursor=self._tasks.cursor,
            outstanding=[encode(task) for task in self._tasks.outstanding],
        )
        self._coordinator.on_all_ranks(_write_checkpoint, self._folder, progress, self._keep)
        self._saved_step = self._steps.finished

    def save_if_due(self, is_last_step: bool) -> None:
        """Writes a checkpoint if the schedule has one after the step that has just finished."""
        if self._every and (is_last_step or self._steps.finished % self._every == 0):
            self.save()

    def save_at_close(self) -> None:
        """Writes the last checkpoint, and makes it cover all records, or a resume would cut off the last evaluation."""
        self.save()
        if self._saved_step == 0 or self._saved_step != self._steps.finished:
            return
        record_sizes = self._actor.call(self._actor.record_sizes())
        path = _checkpoint_path(self._folder, self._saved_step) / _PROGRESS_FILE
        progress = msgspec.msgpack.decode(path.read_bytes())
        progress["sizes"] = record_sizes
        run_files.replace_file(path, msgspec.msgpack.encode(progress))

    def on_sigterm(self, *_: object) -> None:
        """The signal handler, on every rank. An open step may have changed the weights, so it may finish first."""
        self._coordinator.local.got_sigterm = True
        if ranks.rank() != 0:  # rank 0 hears of it at the step's end
            return
        if not self._publisher.started and ranks.count() == 1:
            raise Stopped
        self._stop_asked = True
        self._actor.hurry()

    def poll_ranks_for_sigterm(self) -> None:
        """Finds out whether any rank has had SIGTERM. If so, the run stops at its next wait for a group."""
        if self._coordinator.on_all_ranks(_any_rank_got_sigterm):
            self._stop_asked = True

    def stop_if_asked(self) -> None:
        """After SIGTERM, saves and raises Stopped, unless the open step may have changed the weights."""
        if not self._stop_asked:
            return
        # An open step that has forwarded nothing, as during an evaluation, can simply be taken again.
        if self._steps.open and self._coordinator.on_all_ranks(step_statistics).forwarded_tokens:
            return
        self.save()
        raise Stopped


def _any_rank_got_sigterm(local: RankState) -> bool:
    return any(ranks.gather(local.got_sigterm))


def _checkpoint_path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step}"


def _write_checkpoint(local: RankState, folder: Path, progress: Progress, keep: int) -> None:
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


def _read_checkpoint(local: RankState, checkpoint: Path) -> Progress:
    """Restores this rank's policy, optimizer, stateful objects and random generators. Every rank must call."""
    local.policy.load_checkpoint(checkpoint, local.optimizer)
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
    return msgspec.msgpack.decode((checkpoint / _PROGRESS_FILE).read_bytes(), type=Progress)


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
