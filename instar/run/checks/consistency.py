"""The check that runs beside training: at equal weights, engines and trainer give the same log-probs.

A probe is a few short replies that an engine samples after a push, and which the trainer then scores.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from instar.batch import Batch
from instar.policy.micro_batch import MicroBatch
from instar.policy.policy import Policy
from instar.run.commands import Coordinator, RankState
from instar.tokens.token_tree import Context, Exchange, to_segments
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Generate, Group, Prompt, Sampling, Tokens

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}  # for the mean gap over MIN_TOKENS or more
MIN_TOKENS = 16
PROBE_TEXT = "The next thing that I saw was"  # leaves many continuations open
PROBE_TEMPERATURE = 0.8  # not 1, which would hide an engine that ignores temperature
_PROBE_REPLIES = MIN_TOKENS // 2  # each has at least two tokens

# The likely causes of a gap, as error messages name them.
IGNORES_TEMPERATURE = "the engine does not apply the sampling temperature as the trainer does"
USES_OLD_WEIGHTS = "the engine has the new weights, but still uses something that it made from the old ones"
RUNS_DIFFERENTLY = "the two run the model differently: compare their model configs, dtypes and versions"


@dataclass(frozen=True)
class Comparison:
    """How far the trainer agrees with one engine."""

    gap: float  # the mean absolute log-prob difference of the sampled tokens; NaN if none is of the expected version
    expert_agreement: float | None  # the share of routes for which the trainer used the engine's experts


def probe_requests(context: list[int], version: int, sampling: Sampling, experts: bool) -> list[Generate]:
    """Returns a probe's requests, each for a reply to `context`. `experts` asks for their routes too."""
    return [
        Generate(
            f"probe-{seed}",
            np.array(context, np.int32),
            sampling,
            seed=seed,
            min_version=version,
            experts_from=0 if experts else None,
            urgent=True,
        )
        for seed in range(_PROBE_REPLIES)
    ]


def probe_batch(requests: list[Generate], replies: dict[str, list[Tokens]], version: int) -> Batch:
    """Turns each engine's replies into a group whose task id is the engine's id, so that the trainer can score them."""
    groups = []
    for engine_id, answers in replies.items():
        episodes = []
        for request, reply in zip(requests, answers, strict=True):
            context = Context(request.token_ids.tolist(), images=request.images)
            segments, turns = to_segments([Exchange(context, reply, request.sampling)])
            episodes.append(Episode(request.request_id, 0.0, 0.0, "done", segments, turns))
        groups.append(Group(engine_id, "eval", Prompt(""), episodes))
    return Batch(0, version, groups, max_lag=0)


def check_engines(coordinator: Coordinator, probe: Batch, tolerance: float, is_first_check: bool) -> float:
    """Returns the worst engine's mean gap over a probe, or raises InstarError with the likely cause."""
    gaps = [comparison.gap for comparison in coordinator.on_all_ranks(compare, probe)]
    for index, gap in enumerate(gaps):
        if gap <= tolerance:
            continue
        without_temperature = coordinator.on_all_ranks(compare, probe, temperature=1.0)[index]
        if without_temperature.gap <= tolerance:
            cause = IGNORES_TEMPERATURE
        elif is_first_check:
            cause = RUNS_DIFFERENTLY
        else:
            cause = USES_OLD_WEIGHTS
        raise InstarError(
            f"{probe.groups[index].task_id} and the trainer disagree at version {probe.version}: their "
            f"log-probs differ by {gap:.2g} on average, and {tolerance:g} is allowed. Likely cause: {cause}. "
            "`instar check` can tell more."
        )
    return max(gaps)


def check_fresh_tokens(batch: Batch, fresh_gaps: list[float], tolerance: float) -> None:
    """Makes the same check on real episodes. `fresh_gaps` are of the tokens that the trainer's own version sampled."""
    if len(fresh_gaps) < MIN_TOKENS:
        return
    gap = sum(fresh_gaps) / len(fresh_gaps)
    if gap > tolerance:
        raise InstarError(
            f"step {batch.step}: tokens sampled from the trainer's own version {batch.version} differ in "
            f"log-prob by {gap:.2g} on average, and {tolerance:g} is allowed. Likely cause: the loop "
            "changed the batch or the weights, or engine and trainer treat long contexts differently."
        )


@torch.no_grad()
def compare(local: RankState, probe: Batch, temperature: float | None = None, replay: bool = True) -> list[Comparison]:
    """Scores the probe as training would, and returns a comparison for each group. Every rank must call.

    `temperature` replaces the tokens' own. Without `replay`, the trainer chooses its experts itself.
    """
    policy = local.policy
    totals = torch.zeros(len(probe.groups), 3)  # the columns sum up tokens, their gaps and their expert agreement
    for micro_batch in policy.pack(probe):
        if temperature is not None:
            micro_batch.temperatures.fill_(temperature)
        logprobs = policy.forward(micro_batch, replay=replay).logprobs
        gaps = (logprobs - micro_batch.behaviour_logprobs).abs()
        agreement = _expert_agreement(policy, micro_batch)
        if agreement is None:
            agreement = torch.full_like(gaps, math.nan)
        by_token = torch.stack([torch.ones_like(gaps), gaps, agreement], 1).cpu()
        totals.index_add_(0, probe.group_ids[micro_batch.episode_ids.cpu()], by_token)
    token_counts, sums = policy.total(totals).tensor_split([1], dim=1)
    means = (sums / token_counts).tolist()
    return [Comparison(gap, None if math.isnan(share) else share) for gap, share in means]


def _expert_agreement(policy: Policy, micro_batch: MicroBatch) -> torch.Tensor | None:
    """Returns the share of layers in which the last forward pass used the engine's experts: [tokens], or None."""
    engines_routes = micro_batch.layout.experts
    trainers_routes = policy.routing.used() if policy.routing else None
    if engines_routes is None or trainers_routes is None or trainers_routes.shape != engines_routes.shape:
        return None
    same = (trainers_routes == engines_routes)[micro_batch.layout.predictors]  # [tokens, layers, chosen experts]
    return same.all(-1).float().mean(-1)
