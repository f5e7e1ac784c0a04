"""The names of one run's subjects, streams and buckets."""

import re
from dataclasses import dataclass
from typing import Literal

from instar_protocol.errors import InstarError

Stream = Literal["tasks", "trajectories", "policy"]


def check_name(name: str, what: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InstarError(f"{what} {name!r} must be 1 to 64 letters, digits, '-' or '_'")


@dataclass(frozen=True)
class Subjects:
    run: str

    def __post_init__(self) -> None:
        check_name(self.run, "the run name")

    def mailbox(self, service_id: str) -> str:
        return f"instar.{self.run}.to.{service_id}"

    def heartbeats(self, role: str) -> str:
        return f"instar.{self.run}.heartbeat.{role}"

    def stream(self, stream: Stream) -> str:
        return f"instar.{self.run}.{stream}"

    def store(self, name: str) -> str:
        """A JetStream stream's or bucket's own name, which may hold no dot."""
        return f"instar_{self.run}_{name}"
