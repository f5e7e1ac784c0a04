"""Reads the log in a run's folder."""

import contextlib
import logging
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from instar.records import run_files
from instar.records.logs import Entry
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.records")


class FolderLog:
    """A `Log` whose positions are offsets in the trajectory file. That file need not exist yet."""

    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in (run_files.TRAJECTORIES, run_files.METRICS, run_files.CONFIG)):
            raise InstarError(f"{folder} is not a run's folder: it has no {run_files.TRAJECTORIES}")
        self._folder = folder
        self._path = folder / run_files.TRAJECTORIES
        self._has_warned_of_end = False
        if not self._path.exists() and run_files.trained_steps(folder):
            log.warning("%s has made steps, but has no %s", folder, run_files.TRAJECTORIES)

    def read(self, position: int) -> Entry | None:
        """Returns None also for a last record that is not whole. Raises MalformedMessage for a newer format."""
        with contextlib.suppress(FileNotFoundError), run_files.open_trajectories(self._folder) as file:
            if entry := file.read(position):
                return entry
            if position < file.size and not self._has_warned_of_end and self._is_final(file.size):
                self._has_warned_of_end = True
                log.warning(file.describe_damage(position, file.size))
        return None

    def last_positions(self, count: int) -> Sequence[int]:
        """Walks through the whole file, but reads only the start of each record."""
        try:
            with run_files.open_trajectories(self._folder) as file:
                return list(deque(file.positions(), maxlen=count + 1))
        except FileNotFoundError:
            return [0]

    def cuts(self) -> list[int]:
        """Returns the sizes that `run_files.cut_back` has noted."""
        return run_files.cuts(self._folder)

    def is_live(self) -> bool:
        """Returns whether a launcher or a trainer has its lock in the folder."""
        return any(run_files.is_locked(self._folder / name) for name in (run_files.RUN_LOCK, run_files.TRAINER_LOCK))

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

    def _is_final(self, size: int) -> bool:
        """Whether the run has ended with a file of this size, so that nobody is writing its last record."""
        return not self.is_live() and self._path.stat().st_size == size

    def _cursor_path(self, name: str) -> Path:
        return self._folder / "subscribers" / f"{name}.json"
