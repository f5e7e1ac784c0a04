"""The router: decides which engine serves a request, and moves it on when that engine fails."""

import asyncio

from instar_protocol.actor import Actor, Placement
from instar_protocol.generation import Dispatcher, Responder
from instar_protocol.messages import Message
from instar_services.config import Config


class Router(Actor):
    role = "router"
    watches = ("engine",)

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._engines = Dispatcher(self, "engine")
        self._responder = Responder(self, self._engines.stream, coalesce=False)  # engines have done that
        self.gauge("engines", "Engines that take requests").set_function(lambda: len(self.roster.up("engine")))

    def receive(self, message: Message) -> None:
        self._engines.receive(message)
        self._responder.receive(message)

    async def drain(self) -> None:
        await asyncio.sleep(0.2)  # for what was sent before the pools heard that we leave
        await self._responder.drain()


def build(placement: Placement, config: Config, job: str = "train") -> Router:
    return Router(placement)
