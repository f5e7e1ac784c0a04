"""The tasks that a trainer has in flight: which prompts go out, and which groups make a batch."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from instar.data.mix import Mix
from instar.data.prompts import as_prompt
from instar.run.actor import TrainerActor
from instar.run.metrics import describe_failures
from instar.run.publisher import Publisher
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.messages import Group, Prompt, Purpose, Sampling, Task
from instar_protocol.seeds import derive_seed

_EVAL_WINDOW = 4096  # tasks in flight
# In a row, before the run gives up. On hard prompts a filter drops most groups, and that is no fault.
_MIN_FAILED_GROUPS, _MIN_FILTERED_GROUPS = 32, 256


@dataclass(frozen=True)
class Orders:
    """How each prompt is rolled out, and which groups are wanted."""

    samples: int | Callable[[Prompt], int]
    sampling: Sampling
    max_length: int
    keep: Callable[[Group], bool] | None = None
    eval_step: int | None = None


class Cursor(msgspec.Struct):
    source: int = 0  # tells one source of prompts from another
    drawn: int = 0  # from that source
    submitted: int = 0  # training tasks in all, which seeds the next


class Tasks:
    def __init__(self, actor: TrainerActor, publisher: Publisher, seed: int, timeout: float) -> None:
        self.nonce = secrets.token_hex(3)  # keeps our ids apart from an earlier trainer's
        self.cursor = Cursor()
        self.on_wait: Callable[[], None] = lambda: None
        self._actor = actor
        self._publisher = publisher
        self._seed = seed
        self._timeout = timeout
        self._numbers = itertools.count()
        self._prompts: Iterable[Any] | None = None
        self._source: Iterator[Any] = iter(())
        self._in_flight: dict[str, Task] = {}  # training tasks that no batch has taken yet
        self._taken: list[Task] = []  # for the step that has not yet ended
        self._again: deque[Task] = deque()  # voided ones, whose prompts go out first
        self._restored: tuple[Cursor, list[Task]] | None = None

    @property
    def outstanding(self) -> list[Task]:
        return [*self._taken, *self._in_flight.values(), *self._again]

    def finish_step(self) -> None:
        self._taken = []

    def restore(self, cursor: Cursor, outstanding: list[Task]) -> None:
        """Takes effect when the loop comes to the same prompts."""
        self._restored, self.cursor.submitted = (cursor, outstanding), cursor.submitted

    def train_on(self, prompts: Iterable[Any]) -> None:
        """Voids the tasks of an earlier loop, which may have had other orders."""
        self._actor.call(self._actor.void(list(self._in_flight)))
        self._again, self._in_flight, self._taken = deque(self.outstanding), {}, []
        if prompts is self._prompts or prompts == self._prompts:
            return
        self._prompts, self._again = prompts, deque()
        identity, self._source = (prompts if isinstance(prompts, Mix) else Mix([prompts], seed=self._seed))._open()
        self.cursor = Cursor(identity, 0, self.cursor.submitted)
        if self._restored and self._restored[0].source == self.cursor.source:
            (self.cursor, outstanding), self._restored = self._restored, None
            self._again.extend(outstanding)
            self._source = itertools.islice(self._source, self.cursor.drawn, None)

    def take(self, count: int, pool_size: int, orders: Orders) -> tuple[list[Group], list[Group]]:
        """The first `count` wanted groups to finish, and the others, which were replaced on the way."""
        if self._restored:
            raise InstarError("the run cannot resume: its checkpoint was taken on other prompts than these")
        taken: list[Group] = []
        dropped: list[Group] = []
        failed = filtered = 0  # since the last one that was taken
        while len(taken) < count:
            more = self._draw(pool_size - len(self._in_flight) - len(taken))
            numbers = itertools.count(self.cursor.submitted)
            self.cursor.submitted += len(more)
            self._in_flight |= self._submit("train", more, numbers, orders)
            if not self._in_flight:  # the prompts have run out
                break
            group = self._next_group("train")
            task = self._in_flight.pop(group.task_id)
            if group.episodes and (orders.keep is None or orders.keep(group)):
                taken.append(group)
                self._taken.append(task)
                failed = filtered = 0
                continue
            dropped.append(group)
            failed, filtered = (0, filtered + 1) if group.episodes else (failed + 1, filtered)
            if failed >= max(_MIN_FAILED_GROUPS, 4 * pool_size):
                raise InstarError(f"{failed} groups in a row failed: {describe_failures(dropped)}")
            if filtered >= max(_MIN_FILTERED_GROUPS, 16 * pool_size):
                scores = [episode.score for episode in group.episodes]
                raise InstarError(f"the filter dropped {filtered} groups in a row. The last had scores {scores}")
        return taken, dropped

    def evaluate(self, prompts: Iterable[Any], orders: Orders) -> list[Group]:
        # Every evaluation makes the same random draws, so that differences are the policy's.
        source, numbers = iter(prompts), itertools.count()
        groups: list[Group] = []
        in_flight = 0
        while True:
            in_flight += len(self._submit("eval", itertools.islice(source, _EVAL_WINDOW - in_flight), numbers, orders))
            if not in_flight:
                return groups
            groups.append(self._next_group("eval"))
            in_flight -= 1

    def _draw(self, count: int) -> list[Any]:
        again = [self._again.popleft().prompt for _ in range(min(count, len(self._again)))]
        new = list(itertools.islice(self._source, max(0, count - len(again))))
        self.cursor.drawn += len(new)
        return again + new

    def _submit(
        self, purpose: Purpose, prompts: Iterable[Any], numbers: Iterator[int], orders: Orders
    ) -> dict[str, Task]:
        tasks = [
            Task(
                f"{purpose}-{self.nonce}-{next(self._numbers)}",
                purpose,
                prompt,
                orders.samples(prompt) if callable(orders.samples) else orders.samples,
                orders.sampling,
                orders.max_length,
                seed=derive_seed(self._seed, purpose, next(numbers)),
                min_version=self._publisher.version,
                wants_experts=self._publisher.replays and purpose == "train",
                eval_step=orders.eval_step,
            )
            for prompt in map(as_prompt, prompts)
        ]
        for task in tasks:
            try:
                decode(encode(task))  # a pool would set it aside, and we would wait for it in vain
            except (MalformedMessage, TypeError, UnicodeError) as error:
                raise InstarError(f"a prompt or its settings cannot be sent: {error}") from None
        self._actor.call_unless_hurried(self._actor.submit(tasks))
        return {task.task_id: task for task in tasks}

    def _next_group(self, purpose: Purpose) -> Group:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self.on_wait()
            self._publisher.catch_up()
            if group := self._actor.call(self._actor.next_group(purpose, timeout=1)):
                return group
        missing = self._actor.call(self._actor.missing_roles())
        cause = f": no {' and no '.join(missing)} is up" if missing else ""
        raise InstarError(f"no group finished in {self._timeout:g} seconds{cause}")
