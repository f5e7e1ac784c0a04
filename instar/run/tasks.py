"""The tasks that a trainer has in flight: which prompts go out, and which groups make a batch."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from instar.prompts import shuffled_epochs
from instar.run.actor import TrainerActor
from instar.run.metrics import describe_failures
from instar.run.publisher import Publisher
from instar.seeds import derive_seed
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.messages import Group, Prompt, Purpose, Sampling, Task

_EVAL_WINDOW = 4096  # tasks in flight
_MIN_FAILED_GROUPS = 32  # in a row, before the run gives up


@dataclass(frozen=True)
class Orders:
    """How each prompt is rolled out."""

    samples: int
    sampling: Sampling
    max_length: int


class Tasks:
    def __init__(self, actor: TrainerActor, publisher: Publisher, seed: int, timeout: float) -> None:
        self.nonce = secrets.token_hex(3)  # keeps our ids apart from an earlier trainer's
        self._actor = actor
        self._publisher = publisher
        self._seed = seed
        self._timeout = timeout
        self._numbers = itertools.count()
        self._training_numbers = itertools.count()
        self._prompts: Iterable[Prompt] | None = None
        self._source: Iterator[Prompt] = iter(())
        self._in_flight: dict[str, Prompt] = {}  # training tasks that no batch has taken yet

    def train_on(self, prompts: Iterable[Prompt]) -> None:
        """Voids the tasks of an earlier loop, which may have had other orders."""
        unused, self._in_flight = self._in_flight, {}
        self._actor.call(self._actor.void(list(unused)))
        if prompts is self._prompts or prompts == self._prompts:
            self._source = itertools.chain(unused.values(), self._source)
        else:
            self._source = (
                shuffled_epochs(prompts, self._seed) if isinstance(prompts, Sequence) else iter(prompts)
            )
        self._prompts = prompts

    def take(self, count: int, pool_size: int, orders: Orders) -> tuple[list[Group], list[Group]]:
        """The first `count` usable groups to finish, and the failed ones that were replaced on the way."""
        taken: list[Group] = []
        dropped: list[Group] = []
        failed_in_a_row = 0
        while len(taken) < count:
            more = itertools.islice(self._source, max(0, pool_size - len(self._in_flight) - len(taken)))
            self._in_flight |= self._submit("train", more, self._training_numbers, orders)
            if not self._in_flight:  # the prompts have run out
                break
            group = self._next_group("train")
            del self._in_flight[group.task_id]
            (taken if group.episodes else dropped).append(group)
            failed_in_a_row = 0 if group.episodes else failed_in_a_row + 1
            if failed_in_a_row >= max(_MIN_FAILED_GROUPS, 4 * pool_size):
                raise InstarError(f"{failed_in_a_row} groups in a row failed: {describe_failures(dropped)}")
        return taken, dropped

    def evaluate(self, prompts: Iterable[Prompt], orders: Orders) -> list[Group]:
        # Every evaluation makes the same random draws, so that differences are the policy's.
        source, numbers = iter(prompts), itertools.count()
        groups: list[Group] = []
        in_flight = 0
        while True:
            in_flight += len(
                self._submit("eval", itertools.islice(source, _EVAL_WINDOW - in_flight), numbers, orders)
            )
            if not in_flight:
                return groups
            groups.append(self._next_group("eval"))
            in_flight -= 1

    def _submit(
        self, purpose: Purpose, prompts: Iterable[Prompt], numbers: Iterator[int], orders: Orders
    ) -> dict[str, Prompt]:
        tasks = [
            Task(
                f"{purpose}-{self.nonce}-{next(self._numbers)}",
                purpose,
                prompt,
                orders.samples,
                orders.sampling,
                orders.max_length,
                seed=derive_seed(self._seed, purpose, next(numbers)),
                min_version=self._publisher.version,
                wants_experts=self._publisher.replays and purpose == "train",
            )
            for prompt in prompts
        ]
        for task in tasks:
            try:
                decode(encode(task))  # a pool would set it aside, and we would wait for it in vain
            except (MalformedMessage, TypeError, UnicodeError) as error:
                raise InstarError(
                    f"a prompt must be an instar.Prompt, with valid settings: {error}"
                ) from None
        self._actor.call(self._actor.submit(tasks))
        return {task.task_id: task.prompt for task in tasks}

    def _next_group(self, purpose: Purpose) -> Group:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self._publisher.catch_up()
            if group := self._actor.call(self._actor.next_group(purpose, timeout=1)):
                return group
        missing = self._actor.call(self._actor.missing_roles())
        cause = f": no {' and no '.join(missing)} is up" if missing else ""
        raise InstarError(f"no group finished in {self._timeout:g} seconds{cause}")
