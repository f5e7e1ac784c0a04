"""How named tensors lie in buckets. Both ends of a push derive the same layout from the list of tensors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from instar_protocol.errors import InstarError
from instar_protocol.messages import TensorSpec

BUCKET_BYTES = 32 * 2**20
_ALIGNMENT = 16  # in bytes, of each piece's start and of a bucket's size
_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a tensor, and their place in a bucket."""

    spec: TensorSpec  # of the whole tensor
    first_row: int
    shape: tuple[int, ...]  # the tensor's shape, with the piece's number of rows first
    start: int  # in bytes from the bucket's start, like `end`
    end: int

    def view(self, bucket: torch.Tensor) -> torch.Tensor:
        """Returns the piece's part of a uint8 bucket [bytes], with the piece's own dtype and shape."""
        dtype = getattr(torch, self.spec.dtype)
        return bucket[self.start : self.end].view(dtype).view(self.shape)


Pieces = Iterator[tuple[Piece, torch.Tensor]]  # each piece of a push with its values, which have the piece's shape


def bucket_bytes(pieces: list[Piece]) -> int:
    """Returns the size of the bucket that has these pieces."""
    end = pieces[-1].end
    padding = -end % _ALIGNMENT
    return end + padding


def plan_buckets(tensors: list[TensorSpec]) -> list[list[Piece]]:
    """Lays the tensors out in order, and returns each bucket's pieces.

    A tensor goes on in the next bucket after the last whole row that fits. A row that is larger than `BUCKET_BYTES`
    gets a bucket of its own.
    """
    buckets: list[list[Piece]] = []
    for spec in tensors:
        total_rows = spec.shape[0] if spec.shape else 1
        row_bytes = math.prod(spec.shape[1:]) * getattr(torch, spec.dtype).itemsize
        first_row = 0
        while first_row < total_rows:
            start = bucket_bytes(buckets[-1]) if buckets else BUCKET_BYTES
            if start + row_bytes > BUCKET_BYTES:
                buckets.append([])
                start = 0
            rows_that_fit = (BUCKET_BYTES - start) // row_bytes
            rows = max(1, min(total_rows - first_row, rows_that_fit))
            shape = (rows, *spec.shape[1:]) if spec.shape else ()
            buckets[-1].append(Piece(spec, first_row, shape, start, end=start + rows * row_bytes))
            first_row += rows
    return buckets


def whole_tensors(pieces: Iterable[tuple[Piece, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Joins consecutive pieces, and yields each tensor with its name. The tensors own their memory."""
    for piece, rows in pieces:
        if piece.first_row == 0:
            whole = rows.new_empty(piece.spec.shape)
        all_rows = torch.atleast_1d(whole)  # a scalar counts as one row
        end_row = piece.first_row + len(torch.atleast_1d(rows))
        all_rows[piece.first_row : end_row] = rows
        if end_row == len(all_rows):
            yield piece.spec.name, whole


def shapes_by_name(tensors: list[TensorSpec]) -> dict[str, list[int]]:
    """Returns each tensor's shape under its name."""
    return {spec.name: spec.shape for spec in tensors}


def check_tensors(offered: list[TensorSpec], held: list[TensorSpec]) -> None:
    """Raises InstarError unless the tensors that the trainer offers have the names and shapes of the engine's."""
    offered_shapes = shapes_by_name(offered)
    held_shapes = shapes_by_name(held)
    problems = [f"{name} is missing" for name in held_shapes if name not in offered_shapes]
    for name, shape in offered_shapes.items():
        if name not in held_shapes:
            problems.append(f"{name} is not in the engine's model")
        elif shape != held_shapes[name]:
            problems.append(f"{name} has shape {shape}, not {held_shapes[name]}")
    if problems:
        shown = "; ".join(problems[:_PROBLEMS_SHOWN])
        more = f", and {len(problems) - _PROBLEMS_SHOWN} more" if len(problems) > _PROBLEMS_SHOWN else ""
        raise InstarError(f"the push does not fit: {shown}{more}")
