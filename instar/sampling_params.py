"""The sampling settings that users read and set."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from instar_protocol.errors import InstarError
from instar_protocol.messages import Sampling


@dataclass
class SamplingParams:
    """A setting left at None stays as it was. A run starts from 512 tokens and temperature 1."""

    max_tokens: int | None = None  # for one reply
    temperature: float | None = None
    top_p: float | None = None
    stop: Sequence[str] | None = None

    def over(self, earlier: "SamplingParams") -> "SamplingParams":
        return dataclasses.replace(earlier, **{key: v for key, v in vars(self).items() if v is not None})

    def checked(self) -> Sampling:
        """The wire form, or an error that names the setting."""
        max_tokens = 512 if self.max_tokens is None else self.max_tokens
        temperature = 1.0 if self.temperature is None else self.temperature
        stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if self.top_p not in (None, 1):
            raise InstarError(
                f"top_p={self.top_p} is refused: the engine would sample from a cut distribution that the "
                "trainer does not score, which biases the gradient. Lower the temperature instead."
            )
        if not (temperature == 0 or 0.01 <= temperature < math.inf):  # vLLM raises lower ones to 0.01
            raise InstarError(f"temperature must be 0, or 0.01 or more, not {temperature}")
        if max_tokens < 1:
            raise InstarError(f"max_tokens must be 1 or more, not {max_tokens}")
        if not all(isinstance(text, str) and text for text in stop):
            raise InstarError(f"stop must hold non-empty strings, not {stop!r}")
        return Sampling(int(max_tokens), float(temperature), stop)
