"""The figures that a run reports about a step or an evaluation."""

import math
from collections import Counter
from statistics import fmean

import numpy as np

from instar.batch import Batch, BatchStatistics
from instar.policy.policy import Policy
from instar_protocol.messages import Group


def batch_metrics(batch: Batch, dropped: list[Group]) -> dict[str, float]:
    segments = [segment for _, segment in batch.segments()]
    lags = np.concatenate([batch.version - segment.versions[segment.loss_mask] for segment in segments])
    return {
        "reward": fmean(episode.reward for episode in batch.episodes),
        "unfiltered_reward": fmean(e.reward for group in batch.groups + dropped for e in group.episodes),
        "lag": float(lags.mean()),
        "max_lag": int(lags.max()),
        "episodes": len(batch.episodes),
        "failed_episodes": sum(len(group.failed) for group in batch.groups + dropped),
        "truncated_episodes": sum(episode.stop_reason != "done" for episode in batch.episodes),
        "dropped_groups": len(dropped),
        "sampled_tokens": len(lags),
        "stale_tokens": int((lags > batch.max_lag).sum()),
        **_by_source("reward", batch.groups),
    }


def whole_tally(policy: Policy, batch: Batch) -> BatchStatistics:
    """Every rank must call."""
    return BatchStatistics.total(policy.backbone.from_each_data_rank(batch.tally))


def training_metrics(
    tally: BatchStatistics, sampled: dict[str, float], seconds: float, probe_gap: float
) -> dict[str, float]:
    return {
        "seconds": seconds,
        # A step whose advantages are all zero scores no token, and then the probe is the one measurement.
        "logprob_gap": tally.gap / tally.scored_tokens if tally.scored_tokens else probe_gap,
        "gated_fraction": tally.gated / max(tally.sequences, 1),
        "consistency_gap": probe_gap,
        "forwarded_tokens": tally.forwarded_tokens,
        "tokens_per_second": sampled["sampled_tokens"] / seconds,
    }


def eval_metrics(groups: list[Group]) -> dict[str, float]:
    rewards = [episode.reward for group in groups for episode in group.episodes]
    failed = sum(len(group.failed) for group in groups)
    totals = {"eval_reward": fmean(rewards), "eval_episodes": len(rewards), "eval_failed_episodes": failed}
    return totals | _pass_at_k(groups) | _by_source("eval_reward", groups)


def _by_source(name: str, groups: list[Group]) -> dict[str, float]:
    rewards = [(group.prompt.source, episode.reward) for group in groups for episode in group.episodes]
    return {f"{name}/{key}": fmean(r for source, r in rewards if source == key) for key in dict(rewards) if key}


def _pass_at_k(groups: list[Group]) -> dict[str, float]:
    """The chance that k of a prompt's samples hold one with a score of 1 or more, without bias."""
    counts = [(len(g.episodes), sum(episode.score < 1 for episode in g.episodes)) for g in groups]
    most = max(total for total, _ in counts)
    return {
        f"eval_pass@{k}": fmean(1 - math.comb(bad, k) / math.comb(total, k) for total, bad in counts if total >= k)
        for k in sorted({most, *(2**power for power in range(most.bit_length()))})
        if most > 1
    }


def describe_failures(groups: list[Group]) -> str:
    """Counts by reason, and one error of the commonest."""
    failures = [failure for group in groups for failure in group.failed]
    counts = Counter(failure.reason for failure in failures).most_common()
    example = next(failure for failure in reversed(failures) if failure.reason == counts[0][0])
    return f"{', '.join(f'{count} {reason}' for reason, count in counts)}. For example:\n{example.error}"
