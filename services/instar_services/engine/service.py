"""The engine service: puts one model replica on the bus. It serves requests for tokens, and takes pushes of weights."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from instar.engines.interface import Engine
from instar.tokens.chat import vocabulary_digest
from instar.tokens.token_tree import checksum
from instar_protocol.actor import Actor, Placement
from instar_protocol.errors import InstarError
from instar_protocol.generation import Responder
from instar_protocol.messages import (
    NO_VERSION,
    Done,
    EngineState,
    Generate,
    LoadWeights,
    Message,
    PrepareWeights,
    PushPlan,
    TensorSpec,
    Tokens,
)
from instar_services.config import Config, EngineConfig
from instar_services.engine.loading import load_engine
from instar_services.engine.occupancy import Occupancy
from instar_services.engine.recent import RecentReplies

_PROGRESS_CHECK_SECONDS = 1
_HUNG_PUSH_MARGIN_SECONDS = 5  # beyond the time that the offer allows for a load
_ANSWER_SECONDS = 1  # for a last answer to leave before the process ends


class EngineService(Actor):
    """Wraps a backend, which `load` returns. `load` runs on another thread, since it takes long.

    With the job "train", the engine samples nothing until its first push. With "eval" or "frozen", it serves the
    weights that it loads.
    """

    role = "engine"

    def __init__(
        self, placement: Placement, load: Callable[[], Engine], job: str = "train", settings: EngineConfig | None = None
    ) -> None:
        super().__init__(placement)
        self._load = load
        self._job = job
        self._settings = settings or EngineConfig()
        self._delta_base: int | None = None  # the version to which a delta could be applied
        self._push_lock = asyncio.Lock()
        self._fits_the_run = False  # whether the tensors of any offer have matched the model
        batch_size = self._settings.vllm.get("max_num_seqs") or self._settings.max_batch
        self._occupancy = Occupancy(slots=batch_size * self._settings.data_parallel)
        self._latest_occupancy = 0.0
        self._recent = RecentReplies(lambda request: self._engine.generate(request))
        self._engine: Engine
        self._responder: Responder
        self._pause_seconds = self.histogram("pause_seconds", "Time without sampling, for each push")

    async def start(self) -> None:
        """Loads the model."""
        self._engine = await asyncio.to_thread(self._load)
        self._vocabulary = await asyncio.to_thread(vocabulary_digest, self._engine.tokenizer)
        if self._job in ("eval", "frozen"):
            await self._engine.keep_loaded_weights()
        else:
            await self._engine.prepare_for_pushes()
        self._responder = Responder(self, self._generate, coalesce=True)
        self.registry.register(self)  # Prometheus calls `collect`
        self.spawn(self._watch_progress())

    # Sampling

    def receive(self, message: Message) -> None:
        """Takes requests for tokens, and their cancellations."""
        self._responder.receive(message)

    async def _generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        """Yields the backend's chunks. The last gets a checksum of all ids, by which the trainer checks its own."""
        running_checksum = checksum(request.token_ids)
        last_chunk_at = None
        with self._occupancy.request():
            async with contextlib.aclosing(self._recent.generate(request)) as chunks:
                async for chunk in chunks:
                    running_checksum = checksum(chunk.token_ids, running_checksum)
                    chunk.checksum = running_checksum if chunk.finish else None
                    chunk.engine = self.id
                    now = time.monotonic()
                    chunk.seconds = now - (last_chunk_at or now)
                    last_chunk_at = now
                    yield chunk

    async def _watch_progress(self) -> None:
        """Ends the service when the model stalls, so that requests go on elsewhere. A hung GPU stops no heartbeat."""
        computed_tokens = 0
        stalled_seconds = 0
        while stalled_seconds < self._settings.stall_timeout:
            await asyncio.sleep(_PROGRESS_CHECK_SECONDS)
            self._latest_occupancy = round(self._occupancy.take_mean(), 3)
            should_progress = self._responder.busy and self._engine.version is not None
            if should_progress and self._engine.stats.computed_tokens == computed_tokens:
                stalled_seconds += _PROGRESS_CHECK_SECONDS
            else:
                stalled_seconds = 0
            computed_tokens = self._engine.stats.computed_tokens
        raise RuntimeError(f"no token was computed in engine.stall_timeout={self._settings.stall_timeout:g} seconds")

    # Pushes

    async def answer(self, request: Message) -> Message:
        """Answers the broadcaster's two requests of a push."""
        if isinstance(request, PrepareWeights):
            async with self._push_lock:  # so an engine that is stuck in one push is left out of the next
                self._check_weights(request.tensors)
            return Done()
        if isinstance(request, LoadWeights):
            await self._take_push(request.plan)
            return Done()
        return await super().answer(request)

    def _check_weights(self, tensors: list[TensorSpec]) -> None:
        try:
            self._engine.check_weights(tensors)
        except InstarError as error:
            if not self._fits_the_run:  # this engine has another model than the run, and can never serve
                asyncio.get_running_loop().call_later(_ANSWER_SECONDS, self.fail, error)
            raise
        self._fits_the_run = True

    async def _take_push(self, plan: PushPlan) -> None:
        # A load cannot be cancelled, so a load that hangs must end the process.
        hung = RuntimeError(f"the push of version {plan.offer.version} hangs")
        seconds = plan.offer.load_seconds + _HUNG_PUSH_MARGIN_SECONDS
        alarm = asyncio.get_running_loop().call_later(seconds, self.fail, hung)
        try:
            async with self._push_lock:
                await self._swap_weights(plan)
        except (RuntimeError, MemoryError) as error:
            from instar.weights.memory import describe_push_failure  # needs torch, which has loaded by now

            raise InstarError(describe_push_failure(error)) from error
        finally:
            alarm.cancel()
            await self.beat()  # routers learn the new version at once

    async def _swap_weights(self, plan: PushPlan) -> None:
        """Receives the weights, before the pause if there is room to stage them, and swaps them in."""
        first_rank = plan.first_ranks[self.id]
        self._delta_base = None
        staged = await self._engine.stage_weights(plan, first_rank, self._settings.staging)
        await self._engine.pause()
        paused_at = time.monotonic()
        try:
            await self._engine.load_weights(plan, first_rank)
            self._delta_base = plan.offer.version if staged else None  # a delta is applied to the staged copy
        finally:
            await self._engine.resume()
            self._pause_seconds.observe(time.monotonic() - paused_at)

    # Stopping and reporting

    async def drain(self) -> None:
        """Finishes the open requests and a push that has begun, and lets no other push begin."""
        await self._responder.drain()
        await self._push_lock.acquire()

    async def close(self) -> None:
        """Frees the model, if it was loaded."""
        if self.state != "starting":
            await self._engine.close()

    def ready(self) -> bool:
        """Returns whether the engine is up and has weights."""
        return super().ready() and self._engine.version is not None

    def engine_state(self) -> EngineState | None:
        """Returns what routers, the broadcaster and the trainer must know, or None while the model loads."""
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
            base=self._delta_base,
            max_length=engine.max_length,
            takes_images=engine.takes_images,
            occupancy=self._latest_occupancy,
        )

    def collect(self) -> Iterator[Metric]:
        """Yields the backend's own totals, for Prometheus."""
        stats = self._engine.stats
        version = self._engine.version
        if version is None:
            version = NO_VERSION
        yield CounterMetricFamily("instar_computed_tokens", "Tokens run through the model", stats.computed_tokens)
        yield CounterMetricFamily("instar_reused_tokens", "Tokens served by shared work", stats.reused_tokens)
        yield CounterMetricFamily("instar_busy_seconds", "Time spent in the model", stats.busy_seconds)
        yield GaugeMetricFamily("instar_policy_version", "The version held", version)


def build(placement: Placement, config: Config, job: str = "train") -> EngineService:
    """Returns the engine for `instar serve`. `job` is "train", "eval" or "frozen"."""
    if job == "frozen":
        config = config.for_frozen()
    load = functools.partial(load_engine, config, placement.host)
    return EngineService(placement, load, job, config.engine)
