"""Who is alive, as told by heartbeats."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from instar_protocol.messages import Heartbeat, Role

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
MISSED_BEATS = 15


class Roster:
    def __init__(self) -> None:
        self._beats: dict[str, Heartbeat] = {}
        self._missed: dict[str, int] = {}
        self._changed = asyncio.Event()

    def up(self, role: Role) -> list[Heartbeat]:
        """The services that take new work, by id."""
        return [beat for _, beat in sorted(self._beats.items()) if beat.role == role and beat.state == "up"]

    def engines(self, frozen: bool = False) -> list[Heartbeat]:
        """Those that serve the policy, or else the frozen model."""
        return [beat for beat in self.up("engine") if beat.engine and beat.engine.frozen == frozen]

    def knows(self, role: Role) -> bool:
        """Whether any is alive, even one that is still starting."""
        return any(beat.role == role for beat in self._beats.values())

    def serving(self, role: Role) -> bool:
        """Whether one has just been heard that can take a request."""
        heard = [beat for beat in self.up(role) if self._missed[beat.id] <= 2]
        return any(not beat.engine or (beat.engine.version is not None and not beat.engine.frozen) for beat in heard)

    def alive(self, service: Heartbeat) -> bool:
        latest = self._beats.get(service.id)
        return latest is not None and latest.started == service.started

    def hear(self, beat: Heartbeat) -> None:
        self._missed[beat.id] = 0
        if self._beats.get(beat.id) != beat:
            self._beats[beat.id] = beat
            self._changed.set()
            self._changed = asyncio.Event()

    def tick(self) -> None:
        """Counts silence in our own beats, not in seconds, so that our stall is not taken for their death."""
        for service_id in list(self._beats):
            self._missed[service_id] += 1
            if self._missed[service_id] > MISSED_BEATS:
                self.forget(service_id)

    def forget(self, service_id: str) -> None:
        self._beats.pop(service_id, None)
        self._missed.pop(service_id, None)

    async def wait_for(self, find: Callable[[], T], timeout: float) -> T:
        """Returns find()'s first true result, trying again at each change."""
        async with asyncio.timeout(timeout):
            while not (found := find()):
                await self._changed.wait()
            return found
