"""Moves shards from the trainer to engines, over a process group of their own."""

import contextlib
import functools
import logging
import socket
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from instar.models import gpu_uuid
from instar.weights.deltas import apply_changes, changes, checksum
from instar.weights.memory import free_bytes
from instar.weights.shards import Piece, bucket_bytes, plan_buckets
from instar_protocol.messages import PushPlan, Staging, TensorSpec, VersionReady

log = logging.getLogger("instar.weights")

_RANKS_PER_MACHINE = 8
_side_stream = functools.cache(torch.cuda.Stream)  # each new stream would strand the blocks that it allocates


class _Member:
    """One rank. It keeps its process group from push to push, until the plan names another."""

    def __init__(self, host: str, device: torch.device) -> None:
        self._host = host
        self._device = device
        self._group: Any = None
        self._group_id = ""
        self._copy: list[torch.Tensor] = []  # of every bucket, where there is room for that
        self._base: int | None = None  # the version in it

    @contextlib.contextmanager
    def _joined(self, plan: PushPlan, rank: int) -> Iterator[torch.device]:
        """Yields the device on which the buckets must lie."""
        timeout = timedelta(seconds=plan.offer.timeout)
        if plan.group_id != self._group_id:
            self._leave()
            server = dist.TCPStore(plan.offer.store_host, plan.offer.store_port, timeout=timeout)
            store = dist.PrefixStore(plan.group_id, server)
            backend: Any = dist.ProcessGroupNCCL if plan.backend == "nccl" else dist.ProcessGroupGloo
            options = backend.Options() if plan.backend == "nccl" else backend._Options()
            options._timeout = timeout
            if plan.backend == "gloo":  # by default it would listen wherever the machine's name resolves
                options._devices = [backend.create_device(hostname=self._host)]
            self._group, self._group_id = backend(store, rank, plan.world_size, options), plan.group_id
        try:
            yield self._device if plan.backend == "nccl" else torch.device("cpu")
        except BaseException:
            self._leave()  # closing our end fails the other ranks at once, and not at their timeout
            raise

    def _broadcast(self, data: torch.Tensor, plan: PushPlan) -> torch.Tensor:
        self._group.broadcast([data], dist.BroadcastOptions()).wait(timedelta(seconds=plan.offer.timeout))
        return data

    def _make_room(self, plan: PushPlan, device: torch.device) -> bool:
        """For the copy. It leaves twice as much free, also if a machine's ranks all take one at this moment."""
        sizes = [*map(bucket_bytes, plan_buckets(plan.offer.tensors))]
        if sizes != [*map(len, self._copy)]:
            self._copy, self._base = [], None
            sharers = 1 if device.type == "cuda" else min(plan.world_size, _RANKS_PER_MACHINE)
            if (needed := (2 + sharers) * sum(sizes)) <= (free := free_bytes(device)):
                self._copy = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
            else:
                log.info("no copy of the weights: %s has %.1f GB free, not %.1f", device, free / 1e9, needed / 1e9)
        return bool(self._copy)

    def _leave(self) -> None:
        if self._group is not None:
            self._group.abort()
        self._group, self._group_id = None, ""


class Sender(_Member):
    def __init__(self, host: str, device: torch.device) -> None:
        super().__init__(host, device)
        self.sent_bytes = 0
        listener = socket.create_server((host, 0))  # left to itself, the store listens on every interface
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, self._port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def offer(self, version: int, tensors: list[TensorSpec], timeout: float) -> VersionReady:
        return VersionReady(version, tensors, self._host, self._port, gpu_uuid(self._device), timeout, self._base)

    def send(self, plan: PushPlan, buckets: Iterable[torch.Tensor], remember: bool = False) -> None:
        """With `remember`, it keeps a copy in host memory, so that the next push can be a delta."""
        if not (remember := plan.delta or (remember and self._make_room(plan, torch.device("cpu")))):
            self._copy = []
        self._base, timeout = None, timedelta(seconds=plan.offer.timeout)
        with self._joined(plan, rank=0) as device:
            sending: Any = None  # one bucket travels while the next is gathered
            for index, bucket in enumerate(buckets):
                data = changes(self._copy[index].to(bucket.device), bucket) if plan.delta else bucket
                if remember:
                    self._copy[index].copy_(bucket)
                if sending:
                    sending.wait(timeout)
                if plan.delta:
                    self._broadcast(torch.tensor([len(data), checksum(bucket)], device=device), plan)
                sending = self._group.broadcast([data.to(device)], dist.BroadcastOptions())
                self.sent_bytes += len(data)
            sending.wait(timeout)
        self._base = plan.offer.version if remember else None


class Receiver(_Member):
    def stage(self, plan: PushPlan, rank: int, staging: Staging) -> bool:
        """Takes the push into the copy, while the model may go on running. Without room, it does nothing."""
        on_gpu = plan.backend == "nccl"
        place = self._device if on_gpu and staging == "auto" else torch.device("cpu")
        if staging == "none" or not self._make_room(plan, place):
            return False
        base, self._base = self._base, None
        with self._joined(plan, rank) as device, _beside_the_model(device) if on_gpu else contextlib.nullcontext():
            if plan.delta and base != plan.offer.base:
                raise RuntimeError(f"a delta needs version {plan.offer.base}, and this rank holds {base}")
            for bucket in self._copy:
                if plan.delta:
                    size, expected = self._broadcast(torch.empty(2, dtype=torch.long, device=device), plan).tolist()
                    apply_changes(bucket, self._broadcast(bucket.new_empty(size, device=device), plan))
                    if checksum(bucket) != expected:
                        raise RuntimeError("a delta gave other weights than the trainer has")
                else:
                    landing = bucket if bucket.device == device else torch.empty_like(bucket, device=device)
                    bucket.copy_(self._broadcast(landing, plan))
        self._base = plan.offer.version
        return True

    def receive(self, plan: PushPlan, rank: int) -> Iterator[tuple[Piece, torch.Tensor]]:
        """From the copy if the push is staged, or else as it arrives. Each tensor is valid only until the next."""
        buckets = plan_buckets(plan.offer.tensors)
        staged = self._base == plan.offer.version
        for pieces, bucket in zip(buckets, self._copy if staged else self._stream(plan, rank, buckets), strict=True):
            yield from ((piece, piece.view(bucket)) for piece in pieces)

    def _stream(self, plan: PushPlan, rank: int, buckets: list[list[Piece]]) -> Iterator[torch.Tensor]:
        with self._joined(plan, rank) as device:
            if plan.delta:
                raise RuntimeError("a delta cannot be loaded unless it is staged")
            buffer = torch.empty(max(map(bucket_bytes, buckets)), dtype=torch.uint8, device=device)
            yield from (self._broadcast(buffer[: bucket_bytes(pieces)], plan) for pieces in buckets)


@contextlib.contextmanager
def _beside_the_model(device: torch.device) -> Iterator[None]:
    """On the default stream, the model's kernels would wait for each broadcast."""
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_side_stream(device)):
        yield
    torch.cuda.synchronize(device)
