"""Notices a training loop that hangs. The trainer's heartbeats cannot, since another thread sends them.

A loop stands still while it stays on the same lines of the same calls. A slow step keeps reaching other lines or making
new calls, so it is not ended. Waits for other services do not count, since each has a timeout of its own.
"""

import logging
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from instar.run.actor import TrainerActor
from instar.run.commands import Coordinator
from instar.run.publish import Publisher
from instar.run.resume import Checkpoints
from instar.run.stacks import StackExchange
from instar.weights import ranks

log = logging.getLogger("instar.run")

STALLED = 75  # the exit code, which asks for a restart (EX_TEMPFAIL)
POLL_SECONDS = 1.0
PATIENCE_SECONDS = 45.0  # with a standstill, before the warning
_FIRST_PATIENCE_SECONDS = 300.0  # the same while a model may be loading, and with a first step that keeps moving
# A pause or a step is suspect once it is so many times as long as any that has ended.
_PAUSE_FACTOR = 3
_STEP_FACTOR = 10


@dataclass(frozen=True)
class _Position:
    """Where the loop is."""

    step: int
    lines: tuple[tuple[CodeType, int], ...]  # of its stack
    has_new_call: bool  # whether a call in that stack has begun since the last poll

    def is_in(self, function: Callable[..., object]) -> bool:
        return any(code is function.__code__ for code, _ in self.lines)


def _seen(*_: object) -> None:
    """A frame's mark. Python calls it only under a debugger, which has its own in each frame that it follows."""


class _Stopwatch:
    """Times one thing after another. It counts polls, so that a suspended process does not seem to have hung."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.longest: float | None = None  # of those that have ended
        self.has_warned = False

    def restart(self) -> None:
        self.longest = max(self.longest or 0.0, self.seconds)
        self.seconds = 0.0
        self.has_warned = False


class Watchdog:
    """Watches the thread that made it. Each rank has one: rank 0's warns and restarts, and the others tell their stack.

    After `timeout` seconds of standstill, the process exits with STALLED. With 0, it only warns.
    """

    def __init__(
        self,
        actor: TrainerActor,
        coordinator: Coordinator,
        publisher: Publisher,
        folder: Path,
        timeout: float,
        current_step: Callable[[], int],
    ) -> None:
        self._actor = actor
        self._local = coordinator.local
        self._publisher = publisher
        self._timeout = timeout or math.inf
        self._current_step = current_step
        self._rank = ranks.rank()
        self._loop_thread = threading.get_ident()
        self._stacks = StackExchange(folder / "logs" / "stacks", self._loop_thread, self._rank, ranks.count())
        self._standstill = _Stopwatch()
        self._step_work = _Stopwatch()  # the step's time, without its waits for other services
        self._stopped = threading.Event()

    def start(self) -> None:
        """Begins to watch, unless a person is typing the loop, who may pause for any time."""
        if not hasattr(sys, "ps1"):
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def stop(self) -> None:
        """Ends the watch."""
        self._stopped.set()

    def _watch(self) -> None:
        last = None
        while not self._stopped.wait(POLL_SECONDS) and (position := self._position()):
            self._keep_time(position, last)
            last = position
            if self._rank == 0:
                self._warn_if_suspect(position)
            else:
                self._stacks.answer()
            self._exit_if_hung(position)

    def _position(self) -> _Position | None:
        """Returns None once the loop's thread has ended."""
        frame = sys._current_frames().get(self._loop_thread)
        if frame is None:
            return None
        stack = list(traceback.walk_stack(frame))
        # To know a call again, we mark its frame. Keeping the frame would keep its tensors alive, and ids are reused.
        new_calls = [caller for caller, _ in stack if caller.f_trace is None]
        for caller in new_calls:
            caller.f_trace = _seen
        lines = tuple((caller.f_code, line) for caller, line in stack)
        return _Position(self._current_step(), lines, has_new_call=bool(new_calls))

    def _keep_time(self, position: _Position, last: _Position | None) -> None:
        is_waiting = position.is_in(TrainerActor.call if self._rank == 0 else Coordinator.on_rank_zero)
        is_in_place = last and (position.step, position.lines) == (last.step, last.lines)
        if is_in_place and not position.has_new_call and not is_waiting:
            self._standstill.seconds += POLL_SECONDS
        else:
            if self._standstill.has_warned:
                log.warning("the training loop moves again, after %.0f seconds", self._standstill.seconds)
                self._actor.problem = ""
            if not position.step:  # how long a model takes to load says nothing about a step's pauses
                self._standstill.seconds = 0.0
            self._standstill.restart()

        if last and last.step and position.step != last.step:
            self._step_work.restart()
        elif position.step and not is_waiting:
            self._step_work.seconds += POLL_SECONDS

    def _patience(self) -> float:
        """Returns how long a standstill may last before it is suspect."""
        if not self._may_restart() and not self._current_step():
            return _FIRST_PATIENCE_SECONDS
        longest_pause = self._standstill.longest or 0.0
        return min(max(PATIENCE_SECONDS, _PAUSE_FACTOR * longest_pause), self._timeout / 2)

    def _step_patience(self) -> float:
        """Returns how long a step that keeps moving may take before it is suspect, as an endless loop is."""
        if self._step_work.longest is None:
            return _FIRST_PATIENCE_SECONDS
        return max(PATIENCE_SECONDS, _STEP_FACTOR * self._step_work.longest)

    def _may_restart(self) -> bool:
        """Until the first publish, the loop may be downloading a model, which no restart would speed up."""
        return self._publisher.started and self._timeout < math.inf

    def _warn_if_suspect(self, position: _Position) -> None:
        place = f"step {position.step}" if position.step else "its start"
        standstill = self._standstill
        step_work = self._step_work
        if standstill.seconds >= self._patience() and not standstill.has_warned:
            standstill.has_warned = True
            step_work.has_warned = True
            self._actor.problem = f"the training loop stands still in {place}"
            restart = f" It restarts after {self._timeout:g} (train.stall_timeout)." if self._may_restart() else ""
            news = f"the training loop has stood still in {place} for {standstill.seconds:.0f} seconds.{restart}"
            log.warning("%s\n%s", news, self._stacks.collect())
        elif step_work.seconds >= self._step_patience() and not step_work.has_warned and not standstill.seconds:
            step_work.has_warned = True
            news = f"the training loop has worked on {place} for {step_work.seconds:.0f} seconds, and is still moving."
            log.warning("%s\n%s", news, self._stacks.collect())

    def _exit_if_hung(self, position: _Position) -> None:
        """No exception reaches a thread that is stuck in a library, so the process exits at once."""
        seconds = self._standstill.seconds
        if self._local.got_sigterm and seconds >= self._patience() and not position.is_in(Checkpoints.save):
            log.warning("the training loop stands still, so the trainer stops on SIGTERM with no new checkpoint")
            os._exit(128 + signal.SIGTERM)
        if self._may_restart() and seconds >= self._timeout:
            log.warning("the training loop has stood still for train.stall_timeout=%g seconds", self._timeout)
            os._exit(STALLED)
