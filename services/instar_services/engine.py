"""The engine service: one model replica on the bus."""

import asyncio
import time
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from instar.engines.dispatch import CHUNK_SECONDS, Responder
from instar.engines.interface import Engine
from instar_protocol.actor import Actor, Placement
from instar_protocol.messages import NO_VERSION, Done, EngineState, LoadWeights, Message, PrepareWeights
from instar_services.config import Config


class EngineService(Actor):
    role = "engine"

    def __init__(self, placement: Placement, load: Callable[[], Engine]) -> None:
        super().__init__(placement)
        self._load = load
        self._engine: Engine
        self._responder: Responder
        self._paused = self.histogram("pause_seconds", "Time without sampling, for each push")

    async def start(self) -> None:
        self._engine = await asyncio.to_thread(self._load)
        self._responder = Responder(self, self._engine.generate, CHUNK_SECONDS)
        self.registry.register(self)

    def receive(self, message: Message) -> None:
        self._responder.receive(message)

    async def answer(self, request: Message) -> Message:
        if isinstance(request, PrepareWeights):
            self._engine.check_weights(request.tensors)
        elif isinstance(request, LoadWeights):
            await self._engine.pause()
            started = time.monotonic()
            try:
                await self._engine.load_weights(request.plan, request.plan.first_ranks[self.id])
            finally:
                await self._engine.resume()
                self._paused.observe(time.monotonic() - started)
                await self.beat()
        else:
            return await super().answer(request)
        return Done()

    async def drain(self) -> None:
        try:
            await self._responder.drain()
        finally:
            await self._engine.close()

    def ready(self) -> bool:
        return super().ready() and self._engine.version is not None

    def engine_state(self) -> EngineState | None:
        if self.state == "starting":
            return None
        return EngineState(self._engine.version, self._engine.gpus, self._engine.keeps_kv)

    def collect(self) -> Iterator[Metric]:
        """The engine's own totals, for Prometheus."""
        stats, version = self._engine.stats, self._engine.version
        yield CounterMetricFamily(
            "instar_computed_tokens", "Tokens run through the model", stats.computed_tokens
        )
        yield CounterMetricFamily("instar_reused_tokens", "Tokens served by shared work", stats.reused_tokens)
        yield CounterMetricFamily("instar_busy_seconds", "Time spent in the model", stats.busy_seconds)
        yield GaugeMetricFamily(
            "instar_policy_version", "The version held", NO_VERSION if version is None else version
        )


def serve(placement: Placement, config: Config) -> None:
    def load() -> Engine:
        # Imported here, so that probes are answered during the seconds that it takes.
        from transformers import AutoTokenizer

        from instar.engines.builtin.engine import BuiltinEngine
        from instar.models import choose_device, choose_dtype, load_model

        device = choose_device(config.model.device)
        return BuiltinEngine(
            load_model(config.model.name, choose_dtype(config.model.dtype, device), device),
            AutoTokenizer.from_pretrained(config.model.name),
            host=placement.host,
            max_batch=config.engine.max_batch,
            cache_tokens=config.engine.cache_tokens,
            keeps_kv=config.engine.keep_kv,
        )

    EngineService(placement, load).main()
