"""Subscribes to a run's groups, each joined to the step that used it."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

from instar.records.bus_log import BusLog
from instar.records.folder_log import FolderLog
from instar.records.join import Record
from instar.records.logs import Log
from instar.records.reader import Reader
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.errors import InstarError
from instar_protocol.messages import Purpose
from instar_protocol.subjects import check_name

_POLL_SECONDS = 0.2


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
    """Returns a run's records, to loop over with `for` or `async for`.

    Args:
        place: The run's folder, or the URL of its bus.
        run: The run's name. A bus URL needs it, and a folder takes none.
        name: A subscription with a name goes on where the last of that name stopped. A record counts as done once
            the loop asks for the next.
        start: Where to start if there is no such place to go on from.
        follow: Whether to wait for new records until the run ends, or to stop after those stored so far.
        purpose: Keeps only the groups for "train", or only those for "eval".
        trained: Keeps only the groups that a step trained on, or only the others.
        where: Keeps only the records for which this function returns a true value.
    """
    on_bus = isinstance(place, str) and "://" in place
    if on_bus != (run is not None):
        raise InstarError("subscribe takes a run's folder, or a bus URL with run=NAME")
    if start not in ("beginning", "now") or purpose not in (None, "train", "eval"):
        raise InstarError("start must be 'beginning' or 'now', and purpose 'train', 'eval' or None")
    if name is not None:
        check_name(name, "the subscription's name")
    back = 0 if start == "now" else None
    return Subscription(
        place, run=run, name=name, back=back, follow=follow, purpose=purpose, trained=trained, where=where
    )


@dataclass(frozen=True)
class Subscription:
    """An iterable of records, with the settings of `subscribe`. Each loop over it opens the log anew."""

    place: str | os.PathLike[str]
    _: KW_ONLY
    run: str | None = None
    name: str | None = None
    back: int | None = None  # how many stored records to start with; None is all
    follow: bool = True
    purpose: Purpose | None = None
    trained: bool | None = None
    where: Callable[[Record], object] | None = None

    def __iter__(self) -> Iterator[Record]:
        with contextlib.closing(self._poll()) as records:
            for record in records:
                if record:
                    yield record
                else:
                    time.sleep(_POLL_SECONDS)

    async def __aiter__(self) -> AsyncIterator[Record]:
        # After a cancellation, a thread may still be inside the generator. So only its last reference closes it.
        records = self._poll()
        end = object()
        while (record := await asyncio.to_thread(next, records, end)) is not end:
            if isinstance(record, Record):
                yield record
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def connect(self) -> Log:
        """Opens the run's log, which the caller must close."""
        if self.run:
            return BusLog(BusAddress(str(self.place), self.run, Credentials.from_environment()))
        return FolderLog(Path(self.place))

    def wanted(self, record: Record) -> bool:
        """Returns whether the record passes all filters."""
        if self.purpose is not None and record.group.purpose != self.purpose:
            return False
        was_trained = record.trained_step is not None
        if self.trained is not None and was_trained != self.trained:
            return False
        return self.where is None or bool(self.where(record))

    def _poll(self) -> Generator[Record | None, None, None]:
        """Yields None while there is nothing to read, so that each kind of loop can wait in its own way."""
        with contextlib.closing(self.connect()) as log:
            yield from Reader(log, self.name, self.back).poll(self.follow, self.wanted)
