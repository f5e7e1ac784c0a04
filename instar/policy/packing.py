"""Cuts a batch into micro-batches that each fit one forward pass, and shares them out among the ranks.

Every rank has the whole batch and works out the same cut, so the ranks need not talk to each other here.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from instar.batch import Batch
from instar.policy.layouts import Layout, join_to_tensor, padded_layout, tree_layout
from instar.policy.micro_batch import MicroBatch
from instar.policy.sequences import TrainingSequence, shared_prefix_lengths
from instar.policy.shaped import trained_draws
from instar.sampling.grammar import Grammars
from instar_protocol.errors import InstarError
from instar_protocol.messages import NO_VERSION, Segment

_ONE_SEQUENCE_EACH = 0  # a budget within which no two sequences fit
_LONG_TREE_FACTOR = 2  # how many times the size of its longest segment a tree over the budget may have


def pack(
    batch: Batch,
    keep: list[bool],
    max_tokens: int,
    as_tree: bool,
    images_as_tree: bool,
    device: torch.device,
    grammars: Grammars,
    rank: int = 0,
    ranks: int = 1,
) -> Iterator[MicroBatch]:
    """Yields this rank's micro-batches: first those of text alone, then those with images.

    Args:
        batch: the episodes to train on.
        keep: for each episode, whether to forward it. The others still count in `batch_tokens`.
        max_tokens: the most inputs in a micro-batch. `Policy.pack` says what becomes of a longer segment.
        as_tree: whether the model can take a prefix tree. Otherwise it gets padded rows.
        images_as_tree: whether segments with images can share a tree. Otherwise each gets its own micro-batch.
        device: where the tensors go.
        grammars: compiles the grammars of constrained replies.
        rank: this process's number among the data-parallel ranks.
        ranks: how many data-parallel ranks there are.
    """
    all_sequences = _training_sequences(batch)
    tokens_by_episode = [0] * len(keep)
    for sequence in all_sequences:
        tokens_by_episode[sequence.episode] += len(sequence.trained)

    sequences = [sequence for sequence in all_sequences if keep[sequence.episode]]
    has_routes = {sequence.segment.experts is not None for sequence in sequences}
    if len(has_routes) > 1:
        raise InstarError("a batch mixes segments with and without expert ids")

    without_images = [sequence for sequence in sequences if not sequence.images]
    text_splitter = _TreeSplitter(without_images, max_tokens) if as_tree else _RowSplitter(without_images)
    text_bins = _split_evenly(text_splitter, max_tokens, ranks)

    # Ranks run images in the same rounds, since a sharded vision tower must run on all ranks or on none.
    with_images = [sequence for sequence in sequences if sequence.images]
    image_budget = max_tokens if images_as_tree else _ONE_SEQUENCE_EACH
    image_bins = _split_evenly(_TreeSplitter(with_images, image_budget), image_budget, ranks)

    for bins in _rounds(text_bins, ranks) + _rounds(image_bins, ranks):
        members = bins[rank].sequences if rank < len(bins) else [_filler(like=bins[-1].sequences[0])]
        layout = tree_layout(members, device) if as_tree else padded_layout(members, device)
        # Alike on all ranks, since expert-parallel layers talk to each other as they are recomputed.
        layout.recomputes = bins[0].size > max_tokens
        batch.tally.forwarded_tokens += layout.input_ids.numel()
        micro_batch = _micro_batch(batch, members, layout, tokens_by_episode, device)
        micro_batch.draws = trained_draws(members, grammars)
        yield micro_batch


def _training_sequences(batch: Batch) -> list[TrainingSequence]:
    """Returns a sequence for each segment that has a trainable token, in the order of `batch.tokens()`."""
    sequences = []
    first_token = 0
    for episode, segment in batch.segments():
        trained = np.flatnonzero(batch.trainable(segment))
        if len(trained):
            length = int(trained[-1])  # all tokens before the last trained one
            sequences.append(TrainingSequence(episode, segment, trained, length, first_token))
            first_token += len(trained)
    return sequences


@dataclass
class _Bin:
    """The sequences of one micro-batch."""

    sequences: list[TrainingSequence]
    size: int  # the number of inputs: a tree's nodes, or rows times their padded length


class _TreeSplitter:
    """Fills bins with sequences that share prefixes. A shared input counts once in a bin's size."""

    def __init__(self, sequences: list[TrainingSequence], full_budget: int) -> None:
        # In sorted order, a sequence shares no more with any earlier sequence than with the one just before it.
        self._sequences = sorted(sequences, key=lambda sequence: sequence.keys.tobytes())
        self._shared_lengths = shared_prefix_lengths(self._sequences)
        self._full_budget = full_budget

    def split(self, max_tokens: int) -> list[_Bin]:
        """Under less than the full budget, the trees of long sequences shrink in proportion."""
        bins: list[_Bin] = []
        longest = 0  # in the last bin
        for sequence, shared in zip(self._sequences, self._shared_lengths, strict=True):
            new_nodes = sequence.length - shared
            longest = max(longest, sequence.length)
            limit = max_tokens
            if longest > self._full_budget > 0 and shared > new_nodes:
                limit = _LONG_TREE_FACTOR * longest * max_tokens // self._full_budget
            if bins and bins[-1].size + new_nodes <= limit:
                bins[-1].sequences.append(sequence)
                bins[-1].size += new_nodes
            else:
                bins.append(_Bin([sequence], sequence.length))
                longest = sequence.length
        return bins


class _RowSplitter:
    """Fills bins with sequences of like length, so that their rows need little padding."""

    def __init__(self, sequences: list[TrainingSequence]) -> None:
        self._longest_first = sorted(sequences, key=lambda sequence: -sequence.length)

    def split(self, max_tokens: int) -> list[_Bin]:
        bins = []
        start = 0
        while start < len(self._longest_first):
            padded_length = self._longest_first[start].length
            max_rows = max(1, max_tokens // padded_length)
            rows = self._longest_first[start : start + max_rows]
            bins.append(_Bin(rows, len(rows) * padded_length))
            start += len(rows)
        return bins


def _split_evenly(splitter: _TreeSplitter | _RowSplitter, max_tokens: int, ranks: int) -> list[_Bin]:
    """Splits under the smallest budget that needs no more rounds than `max_tokens` does, which evens out the bins.

    In a round, each rank runs one micro-batch, and all ranks wait for the slowest.
    """
    if ranks == 1 or max_tokens == _ONE_SEQUENCE_EACH:
        return splitter.split(max_tokens)
    rounds = math.ceil(len(splitter.split(max_tokens)) / ranks)

    def is_enough(budget: int) -> bool:
        return len(splitter.split(budget)) <= rounds * ranks

    too_small_budgets = bisect.bisect_left(range(1, max_tokens), True, key=is_enough)
    return splitter.split(too_small_budgets + 1)


def _rounds(bins: list[_Bin], ranks: int) -> list[list[_Bin]]:
    """Returns each round's bins, by rank. They are of like size, and the first is the largest."""
    largest_first = sorted(bins, key=lambda each: -each.size)
    return [largest_first[start : start + ranks] for start in range(0, len(bins), ranks)]


def _filler(like: TrainingSequence) -> TrainingSequence:
    """Returns the shortest sequence that touches the same weights as `like`. None of its tokens train.

    A rank that has no work in a round runs this, because the other ranks need its shards of the weights.
    """
    length = max([1, *(image.end for image in like.images)])
    return TrainingSequence(like.episode, like.segment, trained=like.trained[:0], length=length)


def _micro_batch(
    batch: Batch, sequences: list[TrainingSequence], layout: Layout, tokens_by_episode: list[int], device: torch.device
) -> MicroBatch:
    """Collects what a loss needs to know of the sequences' trained tokens."""

    def of_trained_tokens(by_segment: list[np.ndarray]) -> torch.Tensor:
        """From a vector over each whole segment, to [tokens]."""
        picked = [values[sequence.trained] for values, sequence in zip(by_segment, sequences, strict=True)]
        return join_to_tensor(picked, device)

    def for_each_token(by_sequence: list[int]) -> torch.Tensor:
        """From a number for each sequence, to [tokens]."""
        token_counts = [len(sequence.trained) for sequence in sequences]
        return torch.from_numpy(np.repeat(by_sequence, token_counts)).to(device)

    segments = [sequence.segment for sequence in sequences]
    token_index = [sequence.first_token + np.arange(len(sequence.trained)) for sequence in sequences]
    return MicroBatch(
        token_ids=of_trained_tokens([segment.token_ids for segment in segments]).long(),
        behaviour_logprobs=of_trained_tokens([segment.logprobs for segment in segments]),
        temperatures=of_trained_tokens([segment.temperatures for segment in segments]),
        lags=batch.version - of_trained_tokens([segment.versions for segment in segments]),
        fresh=of_trained_tokens([_is_fresh(segment, batch.version) for segment in segments]),
        episode_ids=for_each_token([sequence.episode for sequence in sequences]),
        sequence_ids=for_each_token(list(range(len(sequences)))),
        token_index=join_to_tensor(token_index, device),
        episode_tokens=for_each_token([tokens_by_episode[sequence.episode] for sequence in sequences]),
        batch_tokens=sum(tokens_by_episode),
        batch_episodes=len(tokens_by_episode),
        layout=layout,
        tally=batch.tally,
    )


def _is_fresh(segment: Segment, version: int) -> np.ndarray:
    """Returns, for each of the segment's tokens, whether weights of this version must reproduce its log-prob."""
    is_current = segment.versions == version
    if segment.experts is None:
        return is_current
    # After a push the engine routes the earlier inputs anew, while the trainer replays their first routes.
    # So with routes, a segment that spans a push has no fresh token.
    was_sampled = segment.versions != NO_VERSION
    return is_current & is_current[was_sampled].all()
