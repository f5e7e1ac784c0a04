"""Cuts a batch into parts that each fit one forward pass."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from instar.algorithms import Correction
from instar.batch import Batch, BatchStatistics
from instar.tokens.images import node_keys
from instar_protocol.errors import InstarError
from instar_protocol.messages import NO_VERSION, Image, Segment


@dataclass
class Layout:
    """How a part's tokens enter the model: as one prefix tree in depth-first order, or as padded rows."""

    input_ids: torch.Tensor  # [rows, length]
    position_ids: torch.Tensor
    subtree_ends: torch.Tensor | None  # node j precedes node i if j <= i < subtree_ends[j]; None if causal
    predictors: torch.Tensor  # for each trained token, the flat index of the input that predicts it
    experts: torch.Tensor | None  # [inputs, layers, top-k]: the routes to replay
    images: list[Image]


@dataclass
class MicroBatch:
    """A micro-batch. Its vectors have an entry for each trained token, like `Policy.logprobs(part)`."""

    token_ids: torch.Tensor
    behaviour_logprobs: torch.Tensor
    temperatures: torch.Tensor
    lags: torch.Tensor  # versions between the token's sampling and now
    fresh: torch.Tensor  # whether the current weights must give the token exactly its behaviour log-prob
    episode_ids: torch.Tensor  # indexes into the batch's episodes
    sequence_ids: torch.Tensor  # numbers the segments within this part
    token_index: torch.Tensor  # indexes into the batch's tokens
    episode_tokens: torch.Tensor  # how many trainable ones the token's episode has
    batch_tokens: int  # trainable tokens in the whole batch: the divisor that makes the split irrelevant
    batch_episodes: int
    layout: Layout
    tally: BatchStatistics

    def record(self, correction: Correction) -> None:
        """Adds the correction's gaps and gated sequences to the step's metrics and its consistency check."""
        self.tally.add_scores(correction.gaps, correction.gated, self.fresh)


Part = MicroBatch  # the same class, by its first name


@dataclass
class _Sequence:
    episode: int
    segment: Segment
    trained: np.ndarray  # positions
    length: int  # of the inputs that predict them
    first_token: int = 0  # among the batch's

    @property
    def inputs(self) -> np.ndarray:
        return self.segment.token_ids[: self.length]

    @property
    def images(self) -> list[Image]:
        return [image for image in self.segment.images if image.end <= self.length]

    @property
    def routes(self) -> np.ndarray | None:
        """[inputs, layers, top-k]. Not kept: every rank has every sequence, and forwards few of them."""
        return None if self.segment.experts is None else np.sort(self.segment.experts[: self.length], -1)

    @cached_property
    def nodes(self) -> np.ndarray:
        """A row for each input. Two sequences can share an input only if its token, image and route agree."""
        columns = [node_keys(self.inputs, self.images)]
        if (routes := self.routes) is not None:
            columns.append(_route_hashes(routes.reshape(self.length, -1)))
        return np.stack(columns, 1)


def _route_hashes(routes: np.ndarray) -> np.ndarray:
    """An int64 for each row, in place of hundreds of expert ids. Two rows that differ collide once in 2**48 or less."""
    multipliers = np.random.default_rng(0).integers(2**64, size=routes.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", routes, multipliers).view(np.int64)


@dataclass
class _Members:
    """The sequences of one part."""

    sequences: list[_Sequence]
    size: int


def pack(
    batch: Batch,
    keep: list[bool],
    max_tokens: int,
    as_tree: bool,
    images_as_tree: bool,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
) -> Iterator[MicroBatch]:
    """A segment is never cut, so one that is longer than `max_tokens` gets a part of its own."""
    masks = [(episode, segment, np.flatnonzero(batch.trainable(segment))) for episode, segment in batch.segments()]
    counts = [len(trained) for *_, trained in masks]
    episode_tokens = np.bincount([episode for episode, *_ in masks], counts, len(keep)).astype(np.int64)
    sequences = [
        _Sequence(episode, segment, trained, trained[-1], end - len(trained))
        for (episode, segment, trained), end in zip(masks, itertools.accumulate(counts), strict=True)
        if len(trained) and keep[episode]
    ]
    if len({sequence.segment.experts is None for sequence in sequences}) > 1:
        raise InstarError("a batch mixes segments with and without expert ids")

    texts = [sequence for sequence in sequences if not sequence.images]
    text_parts = _balance((_tree_splitter if as_tree else _row_splitter)(texts), max_tokens, ranks)
    # Ranks run images in the same rounds, since a sharded vision tower must run on all of them or on none.
    pictured = [sequence for sequence in sequences if sequence.images]
    image_parts = _balance(_tree_splitter(pictured), max_tokens if images_as_tree else 0, ranks)
    for members in (*_deal(text_parts, rank, ranks), *_deal(image_parts, rank, ranks)):
        layout = (_tree if as_tree else _rows)(members, device)
        batch.tally.forwarded_tokens += layout.input_ids.numel()
        yield MicroBatch(
            token_ids=_trained(members, "token_ids", device).long(),
            behaviour_logprobs=_trained(members, "logprobs", device),
            temperatures=_trained(members, "temperatures", device),
            lags=batch.version - _trained(members, "versions", device),
            fresh=_join([_fresh(s.segment, batch.version)[s.trained] for s in members], device),
            episode_ids=_join([np.full(len(s.trained), s.episode) for s in members], device),
            sequence_ids=_join([np.full(len(s.trained), i) for i, s in enumerate(members)], device),
            token_index=_join([s.first_token + np.arange(len(s.trained)) for s in members], device),
            episode_tokens=_join([np.full(len(s.trained), episode_tokens[s.episode]) for s in members], device),
            batch_tokens=sum(counts),
            batch_episodes=len(keep),
            layout=layout,
            tally=batch.tally,
        )


def _fresh(segment: Segment, version: int) -> np.ndarray:
    current = segment.versions == version
    if segment.experts is None:
        return current
    # After a push the engine routes the earlier inputs anew, while we replay their first routes.
    return current & current[segment.versions != NO_VERSION].all()


def _balance(split: Callable[[int], list[_Members]], max_tokens: int, ranks: int) -> list[_Members]:
    """Takes the smallest budget that needs no more rounds than the largest, which evens out the parts."""
    if ranks == 1 or not max_tokens:
        return split(max_tokens)
    places = -(-len(split(max_tokens)) // ranks) * ranks
    return split(1 + bisect.bisect_left(range(1, max_tokens), True, key=lambda size: len(split(size)) <= places))


def _deal(parts: list[_Members], rank: int, ranks: int) -> Iterator[list[_Sequence]]:
    """This rank's parts. Those that run at the same time are of like size."""
    parts = sorted(parts, key=lambda part: -part.size)
    for start in range(0, len(parts), ranks):
        if start + rank < len(parts):
            yield parts[start + rank].sequences
        else:  # the others need this rank's weights, so it runs the least that touches the same ones
            model = parts[-1].sequences[0]
            length = max([1, *(image.end for image in model.images)])
            yield [_Sequence(model.episode, model.segment, model.trained[:0], length)]


def _tree_splitter(sequences: list[_Sequence]) -> Callable[[int], list[_Members]]:
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    ordered = sorted(sequences, key=lambda sequence: sequence.nodes.tobytes())
    overlaps = _overlaps(ordered)

    def split(max_tokens: int) -> list[_Members]:
        parts: list[_Members] = []
        for sequence, shared in zip(ordered, overlaps, strict=True):
            if parts and parts[-1].size + sequence.length - shared <= max_tokens:
                parts[-1].sequences.append(sequence)
                parts[-1].size += sequence.length - shared
            else:
                parts.append(_Members([sequence], sequence.length))
        return parts

    return split


def _tree(members: list[_Sequence], device: torch.device) -> Layout:
    ids, positions, predictors, routes, images = [], [], [], [], []
    ends = np.zeros(sum(sequence.length for sequence in members), np.int64)
    path = np.empty(0, np.int64)  # the last sequence's nodes
    nodes = 0
    for sequence, shared in zip(members, _overlaps(members), strict=True):
        path = np.concatenate([path[:shared], nodes + np.arange(sequence.length - shared)])
        nodes += sequence.length - shared
        ends[path] = nodes
        ids.append(sequence.inputs[shared:])
        images += [image for image in sequence.images if image.start >= shared]
        positions.append(np.arange(shared, sequence.length))
        predictors.append(path[sequence.trained - 1])
        if (own := sequence.routes) is not None:
            routes.append(own[shared:].astype(np.int64))
    return Layout(
        input_ids=_join(ids, device).long()[None],
        position_ids=_join(positions, device)[None],
        subtree_ends=None if len(path) == nodes else _join([ends[:nodes]], device),
        predictors=_join(predictors, device),
        experts=_join(routes, device) if routes else None,
        images=images,
    )


def _row_splitter(sequences: list[_Sequence]) -> Callable[[int], list[_Members]]:
    longest_first = sorted(sequences, key=lambda sequence: -sequence.length)

    def split(max_tokens: int) -> list[_Members]:
        parts, start = [], 0
        while start < len(longest_first):
            length = longest_first[start].length
            rows = longest_first[start : start + max(1, max_tokens // length)]
            parts.append(_Members(rows, len(rows) * length))
            start += len(rows)
        return parts

    return split


def _rows(members: list[_Sequence], device: torch.device) -> Layout:
    # Padding repeats the last input. It comes after the real ones, where a causal model cannot see it.
    length = members[0].length
    padded = [np.minimum(np.arange(length), sequence.length - 1) for sequence in members]
    ids = _join([s.inputs[index][None] for s, index in zip(members, padded, strict=True)], device).long()
    by_row = zip((sequence.routes for sequence in members), padded, strict=True)
    routes = [own[index].astype(np.int64) for own, index in by_row if own is not None]
    return Layout(
        input_ids=ids,
        position_ids=torch.arange(length, device=device).expand_as(ids),
        subtree_ends=None,
        predictors=_join([row * length + s.trained - 1 for row, s in enumerate(members)], device),
        experts=_join(routes, device) if routes else None,
        images=members[0].images,
    )


def _overlaps(sequences: list[_Sequence]) -> list[int]:
    """For each sequence, the length of the prefix that it shares with the one before."""
    overlaps = [0] * len(sequences)
    for index in range(1, len(sequences)):
        before, after = sequences[index - 1].nodes, sequences[index].nodes
        length = min(len(before), len(after))
        differences = np.flatnonzero((before[:length] != after[:length]).any(1))
        overlaps[index] = int(differences[0]) if len(differences) else length
    return overlaps


def _trained(members: list[_Sequence], column: str, device: torch.device) -> torch.Tensor:
    return _join([getattr(s.segment, column)[s.trained] for s in members], device)


def _join(arrays: list[np.ndarray], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)
