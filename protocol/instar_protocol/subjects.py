"""The names of one run's subjects, streams and buckets."""

import re
from dataclasses import dataclass
from typing import Literal

from instar_protocol.errors import InstarError

Stream = Literal["tasks", "trajectories", "policy"]


def check_name(name: str, what: str) -> None:
    """Raises InstarError unless `name` is safe inside a subject. `what` tells the user which name is meant."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InstarError(f"{what} {name!r} must be 1 to 64 letters, digits, '-' or '_'")


@dataclass(frozen=True)
class Subjects:
    """Makes NATS names that contain the run's name, so that several runs can share a bus."""

    run: str

    def __post_init__(self) -> None:
        check_name(self.run, "the run name")

    def mailbox(self, service_id: str) -> str:
        """Returns the subject of the messages that are sent to one service."""
        return f"instar.{self.run}.to.{service_id}"

    def heartbeats(self, role: str) -> str:
        """Returns the subject on which all services of a role send their heartbeats."""
        return f"instar.{self.run}.heartbeat.{role}"

    def stream(self, stream: Stream) -> str:
        """Returns the subject whose messages a stream stores."""
        return f"instar.{self.run}.{stream}"

    def journal(self, name: str) -> str:
        """Returns the subject of one task's journal. The stream `journals` stores all such subjects."""
        return f"instar.{self.run}.journals.{name}"

    def store(self, name: str) -> str:
        """Returns JetStream's own name for a stream or a bucket, which may contain no dot."""
        return f"instar_{self.run}_{name}"
