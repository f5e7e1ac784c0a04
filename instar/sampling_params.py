"""The sampling settings that users read and set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from instar_protocol.errors import InstarError
from instar_protocol.messages import Sampling


@dataclass
class SamplingParams:
    max_tokens: int = 512  # for one reply
    temperature: float = 1.0
    top_p: float = 1.0
    stop: Sequence[str] = ()

    def checked(self) -> Sampling:
        """The wire form, or an error that names the setting."""
        stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if self.top_p != 1:
            raise InstarError(
                f"top_p={self.top_p} is refused: the engine would sample from a cut distribution that the "
                "trainer does not score, which biases the gradient. Lower the temperature instead."
            )
        if not 0 <= self.temperature < math.inf:
            raise InstarError(f"temperature must be 0 or more, not {self.temperature}")
        if self.max_tokens < 1:
            raise InstarError(f"max_tokens must be 1 or more, not {self.max_tokens}")
        if not all(isinstance(text, str) and text for text in stop):
            raise InstarError(f"stop must hold non-empty strings, not {stop!r}")
        return Sampling(int(self.max_tokens), float(self.temperature), stop)
