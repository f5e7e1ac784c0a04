"""Cuts a batch into micro-batches that each fit one forward pass, and shares them out among the ranks.

In a round, each rank runs one micro-batch, and all ranks wait for the slowest. If every rank has the whole batch, each
works out the same cut. If each has a share of the batch, it cuts its own, and the ranks agree on the rounds.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from instar.batch import Batch
from instar.policy.bins import ONE_SEQUENCE_EACH, RowSplitter, Splitter, TreeSplitter, largest_first, split_evenly
from instar.policy.layouts import Layout, join_to_tensor, padded_layout, tree_layout
from instar.policy.micro_batch import MicroBatch
from instar.policy.sequences import TrainingSequence
from instar.policy.shaped import trained_draws
from instar.sampling.grammar import Grammars
from instar_protocol.errors import InstarError
from instar_protocol.messages import NO_VERSION, Segment

_VECTORS = ("token_ids", "loss_mask", "logprobs", "versions", "temperatures")  # of a segment

Gather = Callable[[Any], list[Any]]  # from this rank's value to that of each data-parallel rank


@dataclass
class _Round:
    """What this rank runs in one round."""

    sequences: list[TrainingSequence]
    largest: int  # the most inputs that any rank has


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
    gather: Gather = lambda value: [value],
    may_recompute: bool = True,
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
        gather: is called only for a batch's share.
        may_recompute: if not, a segment over the budget gets a plain micro-batch of its own.
    """
    all_sequences = _training_sequences(batch)
    tokens_by_episode = [0] * len(keep)
    for sequence in all_sequences:
        tokens_by_episode[sequence.episode] += len(sequence.trained)
    sequences = [sequence for sequence in all_sequences if keep[sequence.episode]]

    own_facts = (sum(tokens_by_episode), len(keep), {sequence.segment.experts is None for sequence in sequences})
    token_counts, episode_counts, lacks_routes = zip(*(gather(own_facts) if batch.share else [own_facts]), strict=True)
    if len(set().union(*lacks_routes)) > 1:
        raise InstarError("a batch mixes segments with and without expert ids")

    def rounds_of(splitter: Splitter, budget: int) -> list[_Round]:
        if batch.share:
            return _rounds_of_share(splitter, budget, gather)
        return _rounds_of_whole(splitter, budget, rank, ranks)

    without_images = [sequence for sequence in sequences if not sequence.images]
    long_from = max_tokens if may_recompute else None
    rounds = rounds_of(TreeSplitter(without_images, long_from) if as_tree else RowSplitter(without_images), max_tokens)

    # Ranks run images in the same rounds, since a sharded vision tower must run on all ranks or on none.
    with_images = [sequence for sequence in sequences if sequence.images]
    image_budget = max_tokens if images_as_tree else ONE_SEQUENCE_EACH
    rounds += rounds_of(TreeSplitter(with_images, long_from if images_as_tree else None), image_budget)

    for each in rounds:
        layout = tree_layout(each.sequences, device) if as_tree else padded_layout(each.sequences, device)
        # Alike on all ranks, since expert-parallel layers talk to each other as they are recomputed.
        layout.recomputes = may_recompute and each.largest > max_tokens
        batch.tally.forwarded_tokens += layout.input_ids.numel()
        micro_batch = _micro_batch(
            batch, each.sequences, layout, tokens_by_episode, sum(token_counts), sum(episode_counts), device
        )
        micro_batch.draws = trained_draws(each.sequences, grammars)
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


def _rounds_of_whole(splitter: Splitter, max_tokens: int, rank: int, ranks: int) -> list[_Round]:
    """Cuts all ranks' sequences, in no more rounds than the budget needs."""
    bins = largest_first(splitter.split(max_tokens))
    if ranks > 1:
        bins = split_evenly(splitter, max_tokens, count=ranks * math.ceil(len(bins) / ranks))
    rounds = []
    for start in range(0, len(bins), ranks):
        sequences = bins[start + rank].sequences if start + rank < len(bins) else [_filler(bins[-1].sequences[0])]
        rounds.append(_Round(sequences, largest=bins[start].size))
    return rounds


def _rounds_of_share(splitter: Splitter, max_tokens: int, gather: Gather) -> list[_Round]:
    """Spreads this rank's sequences over as many rounds as the busiest rank needs."""
    bins = split_evenly(splitter, max_tokens, count=max(gather(len(splitter.split(max_tokens)))))
    own_filler = [_filler(bins[-1].sequences[0])] if bins else []
    sizes_by_rank, fillers = zip(*gather(([each.size for each in bins], own_filler)), strict=True)
    filler = own_filler or next(filter(None, fillers), [])
    rounds = []
    for index, sizes in enumerate(itertools.zip_longest(*sizes_by_rank, fillvalue=0)):
        rounds.append(_Round(bins[index].sequences if index < len(bins) else filler, largest=max(sizes)))
    return rounds


def _filler(like: TrainingSequence) -> TrainingSequence:
    """Returns the shortest sequence that touches the same weights as `like`. None of its tokens train.

    A rank that has no work in a round runs this, because the other ranks need its shards of the weights.
    """
    length = max([1, *(image.end for image in like.images)])
    whole = like.segment
    vectors = {name: getattr(whole, name)[: length + 1] for name in _VECTORS}
    routes = None if whole.experts is None else whole.experts[:length]
    start = Segment(**vectors, experts=routes, images=like.images)  # small, since it may be sent to other ranks
    return TrainingSequence(0, start, trained=like.trained[:0], length=length)


def _micro_batch(
    batch: Batch,
    sequences: list[TrainingSequence],
    layout: Layout,
    tokens_by_episode: list[int],
    batch_tokens: int,
    batch_episodes: int,
    device: torch.device,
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
    episode_ids = for_each_token([sequence.episode for sequence in sequences])
    return MicroBatch(
        token_ids=of_trained_tokens([segment.token_ids for segment in segments]).long(),
        behaviour_logprobs=of_trained_tokens([segment.logprobs for segment in segments]),
        temperatures=of_trained_tokens([segment.temperatures for segment in segments]),
        lags=batch.version - of_trained_tokens([segment.versions for segment in segments]),
        fresh=of_trained_tokens([_is_fresh(segment, batch.version) for segment in segments]),
        episode_ids=episode_ids,
        sequence_ids=for_each_token(list(range(len(sequences)))),
        token_index=join_to_tensor(token_index, device),
        episode_tokens=torch.tensor(tokens_by_episode, dtype=torch.long, device=device)[episode_ids],
        batch_tokens=batch_tokens,
        batch_episodes=batch_episodes,
        layout=layout,
        tally=batch.tally,
        share_episodes=len(tokens_by_episode) if batch.share else None,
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
