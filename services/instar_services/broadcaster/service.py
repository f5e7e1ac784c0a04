"""The broadcaster: decides who takes part in each push of weights, and announces the outcome. It sees no weights.

1. The trainer offers a version with `VersionReady`.
2. The broadcaster asks each engine that lacks the version whether the tensors fit (`PrepareWeights`).
3. It answers the trainer with a `PushPlan`, and sends that plan to the engines that accepted (`LoadWeights`).
4. The trainer sends the weights straight to those engines, over the plan's process group.
5. When each engine has answered or failed, the broadcaster appends a `PolicyEvent` to the policy stream.
"""

import asyncio
import logging
import time
import uuid
from dataclasses import dataclass

from instar_protocol.actor import Actor, Placement
from instar_protocol.errors import InstarError
from instar_protocol.messages import (
    Done,
    EngineState,
    Heartbeat,
    LoadWeights,
    Message,
    PolicyEvent,
    PrepareWeights,
    PushPlan,
    VersionReady,
)
from instar_services.config import Config

log = logging.getLogger("instar.broadcaster")

_PREPARE_SECONDS = 5


@dataclass(frozen=True)
class _Members:
    """Who is in a process group. If any field changes, a new group must be formed."""

    store_host: str
    store_port: int
    engines: list[tuple[str, float]]  # each engine's id and start time, in the order of their ranks


class Broadcaster(Actor):
    """Coordinates the pushes, one at a time."""

    role = "broadcaster"
    watches = ("engine",)

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._push_lock = asyncio.Lock()
        self._members: _Members | None = None  # of the process group that can still be used
        self._group_id = ""
        self._pushes = self.counter("pushes", "Pushes to one engine, by outcome", "outcome")
        self._pushes.labels("failed")  # starts the series at 0, or Prometheus would miss the first failure
        self._seconds = self.histogram("push_seconds", "Time from a push's plan to its last engine's resume")
        self._version = self.gauge("policy_version", "The last version pushed")

    async def answer(self, request: Message) -> Message:
        """Answers the trainer's offer with a plan. The push goes on in a task, since the trainer must join it."""
        if not isinstance(request, VersionReady):
            return await super().answer(request)
        await self._push_lock.acquire()  # this wait ends, because the previous push has a timeout
        try:
            engines = await self._choose_engines(request)
        except BaseException:
            self._push_lock.release()
            raise
        plan = self._make_plan(request, engines)
        push = self.spawn(self._push(plan, engines))
        push.add_done_callback(lambda _: self._push_lock.release())
        return plan

    async def drain(self) -> None:
        """Finishes a push that has begun, and lets no other begin."""
        await self._push_lock.acquire()

    async def _choose_engines(self, offer: VersionReady) -> list[Heartbeat]:
        """Returns the engines that need this version and can take it. Any other engine would stall the rest.

        If every engine of the run refuses the tensors, raises the first refusal.
        """
        engines = self.roster.engines()
        refusals: list[InstarError] = []

        async def accepts(engine: Heartbeat) -> bool:
            try:
                if _state(engine).max_length is None:
                    raise InstarError(f"{engine.id} runs an older Instar, which cannot prove a push: upgrade it")
                await self.ask(engine, PrepareWeights(offer.tensors), Done, _PREPARE_SECONDS)
            except (ConnectionError, InstarError) as error:
                log.warning("left out of version %d: %s", offer.version, error)
                self.roster.forget(engine.id)  # until its next heartbeat
                if isinstance(error, InstarError):
                    refusals.append(error)
                return False
            return True

        outdated = [engine for engine in engines if _state(engine).version != offer.version]
        answers = await asyncio.gather(*map(accepts, outdated))
        if refusals and len(refusals) == len(engines):
            raise refusals[0]
        return [engine for engine, accepted in zip(outdated, answers, strict=True) if accepted]

    def _make_plan(self, offer: VersionReady, engines: list[Heartbeat]) -> PushPlan:
        """Gives the engines their ranks, and keeps the last process group if its members are the same."""
        gpus = [offer.gpu]  # by rank
        first_ranks = {}
        for engine in engines:
            first_ranks[engine.id] = len(gpus)
            gpus += _state(engine).gpus

        members = _Members(offer.store_host, offer.store_port, [(engine.id, engine.started) for engine in engines])
        if engines and members != self._members:
            self._members = members
            self._group_id = uuid.uuid4().hex

        each_has_own_gpu = None not in gpus and len(set(gpus)) == len(gpus)  # NCCL refuses two ranks on one GPU
        all_have_base = offer.base is not None and all(_state(engine).base == offer.base for engine in engines)
        return PushPlan(
            push_id=uuid.uuid4().hex,
            offer=offer,
            group_id=self._group_id,
            backend="nccl" if each_has_own_gpu else "gloo",
            world_size=len(gpus),
            first_ranks=first_ranks,
            delta=all_have_base,
        )

    async def _push(self, plan: PushPlan, engines: list[Heartbeat]) -> None:
        """Has the engines load the weights, and announces which of them did."""
        if not engines:
            return
        failed: dict[str, str] = {}

        async def load(engine: Heartbeat) -> None:
            try:
                await self.ask(engine, LoadWeights(plan), Done, plan.offer.load_seconds)
            except (ConnectionError, InstarError) as error:
                failed[engine.id] = str(error)
                self._members = None  # the process group may be broken, so the next push forms a new one
                self._pushes.labels("failed").inc()
            else:
                self._pushes.labels("loaded").inc()

        started = time.monotonic()
        await asyncio.gather(*map(load, engines))
        loaded = [engine_id for engine_id in plan.first_ranks if engine_id not in failed]
        event = PolicyEvent(plan.push_id, plan.offer.version, loaded, failed, seconds=time.monotonic() - started)
        await self.bus.append("policy", event, plan.push_id)

        self._seconds.observe(event.seconds)
        self._version.set(event.version)
        transport = f"{plan.backend} as a delta" if plan.delta else plan.backend
        log.info("version %d went to %s over %s in %.2f s", event.version, loaded, transport, event.seconds)


def _state(engine: Heartbeat) -> EngineState:
    assert engine.engine is not None  # `Roster.engines` returns no heartbeat without a state
    return engine.engine


def build(placement: Placement, config: Config, job: str = "train") -> Broadcaster:
    """Returns the broadcaster for `instar serve`. A broadcaster has no settings."""
    return Broadcaster(placement)
