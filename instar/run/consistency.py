"""The checks that run beside training: the same ids, and at equal weights the same log-probs."""

import math
from dataclasses import dataclass

import msgspec
import numpy as np
import torch

from instar.batch import Batch, BatchStatistics
from instar.run.crew import Crew
from instar.tokens.token_tree import Context, Exchange, to_segments
from instar.weights.shards import Piece
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Generate, Group, Prompt, Sampling, Tokens

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}  # for the mean gap over MIN_TOKENS or more
MIN_TOKENS = 16
PROBE_TEXT = "The next thing that I saw was"  # leaves many continuations open
PROBE_TEMPERATURE = 0.8  # not 1, which would hide an engine that ignores temperature
IGNORES_TEMPERATURE = "the engine does not apply the sampling temperature as the trainer does"
USES_OLD_WEIGHTS = "the engine has the new weights, but still uses something that it made from the old ones"
RUNS_DIFFERENTLY = "the two run the model differently: compare their model configs, dtypes and versions"


@dataclass(frozen=True)
class Comparison:
    gap: float  # mean over the sampled tokens; NaN if none is of the expected version
    expert_agreement: float | None  # the share of routes for which the trainer used the engine's experts


def probe_requests(
    context: list[int], version: int, tokens: int, experts: bool, temperature: float = PROBE_TEMPERATURE
) -> list[Generate]:
    ids, sampling = np.array(context, np.int32), Sampling(tokens, temperature)
    first = Generate("", ids, sampling, min_version=version, experts_from=0 if experts else None, urgent=True)
    return [msgspec.structs.replace(first, request_id=f"probe-{seed}", seed=seed) for seed in range(MIN_TOKENS // 2)]


def probe_batch(requests: list[Generate], replies: dict[str, list[Tokens]], version: int) -> Batch:
    """A group for each engine, named after it."""
    groups = []
    for engine, answers in replies.items():
        episodes = []
        for request, reply in zip(requests, answers, strict=True):
            context = Context(request.token_ids.tolist(), images=request.images)
            exchange = Exchange(context, reply, request.sampling.temperature)
            episodes.append(Episode(request.request_id, 0.0, 0.0, "done", *to_segments([exchange])))
        groups.append(Group(engine, "eval", Prompt(""), episodes))
    return Batch(0, version, groups, max_lag=0)


def gather_bucket(crew: Crew, pieces: list[Piece]) -> torch.Tensor:
    """These parts of the policy's weights, whole on rank 0. Every rank must call."""
    return crew.policy.backbone.weights.gather(pieces)


@torch.no_grad()
def compare(crew: Crew, batch: Batch, temperature: float | None = None, replay: bool = True) -> list[Comparison]:
    """Scores each group's tokens as training would. Every rank must call."""
    policy = crew.policy
    totals = torch.zeros(len(batch.groups), 3)  # tokens, gaps, agreement
    for part in policy.pack(batch):
        routes, predictors = part.layout.experts, part.layout.predictors
        if temperature is not None:
            part.temperatures.fill_(temperature)
        gaps = (policy.forward(part, replay=replay).logprobs - part.behaviour_logprobs).abs()
        agreement = torch.full_like(gaps, math.nan)
        used = policy.routing.used() if policy.routing else None
        if routes is not None and used is not None and used.shape == routes.shape:
            agreement = (used == routes)[predictors].all(-1).float().mean(-1)
        rows = torch.stack([torch.ones_like(gaps), gaps, agreement], 1).cpu()
        totals.index_add_(0, batch.group_ids[part.episode_ids.cpu()], rows)
    tokens, sums = policy.total(totals).tensor_split([1], dim=1)
    return [Comparison(gap, None if math.isnan(share) else share) for gap, share in (sums / tokens).tolist()]


def check_engines(crew: Crew, batch: Batch, tolerance: float, first: bool) -> float:
    """Returns the worst engine's mean gap over a probe, or raises with the likely cause."""
    gaps = [comparison.gap for comparison in crew.together(compare, batch)]
    for index, gap in enumerate(gaps):
        if gap <= tolerance:
            continue
        if crew.together(compare, batch, temperature=1.0)[index].gap <= tolerance:
            cause = IGNORES_TEMPERATURE
        elif first:
            cause = RUNS_DIFFERENTLY
        else:
            cause = USES_OLD_WEIGHTS
        raise InstarError(
            f"{batch.groups[index].task_id} and the trainer disagree at version {batch.version}: their "
            f"log-probs differ by {gap:.2g} on average, and {tolerance:g} is allowed. Likely cause: {cause}. "
            "`instar check` can tell more."
        )
    return max(gaps)


def check_fresh_tokens(batch: Batch, tally: BatchStatistics, tolerance: float) -> None:
    """The same on real episodes, in steps that have tokens of the trainer's own version."""
    gaps = tally.fresh_gaps
    if len(gaps) >= MIN_TOKENS and (gap := sum(gaps) / len(gaps)) > tolerance:
        raise InstarError(
            f"step {batch.step}: tokens sampled from the trainer's own version {batch.version} differ in "
            f"log-prob by {gap:.2g} on average, and {tolerance:g} is allowed. Likely cause: the loop "
            "changed the batch or the weights, or engine and trainer treat long contexts differently."
        )
