"""What both ends of a push share.

Buckets go over the push group. Checksums and receipts go through the trainer's store, a `torch.distributed.TCPStore`.
"""

import contextlib
import logging
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from instar.weights.adapters import push_layout
from instar.weights.group import PushGroup, as_broken_push
from instar.weights.memory import free_bytes, is_out_of_memory
from instar.weights.shards import bucket_bytes
from instar_protocol.messages import PushPlan

log = logging.getLogger("instar.weights")

PROVED = "proved"  # the receipt of a rank that has the pushed weights. Any other receipt says what is wrong.

_CPU = torch.device("cpu")
_RANKS_PER_MACHINE = 8
_SPARE_HOST_COPIES = 2  # room for so many more copies must stay free in host memory


class PushRank:
    """The base of `Sender` and `Receiver`: a rank's place in the push group, and its copy of the last push."""

    def __init__(self, host: str, device: torch.device) -> None:
        self._host = host
        self._device = device
        self._group: PushGroup | None = None
        self._connection: dist.Store  # to the trainer's store
        self._copy: list[torch.Tensor] = []  # every bucket as [bytes], or empty if there is no room
        self._copy_version: int | None = None  # None unless the copy is a whole version

    @contextlib.contextmanager
    def _joined(self, plan: PushPlan, rank: int) -> Iterator[PushGroup]:
        """Yields the plan's group. The rank stays in it from push to push, until a push fails or names another."""
        if self._group is None or self._group.id != plan.group_id:
            self._leave()
            timeout = timedelta(seconds=plan.offer.timeout)
            with as_broken_push():
                self._connection = dist.TCPStore(plan.offer.store_host, plan.offer.store_port, timeout=timeout)
            self._group = PushGroup(plan, rank, self._connection, self._host, self._device)
        try:
            yield self._group
        except BaseException:
            self._leave()
            raise

    def _leave(self) -> None:
        group = self._group
        self._group = None
        if group:
            group.close()

    def _make_room(self, plan: PushPlan, spare_gpu_bytes: int = 0) -> bool:
        """Allocates the copy on the GPU if it fits `spare_gpu_bytes`, or else on the host. False means no room."""
        sizes = [bucket_bytes(pieces) for pieces in push_layout(plan.offer)]
        if sizes == [len(bucket) for bucket in self._copy]:
            return True
        self._copy = []
        self._copy_version = None

        copy_bytes = sum(sizes)
        ranks_on_machine = min(plan.world_size, _RANKS_PER_MACHINE)  # all of them may take a copy at this moment
        host_bytes = (_SPARE_HOST_COPIES + ranks_on_machine) * copy_bytes
        if copy_bytes <= spare_gpu_bytes:
            self._copy = _allocate(sizes, self._device, pinned=False)
        if not self._copy and host_bytes <= free_bytes(_CPU):
            self._copy = _allocate(sizes, _CPU, pinned=self._device.type == "cuda")

        if not self._copy:
            log.info("no copy of the weights: that needs %.1f GB of free host memory", host_bytes / 1e9)
            return False
        log.info("a copy of the weights takes %.1f GB on %s", copy_bytes / 1e9, self._copy[0].device)
        return True


def checksums_key(plan: PushPlan) -> str:
    """Returns the store's key for the trainer's checksums, a JSON list with an integer for each bucket."""
    return f"{plan.push_id}/checksums"


def receipt_key(plan: PushPlan, rank: int) -> str:
    """Returns the store's key for an engine rank's receipt."""
    return f"{plan.push_id}/receipt/{rank}"


def _allocate(sizes: list[int], device: torch.device, pinned: bool) -> list[torch.Tensor]:
    """Returns buckets of these sizes, or an empty list if another process has just taken the room."""
    try:
        return [torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned) for size in sizes]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return []
