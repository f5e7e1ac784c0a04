"""The process group of a push. It stands apart from torch's default one, and no failure in it ends the process."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from instar.weights.memory import is_out_of_memory
from instar_protocol.messages import PushPlan

_NO_GPU = -1  # `torch.cuda.device` does nothing for a negative index


class PushBroken(RuntimeError):
    """A peer died or stalled, or other bytes arrived than were sent. The next push may well work."""


class PushGroup:
    """Rank 0 sends and all others receive. Forming the group and each broadcast end within the plan's timeout."""

    def __init__(self, plan: PushPlan, rank: int, store: dist.Store, host: str, device: torch.device) -> None:
        self.id = plan.group_id
        self.device = device if plan.backend == "nccl" else torch.device("cpu")  # where buckets must lie
        self._timeout = timedelta(seconds=plan.offer.timeout)
        self._backend: Any
        store = dist.PrefixStore(plan.group_id, store)
        with as_broken_push():
            if plan.backend == "nccl":
                self._start_nccl(store, rank, plan.world_size)
            else:
                self._start_gloo(store, rank, plan.world_size, host)

    def broadcast(self, data: torch.Tensor) -> torch.Tensor:
        """Sends `data` on rank 0 and fills it on the other ranks. Returns `data` once that is done."""
        self.wait(self.start_broadcast(data))
        return data

    def start_broadcast(self, data: torch.Tensor) -> dist.Work | None:
        """Starts a broadcast, and returns what to pass to `wait`. On a GPU, the broadcast has ended by then."""
        with as_broken_push():
            work = self._backend.broadcast([data], dist.BroadcastOptions())
        # Only the waiting thread can end an NCCL kernel whose peer is dead, and any other CUDA call might block behind
        # that kernel. Waiting at once also keeps it apart from the trainer's own collectives, which could deadlock.
        if self.device.type == "cuda":
            self.wait(work)
            return None
        return work

    def wait(self, work: dist.Work | None) -> None:
        """Waits for a broadcast to end. None stands for no broadcast in flight."""
        if work is not None:
            with as_broken_push():
                work.wait(self._timeout)

    def close(self) -> None:
        """Leaves the group. Over gloo and sockets, the other ranks then fail at once, and not at their timeout."""
        self._within_timeout(self._backend.abort)
        self._backend = None  # gloo closes its sockets only as it is freed, and a traceback may hold on to this group

    def _start_gloo(self, store: dist.Store, rank: int, size: int, host: str) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = self._timeout
        options._devices = [gloo.create_device(hostname=host)]  # or gloo listens where the machine's name resolves
        self._backend = gloo(store, rank, size, options)

    def _start_nccl(self, store: dist.Store, rank: int, size: int) -> None:
        # NCCL's own start has no timeout, so no rank enters it before all have come.
        store.set(f"present/{rank}", "")
        store.wait([f"present/{other}" for other in range(size)], self._timeout)
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = self._timeout
        with _no_watchdog():
            self._backend = nccl(store, rank, size, options)
        # The first broadcast connects the ranks. A peer can still die just then, and would block this thread for good.
        greeting = torch.zeros(1, device=self.device)
        if not self._within_timeout(functools.partial(self.broadcast, greeting)):
            Thread(target=self._backend.abort, daemon=True).start()
            raise PushBroken(f"NCCL did not connect in {self._timeout.total_seconds():g} seconds")

    def _within_timeout(self, work: Callable[[], object]) -> bool:
        """Runs `work` on a thread, and returns whether it ended in time. If not, the thread is left behind."""
        ended: Future[object] = Future()

        def run() -> None:
            try:
                with torch.cuda.device(self.device if self.device.type == "cuda" else _NO_GPU):
                    ended.set_result(work())
            except Exception as error:
                ended.set_exception(error)

        Thread(target=run, name="push group", daemon=True).start()
        with contextlib.suppress(TimeoutError):
            ended.result(self._timeout.total_seconds())
        return ended.done()


@contextlib.contextmanager
def as_broken_push() -> Iterator[None]:
    """Turns the errors of torch.distributed calls into PushBroken. They are plain RuntimeErrors, like any bug's."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, PushBroken):
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise PushBroken(first_line) from error


@contextlib.contextmanager
def _no_watchdog() -> Iterator[None]:
    """Makes new NCCL groups raise their errors from `wait`. Otherwise torch's watchdog thread ends the process."""
    name = "TORCH_NCCL_BLOCKING_WAIT"  # each group reads it as it is made, so the trainer's own keep their watchdogs
    before = os.environ.get(name, "0")
    os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ[name] = before
