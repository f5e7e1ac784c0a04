"""Which services are alive, as told by their heartbeats."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from instar_protocol.messages import Heartbeat, Role

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
MISSED_BEATS = 15  # a service that misses more counts as dead
_RECENT_BEATS = 2  # a service that has missed no more has just been heard


class Roster:
    """The latest heartbeat of each live service. An actor keeps a roster of the roles that it watches."""

    def __init__(self) -> None:
        self._beats: dict[str, Heartbeat] = {}  # by service id
        self._missed: dict[str, int] = {}  # ticks since each service's last heartbeat
        self._changed = asyncio.Event()

    def up(self, role: Role) -> list[Heartbeat]:
        """Returns the services of a role that take new work, sorted by id."""
        return [beat for _, beat in sorted(self._beats.items()) if beat.role == role and beat.state == "up"]

    def engines(self, frozen: bool = False) -> list[Heartbeat]:
        """Returns the engines that are up for the policy, or with `frozen`, for the frozen model."""
        return [beat for beat in self.up("engine") if beat.engine and beat.engine.frozen == frozen]

    def knows(self, role: Role) -> bool:
        """Returns whether any service of a role is alive, even one that is still starting."""
        return any(beat.role == role for beat in self._beats.values())

    def serving(self, role: Role) -> bool:
        """Returns whether a service of a role has just been heard that can take a request for the policy."""
        for beat in self.up(role):
            engine = beat.engine
            can_serve = engine is None or (engine.version is not None and not engine.frozen)
            if can_serve and self._missed[beat.id] <= _RECENT_BEATS:
                return True
        return False

    def alive(self, service: Heartbeat) -> bool:
        """Returns whether the sender of this heartbeat still lives. A restart under the same id does not count."""
        latest = self._beats.get(service.id)
        return latest is not None and latest.started == service.started

    def hear(self, beat: Heartbeat) -> None:
        """Records a heartbeat. If it differs from the service's last, every `wait_for` looks again."""
        self._missed[beat.id] = 0
        if self._beats.get(beat.id) != beat:
            self._beats[beat.id] = beat
            self._changed.set()
            self._changed = asyncio.Event()

    def tick(self) -> None:
        """Counts one heartbeat interval, and forgets the services that have been silent for too many.

        Silence is counted in ticks and not in seconds, so that a stall of this process is not taken for their death.
        """
        for service_id in list(self._beats):
            self._missed[service_id] += 1
            if self._missed[service_id] > MISSED_BEATS:
                self.forget(service_id)

    def forget(self, service_id: str) -> None:
        """Treats a service as dead until its next heartbeat."""
        self._beats.pop(service_id, None)
        self._missed.pop(service_id, None)

    async def wait_for(self, find: Callable[[], T], timeout: float) -> T:
        """Returns the first true result of `find()`, which is called again at each change. Raises TimeoutError."""
        async with asyncio.timeout(timeout):
            while not (found := find()):
                await self._changed.wait()
            return found
