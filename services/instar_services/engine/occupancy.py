"""Measures how full an engine is."""

import contextlib
import time
from collections.abc import Iterator


class Occupancy:
    """The share of an engine's `slots` that have a request, as a mean over time."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._open_requests = 0
        self._full_seconds = 0.0
        self._last_change = time.monotonic()
        self._last_reading = self._last_change

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Counts a request as open while the block runs."""
        self._advance(opened=1)
        try:
            yield
        finally:
            self._advance(opened=-1)

    def take_mean(self) -> float:
        """Returns the mean since the last call."""
        self._advance(opened=0)
        mean = self._full_seconds / (self._last_change - self._last_reading)
        self._full_seconds = 0.0
        self._last_reading = self._last_change
        return mean

    def _advance(self, opened: int) -> None:
        now = time.monotonic()
        self._full_seconds += min(1, self._open_requests / self._slots) * (now - self._last_change)
        self._last_change = now
        self._open_requests += opened
