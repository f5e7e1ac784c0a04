"""Calls the reward functions, and keeps what each returns in `Episode.reward_parts`. The pool then adds those up."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instar.agents.chat.agent import chat_context
from instar.agents.chat.server import shared_server
from instar.agents.result import to_number, to_plain
from instar.agents.rewards.arguments import Arguments, own_arguments, trl_arguments, verl_arguments
from instar.agents.rewards.functions import RewardFunction
from instar.agents.runner import EpisodeError, Rollout
from instar.agents.transcript import Side
from instar.data.user_files import users_traceback
from instar.tokens.images import map_images
from instar.tokens.messages import Messages


@dataclass(frozen=True)
class Rewards:
    """A run's reward functions. `last_step` is `train.steps`, which TRL's form may read."""

    functions: Sequence[RewardFunction] = ()
    last_step: int = 0

    @property
    def scores_groups(self) -> bool:
        """Whether any function needs a whole group."""
        return any(function.form == "trl" for function in self.functions)

    async def score_episode(self, side: Side, rollout: Rollout) -> None:
        """Calls each function that takes one episode. Raises EpisodeError if one fails."""
        if not self.functions:
            return
        side.transcript.opening = _as_json(side.transcript.opening)
        side.transcript.completion = _as_json(side.transcript.completion)
        for function in self.functions:
            if function.form == "instar":
                columns = copy.deepcopy(rollout.task.prompt.row)
                value = await _call(function, rollout, columns | own_arguments(side, rollout), {})
                _keep(function, value, side)
            elif function.form == "verl":
                value = await _call(function, rollout, verl_arguments(side, rollout), own_arguments(side, rollout))
                _keep(function, value, side)

    async def score_group(self, sides: list[Side], rollout: Rollout) -> None:
        """Calls each function that takes a group, here one player's sides. Raises EpisodeError if one fails."""
        for function in self.functions:
            if function.form != "trl":
                continue
            own = [own_arguments(side, rollout) for side in sides]
            own_as_lists = {name: [each[name] for each in own] for name in own[0]}
            values = await _call(function, rollout, trl_arguments(sides, rollout, self.last_step), own_as_lists)
            if hasattr(values, "tolist"):  # an array or a tensor
                values = values.tolist()
            if not isinstance(values, list | tuple) or len(values) != len(sides):
                problem = f"must return a list of {len(sides)} rewards, one for each completion, not {values!r:.100}"
                raise EpisodeError("bad_reward", f"the reward function {function.name} {problem}")
            for side, value in zip(sides, values, strict=True):
                number = to_plain(value)
                is_nan = isinstance(number, float) and math.isnan(number)  # which TRL reads as None
                _keep(function, None if is_nan else value, side)


async def _call(function: RewardFunction, rollout: Rollout, offered: Arguments, on_request: Arguments) -> Any:
    """Returns the function's result. One that asks for `ctx` gets a session of its own, so its calls never train."""
    try:
        if "ctx" not in function.named:
            return await function.call(offered, on_request)
        server = shared_server()
        async with server.session(rollout) as session:
            try:
                return await function.call(offered | {"ctx": chat_context(session, server)}, on_request)
            finally:
                if session.failure:  # whatever the function has made of it, its reward would be the engine's fault
                    raise session.failure
    except EpisodeError:
        raise
    except (Exception, SystemExit) as error:
        problem = f"the reward function {function.name} failed:\n{users_traceback(error)}"
        raise EpisodeError("bad_reward", problem) from None


def _keep(function: RewardFunction, value: Any, side: Side) -> None:
    """Stores a function's value for one episode: a number, None, or a dict with "score" and further figures."""
    if isinstance(value, dict) and "score" in value:
        side.episode.info |= to_plain({key: item for key, item in value.items() if key != "score"})
        value = value["score"]
    if value is not None:
        side.episode.reward_parts[function.name] = to_number(value, f"result of the reward function {function.name}")


def _as_json(messages: Messages) -> Messages:
    """A group's transcripts travel between processes. Their images keep only their place."""
    return to_plain(map_images(messages, lambda _: {"type": "image"}))
