"""What an agent reports, and its conversion to values that can be stored."""

import math
from dataclasses import dataclass, field
from typing import Any

from instar.agents.runner import EpisodeError
from instar.sampling_params import SamplingParams


class _NoReward(float):
    """The default reward: a 0 that can be told from one that an agent gave."""


_NO_REWARD = _NoReward(0.0)


@dataclass
class Result:
    """What `Env.step` returns for one reply, and `ChatAgent.run` for a whole episode.

    Of a `ChatAgent`'s result, only `reward`, `rewards`, `score`, `info` and `truncated` count.

    Attributes:
        reward: A finite float, NumPy scalar or one-element tensor. An episode's reward is the sum over its turns.
            If an episode is cut short and none of its results sets a reward, it gets `agent.limit_reward`.
        observation: What the model sees next. Chat messages go through the chat template, which first closes the
            assistant's turn. A string is appended as it is: special tokens in it count as such, and closing the
            turn is up to you. So use messages for anything that a tool or a person wrote. If the string starts with
            the token that has just ended the reply, that token is not repeated.
        terminated: Whether the episode is over. Set it to False to get another reply.
        truncated: Whether the episode is over because the agent cut it short. It takes precedence over `terminated`.
        info: Anything to store with the episode. A later turn's keys replace an earlier turn's. Values with no
            plain form are stored as their text.
        score: A second figure, summed and stored like the reward. Filters look at it, and nothing trains on it.
            It equals the reward unless given.
        images: The observation's image or images: PIL images, files' bytes, data URLs or paths.
        sampling_params: Changes to the sampling settings for all following turns, as a `SamplingParams` or a dict.
        rewards: For a `ChatAgent` with several players, each player's reward by its name. A player that is not
            listed gets `reward`.
    """

    reward: Any = _NO_REWARD
    observation: str | list[dict[str, Any]] = ""
    terminated: bool = True
    truncated: bool = False
    info: dict[str, Any] = field(default_factory=dict)
    score: Any = None
    images: Any = None
    sampling_params: SamplingParams | dict[str, Any] | None = None
    rewards: dict[str, Any] | None = None


def gives_reward(result: Result) -> bool:
    """Returns whether the agent has set the result's reward, be it to 0."""
    return not isinstance(result.reward, _NoReward)


def score_of(result: Result, reward: float) -> float:
    """Returns the result's score as a float, or `reward` if the result gives no score."""
    if result.score is None:
        return reward
    return to_number(result.score, "score")


def to_number(value: Any, name: str) -> float:
    """Returns the value as a finite float, or fails the episode with a message that calls the value `name`."""
    number = to_plain(value)
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise EpisodeError("bad_reward", f"the {name} must be one finite number, not {value!r:.100}")
    return float(number)


def to_plain(value: Any) -> Any:
    """Returns the value in JSON's types: arrays and tensors as numbers or lists, and any other object as its text."""
    if value is None:
        return None
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        is_scalar = math.prod(value.shape) == 1
        return to_plain(value.item() if is_scalar else value.tolist())
    if isinstance(value, dict):
        return {to_plain(str(key)): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [to_plain(item) for item in value]
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)  # a subclass, such as an enum, becomes the base type
    return str(value).encode(errors="replace").decode()  # UTF-8 cannot store a lone surrogate
