"""An engine's end of a push."""

import contextlib
import functools
import json
from collections.abc import Callable, Generator, Iterator

import torch

from instar.weights.adapters import adapter_buckets, merged, push_layout
from instar.weights.deltas import apply_changes
from instar.weights.group import PushBroken, PushGroup, as_broken_push
from instar.weights.proof import WrongWeights, checksum
from instar.weights.shards import Piece, Pieces, bucket_bytes
from instar.weights.transfer import PROVED, PushRank, checksums_key, receipt_key
from instar_protocol.messages import PushPlan, Staging

_side_stream = functools.cache(torch.cuda.Stream)  # each new stream would strand the blocks that it allocates


class Receiver(PushRank):
    """Lives on each rank of an engine. For every push, the engine calls `stage`, pauses, and calls `load`."""

    def stage(self, plan: PushPlan, rank: int, staging: Staging, spare_gpu_bytes: int = 0) -> bool:
        """Receives the push into a second copy of the weights, while the model may go on running.

        Returns False if staging is off or the copy has no room. The push is then received in `load`.
        """
        may_use_gpu = plan.backend == "nccl" and staging == "auto"  # over gloo, the GPU is shared with the trainer
        if staging == "none" or not self._make_room(plan, spare_gpu_bytes if may_use_gpu else 0):
            return False
        base = self._copy_version
        self._copy_version = None  # if the push breaks off, the copy is a mix of two versions

        with self._joined(plan, rank) as group, _beside_the_model(group.device):
            if plan.delta and base != plan.offer.base:
                raise PushBroken(f"a delta needs version {plan.offer.base}, and this rank holds {base}")
            if plan.delta and plan.offer.adapters:
                sent = len(adapter_buckets(plan.offer))
                checksums = [_receive_whole(group, bucket) for bucket in self._copy[:sent]]
                checksums += [checksum(bucket).to(group.device) for bucket in self._copy[sent:]]
            else:
                receive = _receive_delta if plan.delta else _receive_whole
                checksums = [receive(group, bucket) for bucket in self._copy]
            self._check_against_trainer(plan, checksums)
        self._copy_version = plan.offer.version
        return True

    def load(self, plan: PushPlan, rank: int, write: Callable[[Pieces], None]) -> None:
        """Hands the push to `write`, with any adapters merged, and leaves a receipt with the trainer.

        `write` must put each piece into the model, read the model back, and raise WrongWeights if it differs. A piece's
        values lie on this rank's device, and are valid only until the next piece.
        """
        try:
            with contextlib.closing(self._pieces(plan, rank)) as arriving:
                pieces = merged(arriving, plan.offer)
                write(pieces)
                if unread := next(pieces, None):
                    piece, _ = unread
                    raise WrongWeights(f"its loader stopped before {piece.spec.name}")
        except WrongWeights as error:
            self._leave_receipt(plan, rank, str(error))
            raise
        self._leave_receipt(plan, rank, PROVED)

    def _pieces(self, plan: PushPlan, rank: int) -> Generator[tuple[Piece, torch.Tensor], None, None]:
        """Yields the push from the copy if it is staged, and else as it arrives."""
        layout = push_layout(plan.offer)
        if self._copy_version == plan.offer.version:
            for pieces, staged in zip(layout, self._copy, strict=True):
                yield from _unpack(staged.to(self._device), pieces)
            return

        with self._joined(plan, rank) as group:
            if plan.delta:
                raise PushBroken("a delta cannot be loaded unless it is staged")
            largest = max(bucket_bytes(pieces) for pieces in layout)
            buffer = torch.empty(largest, dtype=torch.uint8, device=group.device)
            checksums = []
            for pieces in layout:
                bucket = group.broadcast(buffer[: bucket_bytes(pieces)]).to(self._device)
                checksums.append(checksum(bucket))
                yield from _unpack(bucket, pieces)
            self._check_against_trainer(plan, checksums)

    def _check_against_trainer(self, plan: PushPlan, checksums: list[torch.Tensor]) -> None:
        """Raises PushBroken unless each bucket has the checksum that the trainer put in the store."""
        with as_broken_push():
            stated = json.loads(self._connection.get(checksums_key(plan)))
        layout = push_layout(plan.offer)
        received = torch.stack(checksums).tolist()
        for pieces, ours, trainers in zip(layout, received, stated, strict=True):
            if ours != trainers:
                way = "a delta" if plan.delta else "the transfer"
                first = pieces[0].spec.name
                last = pieces[-1].spec.name
                raise PushBroken(f"{way} gave other weights than the trainer has, between {first} and {last}")

    def _leave_receipt(self, plan: PushPlan, rank: int, receipt: str) -> None:
        key = receipt_key(plan, rank)
        # A trainer that has died needs no receipt, and the weights are no worse for that.
        with contextlib.suppress(RuntimeError):
            self._connection.set(key, receipt)
            self._connection.check([key])  # `set` alone does not wait until the receipt is stored


def _receive_whole(group: PushGroup, bucket: torch.Tensor) -> torch.Tensor:
    """Fills a bucket of the copy from the next broadcast, and returns its checksum."""
    landing = bucket if bucket.device == group.device else torch.empty_like(bucket, device=group.device)
    received = checksum(group.broadcast(landing))
    bucket.copy_(landing)
    return received


def _receive_delta(group: PushGroup, bucket: torch.Tensor) -> torch.Tensor:
    """Applies the next delta to a bucket of the copy, and returns the bucket's new checksum."""
    size = group.broadcast(torch.empty(1, dtype=torch.long, device=group.device))
    delta = group.broadcast(bucket.new_empty(int(size), device=group.device))
    apply_changes(bucket, delta)
    return checksum(bucket)


def _unpack(bucket: torch.Tensor, pieces: list[Piece]) -> Pieces:
    for piece in pieces:
        yield piece, piece.view(bucket)


@contextlib.contextmanager
def _beside_the_model(device: torch.device) -> Iterator[None]:
    """Switches to a side stream. On a GPU's default stream, the model's kernels would wait for each broadcast."""
    if device.type != "cuda":
        yield
        return
    # It waits for streams, since waiting for the whole device is an error while the model records a CUDA graph.
    torch.cuda.current_stream(device).synchronize()
    with torch.cuda.stream(_side_stream(device)):
        yield
    _side_stream(device).synchronize()
