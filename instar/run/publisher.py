"""Keeps the engines on the trainer's last published weights."""

import logging
import math
from collections.abc import Iterator

import torch

from instar.batch import Batch
from instar.run import consistency, reference
from instar.run.actor import PushOutcome, TrainerActor
from instar.run.crew import Crew
from instar.run.settings import RunSettings
from instar.weights import ranks
from instar.weights.group import PushBroken
from instar.weights.memory import is_out_of_memory
from instar.weights.proof import WrongWeights
from instar.weights.sender import Sender
from instar.weights.shards import plan_buckets
from instar.weights.table import local_shard
from instar.weights.transfer import PROVED
from instar_protocol.errors import InstarError, OutOfMemory, describe
from instar_protocol.messages import Generate, PushPlan

log = logging.getLogger("instar.run")

ATTEMPTS = 10  # in a row in which no engine takes the weights


class Publisher:
    """Lives on rank 0, and calls on the other ranks for their shards."""

    def __init__(self, actor: TrainerActor, crew: Crew, settings: RunSettings) -> None:
        self.version = actor.first_version - 1
        self.started = False
        self.gap = math.nan  # what the last check measured
        self.replays = False
        self._actor = actor
        self._crew = crew
        self._settings = settings
        self._failures = 0
        self._sender: Sender | None = None
        self._fingerprint: list[list[float]] = []
        self._checked: set[str] = set()  # engines that have passed a probe at any version
        self._unproved: set[str] = set()  # engines whose last push has no receipt, or no answer to its probe
        self._needs_reference = settings.reference_check

    @property
    def tolerance(self) -> float:
        return self._settings.consistency_tolerance or consistency.TOLERANCE[self._crew.policy.dtype]

    def publish(self, check: bool = True) -> None:
        """Pushes a new version. Its bits are always proved, and with `check` its log-probs are compared too."""
        if not self.started:
            self._actor.call(self._actor.wait_for_engines(self._settings.engines))
            self.replays = self._decide_replay()
        self._fingerprint = self._take_fingerprint()
        self.version, self.started = self.version + 1, True
        self._actor.claim_version(self.version)
        self._push(check)

    def catch_up(self) -> None:
        """Serves engines that joined, or lost their weights, since the last push."""
        engines = self._actor.call(self._actor.engines())
        holders = {name for name, engine in engines.items() if engine.version == self.version}
        if holders & self._unproved:  # it was away, and only a new version is pushed to an engine that has this one
            self.publish()
        elif holders == engines.keys():
            return
        elif self._take_fingerprint() == self._fingerprint:
            self._push(check=True)
        else:  # the loop has changed the weights since, and a version number is never reused for others
            self.publish()

    def probe(self, requests: list[Generate], engine_ids: list[str]) -> Batch:
        """A group of replies for each of these engines that is still there."""
        replies = self._actor.call_unless_hurried(self._actor.probe(engine_ids, requests)) or {}
        return consistency.probe_batch(requests, replies, self.version)

    def check_reference(self, engine_id: str) -> float | None:
        """Compares an engine and the trainer with Transformers. Returns the gap, or None if the engine has gone."""
        if not (engine := self._actor.call(self._actor.engines()).get(engine_id)):
            return None
        requests = reference.reference_requests(self._crew.policy, engine, self.version, self.replays)
        probe = self.probe(requests, [engine_id])
        return reference.check_against_plain_model(self._crew, probe, self.tolerance) if probe.groups else None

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
        self._unproved.update(plan.first_ranks)
        self.gap = math.nan
        self._send(self._sender, plan)
        if not (outcome := actor.call_unless_hurried(actor.push_outcome(plan))):
            return
        proved = _proved_engines(plan, self._sender.take_receipts(plan), outcome)
        self._failures = 0 if outcome.loaded else self._failures + 1
        if problem := "; ".join(outcome.failed.values()):
            if self._failures >= ATTEMPTS:
                raise InstarError(f"{ATTEMPTS} pushes in a row failed: {problem}")
            log.warning("the push of version %d failed: %s", self.version, problem)
        if check and proved:
            self._check(proved)

    def _send(self, sender: Sender, plan: PushPlan) -> None:
        # In float32 nearly every value changes at each step. An engine with weights but no base has no room for one.
        engines = self._actor.call(self._actor.engines()).values()
        staged = all(engine.base is not None or engine.version is None for engine in engines)
        remember = self._settings.delta_pushes and self._crew.policy.dtype == torch.bfloat16 and staged

        def buckets() -> Iterator[torch.Tensor]:
            for pieces in plan_buckets(plan.offer.tensors):
                yield self._crew.together(consistency.gather_bucket, pieces)

        try:
            sender.send(plan, buckets(), remember)
        except PushBroken:  # the outcome tells which engine was the cause
            log.info("sending version %d broke off", self.version, exc_info=True)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(
                f"the trainer ran out of memory in the push of version {self.version}. Use more train.ranks, or set "
                f"train.offload_optimizer=true or engine.delta_pushes=false. {describe(error).splitlines()[0]}"
            ) from error

    def _check(self, engine_ids: list[str]) -> None:
        # Two tokens cover prefill and decode at little cost. An engine's first check can afford to go deeper.
        first = not self._checked.issuperset(engine_ids)
        context = self._crew.policy.tokenizer.encode(consistency.PROBE_TEXT, add_special_tokens=False)
        requests = consistency.probe_requests(context, self.version, 8 if first else 2, self.replays)
        probe = self.probe(requests, engine_ids)
        if not (answered := [group.task_id for group in probe.groups]):
            return
        self.gap = consistency.check_engines(self._crew, probe, self.tolerance, first)
        if self._needs_reference:
            if (gap := self.check_reference(answered[0])) is None:
                return
            log.info("%s and the trainer are within %.2g of Transformers' plain forward", answered[0], gap)
            self._needs_reference = False
        self._checked.update(answered)
        self._unproved.difference_update(answered)


def _proved_engines(plan: PushPlan, receipts: dict[int, str], outcome: PushOutcome) -> list[str]:
    """Those whose every rank has read its weights back and found them right. Raises WrongWeights for a false claim."""
    proved = []
    ends = [*plan.first_ranks.values(), plan.world_size][1:]
    for (engine_id, first_rank), end in zip(plan.first_ranks.items(), ends, strict=True):
        own = [receipts.get(rank) for rank in range(first_rank, end)]
        faults = [receipt for receipt in own if receipt not in (None, PROVED)]
        if None in own and outcome.announced and engine_id in outcome.loaded:
            faults.append("it reports the new version, but has not loaded the push")
        if faults:
            raise WrongWeights(f"{engine_id} does not hold version {plan.offer.version}: {faults[0]}")
        if None not in own and engine_id in outcome.loaded:
            proved.append(engine_id)
    return proved


def _shard_sums(crew: Crew) -> list[list[float]]:
    shards = (local_shard(tensor)[0] for tensor in crew.policy.state.values())
    return ranks.gather(torch.stack([shard.sum().float() for shard in shards]).tolist())
