"""The learning rate over a run."""

import math

from instar_protocol.errors import InstarError


def lr_factor(step: int, steps: int, warmup: int = 0, decay: str = "constant", floor: float = 0.0) -> float:
    """For a step from 1 to `steps`: a linear rise to 1, then a "linear" or "cosine" fall towards `floor`."""
    done = min(1, (step - warmup - 1) / max(steps - warmup, 1))
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    if decay not in shapes:
        raise InstarError(f"decay must be one of {', '.join(shapes)}, not {decay!r}")
    return step / warmup if step <= warmup else floor + (1 - floor) * shapes[decay]
