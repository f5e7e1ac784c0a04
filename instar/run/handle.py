"""`Run`, which a training loop holds: batches come out of it, and weights go into it."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace, TracebackType
from typing import Any, Literal, Self

import torch

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.run.actor import TrainerActor
from instar.run.alerts import Alerts
from instar.run.batches import BatchStream
from instar.run.checks.diagnose import Finding, diagnose
from instar.run.commands import Coordinator
from instar.run.curriculum import Curriculum
from instar.run.evaluate import Evaluator
from instar.run.hosting import HostedServices
from instar.run.publish import Publisher
from instar.run.resume import Checkpoints
from instar.run.settings import RolloutSettings, RunSettings
from instar.run.shares import hand_out
from instar.run.steps import Steps
from instar.run.tasks import Tasks
from instar.run.teacher import teacher_logprobs
from instar.run.watchdog import Watchdog
from instar.sampling_params import SamplingParams
from instar.tokens.chat import ChatFormat
from instar.weights import ranks
from instar_protocol.actor import Placement
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Prompt

log = logging.getLogger("instar.run")

_BYTES_IN_GB = 2**30


class Run:
    """A training loop's side of a run. `connect` or `launch` makes it. Use it as a context manager, from one thread.

    On several ranks, all make the same calls and get the same results, apart from a batch's shares.
    Only rank 0's arguments count.

    Attributes:
        dir: The run's folder.
        config: The config, as in `run.config.train.lr`. It is empty after a `connect` with no config behind it.
        step: The step of the latest batch, or of the checkpoint that was restored.
    """

    def __init__(
        self,
        placement: Placement,
        settings: RunSettings,
        config: SimpleNamespace,
        services: HostedServices | None = None,
    ) -> None:
        ranks.join()
        self.dir = settings.folder
        self.config = config
        self.step = 0
        self._cleanup = contextlib.ExitStack()

        # Every rank makes these objects, but only rank 0 joins the bus and does their work.
        coordinator = Coordinator()
        actor = TrainerActor(placement, self.dir, settings.timeout, settings.retention_gb * _BYTES_IN_GB)
        coordinator.on_rank_zero(actor.open)
        steps = Steps(self.dir)
        alerts = Alerts(self.dir)
        publisher = Publisher(actor, coordinator, steps, settings)
        tasks = Tasks(actor, publisher, alerts, settings.seed, settings.timeout)
        checkpoints = Checkpoints(actor, coordinator, steps, publisher, tasks)

        self._coordinator = coordinator
        self._actor = actor
        self._steps = steps
        self._alerts = alerts
        self._publisher = publisher
        self._checkpoints = checkpoints
        self._batches = BatchStream(actor, coordinator, steps, publisher, tasks, checkpoints, alerts)
        self._evaluator = Evaluator(actor, steps, publisher, tasks, checkpoints, alerts)

        watchdog = Watchdog(actor, coordinator, publisher, self.dir, settings.stall_timeout, lambda: self.step)
        watchdog.start()
        self._cleanup.callback(watchdog.stop)
        if services:  # `launch` started them for this run
            self._cleanup.callback(services.stop)
            services.on_failure(actor.abort)

    def resume(
        self,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        *stateful: Any,
        checkpoint_every: int = 50,
        keep: int = 2,
    ) -> int:
        """Restores the run's latest whole checkpoint, and returns its step, or else 0. Call it before `publish`.

        From then on the run writes checkpoints. Beside the policy and the optimizer, a checkpoint holds the random
        generators and the place in the prompts.

        Args:
            stateful: Other objects to save and restore by their `state_dict()`, such as a scheduler.
            checkpoint_every: Steps between checkpoints. The last step and SIGTERM also write one. With 0, none is
                ever written.
            keep: How many of the latest checkpoints stay on disk.
        """
        if checkpoint_every < 0 or keep < 1:
            raise InstarError("checkpoint_every must be 0 or more, and keep 1 or more")
        local = self._coordinator.local
        local.set_policy(policy)
        local.optimizer = optimizer
        local.stateful = stateful
        self.step = self._coordinator.on_rank_zero(self._checkpoints.restore, checkpoint_every, keep)
        if checkpoint_every and threading.current_thread() is threading.main_thread():
            earlier_handler = signal.signal(signal.SIGTERM, self._checkpoints.on_sigterm)
            self._cleanup.callback(signal.signal, signal.SIGTERM, earlier_handler)
        return self.step

    def publish(self, policy: Policy) -> int:
        """Puts the policy's weights on every engine as a new version, checks them, and returns the version's number."""
        self._coordinator.local.set_policy(policy)
        if policy.unfinished:
            raise InstarError("with tensor or expert parallelism, update the weights with policy.step(optimizer)")
        policy.backbone.release()
        return self._coordinator.on_rank_zero(self._publisher.publish)

    def batches(
        self,
        prompts: Iterable[Any],
        *,
        groups: int,
        samples: int | Callable[[Prompt], int],
        ahead: int | Literal["auto"] = 1,
        steps: int | None = None,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
        max_lag: int = 8,
        keep: Callable[[Group], bool] | None = None,
        curriculum: Curriculum | None = None,
        shares: bool = False,
        minibatches: int = 1,
    ) -> Iterator[Batch]:
        """Yields a batch for each training step. Groups join a batch in the order that they finish.

        A step is recorded when the loop asks for the next batch, or closes the run.

        Args:
            prompts: Prompts, rows, strings or chats. A list is shuffled and repeated, and a later call with the same
                list goes on where this call stopped. Any other iterable, such as a `Mix`, is taken once, in order.
            groups: Prompts in each batch.
            samples: Episodes for each prompt, or a function from the prompt to that number.
            ahead: How many batches the engines work ahead of the loop. With 0, every token is on-policy. "auto"
                keeps the engines full, at the least lag that does so.
            steps: The batches end when the run has had this many steps in all, also counting earlier calls.
            sampling: How replies are sampled.
            max_length: The most tokens in an episode's context.
            max_lag: Tokens that were sampled more versions ago than this do not train.
            keep: A filter. A group for which it returns False is replaced by another prompt's.
            curriculum: Skips prompts that have lately had equal scores. Checkpoints hold its state.
            shares: Whether each data-parallel rank gets only its share of the groups, which spares rank 0 when there
                are many ranks. `Batch.share` then says which.
            minibatches: For a loop that trains group i of the whole batch in minibatch i % minibatches. Each share
                then gets an even part of each minibatch.
        """
        checked = (sampling or SamplingParams()).checked()
        rollout = RolloutSettings(samples, checked, max_length, keep, None, curriculum, max_lag, on_policy=ahead == 0)
        at_first = 1 if ahead == "auto" else ahead
        if groups < 1 or isinstance(at_first, str) or not 0 <= at_first <= max_lag or rollout.sampling.temperature == 0:
            raise InstarError("training needs groups and temperature above 0, and 0 <= ahead <= max_lag or 'auto'")
        if minibatches < 1:
            raise InstarError("minibatches must be 1 or more")
        if checked.top_k == 1 or checked.top_p == 0 or checked.min_p == 1:
            raise InstarError("with top_k=1, top_p=0 or min_p=1 no token has an alternative, so nothing would train")
        stream = self._batches.generate(prompts, rollout, groups=groups, ahead=ahead, last_step=steps, max_lag=max_lag)
        while self._coordinator.on_rank_zero(self._hand_out_next, stream, shares, minibatches):
            batch = self._coordinator.local.batch
            self.step = batch.step
            yield batch

    def evaluate(
        self,
        prompts: Iterable[Any],
        *,
        samples: int = 1,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
        teacher: bool = False,
    ) -> float:
        """Returns the mean reward of the last published version, over `samples` episodes for each prompt.

        The reward goes to the run's metrics, with pass@k and, if `teacher`, the reverse KL from the frozen model.
        """
        rollout = RolloutSettings(samples, (sampling or SamplingParams()).checked(), max_length)
        return self._coordinator.on_rank_zero(self._evaluator.evaluate, prompts, rollout, teacher)

    def teacher_logprobs(self, batch: Batch) -> torch.Tensor:
        """Returns the frozen model's log-prob, at temperature 1, for each of `batch.tokens()`: [tokens]."""
        if batch.share:
            raise InstarError("the teacher scores only whole batches: leave out shares=True in run.batches()")
        logprobs = self._coordinator.on_rank_zero(teacher_logprobs, self._actor, self._publisher, batch)
        return logprobs.to(self._coordinator.local.policy.device)

    def log(self, **values: float) -> None:
        """Adds numbers to the current step's line of metrics. Outside a step they get a line of their own.

        A value replaces the run's own figure of that name, such as `entropy`. The basic ones are refused.
        """
        if ranks.rank() == 0:
            self._steps.log(values)

    def use_loaded_weights(self, tokenizer: Any) -> None:
        """Takes the place of `publish` in a run that has no policy and only evaluates, as `instar eval` does.

        The engines must have been started for evaluation, so that they serve the weights they loaded as version 0.
        """
        self._publisher.use_loaded_weights(tokenizer)

    def check(self, policy: Policy, chat: ChatFormat, temperature: float) -> list[Finding]:
        """Runs the checks of `instar check` on the chat format, the engines and the policy, and returns the findings.

        The last check adds noise to the policy's weights, so do not train them afterwards.
        """
        self._coordinator.local.set_policy(policy)
        return self._coordinator.on_rank_zero(
            diagnose, self._actor, self._coordinator, self._publisher, chat, temperature
        )

    def close(self) -> None:
        """Records the open step, writes a last checkpoint if the run writes any, and leaves the bus."""
        with self._cleanup:
            self._coordinator.on_rank_zero(self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self._cleanup:
            if kind is None:
                self.close()
            elif ranks.rank() == 0:  # the open step never finished, so it is not recorded
                self._actor.shut_down()

    def _hand_out_next(self, stream: Iterator[Batch], shares: bool, minibatches: int) -> bool:
        """Gives the ranks the next batch. Returns False if there is none."""
        batch = next(stream, None)
        if batch:
            hand_out(self._coordinator, batch, shares, minibatches)
        return batch is not None

    def _finish(self) -> None:
        try:
            self._batches.finish_step()
            self._checkpoints.save_at_close()
            self._alerts.warn_of_untrained_sources()
            if self._steps.finished and not self._steps.has_trained:
                log.warning("this start trained nothing: the run already had %d steps", self._steps.finished)
        finally:
            self._actor.shut_down()
