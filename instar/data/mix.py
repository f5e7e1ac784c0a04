"""The order in which a run takes its prompts. It depends on the seed alone, so a resumed run can wind forward."""

import heapq
import itertools
import math
import operator
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from instar.data.prompts import as_prompt, read_prompts
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt
from instar_protocol.seeds import derive_seed

_FINGERPRINT_PROMPTS = 64  # of each source, at most


class OpenMix(NamedTuple):
    """One pass through a mix."""

    identity: int  # tells this mix from another. Checkpoints store it, so its recipe must never change
    items: Iterator[Any]  # as the sources gave them, so that winding forward converts none


@dataclass(frozen=True)
class Mix:
    """Takes prompts from several sources in proportion to their weights, evenly, until all have ended.

    A list is shuffled anew for each of its `epochs`, by default without end. Any other iterable is taken once.
    """

    sources: Sequence[Iterable[Any]]  # each of prompts, rows, strings or chats
    weights: Sequence[float] | None = None  # one for each source; by default all are equal
    _: KW_ONLY
    seed: int = 0
    shuffle: bool = True
    epochs: int | None = None

    def __iter__(self) -> Iterator[Prompt]:
        return map(as_prompt, self._open().items)

    def _open(self) -> OpenMix:
        """Starts a pass. A source that is an iterator gives up its first item now, for the identity."""
        weights = self._checked_weights()
        fingerprint: list[object] = [self.seed, self.shuffle]
        if len(weights) > 1:
            fingerprint += [weights, self.epochs]

        schedules = []
        for index, source in enumerate(self.sources):
            if isinstance(source, str | dict) or not isinstance(source, Iterable):
                raise InstarError(f"a source must be a list or an iterator of prompts, not {source!r:.60}")
            if isinstance(source, Sized) and hasattr(source, "__getitem__"):  # a list, a data set or an array
                known_items = source if isinstance(source, Sequence) else read_prompts(source)
                items = self._repeat_for_epochs(known_items, index)
            else:
                iterator = iter(source)
                known_items = list(itertools.islice(iterator, 1))
                items = itertools.chain(known_items, iterator)
            fingerprint += _fingerprint(known_items)
            schedules.append(_schedule(items, weights[index]))

        by_time = heapq.merge(*schedules, key=operator.itemgetter(0))
        return OpenMix(derive_seed(*fingerprint), (item for _, item in by_time))

    def _checked_weights(self) -> list[float]:
        if self.weights is None:
            return [1.0] * len(self.sources)
        weights = [float(weight) for weight in self.weights]
        if len(weights) != len(self.sources) or not all(0 < weight < math.inf for weight in weights):
            raise InstarError("a mix needs a weight above 0 for each source")
        return weights

    def _repeat_for_epochs(self, items: Sequence[Any], source_index: int) -> Iterator[Any]:
        if not items:
            raise InstarError("there are no prompts to train on")
        for epoch in itertools.islice(itertools.count(), self.epochs):
            order = list(range(len(items)))
            if self.shuffle:
                seed = f"{self.seed}/{epoch}/{source_index}" if source_index else f"{self.seed}/{epoch}"
                random.Random(seed).shuffle(order)
            for index in order:
                yield items[index]


def _schedule(items: Iterator[Any], weight: float) -> Iterator[tuple[float, Any]]:
    """Yields each item after the time at which it is due. A source has `weight` items in each unit of time."""
    for number, item in enumerate(items):
        yield (number + 0.5) / weight, item


def _fingerprint(items: Sequence[Any]) -> list[object]:
    """Returns the number of items and an even sample of their contents, which is quick for any size."""
    stride = 1 + len(items) // _FINGERPRINT_PROMPTS
    contents = [as_prompt(items[index]).content for index in range(0, len(items), stride)]
    return [len(items), *contents]
