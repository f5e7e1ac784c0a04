"""A log is a run's groups and step events in order. The run's folder has one, and so has its bus."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from instar_protocol.messages import Message


@dataclass(frozen=True)
class Entry:
    """What a log has at one position."""

    message: Message | None  # None if it is unreadable or evicted, and so to be skipped
    next_position: int
    damage: str = ""  # for a skipped entry, a warning that says what is lost


class Log(Protocol):
    """What a subscription needs of the place that it reads. Positions start at 0 and grow."""

    def read(self, position: int) -> Entry | None:
        """Returns the entry at a position, or None at the end of the log."""

    def last_positions(self, count: int) -> Sequence[int]:
        """Returns the positions of the last `count` messages, and after them the position of the end."""

    def cuts(self) -> list[int]:
        """Returns each position to which a resuming run has cut the log back, oldest first."""

    def is_live(self) -> bool:
        """Returns whether the run may still add messages."""

    def load_cursor(self, name: str) -> bytes | None:
        """Returns what the subscriber of that name last saved, if anything."""

    def save_cursor(self, name: str, cursor: bytes) -> None:
        """Stores a subscriber's place beside the log. `load_cursor` must have been called before."""

    def close(self) -> None:
        """Releases any connection."""
