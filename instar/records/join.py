"""Joins each group in a log to the step event that later says what became of the group."""

from dataclasses import dataclass

from instar_protocol.messages import Group, Message, StepEvent

_PATIENCE_STEPS = 256  # after which a group that no step has named counts as one that none will


@dataclass(frozen=True)
class Record:
    """One group of episodes, and what the run did with it."""

    group: Group
    step: StepEvent | None  # the step that trained or dropped the group. An evaluation's group has none

    @property
    def step_number(self) -> int | None:
        """The number of the step that trained or dropped the group, or after which the group was evaluated."""
        return self.step.step if self.step else self.group.eval_step

    @property
    def trained_step(self) -> int | None:
        """The number of the step that trained on the group, if any did."""
        if self.step is None or self.group.task_id in self.step.dropped:
            return None
        return self.step.step

    @property
    def dropped(self) -> str | None:
        """The reason why the group's step did not train on it, or None."""
        return self.step.dropped.get(self.group.task_id) if self.step else None


@dataclass(frozen=True)
class _WaitingGroup:
    group: Group
    position: int  # in the log
    steps_before: int  # how many step events the join had seen when the group came


class Join:
    """Takes a log's messages in order, and keeps each training group until a step event names it."""

    def __init__(self) -> None:
        self._waiting: dict[str, _WaitingGroup] = {}  # by task id, in the log's order
        self._steps = 0

    def add(self, message: Message | None, position: int) -> list[Record]:
        """Returns the records that this message completes."""
        if isinstance(message, StepEvent):
            self._steps += 1
            return self._take_named(message) + self._take_overdue()
        if isinstance(message, Group):
            if message.purpose != "train":
                return [Record(message, None)]
            self._waiting.setdefault(message.task_id, _WaitingGroup(message, position, self._steps))
        return []

    def oldest_position(self, default: int) -> int:
        """Returns the position of the first group that waits for its step, or `default` if none waits."""
        return next((waiting.position for waiting in self._waiting.values()), default)

    def forget_from(self, position: int) -> None:
        """Forgets the groups at that position and after it."""
        self._waiting = {task_id: each for task_id, each in self._waiting.items() if each.position < position}

    def waiting_records(self) -> list[Record]:
        """Returns a record with no step for each group that still waits."""
        return [Record(waiting.group, None) for waiting in self._waiting.values()]

    def _take_named(self, event: StepEvent) -> list[Record]:
        named = [task_id for task_id in named_tasks(event) if task_id in self._waiting]
        return [Record(self._waiting.pop(task_id).group, event) for task_id in named]

    def _take_overdue(self) -> list[Record]:
        cutoff = self._steps - _PATIENCE_STEPS
        overdue = [task_id for task_id, waiting in self._waiting.items() if waiting.steps_before < cutoff]
        return [Record(self._waiting.pop(task_id).group, None) for task_id in overdue]


def named_tasks(event: StepEvent) -> list[str]:
    """Returns the ids of the tasks that a step trained on or dropped, in the order of their records."""
    return [*event.trained, *event.dropped]
