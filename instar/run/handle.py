"""What a training loop holds: batches come out of it, and weights go into it."""

import itertools
import logging
import math
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Self

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.prompts import shuffled_epochs
from instar.run import consistency, records
from instar.run.actor import TrainerActor
from instar.run.metrics import batch_metrics, describe_failures, eval_metrics
from instar.run.publisher import Publisher
from instar.sampling_params import SamplingParams
from instar.seeds import derive_seed
from instar_protocol.actor import Placement
from instar_protocol.bus import BusAddress
from instar_protocol.errors import InstarError
from instar_protocol.messages import Group, Prompt, Purpose, Sampling, StepEvent, Task

log = logging.getLogger("instar.run")

_EVAL_WINDOW = 4096  # tasks in flight
_MIN_FAILED_GROUPS = 32  # in a row, before the run gives up


def connect(
    bus_url: str | None = None,
    *,
    name: str | None = None,
    folder: str | Path | None = None,
    token: str | None = None,
    seed: int = 0,
    engines: int = 1,
    host: str = "127.0.0.1",
    port: int = 0,
    timeout: float = 1800.0,
    consistency_tolerance: float | None = None,
) -> "Run":
    """Joins a run as its trainer.

    The first four default to INSTAR_BUS_URL, INSTAR_RUN_NAME, INSTAR_RUN_DIR and INSTAR_BUS_TOKEN. The first
    publish waits for `engines` engines, which reach this process at `host`; `port` serves its metrics.
    `timeout` bounds each wait for a service or for the next group.
    """

    def setting(value: str | Path | None, argument: str, variable: str) -> str:
        if not (found := value or os.environ.get(variable)):
            raise InstarError(f"instar.connect() needs `{argument}`, or {variable} in the environment")
        return str(found)

    url, name = setting(bus_url, "bus_url", "INSTAR_BUS_URL"), setting(name, "name", "INSTAR_RUN_NAME")
    address = BusAddress(url, name, token or os.environ.get("INSTAR_BUS_TOKEN"))
    path = Path(setting(folder, "folder", "INSTAR_RUN_DIR"))
    return Run(Placement(address, "trainer", host, port), path, seed, engines, timeout, consistency_tolerance)


@dataclass
class _OpenStep:
    batch: Batch
    dropped: list[Group]
    values: dict[str, float] = field(default_factory=dict)


class Run:
    """Made by `connect`. Use it as a context manager, from one thread."""

    def __init__(
        self,
        placement: Placement,
        folder: Path,
        seed: int,
        engines: int,
        timeout: float,
        tolerance: float | None,
    ) -> None:
        if steps := records.trained_steps(folder):
            raise InstarError(f"{folder} already holds {steps} steps of a run; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / records.METRICS).touch()
        self.folder = folder
        self._seed = seed
        self._engines = engines
        self._timeout = timeout
        self._tolerance = tolerance
        self._nonce = secrets.token_hex(3)  # keeps our task ids apart from an earlier trainer's
        self._task_numbers = itertools.count()
        self._issued: Counter[Purpose] = Counter()
        self._in_flight = 0  # training tasks that no batch has taken yet
        self._steps = 0
        self._step: _OpenStep | None = None
        self._step_started = 0.0
        self._failures_seen: set[str] = set()
        self._publisher: Publisher | None = None
        self._actor = TrainerActor(placement, folder, timeout)
        self._actor.open()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if kind is not None:
            self._step = None  # it never finished, so it is not recorded
        self.close()

    def close(self) -> None:
        try:
            self._finish_step()
        finally:
            self._actor.close()

    def publish(self, policy: Policy) -> int:
        """Puts the policy's weights on every engine as a new version, checks them, and returns its number."""
        if self._publisher is None:
            self._actor.call(self._actor.wait_until_up("engine", self._engines))
            self._publisher = Publisher(self._actor, policy, self._tolerance)
        if self._publisher.policy is not policy:
            raise InstarError("a run trains one policy, and another was published before")
        if self._step and not any(e.keeps_kv for e in self._actor.call(self._actor.engines()).values()):
            consistency.check_rollouts(self._step.batch, self._publisher.tolerance)
        started = time.monotonic()
        self._publisher.publish()
        if self._step:
            self._step.values["push_seconds"] += time.monotonic() - started
        return self._publisher.version

    def batches(
        self,
        prompts: Iterable[Prompt],
        *,
        groups: int,
        samples: int,
        ahead: int = 1,
        steps: int | None = None,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
        max_lag: int = 8,
    ) -> Iterator[Batch]:
        """Yields batches of `groups` prompts with `samples` episodes each, in the order that groups finish.

        Engines work `ahead` batches ahead of the loop; with 0, every token is on-policy. A list of prompts
        is shuffled and repeated. Any other iterable is taken once, in order. A step is recorded when the
        loop asks for the next batch or closes the run.
        """
        wire = (sampling or SamplingParams()).checked()
        if min(groups, samples, max_length) < 1 or not 0 <= ahead <= max_lag or wire.temperature == 0:
            raise InstarError(
                "training needs groups, samples and temperature above 0, and 0 <= ahead <= max_lag"
            )
        source = shuffled_epochs(prompts, self._seed) if isinstance(prompts, Sequence) else iter(prompts)

        def submit(count: int) -> int:
            return self._submit("train", itertools.islice(source, count), samples, wire, max_length)

        self._finish_step()
        self._step_started = time.monotonic()
        for done in itertools.count() if steps is None else range(steps):
            # Near the end, ask for no more than the remaining steps can use.
            pool_size = groups * (1 + ahead if steps is None else min(1 + ahead, steps - done))
            taken, dropped = self._take_groups(groups, pool_size, submit)
            if not taken:
                return
            self._warn_of_failures(taken + dropped)
            batch = Batch(self._steps + 1, self._published().version, taken, max_lag)
            waited = time.monotonic() - self._step_started
            self._step = _OpenStep(batch, dropped, {"wait_seconds": waited, "push_seconds": 0.0})
            yield batch
            self._finish_step()

    def evaluate(
        self,
        prompts: Iterable[Prompt],
        *,
        samples: int = 1,
        sampling: SamplingParams | None = None,
        max_length: int = 4096,
    ) -> float:
        """The mean reward of the last published version, which also goes to the run's metrics."""
        wire, source = (sampling or SamplingParams()).checked(), iter(prompts)
        self._issued["eval"] = (
            0  # every evaluation makes the same random draws, so differences are the policy's
        )
        groups: list[Group] = []
        in_flight = 0
        while in_flight := in_flight + self._submit(
            "eval", itertools.islice(source, _EVAL_WINDOW - in_flight), samples, wire, max_length
        ):
            groups.append(self._next_group("eval"))
            in_flight -= 1
        if not groups:
            raise InstarError("there are no prompts to evaluate")
        if not any(group.episodes for group in groups):
            raise InstarError(f"every episode of the evaluation failed: {describe_failures(groups)}")
        self._warn_of_failures(groups)
        version = self._published().version
        step = self._steps + bool(self._step and self._step.batch.version != version)
        metrics = eval_metrics(groups)
        records.append_metrics(self.folder, {"step": step, "version": version, **metrics})
        return metrics["eval_reward"]

    def log(self, **values: float) -> None:
        """Adds numbers to the current step's line of metrics."""
        if self._step is None:
            raise InstarError("run.log() belongs inside the loop over run.batches()")
        self._step.values.update({name: float(value) for name, value in values.items()})

    def _published(self) -> Publisher:
        if self._publisher is None:
            raise InstarError("engines have no weights yet: call run.publish(policy) first")
        return self._publisher

    def _take_groups(
        self, count: int, pool_size: int, submit: Callable[[int], int]
    ) -> tuple[list[Group], list[Group]]:
        """The first `count` usable groups to finish, and the failed ones that were replaced on the way."""
        taken: list[Group] = []
        dropped: list[Group] = []
        failed_in_a_row = 0
        while len(taken) < count:
            self._in_flight += submit(max(0, pool_size - self._in_flight - len(taken)))
            if not self._in_flight:  # the prompts have run out
                break
            group = self._next_group("train")
            self._in_flight -= 1
            (taken if group.episodes else dropped).append(group)
            failed_in_a_row = 0 if group.episodes else failed_in_a_row + 1
            if failed_in_a_row >= max(_MIN_FAILED_GROUPS, 4 * pool_size):
                raise InstarError(f"{failed_in_a_row} groups in a row failed: {describe_failures(dropped)}")
        if dropped and not taken and not self._steps:
            raise InstarError(f"every group failed: {describe_failures(dropped)}")
        return taken, dropped

    def _submit(
        self, purpose: Purpose, prompts: Iterable[Prompt], samples: int, sampling: Sampling, max_length: int
    ) -> int:
        version, tasks = self._published().version, []
        for prompt in prompts:
            if not isinstance(prompt, Prompt):
                raise InstarError(f"prompts must be instar.Prompt objects, not {type(prompt).__name__}")
            seed = derive_seed(self._seed, purpose, self._issued[purpose])
            task_id = f"{purpose}-{self._nonce}-{next(self._task_numbers)}"
            tasks.append(Task(task_id, purpose, prompt, samples, sampling, max_length, seed, version))
            self._issued[purpose] += 1
        self._actor.call(self._actor.submit(tasks))
        return len(tasks)

    def _next_group(self, purpose: Purpose) -> Group:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self._published().catch_up()
            if group := self._actor.call(self._actor.next_group(purpose, timeout=1)):
                return group
        missing = self._actor.call(self._actor.missing_roles())
        cause = f": no {' and no '.join(missing)} is up" if missing else ""
        raise InstarError(f"no group finished in {self._timeout:g} seconds{cause}")

    def _warn_of_failures(self, groups: list[Group]) -> None:
        """Once for each reason; the metrics count the rest."""
        reasons = {failure.reason for group in groups for failure in group.failed}
        if reasons - self._failures_seen:
            log.warning("episodes failed and are left out: %s", describe_failures(groups))
            self._failures_seen |= reasons

    def _finish_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        batch, publisher, now = step.batch, self._published(), time.monotonic()
        values: dict[str, float] = {"step": batch.step, "version": publisher.version}
        values |= batch_metrics(batch, step.dropped, now - self._step_started, publisher.gap)
        if clash := values.keys() & step.values.keys():
            raise InstarError(f"run.log() cannot replace the run's own {', '.join(sorted(clash))}")
        if values["gated_fraction"] > 0.5:
            log.warning(
                "step %d: the gate rejected %.0f%% of the sequences. The policy moves too far between "
                "sampling and training: lower the learning rate, or how far rollouts run ahead.",
                batch.step,
                100 * values["gated_fraction"],
            )
        event = StepEvent(
            batch.step,
            publisher.version,
            trained=[group.task_id for group in batch.groups],
            dropped={group.task_id: group.failed[0].reason for group in step.dropped},
            metrics={
                name: value if math.isfinite(value) else None
                for name, value in (values | step.values).items()
            },
        )
        self._actor.call(self._actor.record_step(event, f"step-{self._nonce}-{batch.step}"))
        self._steps, self._step_started = batch.step, now
