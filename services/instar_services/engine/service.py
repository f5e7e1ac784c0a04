"""The engine service: one model replica on the bus."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from instar.engines.interface import Engine
from instar.tokens.chat import vocabulary_digest
from instar.tokens.token_tree import checksum
from instar_protocol import messages
from instar_protocol.actor import Actor, Placement
from instar_protocol.errors import InstarError
from instar_protocol.generation import Responder
from instar_protocol.messages import Done, EngineState, Generate, Message, PushPlan, TensorSpec, Tokens
from instar_services.config import Config, EngineConfig
from instar_services.config.backends import engine_backend


class EngineService(Actor):
    role = "engine"

    def __init__(
        self, placement: Placement, load: Callable[[], Engine], job: str = "train", settings: EngineConfig | None = None
    ) -> None:
        """For the jobs "eval" and "frozen", it serves the weights that it loads."""
        super().__init__(placement)
        self._load = load
        self._job = job
        self._settings = settings or EngineConfig()
        self._base: int | None = None
        self._loading = asyncio.Lock()
        self._fits_the_run = False
        self._engine: Engine
        self._responder: Responder
        self._paused = self.histogram("pause_seconds", "Time without sampling, for each push")

    async def start(self) -> None:
        self._engine = await asyncio.to_thread(self._load)
        self._vocabulary = await asyncio.to_thread(vocabulary_digest, self._engine.tokenizer)
        if self._job in ("eval", "frozen"):
            await self._engine.keep_loaded_weights()
        else:
            await self._engine.prepare_for_pushes()
        self._responder = Responder(self, self._generate, coalesce=True)
        self.registry.register(self)
        self.spawn(self._watch_progress())

    async def _watch_progress(self) -> None:
        """A hung GPU leaves the heartbeats going. So we end ourselves, and the requests go on elsewhere."""
        progress, stalled = 0, 0
        while stalled < self._settings.stall_timeout:
            await asyncio.sleep(1)
            due = self._responder.busy and self._engine.version is not None
            stalled = stalled + 1 if due and progress == self._engine.stats.computed_tokens else 0
            progress = self._engine.stats.computed_tokens
        raise RuntimeError(f"no token was computed in engine.stall_timeout={self._settings.stall_timeout:g} seconds")

    def receive(self, message: Message) -> None:
        self._responder.receive(message)

    async def _generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        running = checksum(request.token_ids)
        async with contextlib.aclosing(self._engine.generate(request)) as chunks:
            async for chunk in chunks:
                running = checksum(chunk.token_ids, running)
                chunk.checksum = running if chunk.finish else None
                yield chunk

    async def answer(self, request: Message) -> Message:
        if isinstance(request, messages.PrepareWeights):
            async with self._loading:  # so an engine that is stuck in one push is left out of the next
                self._check_weights(request.tensors)
        elif isinstance(request, messages.LoadWeights):
            # A load cannot be cancelled, so one that hangs must end the process.
            hung = RuntimeError(f"the push of version {request.plan.offer.version} hangs")
            alarm = asyncio.get_running_loop().call_later(request.plan.offer.load_seconds + 5, self.fail, hung)
            try:
                async with self._loading:
                    await self._load_weights(request.plan)
            except (RuntimeError, MemoryError) as error:
                from instar.weights.memory import describe_push_failure  # needs torch, which has loaded by now

                raise InstarError(describe_push_failure(error)) from error
            finally:
                alarm.cancel()
                await self.beat()
        else:
            return await super().answer(request)
        return Done()

    def _check_weights(self, tensors: list[TensorSpec]) -> None:
        try:
            self._engine.check_weights(tensors)
            self._fits_the_run = True
        except InstarError as error:
            if not self._fits_the_run:  # it has another model than the run, and can never serve
                asyncio.get_running_loop().call_later(1, self.fail, error)  # once the answer has left
            raise

    async def _load_weights(self, plan: PushPlan) -> None:
        rank, self._base = plan.first_ranks[self.id], None
        staged = await self._engine.stage_weights(plan, rank, self._settings.staging)
        await self._engine.pause()
        started = time.monotonic()
        try:
            await self._engine.load_weights(plan, rank)
            self._base = plan.offer.version if staged else None
        finally:
            await self._engine.resume()
            self._paused.observe(time.monotonic() - started)

    async def drain(self) -> None:
        await self._responder.drain()
        await self._loading.acquire()

    async def close(self) -> None:
        if self.state != "starting":
            await self._engine.close()

    def ready(self) -> bool:
        return super().ready() and self._engine.version is not None

    def engine_state(self) -> EngineState | None:
        if self.state == "starting":
            return None
        engine = self._engine
        return EngineState(
            version=engine.version,
            gpus=engine.gpus,
            keeps_kv=engine.keeps_kv,
            has_experts=engine.has_experts,
            frozen=self._job == "frozen",
            vocabulary=self._vocabulary,
            base=self._base,
            max_length=engine.max_length,
            takes_images=engine.takes_images,
        )

    def collect(self) -> Iterator[Metric]:
        """The engine's own totals, for Prometheus."""
        stats, held = self._engine.stats, self._engine.version
        version = messages.NO_VERSION if held is None else held
        yield CounterMetricFamily("instar_computed_tokens", "Tokens run through the model", stats.computed_tokens)
        yield CounterMetricFamily("instar_reused_tokens", "Tokens served by shared work", stats.reused_tokens)
        yield CounterMetricFamily("instar_busy_seconds", "Time spent in the model", stats.busy_seconds)
        yield GaugeMetricFamily("instar_policy_version", "The version held", version)


def load_engine(config: Config, host: str) -> Engine:
    # Imported here, so that probes are answered during the seconds that it takes.
    importlib.import_module("instar_services.preload")
    from instar.engines.builtin.engine import BuiltinEngine
    from instar.models.loading import choose_device, choose_dtype, load_model, load_processor

    name, settings, device = config.model.name, config.engine, choose_device(config.model.device)
    dtype = choose_dtype(config.model.dtype, device)
    if engine_backend(config, on_gpu=device.type == "cuda") == "builtin":
        return BuiltinEngine(
            load_model(name, dtype, device),
            load_processor(name, config.model.processor_args),
            host=host,
            max_batch=settings.max_batch,
            cache_tokens=settings.cache_tokens,
            keeps_kv=settings.keep_kv,
        )

    from instar.engines.vllm.engine import VllmEngine

    return VllmEngine(
        name,
        dtype=str(dtype).removeprefix("torch."),
        max_length=config.rollout.max_length,
        host=host,
        keeps_kv=settings.keep_kv,
        experts=config.train.routing_replay is not False,
        arguments={
            "max_num_seqs": settings.max_batch,
            "tensor_parallel_size": settings.tensor_parallel,
            "data_parallel_size": settings.data_parallel,
            "enable_expert_parallel": settings.expert_parallel > 1,
            "mm_processor_kwargs": config.model.processor_args or None,
            **settings.vllm,
        },
    )


def build(placement: Placement, config: Config, job: str = "train") -> EngineService:
    config = config.for_frozen() if job == "frozen" else config
    return EngineService(placement, lambda: load_engine(config, placement.host), job, config.engine)
