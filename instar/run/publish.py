"""`run.publish`: pushes the trainer's weights to the engines as a new version, and checks that they arrived."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.records import run_files
from instar.records.decoding import load_tokenizer
from instar.run.actor import PushOutcome, TrainerActor
from instar.run.checks import consistency, reference
from instar.run.commands import Coordinator, RankState
from instar.run.lineage import Lineage
from instar.run.settings import RunSettings
from instar.run.steps import Steps, step_statistics
from instar.tokens.chat import vocabulary_digest
from instar.weights import ranks
from instar.weights.adapters import adapter_buckets
from instar.weights.group import PushBroken
from instar.weights.memory import is_out_of_memory
from instar.weights.proof import WrongWeights
from instar.weights.sender import Sender
from instar.weights.shards import plan_buckets
from instar.weights.table import local_shard
from instar.weights.transfer import PROVED
from instar_protocol.errors import InstarError, OutOfMemory, describe
from instar_protocol.messages import EngineState, Generate, PushPlan, Sampling, VersionReady
from instar_protocol.seeds import derive_seed

log = logging.getLogger("instar.run")

_MAX_FAILED_PUSHES = 10  # in a row, in which no engine takes the weights
# The length of a probe's replies. Two tokens cover prefill and decode at little cost.
_PROBE_TOKENS = 2
_FIRST_PROBE_TOKENS = 8  # an engine's first check can afford to go deeper


class Publisher:
    """Keeps the engines on the trainer's last published weights. It works on rank 0, with the other ranks' shards.

    Attributes:
        version: The last published version.
        started: Whether this trainer has published at all.
        gap: The mean log-prob gap between the engines and the trainer at the last push; NaN if it was not measured.
        replays_routing: Whether engines report their experts, for the trainer to use the same.
        vocabulary: A digest of the policy's vocabulary, which a teacher must share.
        restored_version: The last version that a restored checkpoint had published, or else -1.
        lineage: The versions that have led to the last published one.
    """

    def __init__(self, actor: TrainerActor, coordinator: Coordinator, steps: Steps, settings: RunSettings) -> None:
        self.version = actor.first_version - 1
        self.started = False
        self.gap = math.nan
        self.replays_routing = False
        self.vocabulary = ""
        self.restored_version = -1
        self.lineage = Lineage()
        self._actor = actor
        self._coordinator = coordinator
        self._steps = steps
        self._settings = settings
        self._sender: Sender | None = None
        self._failed_pushes = 0
        self._published_fingerprint: list[list[float]] = []
        self._frozen_checksums: list[list[int]] = []  # at the last offer, if it had adapters
        self._checked: set[str] = set()  # engines that have passed a probe at any version
        self._unproved: set[str] = set()  # engines whose last push has no receipt, or no answer to its probe
        self._needs_reference_check = settings.reference_check

    def publish(self) -> int:
        """Does the work of `run.publish`, and returns the new version."""
        if not self.started:
            self._prepare_first_publish()
        started_at = time.monotonic()
        self._check_open_step()
        self.push_new_version()
        if self._steps.open:
            self._steps.open.logged["push_seconds"] += time.monotonic() - started_at
        return self.version

    def push_new_version(self, check_logprobs: bool = True) -> None:
        """Gives the policy's weights the next version number and pushes them. Their bits are always proved."""
        if not self.started:
            self._actor.call(self._actor.wait_for_engines(self._settings.engines))
            self.replays_routing = self._decide_routing_replay()
            self.lineage = Lineage.load(self._settings.folder, self.restored_version)
        self._published_fingerprint = self._fingerprint()
        self.version += 1
        self.started = True
        self._actor.claim_version(self.version)
        self.lineage.add(self.version, derive_seed(self._published_fingerprint), self._settings.folder)
        self._push(check_logprobs)

    def catch_up(self) -> None:
        """Pushes to engines that joined, or lost their weights, since the last push."""
        engines = self._engines()
        up_to_date = {engine_id for engine_id, engine in engines.items() if engine.version == self.version}
        if up_to_date & self._unproved:
            # An engine was away for its check. It has this version already, so only a new one would be pushed to it.
            self.push_new_version()
        elif up_to_date == engines.keys():
            return
        elif self._fingerprint() == self._published_fingerprint:
            self._push(check_logprobs=True)
        else:
            # The loop has changed the weights since, and a version number is never reused for other weights.
            self.push_new_version()

    def use_loaded_weights(self, tokenizer: Any) -> None:
        """Takes the weights that the engines loaded themselves as version 0, in a run with no policy."""
        self.version = 0
        self.started = True
        self.vocabulary = vocabulary_digest(tokenizer)
        self._keep_tokenizer(tokenizer)

    def require_weights(self) -> None:
        """Raises InstarError if the engines have nothing to sample from yet."""
        if not self.started:
            raise InstarError("engines have no weights yet: call run.publish(policy) first")

    @contextlib.contextmanager
    def checking_samples(self) -> Iterator[None]:
        """Surrounds a check of what engines have sampled. If it fails, no resume takes their tokens from a journal."""
        try:
            yield
        except InstarError:
            self.lineage.abandon_journals(self._settings.folder)
            raise

    @property
    def tolerance(self) -> float:
        """The largest mean log-prob gap that a check allows."""
        return self._settings.consistency_tolerance or consistency.TOLERANCE[self._policy.dtype]

    def probe(self, requests: list[Generate], engine_ids: list[str]) -> Batch:
        """Sends the requests to each engine. Returns a batch with a group for each engine that is still there."""
        replies = self._actor.call_unless_hurried(self._actor.probe(engine_ids, requests))
        return consistency.probe_batch(requests, replies or {}, self.version)

    def check_reference(self, engine_id: str) -> float | None:
        """Checks an engine and the trainer against Transformers. Returns the gap, or None if the engine has gone."""
        engine = self._engines().get(engine_id)
        if engine is None:
            return None
        requests = reference.reference_requests(self._policy, engine, self.version, self.replays_routing)
        probe = self.probe(requests, [engine_id])
        if not probe.groups:
            return None
        return reference.check_against_plain_model(self._coordinator, probe, self.tolerance)

    @property
    def _policy(self) -> Policy:
        return self._coordinator.local.policy

    def _engines(self) -> dict[str, EngineState]:
        return self._actor.call(self._actor.engines())

    def _prepare_first_publish(self) -> None:
        """Refuses to write over an earlier run."""
        folder = self._settings.folder
        tokenizer = self._policy.tokenizer
        self.vocabulary = vocabulary_digest(tokenizer)
        if not self._steps.resume_was_called and (steps := run_files.trained_steps(folder)):
            problem = f"{folder} already holds {steps} steps of a run"
            raise InstarError(f"{problem}: call run.resume(), or choose another folder")
        self._keep_tokenizer(tokenizer)

    def _keep_tokenizer(self, tokenizer: Any) -> None:
        """Saves the tokenizer that the run's records are read by. A resumed run must have the same vocabulary."""
        path = self._settings.folder / run_files.TOKENIZER
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            return
        if not self._steps.finished or not path.exists():
            run_files.replace_file(path, backend.to_str())
        elif load_tokenizer(self._settings.folder).get_vocab() != backend.get_vocab():
            raise InstarError(f"the run cannot resume: the model's tokenizer has another vocabulary than {path}")

    def _check_open_step(self) -> None:
        """Checks the trainer's log-probs for the step's on-policy tokens, before weights trained on them go out."""
        step = self._steps.open
        if step is None or not step.starts_on_published_weights:
            return
        if any(engine.keeps_kv for engine in self._engines().values()):
            return  # such an engine samples from keys and values that older weights computed
        statistics = self._coordinator.on_all_ranks(step_statistics)
        with self.checking_samples():
            consistency.check_fresh_tokens(step.batch, statistics.fresh_gaps, self.tolerance)

    def _decide_routing_replay(self) -> bool:
        asked = self._settings.routing_replay  # None leaves the choice to us
        has_experts = bool(self._policy.routing)
        if asked is False or not (asked or has_experts):
            return False
        unable = [engine_id for engine_id, engine in self._engines().items() if not engine.has_experts]
        if not unable:
            return True
        cause = f"{unable[0]} cannot report experts" if has_experts else "the model has no experts"
        if asked:
            raise InstarError(f"routing replay was asked for, but {cause}")
        log.warning("routing replay is off, since %s. The trainer may route tokens to other experts.", cause)
        return False

    def _fingerprint(self) -> list[list[float]]:
        """Returns the sum of each shard of the weights, [ranks][tensors], and refuses weights that are not finite."""
        sums_by_rank = self._coordinator.on_all_ranks(_shard_sums)
        for name, *sums in zip(self._policy.state, *sums_by_rank, strict=True):
            if not all(map(math.isfinite, sums)):
                raise InstarError(f"the weights cannot be published: {name} is not finite")
        return sums_by_rank

    def _push(self, check_logprobs: bool) -> None:
        """Pushes the current version: offer, plan, buckets, outcome, receipts, probe.

        An engine that misses the push serves no newer task, and gets the weights later through `catch_up`.
        """
        actor = self._actor
        policy = self._policy
        if self._sender is None:
            self._sender = Sender(actor.placement.host, policy.device)
        plan = actor.call_unless_hurried(actor.plan_push(self._offer(self._sender)))
        if plan is None or not plan.first_ranks:  # the run is stopping, or no engine needs this version
            return
        self._unproved.update(plan.first_ranks)
        self.gap = math.nan
        self._send(self._sender, plan)

        outcome = actor.call_unless_hurried(actor.push_outcome(plan))
        if outcome is None:
            return
        proved = _proved_engines(plan, self._sender.take_receipts(plan), outcome)
        self._report_failures(outcome)
        if check_logprobs and proved:
            self._check_logprobs(proved)

    def _offer(self, sender: Sender) -> VersionReady:
        weights = self._policy.backbone.weights
        adapters = weights.adapter_specs() if self._settings.delta_pushes else []
        # A loop can write even to frozen weights, and then the engines' copies of them are out of date.
        frozen_checksums = self._coordinator.on_all_ranks(_shard_checksums) if adapters else []
        if frozen_checksums != self._frozen_checksums:
            sender.forget()
        self._frozen_checksums = frozen_checksums
        return sender.offer(self.version, weights.specs(self._policy.dtype), self._settings.push_timeout, adapters)

    def _send(self, sender: Sender, plan: PushPlan) -> None:
        # A delta needs a copy of the last push. An engine with weights but no such base has no room for one.
        # In float32 nearly every value that trains changes at each step.
        all_keep_a_base = all(engine.base is not None or engine.version is None for engine in self._engines().values())
        changes_little = self._policy.dtype == torch.bfloat16 or bool(plan.offer.adapters)
        keep_base = self._settings.delta_pushes and changes_little and all_keep_a_base
        try:
            sender.send(plan, self._buckets(plan), keep_base)
        except PushBroken:  # the outcome tells which engine was the cause
            log.info("sending version %d broke off", self.version, exc_info=True)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(
                f"the trainer ran out of memory in the push of version {self.version}. Use more train.ranks, or set "
                f"train.offload_optimizer=true or engine.delta_pushes=false. {describe(error).splitlines()[0]}"
            ) from error

    def _buckets(self, plan: PushPlan) -> Iterator[torch.Tensor]:
        """Gathers the weights from all ranks, one bucket of bytes at a time."""
        offer = plan.offer
        for pieces in adapter_buckets(offer):
            yield self._coordinator.on_all_ranks(RankState.gather_adapters, pieces)
        if offer.adapters and plan.delta:
            return
        for pieces in plan_buckets(offer.tensors):
            yield self._coordinator.on_all_ranks(RankState.gather_bucket, pieces, merge=not offer.adapters)

    def _report_failures(self, outcome: PushOutcome) -> None:
        """Warns of the engines that a push failed on. Too many pushes that reach no engine end the run."""
        self._failed_pushes = 0 if outcome.loaded else self._failed_pushes + 1
        problem = "; ".join(outcome.failed.values())
        if not problem:
            return
        if self._failed_pushes >= _MAX_FAILED_PUSHES:
            raise InstarError(f"{_MAX_FAILED_PUSHES} pushes in a row failed: {problem}")
        log.warning("the push of version %d failed: %s", self.version, problem)

    def _check_logprobs(self, engine_ids: list[str]) -> None:
        """Has each engine sample a few tokens, and checks their log-probs against the trainer's."""
        is_first_check = not self._checked.issuperset(engine_ids)
        tokens = _FIRST_PROBE_TOKENS if is_first_check else _PROBE_TOKENS
        context = self._policy.tokenizer.encode(consistency.PROBE_TEXT, add_special_tokens=False)
        sampling = Sampling(tokens, consistency.PROBE_TEMPERATURE)
        requests = consistency.probe_requests(context, self.version, sampling, self.replays_routing)
        probe = self.probe(requests, engine_ids)
        answered = [group.task_id for group in probe.groups]
        if not answered:
            return
        with self.checking_samples():
            self.gap = consistency.check_engines(self._coordinator, probe, self.tolerance, is_first_check)

        if self._needs_reference_check:
            gap = self.check_reference(answered[0])
            if gap is None:
                return
            log.info("%s and the trainer are within %.2g of Transformers' plain forward", answered[0], gap)
            self._needs_reference_check = False
        self._checked.update(answered)
        self._unproved.difference_update(answered)


def _proved_engines(plan: PushPlan, receipts: dict[int, str], outcome: PushOutcome) -> list[str]:
    """Returns the engines whose every rank has read its weights back and found them right.

    `receipts` are by rank in the push group. Raises WrongWeights for an engine that wrongly claims the version.
    """
    proved = []
    ends = [*plan.first_ranks.values(), plan.world_size][1:]  # an engine's ranks end where the next engine's begin
    for (engine_id, first_rank), end in zip(plan.first_ranks.items(), ends, strict=True):
        own_receipts = [receipts.get(rank) for rank in range(first_rank, end)]
        has_all_receipts = None not in own_receipts
        claims_version = engine_id in outcome.loaded
        faults = [receipt for receipt in own_receipts if receipt not in (None, PROVED)]
        if claims_version and outcome.announced and not has_all_receipts:
            faults.append("it reports the new version, but has not loaded the push")
        if faults:
            raise WrongWeights(f"{engine_id} does not hold version {plan.offer.version}: {faults[0]}")
        if claims_version and has_all_receipts:
            proved.append(engine_id)
    return proved


def _shard_checksums(local: RankState) -> list[list[int]]:
    """Returns the checksums of the weights without any adapters: [ranks][tensors]. Every rank must call."""
    return ranks.gather(local.policy.backbone.weights.shard_checksums())


def _shard_sums(local: RankState) -> list[list[float]]:
    """Returns the sum of each tensor's shard on each rank: [ranks][tensors]. Every rank must call."""
    sums = []
    for tensor in local.policy.state.values():
        shard, _ = local_shard(tensor)
        sums.append(shard.sum().float())
    return ranks.gather(torch.stack(sums).tolist())
