"""`run.resume`: restores a run from its latest checkpoint, decides when to write later ones, and saves on SIGTERM."""

import functools
import logging
import shutil
from pathlib import Path

from instar.records import history, run_files
from instar.run.actor import TrainerActor
from instar.run.checkpoint_files import Progress, cover_records, forget_lost_records, read_checkpoint, write_checkpoint
from instar.run.commands import Coordinator, RankState, Stopped
from instar.run.publish import Publisher
from instar.run.steps import Steps, step_statistics
from instar.run.tasks import Tasks
from instar.weights import ranks
from instar_protocol.codec import encode
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group

log = logging.getLogger("instar.run")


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
        """Loads the latest whole checkpoint, and returns its step, or else 0. It writes nothing."""
        checkpoints = run_files.checkpoints(self._folder)
        if self._publisher.started or self._steps.resume_was_called:
            raise InstarError("run.resume() must come once, before the first publish")
        if run_files.trained_steps(self._folder) and not checkpoints and (self._folder / "final").exists():
            raise InstarError(f"{self._folder} holds a finished run with no checkpoint; choose another folder")
        self._steps.resume_was_called = True
        self._every = every
        self._keep = keep

        record_sizes: dict[str, int] = {}
        damaged = []
        for checkpoint in reversed(checkpoints):
            progress = self._coordinator.on_all_ranks(read_checkpoint, checkpoint)
            if isinstance(progress, Progress):
                record_sizes = progress.sizes
                self._go_on_from(progress)
                break
            damaged.append(checkpoint)
            if checkpoint == checkpoints[0]:
                remedy = f"No earlier checkpoint is left. To start over, remove {checkpoint.parent}"
                raise InstarError(f"{progress}. {remedy}")
            log.warning("%s. The run tries the checkpoint before it", progress)
        self._steps.pending_rollback = functools.partial(self._roll_back, record_sizes, damaged)
        return self._steps.finished

    def _go_on_from(self, progress: Progress) -> None:
        self._steps.finished = progress.step
        self._saved_step = progress.step
        self._tasks.restore(progress.cursor, progress.tasks())
        self._tasks.streaks.by_prompt = progress.streaks
        self._publisher.version = max(self._publisher.version, progress.version)
        self._publisher.restored_version = progress.version

    def _roll_back(self, record_sizes: dict[str, int], damaged: list[Path]) -> None:
        """Cuts the run's records back to the restored checkpoint, and sets any later checkpoint aside."""
        for checkpoint in damaged:
            aside = checkpoint.with_suffix(".damaged")
            shutil.rmtree(aside, ignore_errors=True)
            checkpoint.rename(aside)
            log.warning("the damaged checkpoint is kept as %s, which you may delete", aside)
        if recorded_steps := run_files.trained_steps(self._folder):
            later_messages = run_files.read_messages(self._folder, record_sizes.get(run_files.TRAJECTORIES, 0))
            self._rolled_back_groups = sum(isinstance(message, Group) for message in later_messages)
            log.warning(
                f"going on from step {self._steps.finished} of {max(recorded_steps, self._steps.finished)}; "
                f"{self._rolled_back_groups} later groups are dropped"
            )
        kept_sizes = run_files.cut_back(self._folder, record_sizes)
        if any(kept_sizes[name] < size for name, size in record_sizes.items()):
            forget_lost_records(self._folder, kept_sizes)
        history.cut_back(self._folder, self._steps.finished)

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
            streaks=self._tasks.streaks.by_prompt,
        )
        self._coordinator.on_all_ranks(write_checkpoint, self._folder, progress, self._keep)
        self._saved_step = self._steps.finished

    def save_if_due(self, is_last_step: bool) -> None:
        """Writes a checkpoint if the schedule has one after the step that has just finished."""
        if self._every and (is_last_step or self._steps.finished % self._every == 0):
            self.save()

    def save_at_close(self) -> None:
        """Writes the last checkpoint, and makes it cover all records, or a resume would cut off the last evaluation."""
        self._steps.begin_writing()
        self.save()
        if self._saved_step == 0 or self._saved_step != self._steps.finished:
            return
        cover_records(self._folder, self._saved_step, self._actor.call(self._actor.record_sizes()))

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
