"""The records of the trajectory file, and how a reader gets past damage.

A record is a length in 8 bytes, and then a message of that length. It has no checksum, so it counts as whole if its
message decodes. Users' data may hold bytes that look like a record. So a reader searches for the next record only
when neither the damaged record's length nor a resume's cut says where that is.
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec

from instar.records.logs import Entry
from instar_protocol.codec import decode, encode
from instar_protocol.errors import MalformedMessage
from instar_protocol.messages import FORMAT, Group, Message, StepEvent

_LENGTH = struct.Struct("<Q")
_MAX_LENGTH = 2**32 - 1
# A length of at most that, and then a msgpack map whose first key is "type".
_START = re.compile(rb".{4}\0{4}[\x80-\x8f]\xa4type(?:\xa5Group|\xa9StepEvent)", re.DOTALL)
_START_BYTES = 24  # the most that this pattern matches
_SEARCH_BYTES = 2**20  # read at a time
_GUESSED_RECORD_BYTES = 2**20  # of a record that has lost its length


class _Header(msgspec.Struct):
    format: int


def to_record(message: Group | StepEvent, encoded: bytes = b"") -> list[bytes]:
    """Returns the pieces to append to the file. `encoded` is the message as it arrived, which saves encoding it."""
    # Another program may order the fields in its own way, and a reader of a damaged file relies on ours.
    starts_like_ours = _START.match(_LENGTH.pack(len(encoded)) + encoded[:_START_BYTES])
    ends_like_ours = encoded[-8:-1] == b"\xa6format"
    data = encoded if starts_like_ours and ends_like_ours else encode(message)
    return [_LENGTH.pack(len(data)), data]


class TrajectoryFile:
    """Reads the file up to the `size` that it has when it is opened. Use it in a `with` block.

    `cuts` are the sizes to which resumes have cut the file back. Some releases cut in the middle of a record.
    """

    def __init__(self, path: Path, cuts: Sequence[int]) -> None:
        self._path = path
        self._cuts = sorted(cuts)
        self._file = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, start: int) -> Entry | None:
        """Returns the record at an offset. For damage, it returns an entry with no message that leads past it.

        Returns None if no whole record follows. Raises MalformedMessage for a record of a newer format.
        """
        if entry := self._whole_record(start):
            return entry
        self._refuse_newer_format(start)
        next_start = self._after_damage(start)
        return None if next_start is None else Entry(None, next_start, self.describe_damage(start, next_start))

    def positions(self) -> Iterator[int]:
        """Yields 0, and then the offset after each entry. Where nothing is damaged, it decodes no message."""
        position = 0
        while True:
            yield position
            if end := self._confirmed_end(position):
                position = end
            elif entry := self.read(position):
                position = entry.next_position
            else:
                return

    def whole_size(self, limit: int) -> int:
        """Returns the offset after the last whole record that lies within the first `limit` bytes."""
        starts = [position for position in self.positions() if position < limit]
        for start in reversed(starts):
            entry = self.read(start)
            if entry and entry.message and entry.next_position <= limit:
                return entry.next_position
        return 0

    def describe_damage(self, start: int, end: int) -> str:
        """Returns the warning for bytes that a reader leaves out."""
        lost = f"the {end - start:,} bytes from byte {start:,} on"
        return f"{self._path} is damaged: {lost} hold no whole record, and are left out"

    # One record

    def _bytes(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(max(0, min(count, self.size - start)))

    def _starts_record(self, position: int) -> bool:
        return _START.match(self._bytes(position, _START_BYTES)) is not None

    def _stated_end(self, start: int) -> int:
        """Returns the offset after the record, if its length is to be believed."""
        length = int.from_bytes(self._bytes(start, _LENGTH.size), "little")
        return start + _LENGTH.size + length

    def _payload(self, start: int) -> bytes:
        return self._bytes(start + _LENGTH.size, self._stated_end(start) - start - _LENGTH.size)

    def _cut_within(self, start: int) -> int | None:
        """Returns the offset at which a resumed run began to write in the middle of this record, if one did."""
        end = self._stated_end(start)
        return next((cut for cut in self._cuts if start < cut < end and self._starts_record(cut)), None)

    def _confirmed_end(self, start: int) -> int | None:
        """Returns the record's stated end, if the file ends there or another record starts there."""
        end = self._stated_end(start)
        if not self._starts_record(start) or self._cut_within(start):
            return None
        return end if end == self.size or (end < self.size and self._starts_record(end)) else None

    def _fits(self, start: int) -> bool:
        end = self._stated_end(start)
        return end <= min(self.size, start + _MAX_LENGTH) and not self._cut_within(start)

    def _whole_record(self, start: int) -> Entry | None:
        if not self._fits(start):
            return None
        try:
            message: Message = decode(self._payload(start))
        except MalformedMessage:
            return None
        return Entry(message, self._stated_end(start))

    def _refuse_newer_format(self, start: int) -> None:
        """Such a record is no damage, and to skip it would hide what a later release wrote."""
        if not self._fits(start):
            return
        try:
            version = msgspec.msgpack.decode(self._payload(start), type=_Header).format
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        # The format is a message's last byte. If only that was cut off, the next record's first byte stands there.
        if version > FORMAT and not self._starts_record(self._stated_end(start) - 1):
            problem = f"a message has format {version}; this Instar reads up to {FORMAT}"
            raise MalformedMessage(f"{self._path}, byte {start}: {problem}")

    # Damage

    def _after_damage(self, start: int) -> int | None:
        """Returns where reading goes on after the damaged record at `start`, or None if nothing whole follows."""
        stated_end = start
        if self._starts_record(start):
            if known := self._cut_within(start) or self._confirmed_end(start):
                return known
            if self._is_unfinished(start):
                return None
            stated_end = self._stated_end(start)
        for candidate in self._search(start + 1):
            damaged_end = stated_end if candidate < stated_end else candidate + _GUESSED_RECORD_BYTES
            if self._begins_series(candidate, damaged_end):
                return candidate
        return None

    def _is_unfinished(self, start: int) -> bool:
        """Whether the rest of the file is the beginning of this one message, as while it is being written."""
        if self._stated_end(start) <= self.size:
            return False
        try:
            msgspec.msgpack.decode(self._payload(start), type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError) as error:
            return "truncated" in str(error)
        return False

    def _search(self, start: int) -> Iterator[int]:
        """Yields each offset from `start` on that looks like the start of a record."""
        for offset in range(start, self.size, _SEARCH_BYTES):
            for match in _START.finditer(self._bytes(offset, _SEARCH_BYTES + _START_BYTES)):
                if match.start() < _SEARCH_BYTES:  # or else the next round has it
                    yield offset + match.start()

    def _begins_series(self, start: int, damaged_end: int) -> bool:
        """Whether whole records lead from `start` out of the damaged record, or up to a further cut or to zeros.

        A record among users' bytes does not pass, because the rest of the message around it comes next.
        """
        position = start
        while entry := self._whole_record(position):
            position = entry.next_position
            if position >= damaged_end:
                return True
        if position == start:
            self._refuse_newer_format(start)
            return False
        following = self._bytes(position, _START_BYTES)
        if len(following) < _START_BYTES or not any(following):
            return True
        # A record that is torn within its first bytes does not look like one, but the next comes at once.
        return any(self._starts_record(position + skipped) for skipped in range(_START_BYTES))
