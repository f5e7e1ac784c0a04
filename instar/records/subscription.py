"""A run's groups, each joined to the step that used it."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from instar.records.logs import BusLog, FolderLog, Log
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.messages import Group, Purpose, StepEvent
from instar_protocol.subjects import check_name

_POLL_SECONDS = 0.2
_MAX_WAITING = 65536  # messages back to the first group that waits for its step
_PATIENCE_STEPS = 256  # after which a group that no step has named counts as one that none will


@dataclass(frozen=True)
class Record:
    group: Group
    step: StepEvent | None  # the one that trained or dropped it. An evaluation's group has none

    @property
    def step_number(self) -> int | None:
        """Of that step, or of the one after which it was evaluated."""
        return self.step.step if self.step else self.group.eval_step

    @property
    def trained_step(self) -> int | None:
        return self.step.step if self.step and self.group.task_id not in self.step.dropped else None

    @property
    def dropped(self) -> str | None:
        """Why its step did not train it."""
        return self.step.dropped.get(self.group.task_id) if self.step else None


class _Cursor(msgspec.Struct):
    floor: int = 0  # of the first group that still waits for its step: reading starts again there
    position: int = 0  # of the first message whose records are not all done
    done: int = 0  # how many of those are
    cuts: int = 0  # how many of the log's it has taken into account
    format: Literal[1] = 1


def subscribe(
    place: str | os.PathLike[str],
    *,
    run: str | None = None,
    name: str | None = None,
    start: Literal["beginning", "now"] = "beginning",
    follow: bool = True,
    purpose: Purpose | None = None,
    trained: bool | None = None,
    where: Callable[[Record], object] | None = None,
) -> "Subscription":
    """Records to loop over, with `for` or `async for`, until the run ends; without `follow`, those stored so far.

    `place` is a run's folder, or a bus URL with the name of the `run`. A subscription with a `name` goes on where
    the last of that name stopped, and a record counts as done once the next is asked for. The last three filter.
    """
    on_bus = isinstance(place, str) and "://" in place
    if on_bus != (run is not None):
        raise InstarError("subscribe takes a run's folder, or a bus URL with run=NAME")
    if start not in ("beginning", "now") or purpose not in (None, "train", "eval"):
        raise InstarError("start must be 'beginning' or 'now', and purpose 'train', 'eval' or None")
    if name is not None:
        check_name(name, "the subscription's name")

    def connect() -> Log:
        return BusLog(BusAddress(str(place), run, Credentials.from_environment())) if run else FolderLog(Path(place))

    def wanted(record: Record) -> bool:
        fits = purpose in (None, record.group.purpose) and trained in (None, record.trained_step is not None)
        return fits and (where is None or bool(where(record)))

    return Subscription(connect, name, 0 if start == "now" else None, follow, wanted)


@dataclass(frozen=True)
class Subscription:
    connect: Callable[[], Log]
    name: str | None = None
    back: int | None = None  # how many stored records to start with; None is all
    follow: bool = True
    wanted: Callable[[Record], bool] = lambda _: True

    def __iter__(self) -> Iterator[Record]:
        with contextlib.closing(self._poll()) as records:
            for record in records:
                if record:
                    yield record
                else:
                    time.sleep(_POLL_SECONDS)

    async def __aiter__(self) -> AsyncIterator[Record]:
        records, end = self._poll(), object()  # a cancelled step may still run, so its last reference closes it
        while (record := await asyncio.to_thread(next, records, end)) is not end:
            if isinstance(record, Record):
                yield record
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def _start(self, log: Log) -> _Cursor:
        if self.name and (saved := log.load(self.name)):
            try:
                return msgspec.json.decode(saved, type=_Cursor)
            except msgspec.DecodeError as error:
                raise InstarError(f"the place of the subscriber {self.name!r} cannot be read: {error}") from None
        cursor = _Cursor(cuts=len(log.cuts())) if self.back is None else _near_end(log, self.back)
        if self.name:
            log.save(self.name, msgspec.json.encode(cursor))
        return cursor

    def _poll(self) -> Generator[Record | None, None, None]:
        """Yields None while there is nothing to read."""
        with contextlib.closing(self.connect()) as log:
            cursor = self._start(log)
            join, position, over = _Join(), cursor.floor, not self.follow

            def save(done: int) -> None:
                if self.name:
                    cursor.floor, cursor.position, cursor.done = min(floor, position), position, done
                    log.save(self.name, msgspec.json.encode(cursor))

            while True:
                try:
                    entry = log.read(position)
                except MalformedMessage:
                    if len(log.cuts()) == cursor.cuts:
                        raise
                if cuts := log.cuts()[cursor.cuts :]:  # looked at after the read, which may have straddled one
                    if min(cuts) <= cursor.position:
                        cursor.position, cursor.done = min(cuts), 0
                    position, cursor.cuts = min(position, *cuts), cursor.cuts + len(cuts)
                    join.drop_from(position)
                elif entry:
                    floor = join.floor(position)
                    records = join.take(entry[0], position)
                    if position >= cursor.position:
                        for index in range(cursor.done if position == cursor.position else 0, len(records)):
                            if self.wanted(records[index]):
                                yield records[index]
                                save(index + 1)
                        cursor.position, cursor.done = entry[1], 0
                    position = entry[1]
                elif over:
                    break
                elif not (over := not log.is_live()):  # if it is over, one more read gets its last words
                    yield None
            floor = join.floor(position)
            save(0)
            if not self.name:  # a named one keeps them for the step that may yet come
                yield from filter(self.wanted, join.rest())


def _near_end(log: Log, back: int) -> _Cursor:
    """With so many records after it, and a floor below the groups that wait there."""
    cuts, (*places, end) = len(log.cuts()), log.last_positions(back + _MAX_WAITING)
    cursor, used = _Cursor(end, end, 0, cuts), set[str]()
    for place in reversed(places):
        message, _ = log.read(place) or (None, 0)
        named = [*message.trained, *message.dropped] if isinstance(message, StepEvent) else []
        if back > 0:
            back -= len(named) + (isinstance(message, Group) and message.purpose != "train")
            cursor.position, cursor.done = place, max(0, -back)
        elif isinstance(message, Group) and message.task_id in used:  # steps take groups in order, so none waits below
            break
        else:
            used.update(named)
        cursor.floor = place
    return cursor


class _Join:
    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Group, int, int]] = {}  # each with its position and the steps before it
        self._steps = 0

    def take(self, message: object, position: int) -> list[Record]:
        if isinstance(message, Group):
            if message.purpose != "train":
                return [Record(message, None)]
            self._waiting.setdefault(message.task_id, (message, position, self._steps))
        if not isinstance(message, StepEvent):
            return []
        self._steps += 1
        named = [task for task in (*message.trained, *message.dropped) if task in self._waiting]
        records = [Record(self._waiting.pop(task)[0], message) for task in named]
        overdue = [task for task, (*_, steps) in self._waiting.items() if self._steps - steps > _PATIENCE_STEPS]
        return records + [Record(self._waiting.pop(task)[0], None) for task in overdue]

    def floor(self, position: int) -> int:
        return next((place for _, place, _ in self._waiting.values()), position)

    def drop_from(self, position: int) -> None:
        self._waiting = {task: entry for task, entry in self._waiting.items() if entry[1] < position}

    def rest(self) -> list[Record]:
        return [Record(group, None) for group, *_ in self._waiting.values()]
