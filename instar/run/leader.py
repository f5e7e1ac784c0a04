"""Rank 0's part of a run: it turns groups into steps, and records them."""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from instar.batch import Batch, Tally
from instar.run import consistency, records
from instar.run.actor import TrainerActor
from instar.run.crew import Crew
from instar.run.metrics import batch_metrics, describe_failures, eval_metrics
from instar.run.publisher import Publisher
from instar.run.tasks import Orders, Tasks
from instar_protocol.actor import Placement
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Prompt, StepEvent

log = logging.getLogger("instar.run")

_FLAT_STEPS = 3  # in a row, before a warning


@dataclass(frozen=True)
class RunSettings:
    folder: Path
    seed: int
    engines: int
    timeout: float
    tolerance: float | None
    routing_replay: bool | None


@dataclass
class _OpenStep:
    batch: Batch
    dropped: list[Group]
    values: dict[str, float]
    unchanged: bool  # whether the trainer starts it with the very weights that it last published


class Leader:
    def __init__(self, placement: Placement, settings: RunSettings, crew: Crew) -> None:
        folder = settings.folder
        if steps := records.trained_steps(folder):
            raise InstarError(f"{folder} already holds {steps} steps of a run; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / records.METRICS).touch()
        self._settings = settings
        self._crew = crew
        self._steps = 0
        self._step: _OpenStep | None = None
        self._step_started = 0.0
        self._last_batch_version: int | None = None
        self._flat_steps = 0
        self._failures_seen: set[str] = set()
        self._loop: object = None  # stands for the latest call of batches
        self.actor = TrainerActor(placement, folder, settings.timeout)
        self.actor.open()
        self.publisher = Publisher(
            self.actor, crew, settings.engines, settings.tolerance, settings.routing_replay
        )
        self._tasks = Tasks(self.actor, self.publisher, settings.seed, settings.timeout)

    def close(self) -> None:
        try:
            self._finish_step()
        finally:
            self.actor.shut_down()

    def publish(self) -> int:
        step, started = self._step, time.monotonic()
        if (
            step
            and step.unchanged
            and not any(e.keeps_kv for e in self.actor.call(self.actor.engines()).values())
        ):
            consistency.check_fresh_tokens(
                step.batch, self._crew.together(_whole_tally), self.publisher.tolerance
            )
        self.publisher.publish()
        if step:
            step.values["push_seconds"] += time.monotonic() - started
        return self.publisher.version

    def batches(
        self,
        prompts: Iterable[Prompt],
        orders: Orders,
        groups: int,
        ahead: int,
        steps: int | None,
        max_lag: int,
    ) -> Iterator[Batch]:
        self._require_weights()
        self._finish_step()
        self._tasks.train_on(prompts)
        loop = self._loop = object()
        self._step_started = time.monotonic()
        for done in itertools.count() if steps is None else range(steps):
            # Near the end, ask for no more than the remaining steps can use.
            pool_size = groups * (1 + ahead if steps is None else min(1 + ahead, steps - done))
            taken, dropped = self._tasks.take(groups, pool_size, orders)
            if dropped and not taken and not done:
                raise InstarError(f"every group failed: {describe_failures(dropped)}")
            if not taken:
                return
            self._warn_of_failures(taken + dropped)
            consistency.check_token_identity(taken)
            batch = Batch(self._steps + 1, self.publisher.version, taken, max_lag)
            values = {"wait_seconds": time.monotonic() - self._step_started, "push_seconds": 0.0}
            self._step = _OpenStep(
                batch, dropped, values, unchanged=batch.version != self._last_batch_version
            )
            self._last_batch_version = batch.version
            yield batch
            if self._loop is not loop:
                raise InstarError("a later run.batches() has replaced this one")
            self._finish_step()

    def evaluate(self, prompts: Iterable[Prompt], orders: Orders) -> float:
        self._require_weights()
        groups = self._tasks.evaluate(prompts, orders)
        if not groups:
            raise InstarError("there are no prompts to evaluate")
        if not any(group.episodes for group in groups):
            raise InstarError(f"every episode of the evaluation failed: {describe_failures(groups)}")
        self._warn_of_failures(groups)
        version, metrics = self.publisher.version, eval_metrics(groups)
        step = self._steps + bool(self._step and self._step.batch.version != version)
        records.append_metrics(self._settings.folder, {"step": step, "version": version, **metrics})
        return metrics["eval_reward"]

    def log(self, values: dict[str, float]) -> None:
        if self._step is None:
            raise InstarError("run.log() belongs inside the loop over run.batches()")
        self._step.values |= {name: int(v) if isinstance(v, int) else float(v) for name, v in values.items()}

    def _require_weights(self) -> None:
        if not self.publisher.started:
            raise InstarError("engines have no weights yet: call run.publish(policy) first")

    def _finish_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        batch, tally, now = step.batch, self._crew.together(_whole_tally), time.monotonic()
        values: dict[str, float] = {"step": batch.step, "version": self.publisher.version}
        values |= batch_metrics(batch, tally, step.dropped, now - self._step_started, self.publisher.gap)
        if clash := values.keys() & step.values.keys():
            raise InstarError(f"run.log() cannot replace the run's own {', '.join(sorted(clash))}")
        self._warn_of_lost_signal(batch, values["gated_fraction"])
        event = StepEvent(
            batch.step,
            self.publisher.version,
            trained=[group.task_id for group in batch.groups],
            dropped={group.task_id: group.failed[0].reason for group in step.dropped},
            metrics={
                name: value if math.isfinite(value) else None
                for name, value in (values | step.values).items()
            },
        )
        self.actor.call(self.actor.record_step(event, f"step-{self._tasks.nonce}-{batch.step}"))
        self._steps, self._step_started = batch.step, now

    def _warn_of_failures(self, groups: list[Group]) -> None:
        """Once for each reason; the metrics count the rest."""
        reasons = {failure.reason for group in groups for failure in group.failed}
        if reasons - self._failures_seen:
            log.warning("episodes failed and are left out: %s", describe_failures(groups))
            self._failures_seen |= reasons

    def _warn_of_lost_signal(self, batch: Batch, gated_fraction: float) -> None:
        if gated_fraction > 0.5:
            log.warning(
                f"step {batch.step}: the gate rejected {gated_fraction:.0%} of the sequences. The policy "
                "moves too far between sampling and training: lower the learning rate, or run less far ahead."
            )
        flat = all(len({episode.reward for episode in group.episodes}) == 1 for group in batch.groups)
        self._flat_steps = self._flat_steps + 1 if flat else 0
        if self._flat_steps == _FLAT_STEPS:
            labelled = any(group.prompt.label is not None for group in batch.groups)
            log.warning(
                f"step {batch.step}: for {_FLAT_STEPS} steps all samples of a prompt got the same reward, so "
                f"comparing them teaches nothing.{'' if labelled else ' The prompts have no labels.'}"
            )


def _whole_tally(crew: Crew) -> Tally:
    return Tally.total(crew.from_each_data_rank(crew.batch.tally))
