"""`run.evaluate`: rolls out held-out prompts on the published weights, and records their rewards."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from instar.batch import Batch
from instar.run.actor import TrainerActor
from instar.run.alerts import Alerts, describe_failures
from instar.run.metrics import eval_metrics
from instar.run.publish import Publisher
from instar.run.resume import Checkpoints
from instar.run.settings import RolloutSettings
from instar.run.steps import Steps
from instar.run.tasks import Tasks
from instar.run.teacher import teacher_logprobs
from instar_protocol.errors import InstarError


class Evaluator:
    """Runs a run's evaluations, on rank 0."""

    def __init__(
        self,
        actor: TrainerActor,
        steps: Steps,
        publisher: Publisher,
        tasks: Tasks,
        checkpoints: Checkpoints,
        alerts: Alerts,
    ) -> None:
        self._actor = actor
        self._steps = steps
        self._publisher = publisher
        self._tasks = tasks
        self._checkpoints = checkpoints
        self._alerts = alerts

    def evaluate(self, prompts: Iterable[Any], rollout: RolloutSettings, teacher: bool) -> float:
        """Writes a line of metrics for the published version, and returns its mean reward."""
        self._publisher.require_weights()
        self._steps.begin_writing()
        step = self._step_of_published_weights()
        rollout = dataclasses.replace(rollout, eval_step=step)
        groups = self._tasks.evaluate(prompts, rollout, self._checkpoints.stop_if_asked)
        if not groups:
            raise InstarError("there are no prompts to evaluate")
        if not any(group.episodes for group in groups):
            raise InstarError(f"every episode of the evaluation failed: {describe_failures(groups)}")
        self._alerts.warn_of_biased_evaluation(step, groups)

        version = self._publisher.version
        metrics = eval_metrics(groups)
        if teacher:
            batch = Batch(0, version, groups, max_lag=0)
            log_ratios = batch.tokens().behaviour_logprobs - teacher_logprobs(self._actor, self._publisher, batch)
            metrics["eval_reverse_kl"] = float(log_ratios.mean())
        line = {"step": step, "version": version, **metrics}
        self._alerts.warn_of_findings(line)
        self._actor.call(self._actor.record_evaluation(line))
        return metrics["eval_reward"]

    def _step_of_published_weights(self) -> int:
        """Returns the step that made the published weights, which is the open step once that has published."""
        open_step = self._steps.open
        if open_step and open_step.batch.version != self._publisher.version:
            return self._steps.finished + 1
        return self._steps.finished
