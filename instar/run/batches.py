"""`run.batches`: turns finished groups into batches, and records each step when the loop is done with it."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from instar.batch import Batch
from instar.records import run_files
from instar.run.actor import TrainerActor
from instar.run.ahead import AutoAhead
from instar.run.alerts import Alerts, describe_failures
from instar.run.commands import Coordinator
from instar.run.metrics import batch_metrics, training_metrics
from instar.run.publish import Publisher
from instar.run.resume import Checkpoints
from instar.run.settings import RolloutSettings
from instar.run.shares import trained_task_ids
from instar.run.steps import RESERVED_METRICS, OpenStep, Steps, refuse_own_metrics, step_statistics
from instar.run.tasks import Selection, Tasks
from instar.tokens.token_tree import check_token_identity
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, StepEvent


class BatchStream:
    """Makes a run's batches, on rank 0."""

    def __init__(
        self,
        actor: TrainerActor,
        coordinator: Coordinator,
        steps: Steps,
        publisher: Publisher,
        tasks: Tasks,
        checkpoints: Checkpoints,
        alerts: Alerts,
    ) -> None:
        self._actor = actor
        self._coordinator = coordinator
        self._steps = steps
        self._publisher = publisher
        self._tasks = tasks
        self._checkpoints = checkpoints
        self._alerts = alerts
        self._loops_started = 0  # calls of `generate`, of which only the latest may go on
        self._step_started = 0.0  # a step's time begins with the wait for its batch
        self._last_batch_version: int | None = None
        self._auto_ahead: AutoAhead | None = None
        self._first_step = 0  # of the latest loop

    def generate(
        self,
        prompts: Iterable[Any],
        rollout: RolloutSettings,
        *,
        groups: int,
        ahead: int | Literal["auto"],
        last_step: int | None,
        max_lag: int,
    ) -> Iterator[Batch]:
        """Yields batches until `last_step` is finished or the prompts run out. See `Run.batches` for the arguments."""
        steps = self._steps
        self.finish_step()  # an earlier loop may have left a step open
        if last_step == 0:
            return
        self._publisher.require_weights()
        self._coordinator.local.policy.check_length(rollout.max_length)
        self._tasks.train_on(prompts)
        self._loops_started += 1
        this_loop = self._loops_started
        self._first_step = steps.finished + 1
        self._auto_ahead = AutoAhead(max_lag) if ahead == "auto" else None
        self._step_started = time.monotonic()
        self._actor.call(self._actor.take_load())  # what came before the first step belongs to none

        while last_step is None or steps.finished < last_step:
            self._tasks.require_saved_prompts()
            steps.begin_writing()
            batches_in_flight = 1 + (self._auto_ahead.batches if self._auto_ahead else float(ahead))
            if last_step is not None:  # near the end, ask for no more than the remaining steps can use
                batches_in_flight = min(batches_in_flight, last_step - steps.finished)
            pool_size = round(groups * batches_in_flight)
            selection = self._tasks.take(groups, pool_size, rollout, self._checkpoints.stop_if_asked)

            if not selection.taken:  # the prompts have run out
                if selection.dropped and steps.finished < self._first_step:
                    raise InstarError(_why_nothing_trains(selection.dropped))
                self._checkpoints.save()
                return

            with self._publisher.checking_samples():
                check_token_identity(selection.taken)
            batch = self._open_step(selection, rollout, max_lag)
            yield batch

            if self._loops_started != this_loop:
                raise InstarError("a later run.batches() has replaced this one")
            self.finish_step(is_last=batch.step == last_step)

    def finish_step(self, is_last: bool = False) -> None:
        """Records the open step, if there is one, and writes a checkpoint if that is due."""
        step = self._steps.open
        if step is None:
            return
        self._steps.open = None
        batch = step.batch
        statistics = self._coordinator.on_all_ranks(step_statistics)
        now = time.monotonic()
        seconds = now - self._step_started

        metrics: dict[str, float] = {"step": batch.step, "version": self._publisher.version}
        metrics |= step.batch_metrics
        metrics |= training_metrics(statistics, step.batch_metrics["sampled_tokens"], seconds, self._publisher.gap)
        metrics["train_seconds"] = max(0, seconds - step.logged["wait_seconds"] - step.logged["push_seconds"])
        metrics |= self._actor.call(self._actor.take_load())
        if self._auto_ahead:
            metrics["ahead"] = self._auto_ahead.batches
            if batch.step > self._first_step:  # before which nothing could be sampled
                self._auto_ahead.note_step(metrics | step.logged)
        refuse_own_metrics(step.logged.keys(), RESERVED_METRICS)
        self._alerts.warn_of_lost_signal(batch, metrics["gated_fraction"])
        self._alerts.warn_of_findings(metrics | step.logged)
        self._record(step, metrics | step.logged)

        self._tasks.finish_step()
        self._checkpoints.poll_ranks_for_sigterm()
        self._steps.finished = batch.step
        self._step_started = now
        self._checkpoints.save_if_due(is_last)

    def _open_step(self, selection: Selection, rollout: RolloutSettings, max_lag: int) -> Batch:
        """Makes the next step's batch, and notes what its record needs before the loop can change the batch."""
        batch = Batch(self._steps.finished + 1, self._publisher.version, selection.taken, max_lag)
        logged = {
            "wait_seconds": time.monotonic() - self._step_started,
            "push_seconds": 0.0,
            "rolled_back_groups": self._checkpoints.take_rolled_back_groups(),
        }
        if rollout.curriculum:
            logged["skipped_prompts"] = selection.skipped_prompts
        drop_reasons = {group.task_id: _drop_reason(group) for group in selection.dropped}
        for group in selection.taken:
            drop_reasons[group.task_id] = "removed"  # counts only if the loop takes the group out of the batch
        self._steps.open = OpenStep(
            batch,
            drop_reasons,
            batch_metrics(batch, selection.dropped),
            logged,
            starts_on_published_weights=batch.version != self._last_batch_version,
        )
        self._last_batch_version = batch.version
        return batch

    def _record(self, step: OpenStep, metrics: dict[str, float]) -> None:
        """Writes the step to the run's folder and to the bus."""
        self._steps.note_settings()
        batch = step.batch
        trained = trained_task_ids(self._coordinator, batch)
        dropped = dict(step.drop_reasons)
        for task_id in trained:
            dropped.pop(task_id, None)
        event = StepEvent(
            step=batch.step,
            version=self._publisher.version,
            trained=trained,
            dropped=dropped,
            metrics=run_files.finite(metrics),
            trained_version=batch.version,
        )
        message_key = f"step-{self._tasks.nonce}-{batch.step}"
        self._actor.call_unless_hurried(self._actor.record_step(event, message_key))


def _drop_reason(group: Group) -> str:
    return "filtered" if group.episodes else group.failed[0].reason


def _why_nothing_trains(dropped: list[Group]) -> str:
    if any(group.episodes for group in dropped):
        return f"the filter left none of the {len(dropped)} groups"
    return f"every group failed: {describe_failures(dropped)}"
