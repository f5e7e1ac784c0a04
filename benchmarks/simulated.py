"""An engine that only takes time, so that the services around it can be measured."""

import asyncio

from instar.engines.interface import EngineStats
from instar_protocol.messages import Generate, Tokens


class SimulatedEngine:
    """It answers each request with the same ids."""

    def __init__(self, tokenizer, reply: list[int], seconds: float = 0.0) -> None:
        self.version, self.gpus, self.keeps_kv, self.has_experts = 0, [None], False, False
        self.tokenizer, self.stats = tokenizer, EngineStats()
        self._reply, self._seconds = reply, seconds

    async def generate(self, request: Generate):
        await asyncio.sleep(self._seconds)
        count = len(self._reply)
        yield Tokens(request.request_id, 0, list(self._reply), [-1.0] * count, [0] * count, "stop_token")

    async def close(self) -> None:
        pass
