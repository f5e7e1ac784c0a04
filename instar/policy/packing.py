"""Cuts a batch into parts that each fit one forward pass."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from instar.batch import Batch, Tally
from instar_protocol.messages import Segment


@dataclass
class Layout:
    """How a part's tokens enter the model: as one prefix tree in depth-first order, or as padded rows."""

    input_ids: torch.Tensor  # [rows, length]
    position_ids: torch.Tensor
    subtree_ends: torch.Tensor | None  # node j precedes node i if j <= i < subtree_ends[j]; None if causal
    predictors: torch.Tensor  # for each trained token, the flat index of the input that predicts it


@dataclass
class Part:
    """A micro-batch. Its vectors have an entry for each trained token, like `Policy.logprobs(part)`."""

    token_ids: torch.Tensor
    behaviour_logprobs: torch.Tensor
    temperatures: torch.Tensor
    lags: torch.Tensor  # versions between the token's sampling and now
    episode_ids: torch.Tensor  # indexes into the batch's episodes
    sequence_ids: torch.Tensor  # numbers the segments within this part
    batch_tokens: int  # trainable tokens in the whole batch: the divisor that makes the split irrelevant
    layout: Layout
    tally: Tally


@dataclass
class _Sequence:
    episode: int
    segment: Segment
    trained: np.ndarray  # positions

    @property
    def inputs(self) -> np.ndarray:
        return self.segment.token_ids[: self.trained[-1]]


def pack(
    batch: Batch, keep: list[bool], max_tokens: int, as_tree: bool, device: torch.device
) -> Iterator[Part]:
    """A segment is never cut, so one that is longer than `max_tokens` gets a part of its own."""
    sequences = [
        _Sequence(i, segment, np.flatnonzero(batch.trainable(segment))) for i, segment in batch.segments()
    ]
    batch_tokens = sum(len(sequence.trained) for sequence in sequences)
    sequences = [sequence for sequence in sequences if len(sequence.trained) and keep[sequence.episode]]
    split, lay_out = (_split_trees, _tree) if as_tree else (_split_rows, _rows)
    for members in split(sequences, max_tokens):
        layout = lay_out(members, device)
        batch.tally.forwarded_tokens += layout.input_ids.numel()
        yield Part(
            token_ids=_trained(members, "token_ids", device).long(),
            behaviour_logprobs=_trained(members, "logprobs", device),
            temperatures=_trained(members, "temperatures", device),
            lags=batch.version - _trained(members, "versions", device),
            episode_ids=_join([np.full(len(s.trained), s.episode) for s in members], device),
            sequence_ids=_join([np.full(len(s.trained), i) for i, s in enumerate(members)], device),
            batch_tokens=batch_tokens,
            layout=layout,
            tally=batch.tally,
        )


def _split_trees(sequences: list[_Sequence], max_tokens: int) -> Iterator[list[_Sequence]]:
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    members: list[_Sequence] = []
    nodes = 0
    for sequence in sorted(sequences, key=lambda s: s.inputs.tobytes()):
        shared = _shared_length(members[-1].inputs, sequence.inputs) if members else 0
        if members and nodes + len(sequence.inputs) - shared > max_tokens:
            yield members
            members, nodes, shared = [], 0, 0
        members.append(sequence)
        nodes += len(sequence.inputs) - shared
    if members:
        yield members


def _tree(members: list[_Sequence], device: torch.device) -> Layout:
    ids, positions, predictors = [], [], []
    ends = np.zeros(sum(len(sequence.inputs) for sequence in members), np.int64)
    path = previous = np.empty(0, np.int64)  # the last sequence's nodes, and its tokens
    nodes = 0
    for sequence in members:
        shared, length = _shared_length(previous, sequence.inputs), len(sequence.inputs)
        path, previous = np.concatenate([path[:shared], nodes + np.arange(length - shared)]), sequence.inputs
        nodes += length - shared
        ends[path] = nodes
        ids.append(sequence.inputs[shared:])
        positions.append(np.arange(shared, length))
        predictors.append(path[sequence.trained - 1])
    subtree_ends = None if len(path) == nodes else _join([ends[:nodes]], device)
    return Layout(
        _join(ids, device).long()[None],
        _join(positions, device)[None],
        subtree_ends,
        _join(predictors, device),
    )


def _split_rows(sequences: list[_Sequence], max_tokens: int) -> Iterator[list[_Sequence]]:
    longest_first = sorted(sequences, key=lambda s: -len(s.inputs))
    start = 0
    while start < len(longest_first):
        rows = max(1, max_tokens // len(longest_first[start].inputs))
        yield longest_first[start : start + rows]
        start += rows


def _rows(members: list[_Sequence], device: torch.device) -> Layout:
    # Padding comes last, where a causal model cannot see it.
    length = len(members[0].inputs)
    ids = _join([np.pad(s.inputs, (0, length - len(s.inputs)))[None] for s in members], device).long()
    predictors = _join([row * length + s.trained - 1 for row, s in enumerate(members)], device)
    return Layout(ids, torch.arange(length, device=device).expand_as(ids), None, predictors)


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _trained(members: list[_Sequence], column: str, device: torch.device) -> torch.Tensor:
    return _join([getattr(s.segment, column)[s.trained] for s in members], device)


def _join(arrays: list[np.ndarray], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)
