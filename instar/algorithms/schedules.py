"""The learning rate over a run."""

import math

from instar_protocol.errors import InstarError


def lr_factor(step: int, steps: int, warmup: int = 0, decay: str = "constant", floor: float = 0.0) -> float:
    """Returns the learning rate's share of its peak, for a step from 1 to `steps`.

    It rises linearly to 1 over `warmup` steps. Then it stays "constant", or has a "linear" or "cosine" fall to `floor`.
    """
    progress = min(1, (step - warmup - 1) / max(steps - warmup, 1))
    remaining = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    if decay not in remaining:
        raise InstarError(f"decay must be one of {', '.join(remaining)}, not {decay!r}")
    if step <= warmup:
        return step / warmup
    return floor + (1 - floor) * remaining[decay]
