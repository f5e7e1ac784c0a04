"""Moves shards from the trainer to engines, over a process group of their own."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from instar.models import gpu_uuid
from instar.weights.shards import Piece, plan_buckets
from instar_protocol.messages import PushPlan, TensorSpec, VersionReady


class _Member:
    """One rank. It keeps its process group from push to push, until the plan names another."""

    def __init__(self, host: str, device: torch.device) -> None:
        self._host = host
        self._device = device
        self._group: Any = None
        self._group_id = ""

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

    def _broadcast(self, bucket: torch.Tensor, plan: PushPlan) -> None:
        self._group.broadcast([bucket], dist.BroadcastOptions()).wait(timedelta(seconds=plan.offer.timeout))

    def _leave(self) -> None:
        if self._group is not None:
            self._group.abort()
        self._group, self._group_id = None, ""


class Sender(_Member):
    def __init__(self, host: str, device: torch.device) -> None:
        super().__init__(host, device)
        listener = socket.create_server((host, 0))  # left to itself, the store listens on every interface
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, self._port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def offer(self, version: int, tensors: list[TensorSpec], timeout: float) -> VersionReady:
        return VersionReady(version, tensors, self._host, self._port, gpu_uuid(self._device), timeout)

    def send(self, plan: PushPlan, buckets: Iterable[torch.Tensor]) -> None:
        with self._joined(plan, rank=0) as device:
            for bucket in buckets:
                self._broadcast(bucket.to(device), plan)


class Receiver(_Member):
    def receive(self, plan: PushPlan, rank: int) -> Iterator[tuple[Piece, torch.Tensor]]:
        """Each tensor is valid only until the next is asked for."""
        buckets = plan_buckets(plan.offer.tensors)
        with self._joined(plan, rank) as device:
            buffer = torch.empty(max(pieces[-1].end for pieces in buckets), dtype=torch.uint8, device=device)
            for pieces in buckets:
                self._broadcast(buffer[: pieces[-1].end], plan)
                yield from ((piece, piece.view(buffer)) for piece in pieces)
