"""Gives a reward to the episodes that a limit ended before their agent could score them."""

from typing import Literal

from instar_protocol.messages import Episode, FailedEpisode

LimitReward = float | Literal["lowest", "drop"]


def apply_limit_reward(outcomes: list[Episode | FailedEpisode], rule: LimitReward) -> list[Episode | FailedEpisode]:
    """Returns a group's outcomes, after `agent.limit_reward` has settled each episode that is not `scored`.

    "lowest" is the lower of 0 and the group's lowest reward. A plain 0 would be the best reward in a task whose
    rewards are negative, and the policy would learn to run into the limit.
    """
    episodes = [outcome for outcome in outcomes if isinstance(outcome, Episode)]
    if rule == "drop":
        return [_dropped(each) if isinstance(each, Episode) and not each.scored else each for each in outcomes]

    scored = [episode for episode in episodes if episode.scored]
    reward = min([0.0, *(episode.reward for episode in scored)]) if rule == "lowest" else rule
    score = min([0.0, *(episode.score for episode in scored)]) if rule == "lowest" else rule
    for episode in episodes:
        if not episode.scored:
            episode.reward = reward
            episode.turns[-1].reward = reward
            episode.score = episode.score or score  # the agent may have given a score without a reward
    return outcomes


def _dropped(episode: Episode) -> FailedEpisode:
    cause = f'it ended at a limit ({episode.stop_reason}), and agent.limit_reward is "drop"'
    if "error" in episode.info:
        cause += f"\n{episode.info['error']}"
    return FailedEpisode(episode.episode_id, "limit", cause)
