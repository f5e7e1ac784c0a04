"""Turns a ChatAgent's sessions and its result into an episode for each player that trains."""

import dataclasses

from instar.agents.chat.session import Session
from instar.agents.result import Result, gives_reward, score_of, to_number, to_plain
from instar.agents.runner import EpisodeError
from instar.agents.transcript import Side, Transcript
from instar.tokens.token_tree import to_segments
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, StopReason


def sides_of(sessions: dict[str, Session], result: Result, limit: StopReason | None) -> list[Side]:
    """`sessions` are by player, with "" for `ctx` itself. `limit` is the one that made the agent raise, if any."""
    trained = {player: session for player, session in sessions.items() if _has_turns(session)}
    if not trained:
        for session in sessions.values():
            if session.refusals and (limit or session.limit_reached):
                raise EpisodeError("prompt_too_long", next(iter(session.refusals)))
        raise InstarError("the agent got no reply that trains: call the model at ctx.base_url or ctx.session_url")

    rewards = _checked_rewards(result, list(trained))
    untrained_rewards = {player: reward for player, reward in rewards.items() if player not in trained}
    sides = []
    for player, session in trained.items():
        own_result = dataclasses.replace(result, reward=rewards[player]) if player in rewards else result
        side = _side(session, player, own_result, limit or session.limit_reached)
        side.episode.untrained_rewards = untrained_rewards
        sides.append(side)
    return sides


def _has_turns(session: Session) -> bool:
    return any(exchange.trains for exchange in session.history.exchanges)


def _checked_rewards(result: Result, trained: list[str]) -> dict[str, float]:
    """Returns `result.rewards` as floats. A trained player that it leaves with no reward is most likely a typo."""
    if result.rewards is None:
        return {}
    if not isinstance(result.rewards, dict) or not all(isinstance(name, str) and name for name in result.rewards):
        raise EpisodeError("bad_reward", f"Result.rewards must be a dict by name, not {result.rewards!r:.100}")
    for player in trained:
        if player not in result.rewards and not gives_reward(result):
            whose = f"the player {player!r}" if player else "the calls through ctx itself"
            problem = f"Result.rewards has {sorted(result.rewards)}, and nothing for {whose}"
            raise EpisodeError("bad_reward", f"{problem}. Result.reward would serve all that it does not list")
    return {player: to_number(reward, f"reward of {player}") for player, reward in result.rewards.items()}


def _side(session: Session, player: str, result: Result, limit: StopReason | None) -> Side:
    """Returns the session's token tree as an episode, with the whole reward on its last turn."""
    segments, turns = to_segments(session.history.exchanges)
    reward = to_number(result.reward, "reward")
    turns[-1].reward = reward
    stop_reason: StopReason = limit or ("truncated" if result.truncated else "done")
    episode_id = session.rollout.episode_id
    episode = Episode(
        episode_id=f"{episode_id}/{player}" if player else episode_id,
        reward=reward,
        score=score_of(result, reward),
        stop_reason=stop_reason,
        segments=segments,
        turns=turns,
        info=to_plain(result.info or {}),
        scored=stop_reason == "done" or gives_reward(result),
        player=player,
    )
    return Side(episode, Transcript(session.opening, session.completion, gives_reward(result)))
