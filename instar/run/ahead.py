"""`ahead="auto"`: chooses how far the engines work ahead, so that they are full at the least lag."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean

_TARGET_OCCUPANCY = 0.975  # below 1, since full engines do not show how many requests are to spare
_GAIN = 0.6  # the share of the shortfall that one change makes up. It shows a step late, so more would overshoot.
_MAX_RISE = 0.3
_EASING = 0.04  # the fall where more tasks are of no use
_CAREFUL_RISE = 0.01  # once some tokens are about to go stale
_STALE_FALL = 0.1
_CEILING_RISE = 0.004  # at each change
_CEILING_RECOVERY = 0.05  # in its place while no token is half as old as allowed, as after a passing delay
_MAX_STALE_SHARE = 0.01  # of the sampled tokens. A few very long replies go stale whatever `ahead` is.
_LEAST_WAITING_SHARE = 0.02  # of the trainer's time. With less, more groups would only wait for it.
_LEAST_SECONDS = 3.0  # of steps between two changes. Engines report once a second.


class AutoAhead:
    """Follows the steps' metrics, and changes `batches`: how far to work ahead, which need not be a whole number."""

    def __init__(self, max_lag: int) -> None:
        self.batches = 1.0
        self._max_lag = max_lag
        self._steps: list[Mapping[str, float]] = []  # since the last change
        self._in_flight: deque[float] = deque(maxlen=max_lag + 1)  # batches, in each of the latest steps
        self._ceiling = math.inf  # on the batches in flight, below where tokens have gone stale

    def note_step(self, metrics: Mapping[str, float]) -> None:
        """Takes a finished step's line of metrics."""
        self._steps.append(metrics)
        self._in_flight.append(1 + self.batches)
        if self._total("seconds") < _LEAST_SECONDS:
            return
        is_far_from_stale = all(2 * step["max_lag"] <= self._max_lag for step in self._steps)
        self._ceiling *= 1 + (_CEILING_RECOVERY if is_far_from_stale else _CEILING_RISE)
        if self._total("stale_tokens") > _MAX_STALE_SHARE * self._total("sampled_tokens"):
            # Those tokens aged through all the latest steps, so this step's value alone is not to blame.
            self._ceiling = min(self._ceiling, max(1, (1 - _STALE_FALL) * fmean(self._in_flight)))
        in_flight = min(self._ceiling, (1 + self.batches) * (1 + self._change()))
        self.batches = max(0.0, min(self._max_lag, in_flight - 1))
        self._steps = []

    def _change(self) -> float:
        """Returns by what share the tasks in flight should grow."""
        occupancies = [step["engine_occupancy"] for step in self._steps if "engine_occupancy" in step]
        if self._total("wait_seconds") < _LEAST_WAITING_SHARE * self._total("seconds"):
            return -_EASING
        if not occupancies:
            return 0.0
        occupancy = fmean(occupancies)
        oldest = max(1 + self.batches, *(step["max_lag"] for step in self._steps))  # seen, or soon to be seen
        room = max(0, 1 - oldest / self._max_lag)  # a rise shows in the lag only steps later, so it slows down early
        most = max(_CAREFUL_RISE, _MAX_RISE * room**2)
        return min(most, _GAIN * (_TARGET_OCCUPANCY / occupancy - 1)) if occupancy else most

    def _total(self, name: str) -> float:
        return sum(step[name] for step in self._steps)
