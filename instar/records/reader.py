"""Reads records from a log, and keeps a subscriber's place in it across restarts of either side."""

import logging
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from instar.records.join import Join, Record, named_tasks
from instar.records.logs import Entry, Log
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.messages import Group, StepEvent

log = logging.getLogger("instar.records")

_MAX_LOOKBACK = 65536  # messages, in search of the first group that waits for its step


class _Cursor(msgspec.Struct):
    """A subscriber's place. It is stored as JSON, so the fields' names are part of the format."""

    floor: int = 0  # the position of the first group that still waits for its step: reading starts again there
    position: int = 0  # that of the first message whose records are not all done
    done: int = 0  # how many of that message's records are done
    cuts: int = 0  # how many of the log's cuts this cursor has taken into account
    format: Literal[1] = 1


class Reader:
    """One pass over a log.

    With a `name`, it goes on where the last reader of that name stopped. Otherwise, or if there was none, it starts
    `back` records before the end, or with None at the beginning.
    """

    def __init__(self, log: Log, name: str | None, back: int | None) -> None:
        self._log = log
        self._name = name
        self._cursor = _first_cursor(log, name, back)
        self._join = Join()
        # Messages between the floor and the cursor's position are read again, only to refill the join.
        self._position = self._cursor.floor
        # The number that the next step event should have, if that is known.
        self._next_step = 1 if self._cursor.position == 0 else None

    def poll(self, follow: bool, wanted: Callable[[Record], bool]) -> Iterator[Record | None]:
        """Yields the wanted records, and None whenever a run that it follows has nothing new."""
        self._rewind_to_new_cuts()  # or a stored position could lie inside a record, which looks like damage
        is_over = not follow
        while True:
            entry = self._read()
            if entry:
                yield from self._deliver(entry, wanted)
            elif is_over:
                break
            elif self._log.is_live():
                yield None
            else:
                is_over = True  # one more round gets what the run wrote just before it ended
        self._save(self._join.oldest_position(self._position), done=0)
        if not self._name:  # a named subscriber leaves these groups for the step that may yet come
            yield from filter(wanted, self._join.waiting_records())

    def _read(self) -> Entry | None:
        """Returns the next entry. Cuts are looked for after the read, since a read may straddle one."""
        while True:
            try:
                entry = self._log.read(self._position)
            except MalformedMessage:
                if not self._rewind_to_new_cuts():
                    raise
            else:
                if not self._rewind_to_new_cuts():
                    return entry

    def _rewind_to_new_cuts(self) -> bool:
        """Goes back to where a resuming run has cut the log, and returns whether there was any new cut."""
        cursor = self._cursor
        new_cuts = self._log.cuts()[cursor.cuts :]
        if not new_cuts:
            return False
        cursor.cuts += len(new_cuts)
        lowest = min(new_cuts)
        if lowest <= cursor.position:
            cursor.position = lowest
            cursor.done = 0
        self._position = min(self._position, lowest)
        self._join.forget_from(self._position)
        self._next_step = None
        return True

    def _deliver(self, entry: Entry, wanted: Callable[[Record], bool]) -> Iterator[Record]:
        """Yields the records that the entry completes and that are not yet done, and moves past the entry."""
        cursor = self._cursor
        floor = self._join.oldest_position(self._position)  # before the entry takes its groups out of the join
        records = self._join.add(entry.message, self._position)
        if self._position >= cursor.position:
            self._warn_of_losses(entry)
            already_done = cursor.done if self._position == cursor.position else 0
            for index in range(already_done, len(records)):
                if wanted(records[index]):
                    yield records[index]
                    self._save(floor, done=index + 1)  # only now that the subscriber asks for the next
            cursor.position = entry.next_position
            cursor.done = 0
        self._position = entry.next_position

    def _warn_of_losses(self, entry: Entry) -> None:
        """Warns of damage, and of the gap in the steps that remains where a resume has cut damage off."""
        if entry.damage:
            log.warning(entry.damage)
        if entry.message is None:
            self._next_step = None
        elif isinstance(entry.message, StepEvent):
            step = entry.message.step
            if self._next_step is not None and step > self._next_step:
                lost = f"step {step - 1}" if step - 1 == self._next_step else f"steps {self._next_step} to {step - 1}"
                log.warning("there is no record of %s; any groups that remain from there count as untrained", lost)
            self._next_step = step + 1

    def _save(self, floor: int, done: int) -> None:
        if not self._name:
            return
        self._cursor.floor = min(floor, self._position)
        self._cursor.position = self._position
        self._cursor.done = done
        self._log.save_cursor(self._name, msgspec.json.encode(self._cursor))


def _first_cursor(log: Log, name: str | None, back: int | None) -> _Cursor:
    saved = log.load_cursor(name) if name else None
    if saved:
        try:
            return msgspec.json.decode(saved, type=_Cursor)
        except msgspec.DecodeError as error:
            raise InstarError(f"the place of the subscriber {name!r} cannot be read: {error}") from None
    cursor = _Cursor(cuts=len(log.cuts())) if back is None else _cursor_near_end(log, back)
    if name:
        log.save_cursor(name, msgspec.json.encode(cursor))
    return cursor


def _cursor_near_end(log: Log, back: int) -> _Cursor:
    """Walks the log backwards: first past `back` records, and then on until no earlier group can still be waiting."""
    cuts = len(log.cuts())
    *positions, end = log.last_positions(back + _MAX_LOOKBACK)
    cursor = _Cursor(floor=end, position=end, cuts=cuts)
    records_passed = 0
    finished_tasks = set[str]()  # named by the steps before the cursor's position
    for position in reversed(positions):
        entry = log.read(position)
        message = entry.message if entry else None
        named = named_tasks(message) if isinstance(message, StepEvent) else []
        if records_passed < back:
            records_passed += len(named)
            if isinstance(message, Group) and message.purpose != "train":
                records_passed += 1
            cursor.position = position
            cursor.done = max(0, records_passed - back)
        elif isinstance(message, Group) and message.task_id in finished_tasks:
            break  # steps take groups in order, so no group before this one waits
        else:
            finished_tasks.update(named)
        cursor.floor = position
    return cursor
