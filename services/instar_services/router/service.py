"""The router: takes the pools' requests, and passes each to an engine.

instar_protocol/generation.py has the rule that chooses the engine, and the retries when that engine fails.
"""

from instar_protocol.actor import Actor, Placement
from instar_protocol.generation import Dispatcher, Responder
from instar_protocol.messages import Message
from instar_services.config import Config


class Router(Actor):
    """A server to the agent pools and a client of the engines."""

    role = "router"
    watches = ("engine",)

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._engines = Dispatcher(self, "engine")
        self._responder = Responder(self, self._engines.stream, coalesce=False)  # engines have joined the chunks
        self.gauge("engines", "Engines that take requests").set_function(lambda: len(self.roster.up("engine")))

    def receive(self, message: Message) -> None:
        """Takes tokens from engines, and requests from pools."""
        self._engines.receive(message)
        self._responder.receive(message)

    async def drain(self) -> None:
        """Finishes the open requests."""
        await self._responder.drain()


def build(placement: Placement, config: Config, job: str = "train") -> Router:
    """Returns the router for `instar serve`. A router has no settings."""
    return Router(placement)
