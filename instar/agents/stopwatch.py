"""Measures where an episode's time goes."""

import threading
import time
from collections.abc import Awaitable

from instar_protocol.messages import EpisodeSeconds, Tokens


class Stopwatch:
    """Times one attempt at an episode, from when this is made. Its calls may overlap, and be on any event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_change = time.monotonic()
        self._open_calls = 0
        self._agent = 0.0  # seconds with no call open
        self._model = 0.0  # seconds with any call open
        self._in_calls = 0.0  # the sum over the calls, in which overlaps count several times
        self._sampling = 0.0  # the part of that sum in which engines sampled

    async def time_call(self, call: Awaitable[Tokens]) -> Tokens:
        """Awaits a model's reply."""
        self._advance(opened=1)
        try:
            reply = await call
        finally:
            self._advance(opened=-1)
        with self._lock:
            self._sampling += reply.seconds
        return reply

    def read(self) -> EpisodeSeconds:
        """Returns the time so far, in parts that add up to it."""
        self._advance(opened=0)
        sampling_share = min(1.0, self._sampling / self._in_calls) if self._in_calls else 0.0
        sampling = sampling_share * self._model
        return EpisodeSeconds(queue=self._model - sampling, sampling=sampling, agent=self._agent)

    def _advance(self, opened: int) -> None:
        with self._lock:
            now = time.monotonic()
            elapsed = now - self._last_change
            self._last_change = now
            if self._open_calls:
                self._model += elapsed
                self._in_calls += self._open_calls * elapsed
            else:
                self._agent += elapsed
            self._open_calls += opened
