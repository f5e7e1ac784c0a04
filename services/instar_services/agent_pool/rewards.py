"""Adds up each episode's reward, once its whole group has finished."""

from instar.agents.transcript import Side
from instar_protocol.messages import Episode, FailedEpisode, Task
from instar_services.agent_pool.limits import apply_limit_reward
from instar_services.config import AgentConfig
from instar_services.config.schema import OVERLONG


def settle_rewards(sides: list[Side], task: Task, settings: AgentConfig) -> list[Episode | FailedEpisode]:
    """Returns one player's episodes of a task, with their final rewards.

    That is the agent's reward or else `agent.limit_reward`, plus the weighted reward functions and the length penalty.
    """
    weights = {reward.part_name: reward.weight for reward in settings.rewards}
    trained_parts = {name for name, weight in weights.items() if weight}  # the others are only watched
    episodes: list[Episode | FailedEpisode] = []
    for side in sides:
        has_no_reward = (
            weights and trained_parts.isdisjoint(side.episode.reward_parts) and not side.transcript.has_reward
        )
        if has_no_reward and side.episode.scored:
            episodes.append(
                FailedEpisode(
                    side.episode.episode_id, "no_reward", "every reward function returned None, or has weight 0"
                )
            )
        else:
            episodes.append(side.episode)

    # The limit's reward stands in for the agent's own, so the functions add to it as they would to that.
    outcomes = apply_limit_reward(episodes, settings.limit_reward)
    for episode in outcomes:
        if isinstance(episode, Episode):
            from_functions = sum(weights[name] * value for name, value in episode.reward_parts.items())
            _add_reward(episode, from_functions)
            episode.score += from_functions
            if settings.overlong_buffer:  # it stays out of the score, on which pass@k and the filters go
                episode.reward_parts[OVERLONG] = _overlong(episode, task.sampling.max_tokens, settings.overlong_buffer)
                _add_reward(episode, settings.overlong_penalty * episode.reward_parts[OVERLONG])
    if weights and settings.limit_reward == "lowest":
        _keep_unrewarded_lowest([each for each in outcomes if isinstance(each, Episode)], trained_parts)
    return outcomes


def _keep_unrewarded_lowest(episodes: list[Episode], trained_parts: set[str]) -> None:
    """An episode that neither its agent nor any function has scored must not beat those that they have."""
    lowest = min((episode.reward for episode in episodes), default=0.0)
    for episode in episodes:
        if not episode.scored and trained_parts.isdisjoint(episode.reward_parts):
            _add_reward(episode, lowest - episode.reward)


def _add_reward(episode: Episode, amount: float) -> None:
    episode.reward += amount
    episode.turns[-1].reward += amount


def _overlong(episode: Episode, max_tokens: int, buffer: int) -> float:
    """DAPO's soft penalty for the longest reply: 0 until its last `buffer` tokens begin, and -1 at `max_tokens`."""
    longest = max(turn.end - turn.start for turn in episode.turns)
    return max(-1.0, min(0.0, (max_tokens - buffer - longest) / buffer))
