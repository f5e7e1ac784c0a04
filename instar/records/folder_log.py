"""Reads the log in a run's folder."""

import contextlib
import fcntl
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from instar.records import run_files
from instar.records.logs import Entry
from instar_protocol.codec import decode
from instar_protocol.errors import InstarError, MalformedMessage


class FolderLog:
    """A `Log` whose positions are offsets in the trajectory file. That file need not exist yet."""

    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in (run_files.TRAJECTORIES, run_files.METRICS, run_files.CONFIG)):
            raise InstarError(f"{folder} is not a run's folder: it has no {run_files.TRAJECTORIES}")
        self._folder = folder
        self._path = folder / run_files.TRAJECTORIES

    def read(self, position: int) -> Entry | None:
        """Returns None also for a record that is still being written, and raises MalformedMessage for a damaged one."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            if end := run_files.record_end(file, position):
                try:
                    return Entry(decode(file.read(end - file.tell())), end)
                except MalformedMessage as error:
                    raise MalformedMessage(f"{self._path}, byte {position}: {error}") from None
        return None

    def last_positions(self, count: int) -> Sequence[int]:
        """Walks through the whole file, but reads only the length of each record."""
        positions = deque([0], maxlen=count + 1)
        with contextlib.suppress(FileNotFoundError), self._path.open("rb", buffering=0) as file:
            while end := run_files.record_end(file, positions[-1]):
                positions.append(end)
        return list(positions)

    def cuts(self) -> list[int]:
        """Returns the sizes that `run_files.cut_back` has noted."""
        try:
            text = (self._folder / run_files.CUTS).read_text()
        except FileNotFoundError:
            return []
        whole_lines = text.split("\n")[:-1]
        return [int(line) for line in whole_lines]

    def is_live(self) -> bool:
        """Returns whether a launcher or a trainer has its lock in the folder."""
        return _is_locked(self._folder / run_files.RUN_LOCK) or _is_locked(self._folder / run_files.TRAINER_LOCK)

    def load_cursor(self, name: str) -> bytes | None:
        """Reads the subscriber's file, if there is one."""
        path = self._cursor_path(name)
        return path.read_bytes() if path.exists() else None

    def save_cursor(self, name: str, cursor: bytes) -> None:
        """Replaces the subscriber's file."""
        path = self._cursor_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        run_files.replace_file(path, cursor)

    def close(self) -> None:
        """Does nothing, since no file stays open."""

    def _cursor_path(self, name: str) -> Path:
        return self._folder / "subscribers" / f"{name}.json"


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
