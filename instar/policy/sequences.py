"""A segment as packing sees it: which inputs it needs, and how many of those it shares with another segment."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from instar.tokens.images import node_keys
from instar_protocol.messages import Image, Segment


@dataclass
class TrainingSequence:
    """The start of a segment, as far as the model must read it to predict the segment's trained tokens.

    Attributes:
        episode: the index of the segment's episode in the batch.
        segment: the whole segment.
        trained: [tokens], the positions in the segment of the tokens that train, in rising order.
        length: the number of inputs. Input i predicts token i + 1, so the last trained token is not an input.
        first_token: the index of the first trained token in `batch.tokens()`.
    """

    episode: int
    segment: Segment
    trained: np.ndarray
    length: int
    first_token: int = 0

    @property
    def input_ids(self) -> np.ndarray:
        """The tokens that the model reads: [length]."""
        return self.segment.token_ids[: self.length]

    @property
    def images(self) -> list[Image]:
        """The images that lie within the inputs."""
        return [image for image in self.segment.images if image.end <= self.length]

    @property
    def routes(self) -> np.ndarray | None:
        """The experts that the engine chose, sorted within each layer: [length, layers, top-k]. None if it gave none.

        This is not cached: a rank may have every sequence, and forward few of them.
        """
        if self.segment.experts is None:
            return None
        return np.sort(self.segment.experts[: self.length], -1)

    @cached_property
    def keys(self) -> np.ndarray:
        """What identifies each input: [length, 1], or [length, 2] with routes.

        Two sequences can share an input only if its token, its image and its route all agree.
        """
        columns = [node_keys(self.input_ids, self.images)]
        routes = self.routes
        if routes is not None:
            columns.append(_hash_rows(routes.reshape(self.length, -1)))
        return np.stack(columns, 1)


def shared_prefix_lengths(sequences: list[TrainingSequence]) -> list[int]:
    """Returns, for each sequence, how many of its first inputs equal those of the sequence just before it."""
    if not sequences:
        return []
    return [0] + [_shared_length(before.keys, after.keys) for before, after in itertools.pairwise(sequences)]


def _shared_length(keys: np.ndarray, other_keys: np.ndarray) -> int:
    length = min(len(keys), len(other_keys))
    differs = (keys[:length] != other_keys[:length]).any(1)
    differences = np.flatnonzero(differs)
    return int(differences[0]) if len(differences) else length


def _hash_rows(routes: np.ndarray) -> np.ndarray:
    """Returns an int64 for each row, in place of its hundreds of expert ids.

    The hash is a dot product with fixed random numbers. Two rows that differ collide once in 2**48 times or less.
    """
    multipliers = np.random.default_rng(0).integers(2**64, size=routes.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", routes, multipliers).view(np.int64)
