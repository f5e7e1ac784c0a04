"""Decides which sequences go through the model together."""

import bisect
from dataclasses import dataclass

from instar.policy.sequences import TrainingSequence, shared_prefix_lengths

ONE_SEQUENCE_EACH = 0  # a budget within which no two sequences fit
_LONG_TREE_FACTOR = 2  # how many times the size of its longest segment a tree over the budget may have


@dataclass
class Bin:
    """The sequences of one micro-batch."""

    sequences: list[TrainingSequence]
    size: int  # the number of inputs: a tree's nodes, or rows times their padded length


class TreeSplitter:
    """Fills bins with sequences that share prefixes. A shared input counts once in a bin's size."""

    def __init__(self, sequences: list[TrainingSequence], full_budget: int | None) -> None:
        """Sequences that are longer than `full_budget` may share a tree above it. With None, no tree does."""
        # In sorted order, a sequence shares no more with any earlier sequence than with the one just before it.
        self._sequences = sorted(sequences, key=lambda sequence: sequence.keys.tobytes())
        self._shared_lengths = shared_prefix_lengths(self._sequences)
        self._full_budget = full_budget

    def split(self, max_tokens: int) -> list[Bin]:
        """Returns bins of at most `max_tokens` nodes, or else of long sequences that have most inputs in common.

        Under less than the full budget, the trees of long sequences shrink in proportion.
        """
        bins: list[Bin] = []
        longest = 0  # in the last bin
        for sequence, shared in zip(self._sequences, self._shared_lengths, strict=True):
            new_nodes = sequence.length - shared
            longest = max(longest, sequence.length)
            limit = max_tokens
            if self._full_budget and longest > self._full_budget and shared > new_nodes:
                limit = _LONG_TREE_FACTOR * longest * max_tokens // self._full_budget
            if bins and bins[-1].size + new_nodes <= limit:
                bins[-1].sequences.append(sequence)
                bins[-1].size += new_nodes
            else:
                bins.append(Bin([sequence], sequence.length))
                longest = sequence.length
        return bins


class RowSplitter:
    """Fills bins with sequences of like length, so that their rows need little padding."""

    def __init__(self, sequences: list[TrainingSequence]) -> None:
        self._longest_first = sorted(sequences, key=lambda sequence: -sequence.length)

    def split(self, max_tokens: int) -> list[Bin]:
        """Returns bins of at most `max_tokens` inputs, or else of one row."""
        bins = []
        start = 0
        while start < len(self._longest_first):
            padded_length = self._longest_first[start].length
            max_rows = max(1, max_tokens // padded_length)
            rows = self._longest_first[start : start + max_rows]
            bins.append(Bin(rows, len(rows) * padded_length))
            start += len(rows)
        return bins


Splitter = TreeSplitter | RowSplitter


def split_evenly(splitter: Splitter, max_tokens: int, count: int) -> list[Bin]:
    """Splits under the smallest budget that gives at most `count` bins, which evens them out. The largest come first.

    `max_tokens` must be enough for that.
    """

    def is_enough(budget: int) -> bool:
        return len(splitter.split(budget)) <= count

    too_small_budgets = bisect.bisect_left(range(1, max_tokens), True, key=is_enough)
    return largest_first(splitter.split(min(too_small_budgets + 1, max_tokens)))


def largest_first(bins: list[Bin]) -> list[Bin]:
    """Orders bins so that the ranks get some of like size in each round."""
    return sorted(bins, key=lambda each: -each.size)
