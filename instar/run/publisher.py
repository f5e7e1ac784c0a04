"""Keeps the engines on the trainer's last published weights."""

import logging
import math

import torch

from instar import ranks
from instar.batch import Batch
from instar.run import consistency
from instar.run.actor import TrainerActor
from instar.run.crew import Crew
from instar.run.settings import RunSettings
from instar.weights.shards import Piece, plan_buckets
from instar.weights.table import local_shard
from instar.weights.transfer import Sender
from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate

log = logging.getLogger("instar.run")

ATTEMPTS = 10  # in a row in which no engine takes the weights


class Publisher:
    """Lives on rank 0, and calls on the other ranks for their shards."""

    def __init__(self, actor: TrainerActor, crew: Crew, settings: RunSettings) -> None:
        self.version = actor.first_version - 1
        self.started = False
        self.gap = 0.0  # what the last check measured
        self.replays = False
        self._actor = actor
        self._crew = crew
        self._settings = settings
        self._failures = 0
        self._sender: Sender | None = None
        self._fingerprint: list[list[float]] = []
        self._checked: set[str] = set()

    @property
    def tolerance(self) -> float:
        return self._settings.consistency_tolerance or consistency.TOLERANCE[self._crew.policy.dtype]

    def publish(self, check: bool = True) -> None:
        if not self.started:
            self._actor.call(self._actor.wait_for_engines(self._settings.engines))
            self.replays = self._decide_replay()
        self._fingerprint = self._take_fingerprint()
        self.version, self.started = self.version + 1, True
        self._actor.claim_version(self.version)
        self._push(check)

    def catch_up(self) -> None:
        """Serves engines that joined, or lost their weights, since the last push."""
        if all(engine.version == self.version for engine in self._actor.call(self._actor.engines()).values()):
            return
        if self._take_fingerprint() == self._fingerprint:
            self._push(check=True)
        else:  # the loop has changed the weights since, and a version number is never reused for others
            self.publish()

    def probe(self, requests: list[Generate], engine_ids: list[str]) -> Batch:
        replies = self._actor.call_unless_hurried(self._actor.probe(engine_ids, requests)) or {}
        return consistency.probe_batch(requests, replies, self.version)

    def _decide_replay(self) -> bool:
        asked = self._settings.routing_replay
        if asked is False or not (asked or self._crew.policy.routing):
            return False
        engines = self._actor.call(self._actor.engines())
        unable = [name for name, engine in engines.items() if not engine.has_experts]
        if not unable:
            return True
        cause = f"{unable[0]} cannot report experts" if self._crew.policy.routing else "the model has no experts"
        if asked:
            raise InstarError(f"routing replay was asked for, but {cause}")
        log.warning("routing replay is off, since %s. The trainer may route tokens to other experts.", cause)
        return False

    def _take_fingerprint(self) -> list[list[float]]:
        sums = self._crew.together(_shard_sums)
        for name, *totals in zip(self._crew.policy.state, *sums, strict=True):
            if not all(map(math.isfinite, totals)):
                raise InstarError(f"the weights cannot be published: {name} is not finite")
        return sums

    def _push(self, check: bool) -> None:
        """An engine that misses it serves no newer task, and gets it later through `catch_up`."""
        actor, policy = self._actor, self._crew.policy
        self._sender = self._sender or Sender(actor.placement.host, policy.device)
        specs = policy.backbone.weights.specs(policy.dtype)
        offer = self._sender.offer(self.version, specs, self._settings.push_timeout)
        plan = actor.call_unless_hurried(actor.plan_push(offer))
        if not (plan and plan.first_ranks):
            return
        # In float32 nearly every value changes at each step. An engine with weights but no base has no room for one.
        staged = all(e.base is not None or e.version is None for e in actor.call(actor.engines()).values())
        remember = self._settings.delta_pushes and policy.dtype == torch.bfloat16 and staged
        try:
            self._sender.send(plan, (self._crew.together(_bucket, b) for b in plan_buckets(offer.tensors)), remember)
        except RuntimeError:  # the outcome tells which engine was the cause
            log.info("sending version %d broke off", self.version, exc_info=True)
        if not (outcome := actor.call_unless_hurried(actor.push_outcome(plan))):
            return
        self._failures = 0 if outcome.loaded else self._failures + 1
        if problem := "; ".join(outcome.failed.values()):
            if self._failures >= ATTEMPTS:
                raise InstarError(f"{ATTEMPTS} pushes in a row failed: {problem}")
            log.warning("the push of version %d failed: %s", self.version, problem)
        if check and outcome.loaded:
            self._check(outcome.loaded)

    def _check(self, engine_ids: list[str]) -> None:
        # Two tokens cover prefill and decode at little cost. An engine's first check can afford to go deeper.
        first = not self._checked.issuperset(engine_ids)
        context = self._crew.policy.tokenizer.encode(consistency.PROBE_TEXT, add_special_tokens=False)
        requests = consistency.probe_requests(context, self.version, 8 if first else 2, self.replays)
        self.gap = consistency.check_engines(self._crew, self.probe(requests, engine_ids), self.tolerance, first)
        self._checked.update(engine_ids)


def _bucket(crew: Crew, pieces: list[Piece]) -> torch.Tensor:
    return crew.policy.backbone.weights.gather(pieces)


def _shard_sums(crew: Crew) -> list[list[float]]:
    shards = (local_shard(tensor)[0] for tensor in crew.policy.state.values())
    return ranks.gather(torch.stack([shard.sum().float() for shard in shards]).tolist())
