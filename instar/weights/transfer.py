"""Both ends of a push. Buckets go over the push group, and checksums and receipts through the trainer's store."""

import contextlib
import functools
import json
import logging
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from instar.models.loading import gpu_uuid
from instar.weights.deltas import apply_changes, changes
from instar.weights.group import PushBroken, PushGroup, as_broken_push
from instar.weights.memory import free_bytes, is_out_of_memory
from instar.weights.proof import WrongWeights, checksum
from instar.weights.shards import Piece, bucket_bytes, plan_buckets
from instar_protocol.messages import PushPlan, Staging, TensorSpec, VersionReady

log = logging.getLogger("instar.weights")

Pieces = Iterator[tuple[Piece, torch.Tensor]]
PROVED = "proved"  # the receipt of a rank that holds the push. Any other says what is wrong.

_CPU = torch.device("cpu")
_RANKS_PER_MACHINE = 8
_side_stream = functools.cache(torch.cuda.Stream)  # each new stream would strand the blocks that it allocates


class _Member:
    """One rank. It keeps its process group from push to push, until the plan names another."""

    def __init__(self, host: str, device: torch.device) -> None:
        self._host = host
        self._device = device
        self._group: PushGroup | None = None
        self._connection: dist.Store  # to the trainer's store
        self._copy: list[torch.Tensor] = []  # of every bucket, where there is room for that
        self._base: int | None = None  # the version in it

    @contextlib.contextmanager
    def _joined(self, plan: PushPlan, rank: int) -> Iterator[PushGroup]:
        if self._group is None or self._group.id != plan.group_id:
            self._leave()
            offer = plan.offer
            with as_broken_push():
                self._connection = dist.TCPStore(
                    offer.store_host, offer.store_port, timeout=timedelta(seconds=offer.timeout)
                )
            self._group = PushGroup(plan, rank, self._connection, self._host, self._device)
        try:
            yield self._group
        except BaseException:
            self._leave()
            raise

    def _leave(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _make_room(self, plan: PushPlan, spare_gpu_bytes: int = 0) -> bool:
        """For the copy: on the GPU if it fits into so many bytes, and else in host memory."""
        sizes = [bucket_bytes(pieces) for pieces in plan_buckets(plan.offer.tensors)]
        if sizes == [len(bucket) for bucket in self._copy]:
            return True
        self._copy = []
        self._base = None
        # Twice the copy stays free, also if all of a machine's ranks take one at this moment.
        host_bytes = (2 + min(plan.world_size, _RANKS_PER_MACHINE)) * sum(sizes)
        if sum(sizes) <= spare_gpu_bytes:
            self._copy = _allocate(sizes, self._device, pinned=False)
        if not self._copy and host_bytes <= free_bytes(_CPU):
            self._copy = _allocate(sizes, _CPU, pinned=self._device.type == "cuda")
        if self._copy:
            log.info("a copy of the weights takes %.1f GB on %s", sum(sizes) / 1e9, self._copy[0].device)
        else:
            log.info("no copy of the weights: that needs %.1f GB of free host memory", host_bytes / 1e9)
        return bool(self._copy)


class Sender(_Member):
    """The trainer's rank 0."""

    def __init__(self, host: str, device: torch.device) -> None:
        super().__init__(host, device)
        self.sent_bytes = 0
        listener = socket.create_server((host, 0))  # left to itself, the store listens on every interface
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, self._port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def offer(self, version: int, tensors: list[TensorSpec], timeout: float) -> VersionReady:
        """The request to push these tensors."""
        return VersionReady(version, tensors, self._host, self._port, gpu_uuid(self._device), timeout, self._base)

    def send(self, plan: PushPlan, buckets: Iterable[torch.Tensor], remember: bool = False) -> None:
        """With `remember`, it keeps a copy in host memory, so that the next push can be a delta."""
        remember = plan.delta or (remember and self._make_room(plan))
        if not remember:
            self._copy = []
        self._base = None
        checksums = []
        with self._joined(plan, rank=0) as group:
            wait_for_last: Callable[[], None] | None = None  # one bucket travels while the next is gathered
            for index, bucket in enumerate(buckets):
                checksums.append(checksum(bucket))
                data = changes(self._copy[index].to(bucket.device), bucket) if plan.delta else bucket
                if remember:
                    self._copy[index].copy_(bucket)
                if wait_for_last:
                    wait_for_last()
                if plan.delta:
                    group.broadcast(torch.tensor([len(data)], device=group.device))
                wait_for_last = group.start_broadcast(data.to(group.device))
                self.sent_bytes += len(data)
            self._store.set(_checksums_key(plan), json.dumps(torch.stack(checksums).tolist()))
            if wait_for_last:
                wait_for_last()
        self._base = plan.offer.version if remember else None

    def take_receipts(self, plan: PushPlan) -> dict[int, str]:
        """By rank, what the receivers have said of a push that has ended. That clears it from the store."""
        keys = {rank: _receipt_key(plan, rank) for rank in range(1, plan.world_size)}
        receipts = {rank: self._store.get(key).decode() for rank, key in keys.items() if self._store.check([key])}
        for key in (_checksums_key(plan), *keys.values()):
            self._store.delete_key(key)
        return receipts


class Receiver(_Member):
    """One rank of an engine."""

    def stage(self, plan: PushPlan, rank: int, staging: Staging, spare_gpu_bytes: int = 0) -> bool:
        """Takes the push into the copy, while the model may go on running. Without room, it does nothing."""
        may_use_gpu = plan.backend == "nccl" and staging == "auto"  # over gloo, the GPU is shared with the trainer
        if staging == "none" or not self._make_room(plan, spare_gpu_bytes if may_use_gpu else 0):
            return False
        base, self._base = self._base, None
        checksums = []
        with self._joined(plan, rank) as group, _beside_the_model(group.device):
            if plan.delta and base != plan.offer.base:
                raise PushBroken(f"a delta needs version {plan.offer.base}, and this rank holds {base}")
            for bucket in self._copy:
                if plan.delta:
                    size = int(group.broadcast(torch.empty(1, dtype=torch.long, device=group.device)))
                    apply_changes(bucket, group.broadcast(bucket.new_empty(size, device=group.device)))
                    checksums.append(checksum(bucket))
                else:
                    landing = bucket if bucket.device == group.device else torch.empty_like(bucket, device=group.device)
                    checksums.append(checksum(group.broadcast(landing)))
                    bucket.copy_(landing)
            self._compare_with_trainer(plan, checksums)
        self._base = plan.offer.version
        return True

    def load(self, plan: PushPlan, rank: int, write: Callable[[Pieces], None]) -> None:
        """Hands the push to `write`, from the copy if it is staged and else as it arrives, and leaves a receipt.

        `write` must put each piece into the model, read it back, and raise WrongWeights if that differs. A piece lies
        on this rank's device, and is valid only until the next.
        """
        try:
            with contextlib.closing(self._pieces(plan, rank)) as pieces:
                write(pieces)
                if unused := next(pieces, None):
                    raise WrongWeights(f"its loader stopped before {unused[0].spec.name}")
        except WrongWeights as error:
            self._leave_receipt(plan, rank, str(error))
            raise
        self._leave_receipt(plan, rank, PROVED)

    def _pieces(self, plan: PushPlan, rank: int) -> Generator[tuple[Piece, torch.Tensor], None, None]:
        layout = plan_buckets(plan.offer.tensors)
        if self._base == plan.offer.version:
            for pieces, staged in zip(layout, self._copy, strict=True):
                bucket = staged.to(self._device)
                yield from ((piece, piece.view(bucket)) for piece in pieces)
            return
        with self._joined(plan, rank) as group:
            if plan.delta:
                raise PushBroken("a delta cannot be loaded unless it is staged")
            buffer = torch.empty(max(map(bucket_bytes, layout)), dtype=torch.uint8, device=group.device)
            checksums = []
            for pieces in layout:
                bucket = group.broadcast(buffer[: bucket_bytes(pieces)]).to(self._device)
                checksums.append(checksum(bucket))
                yield from ((piece, piece.view(bucket)) for piece in pieces)
            self._compare_with_trainer(plan, checksums)

    def _compare_with_trainer(self, plan: PushPlan, checksums: list[torch.Tensor]) -> None:
        with as_broken_push():
            stated = json.loads(self._connection.get(_checksums_key(plan)))
        for pieces, ours, theirs in zip(
            plan_buckets(plan.offer.tensors), torch.stack(checksums).tolist(), stated, strict=True
        ):
            if ours != theirs:
                way = "a delta" if plan.delta else "the transfer"
                first, last = pieces[0].spec.name, pieces[-1].spec.name
                raise PushBroken(f"{way} gave other weights than the trainer has, between {first} and {last}")

    def _leave_receipt(self, plan: PushPlan, rank: int, receipt: str) -> None:
        # A trainer that has died needs no receipt, and the weights are no worse for that.
        with contextlib.suppress(RuntimeError):
            self._connection.set(_receipt_key(plan, rank), receipt)
            self._connection.check([_receipt_key(plan, rank)])  # `set` alone does not wait until it is stored


def _checksums_key(plan: PushPlan) -> str:
    return f"{plan.push_id}/checksums"


def _receipt_key(plan: PushPlan, rank: int) -> str:
    return f"{plan.push_id}/receipt/{rank}"


def _allocate(sizes: list[int], device: torch.device, pinned: bool) -> list[torch.Tensor]:
    """Nothing, if another process has just taken the room."""
    try:
        return [torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned) for size in sizes]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return []


@contextlib.contextmanager
def _beside_the_model(device: torch.device) -> Iterator[None]:
    """On a GPU's default stream, the model's kernels would wait for each broadcast."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_side_stream(device)):
        yield
    torch.cuda.synchronize(device)
