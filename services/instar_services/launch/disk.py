"""Notices that a run's disk is full, which otherwise shows only as services that die or fall silent."""

import errno
import tempfile
import time
from pathlib import Path

from instar_protocol.errors import InstarError
from instar_services.launch.display import Display

_PROBE_BYTES = 2**16
_PROBE_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0  # with a disk that stays full. After 15, services begin to report each other as missing


def find_full_disk(folder: Path) -> str:
    """Returns a phrase that says that the folder's disk is full, or else "".

    It tries a write, since a disk's free bytes show neither a quota nor a lack of inodes.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"the disk of {folder} is full ({error.strerror})"
    return ""


class DiskWatch:
    """Warns when the disk of a run's folder fills, and ends the run if it stays full."""

    def __init__(self, folder: Path, display: Display) -> None:
        self._folder = folder
        self._display = display
        self._probe_at = 0.0
        self._give_up_at: float | None = None  # set while the disk is full

    @property
    def is_full(self) -> bool:
        """Whether the last `look` found the disk full."""
        return self._give_up_at is not None

    def look(self) -> None:
        """Probes the disk if that is due. Raises InstarError once it has been full for too long."""
        now = time.monotonic()
        if now < self._probe_at:
            return
        self._probe_at = now + _PROBE_SECONDS
        problem = find_full_disk(self._folder)
        if problem and self._give_up_at is None:
            self._give_up_at = now + _PATIENCE_SECONDS
            self._display.say(f"warning: {problem}. The run ends if that lasts {_PATIENCE_SECONDS:g} seconds", "yellow")
        elif not problem and self._give_up_at is not None:
            self._give_up_at = None
            self._display.say(f"The disk of {self._folder} has room again")
        elif self._give_up_at is not None and now > self._give_up_at:
            self.require_room()

    def require_room(self, consequence: str = "") -> None:
        """Raises InstarError if the disk is full just now. The error names the disk first, and then `consequence`."""
        if problem := find_full_disk(self._folder):
            remedy = "Free some space, and the same command goes on from the last checkpoint."
            raise InstarError(f"{problem}. {remedy}\n{consequence}".rstrip())
