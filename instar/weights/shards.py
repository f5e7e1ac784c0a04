"""How named tensors lie in buckets. Both ends derive the same layout from the list of tensors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from instar_protocol.errors import InstarError
from instar_protocol.messages import TensorSpec

BUCKET_BYTES = 32 * 2**20
_ALIGNMENT = 16


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a tensor, and their place in a bucket."""

    spec: TensorSpec
    first_row: int
    shape: tuple[int, ...]
    start: int
    end: int

    def view(self, bucket: torch.Tensor) -> torch.Tensor:
        return bucket[self.start : self.end].view(getattr(torch, self.spec.dtype)).view(self.shape)


def bucket_bytes(pieces: list[Piece]) -> int:
    return -(-pieces[-1].end // _ALIGNMENT) * _ALIGNMENT


def plan_buckets(tensors: list[TensorSpec]) -> list[list[Piece]]:
    buckets: list[list[Piece]] = []
    for spec in tensors:
        rows = spec.shape[0] if spec.shape else 1
        row_bytes = math.prod(spec.shape[1:]) * getattr(torch, spec.dtype).itemsize
        done = 0
        while done < rows:
            start = bucket_bytes(buckets[-1]) if buckets else BUCKET_BYTES
            if start + row_bytes > BUCKET_BYTES:
                buckets.append([])
                start = 0
            count = max(1, min(rows - done, (BUCKET_BYTES - start) // row_bytes))
            shape = (count, *spec.shape[1:]) if spec.shape else ()
            buckets[-1].append(Piece(spec, done, shape, start, start + count * row_bytes))
            done += count
    return buckets


def whole_tensors(pieces: Iterable[tuple[Piece, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Joins pieces into tensors that own their memory."""
    for piece, rows in pieces:
        if piece.first_row == 0:
            whole = rows.new_empty(piece.spec.shape)
        end = piece.first_row + len(torch.atleast_1d(rows))
        torch.atleast_1d(whole)[piece.first_row : end] = rows
        if end == len(torch.atleast_1d(whole)):
            yield piece.spec.name, whole


def check_tensors(offered: list[TensorSpec], held: list[TensorSpec]) -> None:
    theirs, ours = ({spec.name: spec.shape for spec in specs} for specs in (offered, held))
    problems = [f"{name} is missing" for name in ours if name not in theirs]
    for name, shape in theirs.items():
        if name not in ours:
            problems.append(f"{name} is not in the engine's model")
        elif shape != ours[name]:
            problems.append(f"{name} has shape {shape}, not {ours[name]}")
    if problems:
        more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InstarError(f"the push does not fit: {'; '.join(problems[:5])}{more}")
