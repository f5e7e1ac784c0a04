"""The order in which a run takes its prompts. It depends on the seed alone, so a resumed run can wind forward."""

import heapq
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any

from instar.data.prompts import as_prompt, read_prompts
from instar_protocol.errors import InstarError
from instar_protocol.messages import Prompt
from instar_protocol.seeds import derive_seed


@dataclass(frozen=True)
class Mix:
    """Takes from its sources in proportion to their weights, evenly, until all have ended.

    A list is shuffled anew for each of its `epochs`, by default without end. Any other iterable is taken once.
    """

    sources: Sequence[Iterable[Any]]
    weights: Sequence[float] | None = None
    _: KW_ONLY
    seed: int = 0
    shuffle: bool = True
    epochs: int | None = None

    def __iter__(self) -> Iterator[Prompt]:
        return map(as_prompt, self._open()[1])

    def _open(self) -> tuple[int, Iterator[Any]]:
        """A number that tells this mix from another, and its items."""
        weights = [1.0] * len(self.sources) if self.weights is None else [*map(float, self.weights)]
        if len(weights) != len(self.sources) or not all(0 < weight < math.inf for weight in weights):
            raise InstarError("a mix needs a weight above 0 for each source")
        marks: list[object] = [self.seed, self.shuffle, *([weights, self.epochs] if len(weights) > 1 else [])]
        streams = []
        for index, source in enumerate(self.sources):
            if isinstance(source, str | dict) or not isinstance(source, Iterable):
                raise InstarError(f"a source must be a list or an iterator of prompts, not {source!r:.60}")
            if isinstance(source, Sized) and hasattr(source, "__getitem__"):  # also a data set or an array
                known = source if isinstance(source, Sequence) else read_prompts(source)
                items = self._epochs(known, index)
            else:
                known = list(itertools.islice(rest := iter(source), 1))
                items = itertools.chain(known, rest)
            # Its length and a spread of its contents, which is quick for any size.
            marks += [len(known), *(as_prompt(known[n]).content for n in range(0, len(known), 1 + len(known) // 64))]
            streams.append(zip(map(weights[index].__rtruediv__, itertools.count(0.5)), items, strict=False))  # n / w
        return derive_seed(*marks), (item for _, item in heapq.merge(*streams, key=lambda pair: pair[0]))

    def _epochs(self, prompts: Sequence[Any], index: int) -> Iterator[Any]:
        if not prompts:
            raise InstarError("there are no prompts to train on")
        for epoch in itertools.islice(itertools.count(), self.epochs):
            order = list(range(len(prompts)))
            if self.shuffle:
                random.Random(f"{self.seed}/{epoch}{f'/{index}' if index else ''}").shuffle(order)
            yield from (prompts[place] for place in order)
