"""The learning rate and the KL coefficient over a run."""

import math

from instar_protocol.errors import InstarError

_MAX_KL_ERROR = 0.2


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


def kl_factor(kl: float, target: float, episodes: int, horizon: int = 10_000) -> float:
    """Returns what to multiply the KL coefficient by, after a batch of so many episodes that had this KL.

    This is the controller of Ziegler et al. (2019). The coefficient moves by at most a fifth in `horizon` episodes,
    and in any one batch.
    """
    error = max(-_MAX_KL_ERROR, min(_MAX_KL_ERROR, kl / target - 1))
    return 1 + error * min(1, episodes / horizon)
