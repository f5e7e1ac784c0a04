"""What an agent reports, and its conversion to values that can be stored."""

import math
from dataclasses import dataclass, field
from typing import Any

from instar.agents.runner import EpisodeError
from instar.sampling_params import SamplingParams


@dataclass
class Result:
    reward: Any = 0.0  # a float, a NumPy scalar or a one-element tensor
    observation: str | list[dict[str, Any]] = ""  # text to append as it is, or chat messages
    terminated: bool = True
    truncated: bool = False
    info: dict[str, Any] = field(default_factory=dict)
    score: Any = None  # what filters look at; the reward unless given
    images: Any = None  # for the observation: PIL images, files' bytes, data URLs or paths
    sampling_params: SamplingParams | dict[str, Any] | None = None  # for the turns from here on


def to_number(value: Any, name: str) -> float:
    number = to_plain(value)
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise EpisodeError("bad_reward", f"the {name} must be one finite number, not {value!r:.100}")
    return float(number)


def to_plain(value: Any) -> Any:
    """Arrays and tensors as numbers or lists, and what has no plain form as its text."""
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        return to_plain(value.item() if math.prod(value.shape) == 1 else value.tolist())
    if isinstance(value, dict):
        return {to_plain(str(key)): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [to_plain(item) for item in value]
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    return None if value is None else str(value).encode(errors="replace").decode()
