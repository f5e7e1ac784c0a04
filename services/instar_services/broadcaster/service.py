"""The broadcaster: forms the push group, orders each update and announces it. It holds no weights."""

import asyncio
import logging
import time
import uuid

from instar_protocol import messages
from instar_protocol.actor import Actor, Placement
from instar_protocol.errors import InstarError
from instar_protocol.messages import Done, Heartbeat, Message, PolicyEvent, PushPlan, VersionReady
from instar_services.config import Config

log = logging.getLogger("instar.broadcaster")


class Broadcaster(Actor):
    role = "broadcaster"
    watches = ("engine",)

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._one_push = asyncio.Lock()
        self._members: object = None  # of the process group that still stands
        self._group_id = ""
        self._pushes = self.counter("pushes", "Pushes to one engine, by outcome", "outcome")
        self._pushes.labels("failed")  # or Prometheus would miss the first
        self._seconds = self.histogram("push_seconds", "Time from a push's plan to its last engine's resume")
        self._version = self.gauge("policy_version", "The last version pushed")

    async def answer(self, request: Message) -> Message:
        if not isinstance(request, VersionReady):
            return await super().answer(request)
        await self._one_push.acquire()  # the push before it has a timeout
        try:
            engines = await self._prepare(request)
        except BaseException:
            self._one_push.release()
            raise
        plan = self._plan(request, engines)
        self.spawn(self._carry_out(plan, engines)).add_done_callback(lambda _: self._one_push.release())
        return plan

    async def drain(self) -> None:
        await self._one_push.acquire()

    async def _prepare(self, offer: VersionReady) -> list[Heartbeat]:
        """The engines that need this version and can take it. Any other would stall the rest."""
        engines = self.roster.engines()
        refusals: list[InstarError] = []

        async def accepts(engine: Heartbeat) -> bool:
            try:
                if engine.engine and engine.engine.max_length is None:
                    raise InstarError(f"{engine.id} runs an older Instar, which cannot prove a push: upgrade it")
                await self.ask(engine, messages.PrepareWeights(offer.tensors), Done, timeout=5)
            except (ConnectionError, InstarError) as error:
                log.warning("left out of version %d: %s", offer.version, error)
                self.roster.forget(engine.id)  # until its next heartbeat
                refusals.extend([error] if isinstance(error, InstarError) else [])
                return False
            return True

        behind = [beat for beat in engines if beat.engine and beat.engine.version != offer.version]
        accepted = await asyncio.gather(*map(accepts, behind))
        if refusals and len(refusals) == len(engines):
            raise refusals[0]
        return [beat for beat, ok in zip(behind, accepted, strict=True) if ok]

    def _plan(self, offer: VersionReady, engines: list[Heartbeat]) -> PushPlan:
        gpus, first_ranks = [offer.gpu], {}
        for beat in engines:
            assert beat.engine is not None
            first_ranks[beat.id] = len(gpus)
            gpus += beat.engine.gpus
        members = (offer.store_host, offer.store_port, [(beat.id, beat.started) for beat in engines])
        if engines and members != self._members:
            self._members, self._group_id = members, uuid.uuid4().hex
        own_gpus = None not in gpus and len(set(gpus)) == len(gpus)  # NCCL refuses two ranks on one GPU
        plan = PushPlan(uuid.uuid4().hex, offer, self._group_id, "nccl" if own_gpus else "gloo", len(gpus), first_ranks)
        plan.delta = offer.base is not None and all(beat.engine and beat.engine.base == offer.base for beat in engines)
        return plan

    async def _carry_out(self, plan: PushPlan, engines: list[Heartbeat]) -> None:
        if not engines:
            return
        failed: dict[str, str] = {}

        async def load(engine: Heartbeat) -> None:
            try:
                await self.ask(engine, messages.LoadWeights(plan), Done, plan.offer.load_seconds)
            except (ConnectionError, InstarError) as error:
                failed[engine.id], self._members = str(error), None
            self._pushes.labels("failed" if engine.id in failed else "loaded").inc()

        started = time.monotonic()
        await asyncio.gather(*map(load, engines))
        loaded = [engine_id for engine_id in plan.first_ranks if engine_id not in failed]
        event = PolicyEvent(plan.push_id, plan.offer.version, loaded, failed, time.monotonic() - started)
        await self.bus.append("policy", event, plan.push_id)
        self._seconds.observe(event.seconds)
        self._version.set(event.version)
        way = plan.backend + " as a delta" * plan.delta
        log.info("version %d went to %s over %s in %.2f s", event.version, loaded, way, event.seconds)


def build(placement: Placement, config: Config, job: str = "train") -> Broadcaster:
    return Broadcaster(placement)
