"""Tells a request that must get an earlier answer again from one that needs a new sample.

An answer that was sent is in the token tree. If the client lost it and retries, a new sample would leave a reply in
training that the agent never saw. So such a retry gets the same answer, which trains once.
"""

import asyncio
import contextlib
from collections.abc import Iterator

from instar.agents.chat.calls import Answer

Attempt = asyncio.Future[list[Answer] | None]  # its result is None if no answer was delivered


class Attempts:
    """One episode's attempts at one request body."""

    def __init__(self) -> None:
        self._last: Attempt | None = None
        self._broken = 0  # attempts that broke off on our side, and that no retry has followed yet

    async def answer_to_repeat(self, *, is_retry: bool, has_seed: bool) -> list[Answer] | None:
        """Returns the last attempt's answer if this request must get it again. It waits for that attempt to end."""
        # If no attempt broke off on our side, the client has lost an answer that we sent, or are about to send.
        answer_was_lost = is_retry and self._broken == 0
        if self._last is None or not (has_seed or answer_was_lost):
            return None
        return await asyncio.shield(self._last)

    @contextlib.contextmanager
    def new_attempt(self, *, is_retry: bool) -> Iterator[Attempt]:
        """Yields an attempt, whose result the caller sets on delivery. Without a result, it has broken off."""
        if is_retry and self._broken > 0:
            self._broken -= 1
        attempt: Attempt = asyncio.get_running_loop().create_future()
        self._last = attempt
        try:
            yield attempt
        finally:
            if not attempt.done():
                self._broken += 1
                attempt.set_result(None)
