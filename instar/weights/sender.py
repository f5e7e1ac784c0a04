"""The trainer's end of a push."""

import json
import socket
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from instar.models.loading import gpu_uuid
from instar.weights.deltas import changes
from instar.weights.proof import checksum
from instar.weights.transfer import PushRank, checksums_key, receipt_key
from instar_protocol.messages import AdapterSpec, PushPlan, TensorSpec, VersionReady


class Sender(PushRank):
    """Lives on the trainer's rank 0. It serves the store, and is rank 0 of the push group."""

    def __init__(self, host: str, device: torch.device) -> None:
        super().__init__(host, device)
        self.sent_bytes = 0  # of all pushes so far
        self._checksums: list[int] = []  # of the last push's buckets
        listener = socket.create_server((host, 0))  # left to itself, the store listens on every interface
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, self._port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def offer(
        self, version: int, tensors: list[TensorSpec], timeout: float, adapters: Sequence[AdapterSpec] = ()
    ) -> VersionReady:
        """Returns the message that asks the broadcaster to plan a push of these tensors.

        With `adapters`, call `forget` first if the tensors are not those of the last push.
        """
        return VersionReady(
            version=version,
            tensors=tensors,
            store_host=self._host,
            store_port=self._port,
            gpu=gpu_uuid(self._device),
            timeout=timeout,
            base=self._copy_version,
            adapters=list(adapters),
        )

    def forget(self) -> None:
        """Makes the next push a whole one."""
        self._copy_version = None

    def send(self, plan: PushPlan, buckets: Iterable[torch.Tensor], remember: bool = False) -> None:
        """Broadcasts the buckets, whole or as a delta, and puts their checksums in the store.

        Each bucket is a uint8 tensor [bytes], laid out by `push_layout`. A delta with adapters needs only their
        buckets. With `remember`, the next push can be a delta. Without adapters, that takes room for a copy of the
        buckets in host memory.
        """
        has_adapters = bool(plan.offer.adapters)
        sends_changes = plan.delta and not has_adapters
        keeps_copy = sends_changes or (remember and not has_adapters and self._make_room(plan))
        if not keeps_copy:
            self._copy = []
        self._copy_version = None

        sums = []
        with self._joined(plan, rank=0) as group:
            in_flight = None  # one bucket travels while the next is gathered
            for index, bucket in enumerate(buckets):
                sums.append(checksum(bucket))
                payload = changes(self._copy[index].to(bucket.device), bucket) if sends_changes else bucket
                if keeps_copy:
                    self._copy[index].copy_(bucket)

                group.wait(in_flight)
                if sends_changes:  # the receivers cannot know their size
                    group.broadcast(torch.tensor([len(payload)], device=group.device))
                in_flight = group.start_broadcast(payload.to(group.device))
                self.sent_bytes += len(payload)
            unsent = self._checksums[len(sums) :] if plan.delta else []  # the frozen weights, which engines have
            self._checksums = torch.stack(sums).tolist() + unsent
            self._store.set(checksums_key(plan), json.dumps(self._checksums))
            group.wait(in_flight)

        if keeps_copy or (remember and has_adapters):
            self._copy_version = plan.offer.version

    def take_receipts(self, plan: PushPlan) -> dict[int, str]:
        """Returns the receipts of a push that has ended, by rank, and clears that push from the store.

        A receipt is `PROVED`, or says what is wrong. A rank that never finished loading has none.
        """
        keys = {rank: receipt_key(plan, rank) for rank in range(1, plan.world_size)}
        receipts = {rank: self._store.get(key).decode() for rank, key in keys.items() if self._store.check([key])}
        for key in (checksums_key(plan), *keys.values()):
            self._store.delete_key(key)
        return receipts
