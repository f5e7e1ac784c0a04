"""Keeps the engines on the trainer's last published weights."""

import logging
import math

import torch

from instar.models import named_weights
from instar.policy.policy import Policy
from instar.run import consistency
from instar.run.actor import TrainerActor
from instar.weights.shards import describe_tensors
from instar.weights.transfer import Sender
from instar_protocol.errors import InstarError, describe

log = logging.getLogger("instar.run")

ATTEMPTS = 3
PUSH_SECONDS = 300.0  # for one bucket, or for the group to form


class Publisher:
    def __init__(self, actor: TrainerActor, policy: Policy, tolerance: float | None) -> None:
        self.policy = policy
        self.version = actor.first_version - 1
        self.tolerance = consistency.TOLERANCE[policy.dtype] if tolerance is None else tolerance
        self.gap = 0.0  # what the last check measured
        self._actor = actor
        self._sender = Sender(actor.placement.host, policy.device)
        self._fingerprint: list[float] = []
        self._checked: set[str] = set()

    def publish(self) -> None:
        self._fingerprint = self._take_fingerprint()
        self.version += 1
        self._push()

    def catch_up(self) -> None:
        """Serves engines that joined, or lost their weights, since the last push."""
        if all(engine.version == self.version for engine in self._actor.call(self._actor.engines()).values()):
            return
        if self._take_fingerprint() == self._fingerprint:
            self._push()
        else:  # the loop has changed the weights since, and a version number is never reused for others
            self.publish()

    def _take_fingerprint(self) -> list[float]:
        weights = named_weights(self.policy.model)
        sums = torch.stack([tensor.sum().float() for tensor in weights.values()]).tolist()
        for name, total in zip(weights, sums, strict=True):
            if not math.isfinite(total):
                raise InstarError(f"the weights cannot be published: {name} is not finite")
        return sums

    def _push(self) -> None:
        actor, weights = self._actor, named_weights(self.policy.model)
        offer = self._sender.offer(self.version, describe_tensors(weights, self.policy.dtype), PUSH_SECONDS)
        for _ in range(ATTEMPTS):
            try:
                plan = actor.call(actor.plan_push(offer))
                if not plan.first_ranks:
                    return
                try:
                    self._sender.send(plan, weights)
                except RuntimeError:  # the outcome tells which engine was the cause
                    log.info("sending version %d broke off", self.version, exc_info=True)
                outcome = actor.call(actor.push_outcome(plan))
            except (ConnectionError, TimeoutError) as error:
                problem = f"the broadcaster did not see it through ({describe(error)})"
            else:
                self._check(outcome.loaded)
                if not outcome.failed:
                    return
                problem = "; ".join(outcome.failed.values())
            log.warning("the push of version %d failed: %s", self.version, problem)
        raise InstarError(f"the push of version {self.version} failed {ATTEMPTS} times: {problem}")

    def _check(self, engine_ids: list[str]) -> None:
        if engine_ids:
            self.gap = consistency.check_engines(
                self.policy,
                self.version,
                lambda requests: self._actor.call(self._actor.probe(engine_ids, requests)),
                self.tolerance,
                first=not self._checked.issuperset(engine_ids),
            )
            self._checked.update(engine_ids)
