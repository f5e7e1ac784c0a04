"""Rank 0's part of a run: it turns groups into steps, and records them."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from instar.batch import Batch, BatchStatistics
from instar.records import run_files
from instar.run import consistency, resume
from instar.run.actor import TrainerActor
from instar.run.crew import Crew, Stopped
from instar.run.metrics import batch_metrics, describe_failures, eval_metrics, training_metrics, whole_tally
from instar.run.publisher import Publisher
from instar.run.settings import RunSettings
from instar.run.tasks import Orders, Tasks
from instar.run.teacher import teacher_logprobs
from instar.tokens.chat import vocabulary_digest
from instar.tokens.token_tree import check_token_identity
from instar.weights import ranks
from instar_protocol.actor import Placement
from instar_protocol.codec import encode
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Prompt, StepEvent

log = logging.getLogger("instar.run")

_FLAT_STEPS = 3  # in a row, before a warning


@dataclass
class _OpenStep:
    batch: Batch
    dropped: dict[str, str]  # why each task that the step used up does not train, if it does not
    sampled: dict[str, float]  # the metrics of the batch as it came, before the loop could change it
    values: dict[str, float]
    unchanged: bool  # whether the trainer starts it with the very weights that it last published


class Leader:
    def __init__(self, placement: Placement, settings: RunSettings, crew: Crew) -> None:
        folder = settings.folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / run_files.METRICS).touch()
        self._settings = settings
        self._crew = crew
        self._steps = 0
        self._schedule: resume.Schedule | None = None
        self._vocabulary = ""  # the digest of the policy's
        self._step: _OpenStep | None = None
        self._step_started = 0.0
        self._last_batch_version: int | None = None
        self._flat_steps = 0
        self._failures_seen: set[str] = set()
        self._loop: object = None  # stands for the latest call of batches
        self.actor = TrainerActor(placement, folder, settings.timeout, settings.retention_gb * 2**30)
        self.actor.open()
        self.publisher = Publisher(self.actor, crew, settings)
        self._tasks = Tasks(self.actor, self.publisher, settings.seed, settings.timeout)
        self._tasks.on_wait = self._stop_if_asked
        self._stopping = False
        self._saved_step = 0
        self._rolled_back = 0  # groups, for the next step's metrics

    def close(self) -> None:
        try:
            self._finish_step()
            self._save()
            if self._saved_step == self._steps > 0:  # or a resume would cut off the last evaluation
                resume.keep_records(self._settings.folder, self._steps, self.actor.call(self.actor.record_sizes()))
        finally:
            self.actor.shut_down()

    def stop_soon(self) -> None:
        """From a signal handler. An open step may have changed the weights, so it is finished first."""
        if not self.publisher.started and ranks.count() == 1:
            raise Stopped
        self._stopping = True
        self.actor.hurry()

    def restore(self, schedule: resume.Schedule) -> int:
        folder, checkpoints = self._settings.folder, run_files.checkpoints(self._settings.folder)
        if self.publisher.started or self._schedule:
            raise InstarError("run.resume() must come once, before the first publish")
        recorded = run_files.trained_steps(folder)
        if recorded and not checkpoints and (folder / "final").exists():
            raise InstarError(f"{folder} holds a finished run with no checkpoint; choose another folder")
        self._schedule, sizes = schedule, {}
        if checkpoints:
            progress = self._crew.together(resume.load, checkpoints[-1])
            self._steps, self._saved_step, sizes = progress.step, progress.step, progress.sizes
            self._tasks.restore(progress.cursor, progress.tasks())
            self.publisher.version = max(self.publisher.version, progress.version)
        if recorded:
            later = run_files.read_messages(folder, sizes.get(run_files.TRAJECTORIES, 0))
            self._rolled_back = sum(isinstance(message, Group) for message in later)
            log.warning(f"going on from step {self._steps} of {recorded}; {self._rolled_back} later groups are dropped")
        run_files.cut_back(folder, sizes)
        return self._steps

    def use_loaded_weights(self, tokenizer: Any) -> None:
        """For a run with no policy, whose engines serve the weights that they loaded as version 0."""
        self.publisher.version, self.publisher.started = 0, True
        self._vocabulary = vocabulary_digest(tokenizer)

    def publish(self) -> int:
        if not self.publisher.started:
            self._vocabulary = vocabulary_digest(self._crew.policy.tokenizer)
            if not self._schedule and (steps := run_files.trained_steps(self._settings.folder)):
                problem = f"{self._settings.folder} already holds {steps} steps of a run"
                raise InstarError(f"{problem}: call run.resume(), or choose another folder")
            if backend := getattr(self._crew.policy.tokenizer, "backend_tokenizer", None):  # to read the run by
                run_files.replace_file(self._settings.folder / run_files.TOKENIZER, backend.to_str())
        step, started = self._step, time.monotonic()
        if step and step.unchanged and not any(e.keeps_kv for e in self.actor.call(self.actor.engines()).values()):
            consistency.check_fresh_tokens(step.batch, self._crew.together(_whole_tally), self.publisher.tolerance)
        self.publisher.publish()
        if step:
            step.values["push_seconds"] += time.monotonic() - started
        return self.publisher.version

    def batches(
        self, prompts: Iterable[Prompt], orders: Orders, groups: int, ahead: int, steps: int | None, max_lag: int
    ) -> Iterator[Batch]:
        self._finish_step()
        if steps == 0:
            return
        self._require_weights()
        self._crew.policy.check_length(orders.max_length)
        self._tasks.train_on(prompts)
        loop, first = object(), self._steps
        self._loop, self._step_started = loop, time.monotonic()
        while steps is None or self._steps < steps:
            # Near the end, ask for no more than the remaining steps can use.
            pool_size = groups * (1 + ahead if steps is None else min(1 + ahead, steps - self._steps))
            taken, dropped = self._tasks.take(groups, pool_size, orders)
            if dropped and not taken and self._steps == first:
                if any(group.episodes for group in dropped):
                    raise InstarError(f"the filter left none of the {len(dropped)} groups")
                raise InstarError(f"every group failed: {describe_failures(dropped)}")
            if not taken:
                self._save()
                return
            self._warn_of_failures(taken + dropped)
            check_token_identity(taken)
            batch = Batch(self._steps + 1, self.publisher.version, taken, max_lag)
            values = {"wait_seconds": time.monotonic() - self._step_started, "push_seconds": 0.0}
            values["rolled_back_groups"], self._rolled_back = self._rolled_back, 0
            reasons = {group.task_id: "filtered" if group.episodes else group.failed[0].reason for group in dropped}
            reasons |= {group.task_id: "removed" for group in taken}
            unchanged = batch.version != self._last_batch_version
            self._step = _OpenStep(batch, reasons, batch_metrics(batch, dropped), values, unchanged)
            self._last_batch_version = batch.version
            yield batch
            if self._loop is not loop:
                raise InstarError("a later run.batches() has replaced this one")
            self._finish_step(last=batch.step == steps)

    def teacher_logprobs(self, batch: Batch) -> torch.Tensor:
        self._require_weights()
        return teacher_logprobs(self.actor, batch, self._vocabulary)

    def evaluate(self, prompts: Iterable[Prompt], orders: Orders, teacher: bool) -> float:
        self._require_weights()
        step = self._steps + bool(self._step and self._step.batch.version != self.publisher.version)
        groups = self._tasks.evaluate(prompts, replace(orders, eval_step=step))
        if not groups:
            raise InstarError("there are no prompts to evaluate")
        if not any(group.episodes for group in groups):
            raise InstarError(f"every episode of the evaluation failed: {describe_failures(groups)}")
        self._warn_of_failures(groups)
        version, metrics = self.publisher.version, eval_metrics(groups)
        if teacher:
            batch = Batch(0, version, groups, max_lag=0)
            gaps = batch.tokens().behaviour_logprobs - self.teacher_logprobs(batch)
            metrics["eval_reverse_kl"] = float(gaps.mean())
        run_files.append_metrics(self._settings.folder, {"step": step, "version": version, **metrics})
        return metrics["eval_reward"]

    def log(self, values: dict[str, float]) -> None:
        plain = {name: int(v) if isinstance(v, int) else float(v) for name, v in values.items()}
        if self._step:
            self._step.values |= plain
        elif clash := plain.keys() & {"step", "reward", "eval_reward"}:
            raise InstarError(f"run.log() cannot replace the run's own {', '.join(sorted(clash))}")
        else:
            run_files.append_metrics(self._settings.folder, {"step": self._steps, **plain})

    def _require_weights(self) -> None:
        if not self.publisher.started:
            raise InstarError("engines have no weights yet: call run.publish(policy) first")

    def _finish_step(self, last: bool = False) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        batch, tally, now = step.batch, self._crew.together(_whole_tally), time.monotonic()
        values: dict[str, float] = {"step": batch.step, "version": self.publisher.version}
        values |= step.sampled | training_metrics(tally, step.sampled, now - self._step_started, self.publisher.gap)
        values["train_seconds"] = max(0, values["seconds"] - step.values["wait_seconds"] - step.values["push_seconds"])
        if clash := values.keys() & step.values.keys():
            raise InstarError(f"run.log() cannot replace the run's own {', '.join(sorted(clash))}")
        self._warn_of_lost_signal(batch, values["gated_fraction"], tally)
        trained = [group.task_id for group in batch.groups]
        dropped = {task_id: reason for task_id, reason in step.dropped.items() if task_id not in trained}
        metrics = run_files.finite(values | step.values)
        event = StepEvent(batch.step, self.publisher.version, trained, dropped, metrics, trained_version=batch.version)
        self.actor.call_unless_hurried(self.actor.record_step(event, f"step-{self._tasks.nonce}-{batch.step}"))
        self._tasks.finish_step()
        self._stopping |= self._crew.together(_any_signalled)
        self._steps, self._step_started = batch.step, now
        if self._schedule and self._schedule.every and (last or batch.step % self._schedule.every == 0):
            self._save()

    def _stop_if_asked(self) -> None:
        """An open step that has forwarded nothing, as during an evaluation, can simply be taken again."""
        if self._stopping and not (self._step and self._crew.together(_whole_tally).forwarded_tokens):
            self._save()
            raise Stopped

    def _save(self) -> None:
        if self._schedule and self._schedule.every and self._steps > self._saved_step:
            sizes, tasks = self.actor.call(self.actor.record_sizes()), self._tasks
            outstanding = [*map(encode, tasks.outstanding)]
            progress = resume.Progress(self._steps, self.publisher.version, sizes, tasks.cursor, outstanding)
            self._crew.together(resume.save, self._settings.folder, progress, self._schedule.keep)
            self._saved_step = self._steps

    def _warn_of_failures(self, groups: list[Group]) -> None:
        """Once for each reason; the metrics count the rest."""
        reasons = {failure.reason for group in groups for failure in group.failed}
        if reasons - self._failures_seen:
            log.warning("episodes failed and are left out: %s", describe_failures(groups))
            self._failures_seen |= reasons

    def _warn_of_lost_signal(self, batch: Batch, gated_fraction: float, tally: BatchStatistics) -> None:
        if gated_fraction > 0.5:
            log.warning(
                f"step {batch.step}: the gate rejected {gated_fraction:.0%} of the sequences. The policy "
                "moves too far between sampling and training: lower the learning rate, or run less far ahead."
            )
        if batch.groups and not any(batch.trainable(segment).any() for _, segment in batch.segments()):
            log.warning("step %d: no token can train, since all are greedy or older than max_lag", batch.step)
        flat = all(len({episode.reward for episode in group.episodes}) == 1 for group in batch.groups)
        self._flat_steps = self._flat_steps + 1 if flat and not tally.scored_tokens else 0
        if self._flat_steps == _FLAT_STEPS:
            labelled = any(group.prompt.label is not None for group in batch.groups)
            log.warning(
                f"step {batch.step}: for {_FLAT_STEPS} steps all samples of a prompt got the same reward, so "
                f"comparing them teaches nothing.{'' if labelled else ' The prompts have no labels.'}"
            )


def _whole_tally(crew: Crew) -> BatchStatistics:
    return whole_tally(crew.policy, crew.batch)


def _any_signalled(crew: Crew) -> bool:
    return any(ranks.gather(crew.signalled))
