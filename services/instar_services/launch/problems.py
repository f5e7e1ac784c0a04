"""Tells the user when a service's heartbeats say that it cannot do its job, and when it can again."""

import re

from instar_protocol.messages import Heartbeat
from instar_services.launch.display import Display

_NUMBER = re.compile(r"\d+")


class Problems:
    """Remembers what it has shown, so that it shows each problem once."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._shown: dict[str, str] = {}  # by service id

    def hear(self, beat: Heartbeat) -> None:
        """Shows what has changed since the service's last heartbeat."""
        if beat.problem:
            wording = _NUMBER.sub("0", beat.problem)  # a count of seconds that grows makes no new problem
            if self._shown.get(beat.id) != wording:
                self._shown[beat.id] = wording
                self._display.say(f"warning: {beat.id} cannot do its job: {beat.problem}", "yellow")
        elif beat.id in self._shown and beat.state == "up":
            del self._shown[beat.id]
            self._display.say(f"{beat.id} works again")
