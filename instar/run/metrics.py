"""The figures that a run reports about a step or an evaluation. Their names are the keys of metrics.jsonl."""

import math
from statistics import fmean

import numpy as np

from instar.batch import Batch, BatchStatistics
from instar.policy.policy import Policy
from instar.run.episode_metrics import episode_metrics, failures, reward_stderr, uniform_groups, with_sources
from instar_protocol.messages import Group

_PASSING_SCORE = 1  # or more, for pass@k


def batch_metrics(batch: Batch, dropped: list[Group]) -> dict[str, float]:
    """Describes a batch as it was sampled. `dropped` are the groups that failed or were filtered out on the way."""
    all_groups = batch.groups + dropped
    versions = np.concatenate([segment.versions[segment.loss_mask] for _, segment in batch.segments()])
    lags = batch.version - versions  # [sampled tokens]
    return {
        **with_sources(episode_metrics, batch.groups),
        **with_sources(uniform_groups, all_groups),
        "unfiltered_reward": fmean(_rewards(all_groups)),
        "lag": float(lags.mean()),
        "max_lag": int(lags.max()),
        "episodes": len(batch.episodes),
        "filtered_episodes": len(_rewards(dropped)),
        **failures(all_groups),
        "truncated_episodes": sum(episode.stop_reason != "done" for episode in batch.episodes),
        "dropped_groups": len(dropped),
        "sampled_tokens": len(lags),
        "stale_tokens": int((lags > batch.max_lag).sum()),
    }


def total_statistics(policy: Policy, batch: Batch) -> BatchStatistics:
    """Adds up what the ranks' micro-batches have recorded of the batch. Every rank must call."""
    return BatchStatistics.total(policy.gather(batch.tally))


def training_metrics(
    statistics: BatchStatistics, sampled_tokens: float, seconds: float, probe_gap: float
) -> dict[str, float]:
    """Describes how a batch trained. `probe_gap` is the log-prob gap that the check after the last push measured."""
    # A step whose advantages are all zero scores no token, and then the probe is the only measurement.
    logprob_gap = statistics.gap / statistics.scored_tokens if statistics.scored_tokens else probe_gap
    return {
        "seconds": seconds,
        "logprob_gap": logprob_gap,
        "gated_fraction": statistics.gated / max(statistics.sequences, 1),
        "consistency_gap": probe_gap,
        "forwarded_tokens": statistics.forwarded_tokens,
        "tokens_per_second": sampled_tokens / seconds,
    }


def eval_metrics(groups: list[Group]) -> dict[str, float]:
    """Describes an evaluation, which has a group for each prompt."""
    metrics = with_sources(_describe_evaluation, groups) | failures(groups)
    return {f"eval_{name}": value for name, value in metrics.items()}


def _describe_evaluation(groups: list[Group]) -> dict[str, float]:
    return {
        **episode_metrics(groups),
        "episodes": len(_rewards(groups)),
        **reward_stderr(groups),
        **uniform_groups(groups),
        **_pass_at_each_k([own for group in groups for own in group.by_player()]),
    }


def _rewards(groups: list[Group]) -> list[float]:
    return [episode.reward for group in groups for episode in group.episodes]


def _pass_at_each_k(groups: list[Group]) -> dict[str, float]:
    """Returns pass@k for the largest group's size and each power of two below it, if groups have several episodes."""
    largest = max(len(group.episodes) for group in groups)
    if largest <= 1:
        return {}
    powers_of_two = {2**power for power in range(largest.bit_length())}
    metrics = {}
    for k in sorted(powers_of_two | {largest}):
        metrics[f"pass@{k}"] = fmean(_pass_at_k(group, k) for group in groups if len(group.episodes) >= k)
    return metrics


def _pass_at_k(group: Group, k: int) -> float:
    """Returns the chance that at least one of k episodes passes, as an estimate without bias."""
    failing = sum(episode.score < _PASSING_SCORE for episode in group.episodes)
    return 1 - math.comb(failing, k) / math.comb(len(group.episodes), k)
