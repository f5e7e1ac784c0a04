"""The sampling settings that users read and set."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from instar_protocol.errors import InstarError
from instar_protocol.messages import Sampling

_DEFAULT_MAX_TOKENS = 512
_DEFAULT_TEMPERATURE = 1.0
_MIN_TEMPERATURE = 0.01  # vLLM raises any lower temperature but 0 to this


@dataclass
class SamplingParams:
    """How replies are sampled. A setting left at None stays as it was; a run starts at 512 tokens and temperature 1."""

    max_tokens: int | None = None  # for one reply
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None  # anything but 1 is refused
    stop: Sequence[str] | None = None  # strings that end a reply

    def over(self, earlier: "SamplingParams") -> "SamplingParams":
        """Returns a copy of `earlier` in which the settings given here replace its own."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(earlier, **given)

    def checked(self) -> Sampling:
        """Returns the settings as engines get them, with defaults filled in. Raises InstarError for a bad setting."""
        max_tokens = _DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        temperature = _DEFAULT_TEMPERATURE if self.temperature is None else self.temperature
        stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if self.top_p not in (None, 1):
            raise InstarError(
                f"top_p={self.top_p} is refused: the engine would sample from a cut distribution that the "
                "trainer does not score, which biases the gradient. Lower the temperature instead."
            )
        if not (temperature == 0 or _MIN_TEMPERATURE <= temperature < math.inf):
            raise InstarError(f"temperature must be 0, or {_MIN_TEMPERATURE} or more, not {temperature}")
        if max_tokens < 1:
            raise InstarError(f"max_tokens must be 1 or more, not {max_tokens}")
        if not all(isinstance(text, str) and text for text in stop):
            raise InstarError(f"stop must hold non-empty strings, not {stop!r}")
        return Sampling(int(max_tokens), float(temperature), stop)
