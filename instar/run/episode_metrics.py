"""The figures that describe any set of episodes: a step's, an evaluation's, or one source's share of either."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np

from instar_protocol.messages import Episode, Group

Metrics = dict[str, float]

_MAX_INFO_VALUE = 1e100  # the mean of larger numbers could overflow
_MAX_NAMES = 32  # of one kind in a step, since an agent can make up any number of keys


def with_sources(describe: Callable[[list[Group]], Metrics], groups: list[Group]) -> Metrics:
    """Returns the figures of all groups, and then those of each named source, as NAME/SOURCE."""
    groups_by_source = defaultdict(list)
    for group in groups:
        if group.prompt.source and group.episodes:
            groups_by_source[group.prompt.source].append(group)
    metrics = describe(groups)
    for source, own in groups_by_source.items():
        metrics |= {f"{name}/{source}": value for name, value in describe(own).items()}
    return metrics


def episode_metrics(groups: list[Group]) -> Metrics:
    """Describes the rewards, replies, tools and time of the groups' episodes, of which there must be some."""
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = np.array([episode.reward for episode in episodes])
    turns = [turn for episode in episodes for turn in episode.turns]
    metrics = {
        "reward": fmean(rewards),
        "reward_std": float(rewards.std(ddof=1)) if len(rewards) > 1 else 0.0,
        "score": fmean(episode.score for episode in episodes),
        "turns": len(turns) / len(episodes),
    }
    if turns:
        metrics["reply_tokens"] = fmean(turn.end - turn.start for turn in turns)
        metrics["cut_replies"] = fmean(turn.finish == "length" for turn in turns)
    return metrics | _entropy(episodes) | _tool_use(episodes) | _seconds(episodes) | _reward_details(episodes)


def uniform_groups(groups: list[Group]) -> Metrics:
    """Returns the share of groups whose rewards are all equal. A lone episode has nothing to differ from."""
    compared = [own.episodes for group in groups for own in group.by_player() if len(own.episodes) > 1]
    if not compared:
        return {}
    return {"uniform_groups": fmean(len({episode.reward for episode in episodes}) == 1 for episodes in compared)}


def reward_stderr(groups: list[Group]) -> Metrics:
    """Returns the mean reward's standard error. A prompt's episodes resemble each other, so a group is one draw."""
    counts = np.array([len(group.episodes) for group in groups if group.episodes])
    sums = np.array([sum(episode.reward for episode in group.episodes) for group in groups if group.episodes])
    draws = len(counts)
    if draws < 2:
        return {}
    residuals = sums - counts * sums.sum() / counts.sum()
    return {"reward_stderr": math.sqrt(draws / (draws - 1)) * math.hypot(*residuals) / int(counts.sum())}


def failures(groups: list[Group]) -> Metrics:
    """Counts the failed episodes, in all and by reason."""
    reasons = Counter(failure.reason for group in groups for failure in group.failed)
    return {"failed_episodes": reasons.total(), **{f"failures/{reason}": count for reason, count in reasons.items()}}


def _entropy(episodes: list[Episode]) -> Metrics:
    """A sampled token's negative log-prob is an estimate without bias of its distribution's entropy."""
    segments = [segment for episode in episodes for segment in episode.segments]
    drawn_tokens = sum(np.count_nonzero(segment.temperatures > 0) for segment in segments)
    if not drawn_tokens:  # all were greedy
        return {}
    total = sum(float(segment.logprobs.sum()) for segment in segments)  # context and greedy tokens have 0
    return {"entropy": abs(total) / int(drawn_tokens)}


def _tool_use(episodes: list[Episode]) -> Metrics:
    """An agent's own counts in `info` come first. Only the agent knows whether a call failed."""
    calls: list[Any] = []
    errors: list[Any] = []
    for episode in episodes:
        own_count = episode.info.get("tool_calls")
        calls.append(own_count if _is_number(own_count) else sum(turn.tool_calls for turn in episode.turns))
        errors.append(episode.info.get("tool_errors"))
    metrics = {"tool_calls": fmean(calls)}
    if counted := [count for count in errors if _is_number(count)]:
        metrics["tool_errors"] = sum(counted) / len(episodes)
    return metrics


def _seconds(episodes: list[Episode]) -> Metrics:
    timed = [episode.seconds for episode in episodes if episode.seconds]
    if not timed:
        return {}
    return {
        "episode_queue_seconds": fmean(seconds.queue for seconds in timed),
        "episode_sampling_seconds": fmean(seconds.sampling for seconds in timed),
        "episode_agent_seconds": fmean(seconds.agent for seconds in timed),
    }


def _reward_details(episodes: list[Episode]) -> Metrics:
    """Returns the mean of each player's reward, each reward function and each numeric `info` key, where it occurs."""
    players = defaultdict(list)
    parts = defaultdict(list)
    info = defaultdict(list)
    for episode in episodes:
        own_reward = {episode.player: episode.reward} if episode.player else {}
        for player, reward in (own_reward | episode.untrained_rewards).items():
            players[player].append(reward)
        for name, value in episode.reward_parts.items():
            parts[name].append(value)
        for key, value in episode.info.items():
            if _is_number(value):
                info[key].append(value)

    metrics: Metrics = {}
    for kind, values in {"player_reward": players, "reward_parts": parts, "info": info}.items():
        metrics |= {f"{kind}/{name}": fmean(values[name]) for name in sorted(values)[:_MAX_NAMES]}
    return metrics


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _MAX_INFO_VALUE  # which NaN is not
