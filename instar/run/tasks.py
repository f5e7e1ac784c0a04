"""The tasks that a trainer has in flight: which prompts go out, and which of their groups make a batch.

A task asks the agent pool to roll out one prompt several times. Its result is a group of episodes.
"""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from instar.data.mix import Mix
from instar.data.prompts import as_prompt
from instar.run.actor import TrainerActor
from instar.run.alerts import Alerts, describe_failures
from instar.run.curriculum import Streaks
from instar.run.publish import Publisher
from instar.run.settings import RolloutSettings
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.messages import Group, Prompt, Purpose, Task
from instar_protocol.seeds import derive_seed

_MAX_EVAL_TASKS = 4096  # in flight
_POLL_SECONDS = 1  # while waiting for a group, between looks at new engines and at SIGTERM
# The run gives up after so many dropped groups in a row, or after so many times the tasks in flight if that is more.
# On hard prompts a filter drops most groups, and that is no fault.
_FAILED_GROUPS_LIMIT = 32
_FAILED_POOLS_LIMIT = 4
_FILTERED_GROUPS_LIMIT = 256
_FILTERED_POOLS_LIMIT = 16


class Cursor(msgspec.Struct):
    """The run's place in its prompts. Checkpoints store it."""

    source: int = 0  # a digest that tells one source of prompts from another
    drawn: int = 0  # prompts taken from that source
    submitted: int = 0  # training tasks in the whole run, which seeds the next


@dataclass
class Selection:
    """The groups that finished while one batch was collected."""

    taken: list[Group] = field(default_factory=list)  # for the batch
    dropped: list[Group] = field(default_factory=list)  # every episode failed, or the filter refused them
    skipped_prompts: int = 0  # by the curriculum


@dataclass(frozen=True)
class _SavedPlace:
    """What a checkpoint knew of the prompts."""

    cursor: Cursor
    outstanding: list[Task]


class Tasks:
    """Sends prompts to the agent pool and collects their groups, on rank 0."""

    def __init__(self, actor: TrainerActor, publisher: Publisher, alerts: Alerts, seed: int, timeout: float) -> None:
        self.nonce = secrets.token_hex(3)  # keeps our ids apart from an earlier trainer's
        self.cursor = Cursor()
        self.streaks = Streaks()
        self._actor = actor
        self._publisher = publisher
        self._alerts = alerts
        self._seed = seed
        self._timeout = timeout
        self._task_numbers = itertools.count()
        self._prompts: Iterable[Any] | None = None  # as the loop gave them
        self._source: Iterator[Any] = iter(())  # those of them that are still to be drawn
        self._in_flight: dict[str, Task] = {}  # by id: training tasks that no batch has taken yet
        self._in_open_step: list[Task] = []
        self._to_resend: deque[Task] = deque()  # voided tasks, whose prompts go out first
        self._saved_place: _SavedPlace | None = None

    @property
    def outstanding(self) -> list[Task]:
        """The training tasks whose prompts are drawn, but belong to no finished step."""
        return [*self._in_open_step, *self._in_flight.values(), *self._to_resend]

    def finish_step(self) -> None:
        """Marks the tasks of the last batch as done."""
        self._in_open_step = []
        self._actor.open_journals = {task.journal for task in self.outstanding}  # it removes the others

    def restore(self, cursor: Cursor, outstanding: list[Task]) -> None:
        """Remembers a checkpoint's place in the prompts. It takes effect when the loop comes to the same prompts."""
        self._saved_place = _SavedPlace(cursor, outstanding)
        self.cursor.submitted = cursor.submitted

    def train_on(self, prompts: Iterable[Any]) -> None:
        """Draws from these prompts from now on. Voids an earlier loop's tasks, which may have had other settings."""
        self._actor.call(self._actor.void(list(self._in_flight)))
        self._to_resend = deque(self.outstanding)
        self._in_flight = {}
        self._in_open_step = []
        if prompts is self._prompts or prompts == self._prompts:
            return

        self._prompts = prompts
        self._to_resend = deque()
        mix = prompts if isinstance(prompts, Mix) else Mix([prompts], seed=self._seed)
        digest, self._source = mix._open()
        self.cursor = Cursor(source=digest, drawn=0, submitted=self.cursor.submitted)

        saved = self._saved_place
        if saved and saved.cursor.source == digest:
            self._saved_place = None
            self.cursor = saved.cursor
            self._to_resend.extend(saved.outstanding)
            self._source = itertools.islice(self._source, saved.cursor.drawn, None)

    def require_saved_prompts(self) -> None:
        """Raises InstarError unless the loop has come to the prompts that a restored checkpoint was taken on."""
        if self._saved_place:
            raise InstarError("the run cannot resume: its checkpoint was taken on other prompts than these")

    def take(
        self, count: int, pool_size: int, rollout: RolloutSettings, while_waiting: Callable[[], None]
    ) -> Selection:
        """Collects the first `count` wanted groups to finish, or fewer if the prompts run out.

        It tops up the tasks in flight, so that with the groups taken so far they number `pool_size`.
        `while_waiting` is called at least once a second, and may raise to end the wait.
        """
        selection = Selection()
        failed_in_a_row = 0
        filtered_in_a_row = 0  # a failed group does not end this streak
        arrived: deque[Group] = deque()  # never more than the batch still needs
        while len(selection.taken) < count:
            room = pool_size - len(self._in_flight) - len(selection.taken)
            selection.skipped_prompts += self._send_training_tasks(room, rollout)
            if not self._in_flight:  # the prompts have run out
                break
            if not arrived:
                arrived += self._next_groups("train", count - len(selection.taken), while_waiting)
            group = arrived.popleft()
            task = self._in_flight.pop(group.task_id)
            if rollout.curriculum:
                self.streaks.note(group, rollout.curriculum)

            if not group.episodes:
                selection.dropped.append(group)
                failed_in_a_row += 1
            elif rollout.keep is not None and not rollout.keep(group):
                selection.dropped.append(group)
                failed_in_a_row = 0
                filtered_in_a_row += 1
            else:
                selection.taken.append(group)
                self._in_open_step.append(task)
                failed_in_a_row = 0
                filtered_in_a_row = 0
            self._alerts.note_selection(group, is_taken=failed_in_a_row == filtered_in_a_row == 0)

            if failed_in_a_row >= max(_FAILED_GROUPS_LIMIT, _FAILED_POOLS_LIMIT * pool_size):
                raise InstarError(f"{failed_in_a_row} groups in a row failed: {describe_failures(selection.dropped)}")
            if filtered_in_a_row >= max(_FILTERED_GROUPS_LIMIT, _FILTERED_POOLS_LIMIT * pool_size):
                problem = f"the filter dropped {filtered_in_a_row} groups in a row"
                raise InstarError(f"{problem}. The last had scores {[episode.score for episode in group.episodes]}")
        return selection

    def evaluate(
        self, prompts: Iterable[Any], rollout: RolloutSettings, while_waiting: Callable[[], None]
    ) -> list[Group]:
        """Returns a group for each prompt, in the order that they finish. `while_waiting` is as in `take`."""
        remaining = iter(prompts)
        groups: list[Group] = []
        submitted = 0  # seeds start at 0 in every evaluation, so that differences between two are the policy's
        while True:
            room = _MAX_EVAL_TASKS - (submitted - len(groups))
            tasks = self._new_tasks("eval", itertools.islice(remaining, room), submitted, rollout)
            self._submit(tasks)
            submitted += len(tasks)
            if len(groups) == submitted:
                return groups
            groups += self._next_groups("eval", submitted - len(groups), while_waiting)

    def _send_training_tasks(self, count: int, rollout: RolloutSettings) -> int:
        """Sends up to `count` tasks, first for voided prompts. Returns how many prompts the curriculum skipped."""
        voided = [self._to_resend.popleft() for _ in range(min(count, len(self._to_resend)))]
        # With its old seed a task has its old journal, so its episodes go on from where they were.
        tasks = [self._make_task("train", task.prompt, task.seed, rollout) for task in voided]
        streaks = self.streaks if rollout.curriculum else Streaks()
        new, skipped = streaks.draw(self._source, count - len(voided))
        tasks += self._new_tasks("train", new, self.cursor.submitted, rollout)
        self.cursor.drawn += len(new) + skipped
        self.cursor.submitted += len(new)
        # Until our first step has ended, we may yet draw tasks for which an earlier trainer has left journals.
        if self._actor.open_journals is not None:
            self._actor.open_journals.update(task.journal for task in tasks)
        self._submit(tasks)
        self._in_flight |= {task.task_id: task for task in tasks}
        return skipped

    def _submit(self, tasks: list[Task]) -> None:
        """Puts the tasks on the bus's work queue."""
        if tasks:
            self._actor.call_unless_hurried(self._actor.submit(tasks))

    def _new_tasks(
        self, purpose: Purpose, prompts: Iterable[Any], first_seed_index: int, rollout: RolloutSettings
    ) -> list[Task]:
        return [
            self._make_task(purpose, as_prompt(prompt), derive_seed(self._seed, purpose, seed_index), rollout)
            for seed_index, prompt in enumerate(prompts, first_seed_index)
        ]

    def _make_task(self, purpose: Purpose, prompt: Prompt, seed: int, rollout: RolloutSettings) -> Task:
        task = Task(
            task_id=f"{purpose}-{self.nonce}-{next(self._task_numbers)}",
            purpose=purpose,
            prompt=prompt,
            samples=rollout.samples(prompt) if callable(rollout.samples) else rollout.samples,
            sampling=rollout.sampling,
            max_length=rollout.max_length,
            seed=seed,
            min_version=self._publisher.version,
            wants_experts=self._publisher.replays_routing and purpose == "train",
            eval_step=rollout.eval_step,
            revocable=True,
        )
        try:
            received = decode(encode(task))  # a pool would set a malformed task aside, and we would wait for it in vain
        except (MalformedMessage, TypeError, UnicodeError) as error:
            raise InstarError(f"a prompt or its settings cannot be sent: {error}") from None
        assert isinstance(received, Task)

        if purpose == "eval":  # it scores one version, so a new trainer starts it anew
            task.journal = task.task_id
        else:  # the name holds only what a resumed run would draw again
            lineage = self._publisher.lineage
            task.journal = f"train-{derive_seed(lineage.run_id, seed, received.prompt):x}"
            task.earlier_versions = lineage.replayable(rollout.max_lag, rollout.on_policy)
        return task

    def _next_groups(self, purpose: Purpose, most: int, while_waiting: Callable[[], None]) -> list[Group]:
        """Waits for 1 to `most` groups to finish, and meanwhile pushes the weights to engines that lack them."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            while_waiting()
            self._publisher.catch_up()
            if groups := self._actor.call(self._actor.next_groups(purpose, most, timeout=_POLL_SECONDS)):
                for group in groups:
                    self._alerts.note_group(group)
                return groups
        missing = self._actor.call(self._actor.missing_roles())
        cause = f": no {' and no '.join(missing)} is up" if missing else ""
        raise InstarError(f"no group finished in {self._timeout:g} seconds{cause}")
