"""A worker's process, as the pool sees it."""

import contextlib
from typing import Protocol

import psutil


class Process(Protocol):
    """What the pool needs of a worker's process."""

    @property
    def pid(self) -> int | None:
        """The process id, or None for a worker whose memory cannot be measured."""

    def is_alive(self) -> bool:
        """Returns whether the process still runs."""

    def kill(self) -> None:
        """Ends the process at once."""


class ForkedProcess:
    """A `Process` that the fork server has started.

    multiprocessing's own handle takes a worker for dead once that server has ended, as on a signal to the whole group.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._handle: psutil.Process | None = None  # it can tell the worker from a later process with the same id
        with contextlib.suppress(psutil.NoSuchProcess):
            self._handle = psutil.Process(pid)

    def is_alive(self) -> bool:
        """Returns whether the process still runs."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._handle and self._handle.is_running():
                return bool(self._handle.status() != psutil.STATUS_ZOMBIE)
        return False

    def kill(self) -> None:
        """Ends the process at once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._handle:
                self._handle.kill()
