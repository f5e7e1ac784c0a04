"""Forward consistency: at equal weights, engines and trainer must give equal log-probs."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.tokens.ledger import Ledger
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Generate, Group, Prompt, Sampling, Tokens

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}  # for the mean gap over MIN_TOKENS or more
MIN_TOKENS = 16
_TEXT = "The next thing that I saw was"  # leaves many continuations open
_TEMPERATURE = 0.8  # not 1, which would hide an engine that ignores temperature

Probe = Callable[[list[Generate]], dict[str, list[Tokens]]]


def check_engines(policy: Policy, version: int, probe: Probe, tolerance: float, first: bool) -> float:
    """Has engines sample, scores their tokens as training would, and returns the worst engine's mean gap."""
    context = policy.tokenizer.encode(_TEXT, add_special_tokens=False)
    # Two tokens cover prefill and decode at little cost. The first check can afford to go deeper.
    sampling = Sampling(max_tokens=8 if first else 2, temperature=_TEMPERATURE)
    requests = [
        Generate(f"probe-{seed}", np.array(context, np.int32), sampling, seed=seed, min_version=version)
        for seed in range(MIN_TOKENS // 2)
    ]
    replies = {engine: answers for engine, answers in probe(requests).items() if answers}
    groups = [
        Group(engine, "eval", Prompt(_TEXT), [_episode(context, r) for r in rs])
        for engine, rs in replies.items()
    ]
    batch = Batch(0, version, groups, max_lag=0)
    gaps = _mean_gaps(policy, batch, _TEMPERATURE)
    for index, engine in enumerate(replies):
        if gaps[index] <= tolerance:
            continue
        if _mean_gaps(policy, batch, 1.0)[index] <= tolerance:
            cause = "the engine reports log-probs from before the temperature is applied"
        elif first:
            cause = (
                "the two run the model differently: compare their model configs, dtypes and library versions"
            )
        else:
            cause = "the engine missed part of the push, such as a tensor or its copy of a tied output head"
        raise InstarError(
            f"{engine} and the trainer disagree at version {version}: their log-probs differ by "
            f"{gaps[index]:.2g} on average, and {tolerance:g} is allowed. Likely cause: {cause}."
        )
    return max(gaps, default=0.0)


def check_rollouts(batch: Batch, tolerance: float) -> None:
    """The same on real episodes, which also shows that the trainer got the very ids that the engine saw."""
    gaps = batch.tally.fresh_gaps
    if len(gaps) >= MIN_TOKENS and (gap := sum(gaps) / len(gaps)) > tolerance:
        raise InstarError(
            f"step {batch.step}: tokens sampled from the trainer's own version {batch.version} differ in "
            f"log-prob by {gap:.2g} on average, and {tolerance:g} is allowed. Likely cause: the weights "
            "changed without run.publish(policy), or engine and trainer treat long contexts differently."
        )


def _episode(context: list[int], reply: Tokens) -> Episode:
    ledger = Ledger()
    ledger.open_segment(context)
    ledger.add_reply(reply, _TEMPERATURE)
    return Episode(reply.request_id, 0.0, 0.0, "done", ledger.segments(), ledger.turns)


@torch.no_grad()
def _mean_gaps(policy: Policy, batch: Batch, temperature: float) -> list[float]:
    """One for each group. It is NaN, and so fails, for a group with no token of the batch's version."""
    sums, counts = torch.zeros(2, len(batch.groups))
    for part in policy.pack(batch):
        part = dataclasses.replace(part, temperatures=torch.full_like(part.temperatures, temperature))
        groups = batch.group_ids[part.episode_ids.cpu()]
        sums.index_add_(0, groups, (policy.logprobs(part) - part.behaviour_logprobs).abs().cpu())
        counts += groups.bincount(minlength=len(counts))
    return (sums / counts).tolist()
